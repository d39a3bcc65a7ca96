"""`write`: state dicts to a file that a PyTorch library loads."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences
from jax_ema._formats import saving
from jax_ema._layouts import families, notes
from jax_ema._layouts.builders import Export
from jax_ema._layouts.tree import Tensors, flatten
from jax_ema._weights import dtypes, tensors
from jax_ema._weights import names as _names
from jax_ema._weights.tensors import Tensor

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES)


def write(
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
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes state dicts for PyTorch, one tensor at a time. A failure leaves the old file.

    The file records which copy is which, where `load_state_dict` never looks.

    Args:
        path: `.safetensors`, or `.pt` (also `.pth`, `.ckpt`, `.bin`) for `torch.save`'s format.
        ema: The averaged weights.
        online: The trained weights.
        layout: plain, dit, ema-pytorch, lit-ema, diffusers, torch-ema, timm, averaged-model or
            lightning.
        count: The average's counter.
        dtype: Casts the floating tensors. A cast that overflows is refused.
        weights: In place of `ema` and `online`, weights that are not known to be either.
        settings: The decay and its schedule under the library's own names, as `{"decay": 0.999}`.
        param_names: The parameters in order, for the layouts that hold nothing else. By default,
            the floating tensors less batch-norm statistics and second names of tied weights.
        shard_bytes: Larger safetensors are split into shards with an index.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The suffix of {path} must name its format: one of {SUFFIXES}.")
    if layout not in families.WRITABLE:
        raise ValueError(f"layout must be one of {families.WRITABLE}, not {layout!r}.")
    if count is not None and (count := operator.index(count)) < 0:
        raise ValueError(f"count must not be negative, but it is {count}.")
    given = {"ema": ema, "online": online, "unlabelled": weights}
    copies = {role: _cast(found, dtype) for role, found in given.items() if found is not None}
    role = _first_role(copies, layout)
    export = Export(
        layout,
        copies[role],
        copies.get("online") if role == "ema" else None,
        count,
        {name: _setting(name, value) for name, value in (settings or {}).items()},
        _names.checked_names(param_names),
        ordered=not isinstance(ema, tensors.Weights) or ema.ordered,
    )
    build = families.FAMILIES[layout].build
    assert build is not None
    root = {"model": export.ema} if (role, layout) == ("online", "dit") else build(export)
    note = notes.make(export, role)
    if path.suffix.lower() in TORCH_SUFFIXES:
        return saving.save_torch(path, root, note)
    entries, note["containers"] = flatten(root)
    note["values"] = {k: v for k, v in entries.items() if not isinstance(v, Tensor)}
    arrays = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    saving.save_safetensors(path, arrays, note, shard_bytes)


def _first_role(copies: dict[str, Tensors], layout: str) -> str:
    if not copies or not all(copies.values()):
        raise ValueError("There is nothing to write. Pass ema= or online= with some tensors.")
    role = next(iter(copies))
    if "unlabelled" in copies and len(copies) > 1:
        raise ValueError("weights= stands in place of ema= and online=. Pass it alone.")
    if role != "ema" and layout != "plain" and (role, layout) != ("online", "dit"):
        raise ValueError(f'The {layout} layout holds an average. Pass ema=, or use layout="plain".')
    if len(copies) > 1:
        average, trained = copies.values()
        shared = {name: trained[name] for name in average if name in trained}
        if problems := differences(average, shared, ("ema", "online")):
            raise CheckpointError(f"ema and online must be weights of one model.{problems}")
    return role


def _setting(name: str, value: Any) -> Any:
    value = np.asarray(value).item() if np.ndim(value) == 0 else value
    if not isinstance(value, str | int | float):
        raise TypeError(f"The setting {name!r} must be a number or a string, not {value!r}.")
    return value


def _cast(state_dict: Mapping[str, Any], dtype: Any) -> Tensors:
    found = tensors.lazily(state_dict)
    return found if dtype is None else cast_floats(found, dtypes.float_dtype(dtype))


def cast_floats(found: Tensors, dtype: np.dtype) -> Tensors:
    def cast(name: str, tensor: Tensor) -> Tensor:
        lazy = tensors.mapped(tensor, functools.partial(tensors.cast, name, dtype=dtype), dtype)
        return Tensor(dtype, tensor.shape, lazy.load, (tensor.identity, dtype))

    return {name: cast(name, t) if dtypes.is_float(t.dtype) else t for name, t in found.items()}
