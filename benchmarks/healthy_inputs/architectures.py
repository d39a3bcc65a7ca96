"""The names and shapes of every architecture in the installed transformers and diffusers.

Each is built from its default configuration, without data. Its file is sparse: only the middle of
each tensor is written. Tensors of one shape are near copies there, as if all layers had one start,
which is the hardest case for a reader that compares values.
"""

import functools
import importlib
import json
import logging
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configurations would fetch a backbone's.

import diffusers
import numpy as np
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

import jax_ema
from healthy_inputs.trials import Trial, WrongResult, add_prefix

_WRITTEN = 512  # Values in the middle of each tensor.
Middles = Mapping[str, np.ndarray]
UNBUILT: list[str] = []  # Those that need a package, a download or a setting without a default.


def list_trials() -> Iterator[Trial]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    logging.getLogger("kernels").setLevel(logging.ERROR)
    builders = [*_list_transformers(), *_list_diffusers()]
    for name, build in builders:
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                state = build().state_dict()
        except Exception:
            UNBUILT.append(name)
            continue
        if tensors := {k: t for k, t in state.items() if isinstance(t, torch.Tensor)}:
            yield Trial(name, functools.partial(_read_alone_and_with_average, tensors))
    if len(UNBUILT) > len(builders) / 4:
        raise RuntimeError(f"{len(UNBUILT)} of {len(builders)} architectures could not be built.")


def _list_transformers() -> Iterator[tuple[str, Callable[[], Any]]]:
    for kind in configuration_auto.CONFIG_MAPPING_NAMES:
        yield kind, functools.partial(_build_transformer, kind)


def _build_transformer(kind: str) -> Any:
    """The base model, or else any class that takes this configuration."""
    config = configuration_auto.CONFIG_MAPPING[kind]
    if kind in modeling_auto.MODEL_MAPPING_NAMES:
        return transformers.AutoModel.from_config(config())
    module = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    classes = (
        one
        for name, one in vars(module).items()
        if getattr(one, "config_class", None) is config and "PreTrainedModel" not in name
    )
    return next(classes)(config())


def _list_diffusers() -> Iterator[tuple[str, Callable[[], Any]]]:
    for name in dir(diffusers.models):
        one = getattr(diffusers.models, name)
        if isinstance(one, type) and issubclass(one, diffusers.ModelMixin):
            yield name, one


def _read_alone_and_with_average(model: Mapping[str, torch.Tensor], folder: Path) -> None:
    trained, average = _draw_middles(model, seed=0), _draw_middles(model, seed=1)
    _write_sparse(folder / "alone.safetensors", model, trained)
    _require_whole(jax_ema.read(folder / "alone.safetensors").weights(), model, trained)

    both = add_prefix("net", model) | add_prefix("net_ema", model)
    middles = add_prefix("net", trained) | add_prefix("net_ema", average)
    _write_sparse(folder / "both.safetensors", both, middles)
    ckpt = jax_ema.read(folder / "both.safetensors")
    _require_whole(ckpt.weights(), model, average)
    _require_whole(ckpt.online(), model, trained)


def _draw_middles(model: Mapping[str, torch.Tensor], seed: int) -> Middles:
    start, noise = np.random.default_rng(2).normal(size=_WRITTEN), np.random.default_rng(seed)
    middles = {}
    for name, tensor in model.items():
        values = (start + 0.05 * noise.normal(size=_WRITTEN))[: tensor.numel()]
        middles[name] = values.astype("f4" if tensor.is_floating_point() else "i4")
    return middles


def _write_sparse(path: Path, model: Mapping[str, torch.Tensor], middles: Middles) -> None:
    header, end = {}, 0
    for name, tensor in model.items():
        kind, start, end = (
            "F32" if tensor.is_floating_point() else "I32",
            end,
            end + 4 * tensor.numel(),
        )
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, entry in header.items():
            skipped = (math.prod(entry["shape"]) - len(middles[name])) // 2
            file.seek(8 + len(text) + entry["data_offsets"][0] + 4 * skipped)
            file.write(middles[name].tobytes())
        file.truncate(8 + len(text) + end)


def _require_whole(
    found: jax_ema.Weights, model: Mapping[str, torch.Tensor], middles: Middles
) -> None:
    if strays := found.keys() ^ model.keys():
        raise WrongResult(f"{len(found)} tensors of {len(model)}, as {sorted(strays)[:3]}")
    for name, tensor in found.tensors.items():
        is_same = np.array_equal(tensor.sample(_WRITTEN), middles[name])
        if tensor.shape != model[name].shape or not is_same:
            raise WrongResult(f"it differs at {name}")
