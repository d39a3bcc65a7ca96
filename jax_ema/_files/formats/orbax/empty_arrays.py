"""Orbax refuses an array without elements. It is stored as None, and described in our metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.formats.orbax import folders

_KEY = "empty"


def is_empty(leaf: Any) -> bool:
    return 0 in getattr(leaf, "shape", ())


def describe(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata for these empty arrays, which are given by their dotted names."""
    found = {
        k: {"dtype": np.dtype(x.dtype).name, "shape": list(x.shape)} for k, x in arrays.items()
    }
    return {_KEY: found} if found else {}


def read(checkpoint: Path) -> Tensors:
    stored = folders.read_our_metadata(checkpoint).get(_KEY, {})
    try:
        return {name: _make(entry["shape"], entry["dtype"]) for name, entry in stored.items()}
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise folders.damaged(checkpoint, error) from error


def _make(shape: list[int], dtype: str) -> Tensor:
    if 0 not in shape or not all(type(size) is int and size >= 0 for size in shape):
        raise TypeError(f"an empty array cannot have the shape {shape}")
    array = np.zeros(shape, getattr(ml_dtypes, dtype, dtype))
    return Tensor(array.dtype, array.shape, array.copy, region=array.__getitem__)
