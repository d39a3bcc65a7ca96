"""Weighted sums of tensors. They go a chunk at a time, so the wide values stay in the cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_ema._base.weights.tensors import Tensor, cast

_CHUNK = 2**16
_MOST_TERMS, _MOST_BYTES = 16, 2**26  # Of those that are read side by side.
_WIDER: dict[int, Any] = {1: np.float32, 2: np.float32, 4: np.float64, 8: np.longdouble}


def weighted_sums(name: str, terms: Sequence[Tensor], shares: np.ndarray) -> list[np.ndarray]:
    """One sum for each row of `shares`, in the last term's type.

    The sums are twice as wide as the result, so a constant stays exact.
    """
    dtype, shape, size = terms[-1].dtype, terms[-1].shape, terms[-1].size
    is_complex = dtype.kind == "c"
    real = _WIDER[dtype.itemsize // 2 if is_complex else dtype.itemsize]
    wide = np.result_type(real, 1j) if is_complex else np.dtype(real)
    shares = shares.astype(real) / shares.astype(real).sum(1, keepdims=True)
    *earlier, last = _group(terms, shares.any(0).nonzero()[0])

    def add_up(group: list[int]) -> Iterator[tuple[slice, np.ndarray]]:
        return _add_side_by_side([terms[at] for at in group], shares[:, group], wide)

    totals = np.zeros((len(shares), size if earlier else 0), wide)
    for group in earlier:
        for chunk, sums in add_up(group):
            totals[:, chunk] += sums
    results = [np.empty(size, dtype) for _ in shares]
    for chunk, sums in add_up(last):
        for result, row in zip(results, sums + totals[:, chunk] if earlier else sums, strict=True):
            result[chunk] = cast(name, row, dtype)
    return [result.reshape(shape) for result in results]


def _group(terms: Sequence[Tensor], positions: Sequence[int] | np.ndarray) -> list[list[int]]:
    """Divides the positions into groups whose terms can be held at once."""
    groups: list[list[int]] = []
    held = 0
    for at in positions:
        cost = 0 if terms[at].parts else terms[at].nbytes
        if not groups or len(groups[-1]) == _MOST_TERMS or held + cost > _MOST_BYTES:
            groups.append([])
            held = 0
        groups[-1].append(at)
        held += cost
    return groups


def _add_side_by_side(
    terms: Sequence[Tensor], shares: np.ndarray, wide: np.dtype
) -> Iterator[tuple[slice, np.ndarray]]:
    """Each chunk, with its sum for each row of `shares`."""
    size = terms[0].size
    buffer = np.empty((len(terms), min(size, _CHUNK)), wide)
    # Being strict, `zip` takes each reader to its end, where it verifies its checksum.
    for start, *parts in zip(range(0, size, _CHUNK), *map(_read_chunks, terms), strict=True):
        values = buffer[:, : len(parts[0])]
        for row, part in zip(values, parts, strict=True):
            row[:] = part
        with np.errstate(invalid="ignore"):
            sums = shares @ values
        is_finite = np.isfinite(sums).all()
        yield slice(start, start + _CHUNK), sums if is_finite else _add_non_finite(shares, values)


def _read_chunks(term: Tensor) -> Iterator[np.ndarray]:
    if term.parts and term.size > _CHUNK:
        return term.parts(_CHUNK)
    values = term.load().reshape(-1)
    return (values[start : start + _CHUNK] for start in range(0, term.size, _CHUNK))


def _add_non_finite(shares: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A mask's infinities keep their sign under a negative share, and a share of 0 adds nothing."""
    sums = np.zeros((len(shares), values.shape[1]), values.dtype)
    for row, column in zip(*shares.nonzero(), strict=True):
        term = values[column]
        sums[row] += np.where(np.isinf(term), term, shares[row, column] * term)
    return sums
