"""Writes weights in the layout and the format that their next reader expects."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences, listing
from jax_ema._formats import saving
from jax_ema._formats.shards import INDEX_SUFFIX
from jax_ema._layouts import notes, peft_folders, publishing
from jax_ema._layouts.builders import Export
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.tree import flatten
from jax_ema._storage import locations
from jax_ema._storage.replacing import replace_files
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensor
from jax_ema._weights.weights import Weights, as_weights

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
_FOLDERS = {"pretrained": publishing.lay_out, "peft": peft_folders.lay_out}
LAYOUTS = (*(name for name, family in FAMILIES.items() if family.build), *_FOLDERS)
_SHARD_BYTES = 5 * 10**9


def write(
    path: str | os.PathLike[str],
    weights: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    *,
    online: Mapping[str, Any] | None = None,
    layout: str = "plain",
    dtype: Any = None,
    settings: Mapping[str, Any] | None = None,
    param_names: Iterable[str] | None = None,
    overwrite: bool = False,
    base: publishing.Source | None = None,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Writes weights with their facts, a few tensors at a time. A failure leaves what was there.

    Args:
        path: A file or a folder, as in `pytorch.write`; or, with no suffix, an Orbax folder.
        weights: From `read`, `merge`, `convert` or `posthoc.weights`, or any state dict. For a
            pipeline, it may be a list with one for each component.
        online: The trained weights, for a layout that holds both copies.
        layout: As in `pytorch.write`, as are the arguments that are not listed here.
        overwrite: Whether to replace a checkpoint that is there.
    """
    path = locations.resolve(path)
    given: Any = weights if isinstance(weights, list | tuple) else [weights]
    copies = [publishing.add_adapter_config(as_weights(one), adapter_config) for one in given]
    if layout in _FOLDERS:
        return _write_folder(
            publishing.Job(path, copies, base, dtype, _SHARD_BYTES), layout, overwrite
        )
    (first,) = publishing.require_one(copies)
    if path.suffix.lower() in SUFFIXES:
        if not overwrite and saving.existing(path):  # Before the work; it is checked again later.
            raise CheckpointError(f"{path} exists. Pass overwrite=True (--force) to replace it.")
        first, trained = _copies(
            {first.role: first, "online": first if first.role == "online" else online}, base, dtype
        )
        first = _add_facts(first, None, settings, param_names)
        return _write_file(path, first, trained, layout, _SHARD_BYTES, overwrite)
    if path.suffix[1:].isalpha():
        raise ValueError(f"{path.suffix!r} names no format. Use {SUFFIXES}, or none for Orbax.")
    if layout != "plain" or online is not None:
        raise ValueError("An Orbax folder holds one set of weights. A layout needs a file.")
    from jax_ema._orbax import writing

    first = _add_facts(_copies({first.role: first}, base, dtype)[0], None, settings, param_names)
    record = notes.for_weights(first) | notes.for_ties(first.tensors) | {"ordered": False}
    writing.begin_save(path, first._nest(first.tensors), overwrite=overwrite, record=record)()


def write_file(
    path: str | os.PathLike[str],
    *,
    ema: Mapping[str, Any] | None = None,
    online: Mapping[str, Any] | None = None,
    layout: str = "plain",
    count: int | None = None,
    dtype: Any = None,
    weights: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    param_names: Iterable[str] | None = None,
    shard_bytes: int = _SHARD_BYTES,
    base: publishing.Source | None = None,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Writes state dicts for PyTorch, one tensor at a time. A failure leaves the old file.

    The file records which copy is which, where `load_state_dict` never looks.

    Args:
        path: `.safetensors`, or `.pt` (also `.pth`, `.ckpt`, `.bin`) for `torch.save`'s format.
            It is a folder for the last two layouts, and may be an fsspec URL.
        ema: The averaged weights.
        online: The trained weights.
        layout: plain, dit, ema-pytorch, lit-ema, diffusers, torch-ema, timm, averaged-model,
            lightning, pretrained or peft.
        count: The average's counter. By default its own, if it came from `read`, as for `settings`.
        dtype: Casts the floating tensors. A cast that overflows is refused.
        weights: In place of `ema` and `online`, weights that are not known to be either.
        settings: The decay and its schedule under the library's own names, as `{"decay": 0.999}`.
        param_names: The parameters in order, for the layouts that hold nothing else. By default,
            what `read` found or else the floating tensors less batch-norm statistics and ties.
        shard_bytes: Larger safetensors are split into shards with an index.
        base: The model that the run started from. It supplies what the weights lack, and an adapter
            is folded into it. The pretrained layout also takes its other files.
        adapter_config: As in `merge_adapter`.
    """
    path = locations.resolve(path)
    if path.suffix.lower() not in SUFFIXES and layout not in _FOLDERS:
        raise ValueError(f"The suffix of {path} must name its format: one of {SUFFIXES}.")
    given = {"ema": ema, "online": online, "weights": weights}
    given = {
        k: v if v is None else publishing.add_adapter_config(as_weights(v), adapter_config)
        for k, v in given.items()
    }
    first, trained = _copies(given, *((None, None) if layout in _FOLDERS else (base, dtype)))
    first = _add_facts(first, count, settings, param_names)
    if layout not in _FOLDERS:
        return _write_file(path, first, trained, layout, shard_bytes, True)
    if trained is not None:
        raise ValueError(f"The {layout} layout holds one set of weights. Omit online=.")
    _write_folder(publishing.Job(path, [first], base, dtype, shard_bytes), layout, True)


def _write_folder(job: publishing.Job, layout: str, overwrite: bool) -> None:
    if job.folder.suffix.lower() in SUFFIXES or job.folder.is_file():
        raise ValueError(f"The {layout} layout is a folder, and {job.folder} names a file.")
    with locations.reaching(job.folder):
        files = _FOLDERS[layout](job)
    models = {
        p.with_name(p.name.removesuffix(INDEX_SUFFIX)) for p in files if ".safetensors" in p.name
    }

    def list_stale() -> list[Path]:
        return [
            *(old for path in models for old in saving.existing(path)),
            *filter(lambda p: p.exists(), files),
        ]

    replace_files(job.folder, files, list_stale, overwrite)


def _write_file(
    path: Path,
    first: Weights,
    trained: Weights | None,
    layout: str,
    shard_bytes: int,
    overwrite: bool,
) -> None:
    family = FAMILIES.get(layout)
    if family is None or family.build is None:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {layout!r}.")
    if first.role != "ema" and layout not in ("plain", "dit"):
        raise CheckpointError(
            f"The {layout} layout holds an average, and these weights are not known to be one. Use "
            "the plain layout or, if they are, pass them as ema= (--ema-at and their location)."
        )
    listed = family.lists and family.lists(first, trained)
    both = dict(first.tensors), None if trained is None else dict(trained.tensors)
    export = Export(layout, *both, first.count, dict(first.settings), listed)
    root = family.build(export) if first.role == "ema" or layout == "plain" else {"model": both[0]}
    note = notes.for_export(export, first)
    if path.suffix.lower() in TORCH_SUFFIXES:
        files = saving.as_torch(path, root, note)
    else:
        entries, note["containers"] = flatten(root)
        note["values"] = {k: v for k, v in entries.items() if not isinstance(v, Tensor)}
        arrays = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        files = saving.as_safetensors(path, arrays, note | notes.for_ties(arrays), shard_bytes)
    replace_files(path, files, lambda: saving.existing(path), overwrite)


def _copies(given: dict[Any, Any], base: Any, dtype: Any) -> tuple[Weights, Weights | None]:
    """The first copy with its role, and the trained weights if they stand beside an average."""
    copies = {role: as_weights(found) for role, found in given.items() if found is not None}
    if base is not None:
        copies = {role: publishing.put_over(base, found) for role, found in copies.items()}
    if dtype is not None:
        copies = {role: found.astype(dtype) for role, found in copies.items()}
    if not copies or not all(copies.values()):
        raise ValueError("There is nothing to write. Pass ema= or online= with some tensors.")
    if "weights" in copies and len(copies) > 1:
        raise ValueError("weights= stands in place of ema= and online=. Pass it alone.")
    role, first = next(iter(copies.items()))
    first = first if role == "weights" else dataclasses.replace(first, role=role)
    if len(copies) == 1:
        return first, None
    trained = copies["online"]
    shared = {name: trained.tensors[name] for name in first if name in trained}
    if problems := differences(first.tensors, shared, ("ema", "online")):
        raise CheckpointError(f"ema and online must be weights of one model.{problems}")
    # One note speaks for both, and a reader takes its order from the trained weights.
    if trained.ordered is not True and first.ordered and len(first) == len(trained):
        return first, dataclasses.replace(trained, tensors=shared)
    doubt = min(first.ordered, trained.ordered, key=(False, None, True).index)
    return dataclasses.replace(first, ordered=doubt), trained


def _add_facts(
    weights: Weights,
    count: int | None,
    settings: Mapping[str, Any] | None,
    param_names: Iterable[str] | None,
) -> Weights:
    """What the caller says replaces what the weights knew."""
    if count is not None and not 0 <= (count := operator.index(count)) < 2**63:
        raise ValueError(f"count must not be negative or above 2**63 - 1, but it is {count}.")
    settings = {**weights.settings, **{k: _setting(k, v) for k, v in (settings or {}).items()}}
    weights = dataclasses.replace(
        weights, count=weights.count if count is None else count, settings=settings
    )
    if not (names := wrappers.checked_names(param_names)):
        return weights
    known = (
        wrappers.unwrap(names, weights) if set(names) - weights.keys() else {k: k for k in names}
    )
    if unknown := [name for name, clean in known.items() if clean not in weights]:
        raise CheckpointError(f"param_names must be in the average.{listing('not found', unknown)}")
    parameters = dict.fromkeys(known.values())
    buffers = tuple(name for name in weights if name not in parameters)
    return dataclasses.replace(weights, parameters=tuple(parameters), buffers=buffers)


def _setting(name: str, value: Any) -> Any:
    value = np.asarray(value).item() if np.ndim(value) == 0 else value
    if not isinstance(value, str | int | float):
        raise TypeError(f"The setting {name!r} must be a number or a string, not {value!r}.")
    return value
