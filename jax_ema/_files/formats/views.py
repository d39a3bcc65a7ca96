"""Tensors that are views of stored bytes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span, reading


class Storage(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> np.ndarray: ...

    def read_parts(self, start: int, size: int, step: int) -> Iterator[np.ndarray]:
        """The same bytes as `read` gives, `step` at a time."""

    def find_bytes(self, start: int, size: int) -> Span:
        """The part of the file that such a read needs."""


class View(NamedTuple):
    """`start` counts bytes. `strides` count elements, and are None for row-major order."""

    storage: Storage
    start: int
    dtype: np.dtype
    shape: Shape
    strides: Shape | None = None

    def tensor(self, identity: Any) -> Tensor:
        if self.strides is not None:
            return Tensor(self.dtype, self.shape, self.load, identity)
        return Tensor(self.dtype, self.shape, self.load, identity, self.stretch, None, self.parts)

    def find_bytes(self) -> Span:
        count = math.prod(self.shape) if self.strides is None else _extent(self.shape, self.strides)
        return self.storage.find_bytes(self.start, count * self.dtype.itemsize)

    def stretch(self, start: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        with reading(self.storage.path):
            data = self.storage.read(self.start + start * width, count * width) if count else b""
            return np.frombuffer(data, self.dtype) if count else np.empty(0, self.dtype)

    def parts(self, count: int) -> Iterator[np.ndarray]:
        width = self.dtype.itemsize
        size = math.prod(self.shape) * width
        with reading(self.storage.path):
            for data in self.storage.read_parts(self.start, size, count * width):
                yield np.frombuffer(data, self.dtype)

    def load(self) -> np.ndarray:
        if self.strides is None:
            with reading(self.storage.path):
                return self.stretch(0, math.prod(self.shape)).reshape(self.shape)
        data = self.stretch(0, _extent(self.shape, self.strides)).view(np.uint8)
        strides = [step * self.dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, self.dtype, data, strides=strides).copy()


def view(
    storage: Storage, dtype: np.dtype, shape: Shape, offset: int = 0, strides: Shape | None = None
) -> Tensor:
    """A checked view. The offset and the strides count elements."""
    limits.require(len(shape) <= 64, "a tensor has more than 64 axes")
    _require_sizes(offset, *shape, *(strides or ()))
    count, width = math.prod(shape), dtype.itemsize
    strides = None if not count or strides == row_major(shape) else strides
    extent = count if strides is None else _extent(shape, strides)
    if count and (offset + extent) * width > storage.size:
        raise limits.Malformed(f"a tensor of shape {list(shape)} reaches past its storage")
    if count > extent:
        limits.within(
            count * width, max(storage.size, limits.EXPANDED_BYTES), "bytes in one tensor"
        )
    found = View(storage, offset * width, dtype, shape, strides)
    return found.tensor(found)


def _require_sizes(*numbers: object) -> None:
    for number in numbers:
        if type(number) is not int or not 0 <= number < 2**63:
            raise limits.Malformed("a tensor is malformed")


def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def _extent(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
