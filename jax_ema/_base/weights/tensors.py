"""A tensor whose shape and type are known, and whose data is read when asked for."""

import dataclasses
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, printable
from jax_ema._base.weights import dtypes

Shape = tuple[int, ...]
_STRETCH = 2**22  # Elements.


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """`identity` is equal for two names of one tensor, as with tied weights.

    `stretch(start, count)` reads only those elements in row-major order, and `region(slices)` only
    that block, where the source can. `parts(count)` reads all in turn, so many at a time, and
    verifies a checksum as `load` does.
    """

    dtype: np.dtype
    shape: Shape
    load: Callable[[], np.ndarray]
    identity: Hashable = dataclasses.field(default_factory=object)
    stretch: Callable[[int, int], np.ndarray] | None = None
    region: Callable[[tuple[slice, ...]], np.ndarray] | None = None
    parts: Callable[[int], Iterator[np.ndarray]] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def equals(self, other: "Tensor") -> bool:
        """Whether every value is the same. Where it can, it holds only a stretch of each."""
        if self.identity == other.identity:
            return True
        if self.shape != other.shape or self.stretch is None or other.stretch is None:
            return self.shape == other.shape and _are_equal(self.load(), other.load())
        for start in range(0, self.size, _STRETCH):
            count = min(_STRETCH, self.size - start)
            if not _are_equal(self.stretch(start, count), other.stretch(start, count)):
                return False
        return True

    def sample(self, count: int) -> np.ndarray:
        """At most `count` real values from the middle, since a first row is often padding."""
        count = min(count, self.size)
        return self.elements((self.size - count) // 2, count).real.astype(float)

    def elements(self, start: int, count: int) -> np.ndarray:
        if self.stretch is None:
            return self.load().reshape(-1)[start : start + count]
        return self.stretch(start, count)


Tensors = dict[str, Tensor]


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)  # The second is slower.


@dataclasses.dataclass(frozen=True, slots=True)
class Unreadable:
    """A tensor that has no plain array for a value. It is an error only where it is needed."""

    reason: str


@dataclasses.dataclass(frozen=True, slots=True)
class Opaque:
    """Bytes in a form that is not understood, from an object of the class or function `kind`."""

    kind: str
    nbytes: int
    may_be_weights: bool


def as_tensor(name: str, value: Any) -> Tensor:
    """A NumPy, JAX or PyTorch array as a lazy tensor."""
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
            flat = flat.as_strided(flat.shape, (1,))  # One element is contiguous at any stride.
            return flat.view(torch.uint8).numpy().view(dtype).reshape(shape)

        place = (value.data_ptr() or id(value), value.stride())
        return Tensor(dtype, shape, load, (place, dtype, shape))
    place = (value.ctypes.data, value.strides) if isinstance(value, np.ndarray) else (id(value), 0)
    return Tensor(dtype, shape, lambda: np.asarray(value, dtype), (place, dtype, shape))


def apply(function: Callable[[np.ndarray], Any], tensor: Tensor) -> Tensor:
    """The tensor after an elementwise function that keeps its type."""
    identity = (tensor.identity, function)
    return Tensor(tensor.dtype, tensor.shape, lambda: np.asarray(function(tensor.load())), identity)


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`astype`, which may round a float but refuses to lose a value in any other way."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = (array if dtype.kind == "c" else array.real).astype(dtype)
        if dtypes.is_inexact(dtype):
            finite = np.isfinite(result)
            kept = finite.all() or finite.sum() == np.isfinite(array).sum()
            kept = kept and (dtype.kind == "c" or array.dtype.kind != "c")
        else:
            kept = np.array_equal(result, array)
    if not kept:
        raise CheckpointError(
            f"{printable(name)} has {array.dtype} values that overflow or do not fit {dtype}. "
            "Use a wider type, such as bfloat16 or float32."
        )
    return result


def cast_lazily(name: str, tensor: Tensor, dtype: np.dtype) -> Tensor:
    identity = (tensor.identity, dtype)
    return Tensor(dtype, tensor.shape, lambda: cast(name, tensor.load(), dtype), identity)


def stream(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """Each tensor's bytes in row-major order. A plain read overlaps the caller's last write."""
    with ThreadPoolExecutor(1) as pool:
        ahead: Future[memoryview] | None = None
        for tensor in tensors:
            ready = [] if ahead is None else [ahead.result()]
            ahead = pool.submit(_raw, tensor) if tensor.stretch and tensor.nbytes > 2**20 else None
            while ready:
                yield ready.pop()
            if ahead is None:
                yield _raw(tensor)
        if ahead is not None:
            yield ahead.result()


def _raw(tensor: Tensor) -> memoryview:
    return np.ascontiguousarray(tensor.load()).reshape(-1).view(np.uint8).data


def fill_if_number(name: str, value: Tensor | float, shape: Shape) -> Tensor:
    """A tensor as it is, or one of this shape that has the number everywhere."""
    return value if isinstance(value, Tensor) else as_tensor(name, np.full(shape, value))
