"""Tensors that are stored in several pieces."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_ema._storage import limits
from jax_ema._weights.tensors import Shape, Tensor


class Run(NamedTuple):
    """`size` elements of a tensor in row-major order, from `start`."""

    tensor: Tensor
    start: int
    size: int


class Box(NamedTuple):
    """The block of a tensor that begins at `corner`."""

    corner: Shape
    shape: Shape
    open: Callable[[], Tensor]


def cut(runs: Sequence[Run], start: int, size: int) -> list[Run]:
    """A stretch of some runs that lie end to end."""
    found = []
    for run in runs:
        low, high = max(start, 0), min(start + size, run.size)
        found += [Run(run.tensor, run.start + low, high - low)] if low < high else []
        start -= run.size
    return found


def from_runs(name: str, dtype: np.dtype, shape: Shape, runs: Sequence[Run]) -> Tensor:
    whole = sum(run.size for run in runs) == math.prod(shape) and min(shape, default=0) >= 0
    limits.require(whole and all(run.tensor.dtype == dtype for run in runs), _gaps(name))

    def stretch(start: int, count: int) -> np.ndarray:
        array, at = np.empty(count, dtype), 0
        for run in cut(runs, start, count):
            array[at : at + run.size] = run.tensor.elements(run.start, run.size)
            at += run.size
        return array

    return Tensor(
        dtype, shape, lambda: stretch(0, math.prod(shape)).reshape(shape), stretch=stretch
    )


def from_boxes(name: str, dtype: np.dtype, shape: Shape, boxes: Sequence[Box]) -> Tensor:
    boxes = sorted({box.corner: box for box in boxes if math.prod(box.shape)}.values())
    sizes = [math.prod(box.shape) for box in boxes]
    inside = all(
        0 <= a <= m - n
        for box in boxes
        for a, n, m in zip(box.corner, box.shape, shape, strict=True)
    )
    limits.require(inside and sum(sizes) == math.prod(shape), _gaps(name))

    def load() -> np.ndarray:
        array = np.zeros(shape, dtype)
        for corner, size, piece in boxes:
            array[tuple(slice(a, a + n) for a, n in zip(corner, size, strict=True))] = (
                piece().load()
            )
        return array

    def stretch(start: int, count: int) -> np.ndarray:
        parts = [np.empty(0, dtype)]
        for box, size, end in zip(boxes, sizes, itertools.accumulate(sizes), strict=True):
            low, high = max(start - end + size, 0), min(start + count - end + size, size)
            parts += [box.open().elements(low, high - low)] if low < high else []
        return np.concatenate(parts)

    are_rows = all(box.shape[1:] == shape[1:] for box in boxes)
    return Tensor(dtype, shape, load, stretch=stretch if are_rows else None)


def _gaps(name: str) -> str:
    return f"the pieces of {name!r} do not add up to its shape, so a file may be missing"
