"""A tensor whose shape and type are known, and whose data is read when asked for."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jax_ema._errors import CheckpointError, printable
from jax_ema._storage import limits
from jax_ema._storage.spans import reading
from jax_ema._weights import dtypes


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """`identity` is equal for two names of one tensor, as with tied weights."""

    dtype: np.dtype
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    identity: Hashable = dataclasses.field(default_factory=object)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, slots=True)
class Unreadable:
    """A tensor that has no plain array for a value. It is an error only where it is needed."""

    reason: str


class Storage(Protocol):
    """The bytes that tensors are views of."""

    @property
    def path(self) -> Path: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, size: int) -> np.ndarray: ...


class Weights(Mapping[str, np.ndarray]):
    """A state dict that reads a tensor each time it is asked for, and keeps none."""

    def __init__(self, tensors: Mapping[str, Tensor], ordered: bool = True) -> None:
        self.tensors = tensors
        self.ordered = ordered  # False if the names are not in the model's order.

    def __getitem__(self, name: str) -> np.ndarray:
        return self.tensors[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<state dict of {len(self)} tensors, read on demand>"


def view(
    storage: Callable[[], Storage],
    size: int,
    dtype: np.dtype,
    shape: tuple[int, ...],
    offset: int = 0,
    strides: tuple[int, ...] | None = None,
    identity: Hashable = None,
) -> Tensor:
    """A view of a storage of `size` bytes. The offset and strides count elements."""
    limits.require(len(shape) <= 64, "a tensor has more than 64 axes")
    numbers = (offset, *shape, *(strides or ()))
    limits.require(all(type(n) is int and 0 <= n < 2**63 for n in numbers), "a tensor is malformed")
    steps = contiguous(shape) if strides is None else strides
    count = math.prod(shape)
    extent = count and 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    if count and (offset + extent) * dtype.itemsize > size:
        raise limits.Malformed(f"a tensor of shape {list(shape)} reaches past its storage")
    limits.within(count * dtype.itemsize, max(size, limits.EXPANDED_BYTES), "bytes in one tensor")
    load = functools.partial(_load, storage, dtype, shape, offset, steps, extent)
    return Tensor(dtype, shape, load, (identity or object(), dtype, shape, offset, steps))


def contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _load(
    storage: Callable[[], Storage],
    dtype: np.dtype,
    shape: tuple[int, ...],
    offset: int,
    strides: tuple[int, ...],
    extent: int,
) -> np.ndarray:
    width, source = dtype.itemsize, storage()
    with reading(source.path):
        if not extent:
            return np.empty(shape, dtype)
        data = source.read(offset * width, extent * width)
        array: np.ndarray = np.ndarray(shape, dtype, data, strides=[s * width for s in strides])
        return array if array.flags.c_contiguous else array.copy()


def mapped(tensor: Tensor, function: Callable[[np.ndarray], Any], dtype: Any = None) -> Tensor:
    """The tensor after an elementwise function."""
    return Tensor(
        tensor.dtype if dtype is None else dtype,
        tensor.shape,
        lambda: np.asarray(function(tensor.load())),
        (tensor.identity, function),
    )


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`astype`, which may round a float but refuses to lose a value in any other way."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = (array if dtype.kind == "c" else array.real).astype(dtype)
        if dtypes.is_inexact(dtype):
            kept = np.isfinite(result).sum() == np.isfinite(array).sum()
            kept = kept and (dtype.kind == "c" or array.dtype.kind != "c")
        else:
            kept = np.array_equal(result, array)
    if not kept:
        raise CheckpointError(
            f"{printable(name)} has {array.dtype} values that overflow or do not fit {dtype}. "
            "Use a wider type, such as bfloat16 or float32."
        )
    return result


def lazily(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    """Any state dict as lazy tensors: from a file, or of NumPy, JAX or PyTorch arrays."""
    if isinstance(state_dict, Weights):
        return dict(state_dict.tensors)
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"Expected a state dict, not {type(state_dict).__name__}. Take one from a checkpoint "
            "with .ema(), .online() or .weights(), or from a Flax model with from_flax."
        )
    return {name: _lazy(name, value) for name, value in state_dict.items()}


def _lazy(name: str, value: Any) -> Tensor:
    if not isinstance(name, str) or not hasattr(value, "dtype"):
        raise TypeError(
            f"A state dict maps names to arrays, but {name!r} holds a {type(value).__name__}. "
            "from_flax makes a state dict from a Flax tree."
        )
    dtype = dtypes.BY_NAME.get(
        getattr(value.dtype, "name", str(value.dtype).removeprefix("torch."))
    )
    if dtype is None:
        raise TypeError(f"{name!r} has the type {value.dtype}, which PyTorch files cannot hold.")
    shape, torch = tuple(value.shape), sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):

        def load() -> np.ndarray:
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
            return flat.view(torch.uint8).numpy().view(dtype).reshape(shape)

        place = (value.data_ptr() or id(value), value.stride())
        return Tensor(dtype, shape, load, (place, dtype, shape))
    place = (value.ctypes.data, value.strides) if isinstance(value, np.ndarray) else (id(value), 0)
    return Tensor(dtype, shape, lambda: np.asarray(value, dtype), (place, dtype, shape))


def streamed(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """Each tensor's bytes in row-major order. The next is read while the caller writes this one."""
    with ThreadPoolExecutor(1) as pool:
        ahead: Future[memoryview] | None = None
        for tensor in tensors:
            ready = [] if ahead is None else [ahead.result()]
            ahead = pool.submit(_raw, tensor) if tensor.nbytes > 2**20 else None
            while ready:
                yield ready.pop()
            if ahead is None:
                yield _raw(tensor)
        if ahead is not None:
            yield ahead.result()


def _raw(tensor: Tensor) -> memoryview:
    return np.ascontiguousarray(tensor.load()).reshape(-1).view(np.uint8).data
