"""Weighted sums of sets of tensors, with one set in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences
from jax_ema._weights import dtypes
from jax_ema._weights.tensors import Tensor


def weighted_sums(
    sources: Sequence[tuple[str, Callable[[], Mapping[str, Tensor]]]],
    shares: np.ndarray,
    base: int,
    at_least: Any = np.float32,
) -> list[dict[str, np.ndarray]]:
    """One sum for each row of `shares`, which adds up to 1. Each source is read at most once.

    Only differences from the source `base` are added up, so a constant stays exact and rounding
    errors stay small. Integers are copied from that source. Floats are `at_least` this wide.
    """
    base_label, open_base = sources[base]
    first = {name: tensor.load() for name, tensor in open_base().items()}
    wide = {
        name: np.promote_types(array.dtype if array.itemsize >= 4 else np.float32, at_least)
        for name, array in first.items()
        if dtypes.is_inexact(array.dtype)
    }
    sums = [{name: np.zeros(first[name].shape, t) for name, t in wide.items()} for _ in shares]
    sole = [int(row.argmax()) if np.count_nonzero(row) == 1 else None for row in shares]

    for index, (label, open_source) in enumerate(sources):
        if index == base or not shares[:, index].any():
            continue
        tensors = open_source()
        if problems := differences(tensors, first, (label, base_label)):
            raise CheckpointError(
                f"These are not weights of one model.{problems}\nRemove the odd one."
            )
        for name, dtype in wide.items():
            value, origin = np.asarray(tensors[name].load(), dtype), np.asarray(first[name], dtype)
            gap = np.subtract(value, origin, out=np.zeros_like(value), where=value != origin)
            for total, share, only in zip(sums, shares[:, index].tolist(), sole, strict=True):
                if only == index:
                    total[name][...] = value
                elif share:
                    total[name] += share * gap
    for total, only in zip(sums, sole, strict=True):
        for name, dtype in wide.items() if only in (None, base) else ():
            total[name] += np.asarray(first[name], dtype)
    return [{name: total.get(name, value) for name, value in first.items()} for total in sums]
