"""Tensors that are stored in several pieces."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.storage import limits


class FlatStretch(NamedTuple):
    """`size` elements of a tensor in row-major order, from `start`."""

    tensor: Tensor
    start: int
    size: int


class Box(NamedTuple):
    """The block of a tensor that begins at `corner`."""

    corner: Shape
    shape: Shape
    open: Callable[[], Tensor]

    @classmethod
    def holding(cls, corner: Shape, tensor: Tensor) -> "Box":
        return cls(corner, tensor.shape, lambda: tensor)

    def lies_within(self, shape: Shape) -> bool:
        return all(0 <= a <= m - n for a, n, m in zip(self.corner, self.shape, shape, strict=True))


def cut(stretches: Sequence[FlatStretch], start: int, size: int) -> list[FlatStretch]:
    """`size` elements from `start`, of stretches that lie end to end."""
    found = []
    for stretch in stretches:
        low, high = max(start, 0), min(start + size, stretch.size)
        if low < high:
            found.append(FlatStretch(stretch.tensor, stretch.start + low, high - low))
        start -= stretch.size
    return found


def from_stretches(
    name: str, dtype: np.dtype, shape: Shape, stretches: Sequence[FlatStretch]
) -> Tensor:
    size = sum(stretch.size for stretch in stretches)
    is_whole = size == math.prod(shape) and min(shape, default=0) >= 0
    has_one_type = all(stretch.tensor.dtype == dtype for stretch in stretches)
    limits.require(is_whole and has_one_type, _gaps(name))

    def read(start: int, count: int) -> np.ndarray:
        array, at = np.empty(count, dtype), 0
        for stretch in cut(stretches, start, count):
            array[at : at + stretch.size] = stretch.tensor.elements(stretch.start, stretch.size)
            at += stretch.size
        return array

    return Tensor(dtype, shape, lambda: read(0, math.prod(shape)).reshape(shape), stretch=read)


def from_boxes(name: str, dtype: np.dtype, shape: Shape, boxes: Sequence[Box]) -> Tensor:
    boxes = sorted({box.corner: box for box in boxes if math.prod(box.shape)}.values())
    size = sum(math.prod(box.shape) for box in boxes)
    limits.require(
        all(box.lies_within(shape) for box in boxes) and size == math.prod(shape), _gaps(name)
    )
    are_rows = all(box.shape[1:] == shape[1:] for box in boxes)
    stretch = functools.partial(_read_rows, boxes, dtype) if are_rows else None
    return Tensor(dtype, shape, functools.partial(_assemble, boxes, dtype, shape), stretch=stretch)


def _assemble(boxes: Sequence[Box], dtype: np.dtype, shape: Shape) -> np.ndarray:
    array = np.zeros(shape, dtype)
    for box in boxes:
        block = tuple(slice(a, a + n) for a, n in zip(box.corner, box.shape, strict=True))
        array[block] = box.open().load()
    return array


def _read_rows(boxes: Sequence[Box], dtype: np.dtype, start: int, count: int) -> np.ndarray:
    """A stretch of boxes that are whole rows, and so lie end to end."""
    parts = [np.empty(0, dtype)]
    for box in boxes:
        low, high = max(start, 0), min(start + count, math.prod(box.shape))
        if low < high:
            parts.append(box.open().elements(low, high - low))
        start -= math.prod(box.shape)
    return np.concatenate(parts)


def _gaps(name: str) -> str:
    return f"the pieces of {name!r} do not add up to its shape, so a file may be missing"
