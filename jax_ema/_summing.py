"""Weighted sums of sets of arrays, with one set in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences
from jax_ema.pytorch._containers import dtypes

Arrays = Mapping[str, Any]


def weighted_sums(
    sources: Sequence[tuple[str, Callable[[], Arrays]]],
    shares: np.ndarray,
    base: int,
    at_least: Any = np.float32,
) -> list[dict[str, Any]]:
    """One sum for each row of `shares`, which adds up to 1. Each source is read at most once.

    Only differences from the source `base` are added up, so a constant stays exact and rounding
    errors stay small. Integers are copied from that source. Floats are `at_least` this wide.
    """
    base_label, load = sources[base]
    first = load()
    wide = {k: np.promote_types(_native(v), at_least) for k, v in first.items() if _is_inexact(v)}
    sums = [
        {name: np.zeros(first[name].shape, dtype) for name, dtype in wide.items()} for _ in shares
    ]
    sole = [int(row.argmax()) if np.count_nonzero(row) == 1 else None for row in shares]

    def add(index: int, label: str, arrays: Arrays) -> None:
        if problems := differences(arrays, first, (label, base_label)):
            raise CheckpointError(
                f"These are not weights of one model.{problems}\nRemove the odd one."
            )
        for name, dtype in wide.items():
            value, origin = np.asarray(arrays[name], dtype), np.asarray(first[name], dtype)
            with np.errstate(invalid="ignore"):
                gap = np.where(value == origin, 0, value - origin)
            for total, share, only in zip(sums, shares[:, index].tolist(), sole, strict=True):
                if share:
                    total[name] += value if only == index else share * gap

    for index, (label, load) in enumerate(sources):
        if shares[:, index].any():
            add(index, label, first if index == base else load())
    for total, only in zip(sums, sole, strict=True):
        for name, dtype in wide.items() if only is None else ():
            total[name] += np.asarray(first[name], dtype)
    return [{name: total.get(name, value) for name, value in first.items()} for total in sums]


def _is_inexact(array: Any) -> bool:
    return hasattr(array, "dtype") and dtypes.is_inexact(array.dtype)


def _native(array: Any) -> Any:
    return array.dtype if array.dtype.itemsize >= 4 else np.float32
