"""The `config.json` of a published model, made true of its weights."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.layouts import torch_finders
from jax_ema._files.storage import addresses, json_files

FILE = "config.json"
_EMA_KEYS = (*torch_finders.DIFFUSERS_SETTINGS, "optimization_step")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")


def read(folder: Path | None) -> dict[str, Any]:
    """Without the keys that diffusers' `EMAModel` adds. A folder need not have one."""
    if folder is None or not addresses.is_file(folder / FILE):
        return {}
    config = json_files.read_object(folder / FILE)
    if "optimization_step" in config:
        return {key: value for key, value in config.items() if key not in _EMA_KEYS}
    return config


def choose_dtype(tensors: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> str | None:
    """The type to load a model in: that of most of its values, widened to hold the new ones.

    A base may keep a few weights wider than the rest, and that does not widen it.
    """
    floats = {name: t for name, t in tensors.items() if t.dtype.name in _MODEL_DTYPES}
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in floats.values():
        sizes[tensor.dtype.name] += tensor.size
    needed = {name for name, _ in sizes.most_common(1)}
    needed |= {t.dtype.name for k, t in floats.items() if k in base and base[k].dtype != t.dtype}
    if needed >= {"float16", "bfloat16"}:
        needed.add("float32")
    return max(needed, key=_MODEL_DTYPES.index, default=None)


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Where none is stated, transformers would go by the first weight."""
    if "model_type" in config and not any(config.get(key) for key in _DTYPE_KEYS):
        config = {**config, **dict.fromkeys(_DTYPE_KEYS, dtype)}
    return _replace_dtypes(config, dtype)


def _replace_dtypes(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A model of several parts has a configuration inside for each."""
    replaced = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS and value in _MODEL_DTYPES:
            replaced[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            replaced[key] = _replace_dtypes(value, dtype)
    return replaced
