"""Weighted sums of sets of weights."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences, warn
from jax_ema._weights import dtypes
from jax_ema._weights.tensors import Tensor, cast
from jax_ema._weights.weights import Weights, as_weights

_CHUNK = 2**16
_WIDER: dict[int, Any] = {1: np.float32, 2: np.float32, 4: np.float64, 8: np.longdouble}


def merge(sources: Sequence[Mapping[str, Any]], shares: Iterable[float] | None = None) -> Weights:
    """The average of several sets of one model's weights, worked out as each tensor is read.

    The result has the last source's types, and its integer tensors.

    >>> import jax_ema, numpy as np
    >>> jax_ema.merge([{"w": np.array([1.0])}, {"w": np.array([5.0])}], [3, 1])["w"]
    array([2.])

    Args:
        sources: From `read`, or any state dicts.
        shares: A number for each, scaled to add up to 1. By default they are equal.
    """
    parts = np.ones(len(sources)) if shares is None else np.array(list(shares), float)
    if len(parts) != len(sources) or not 0 < parts.sum() < np.inf:
        raise ValueError(f"shares must be {len(sources)} numbers that have a positive sum.")
    sets = list(map(as_weights, sources))
    require_one_model({f"source {number}": one for number, one in enumerate(sets, 1)})
    if len({one.role for one in sets}) > 1:
        warn("These are not all the same copy. --weights takes the same one from each.")
    last, tensors = sets[-1], {}
    for name, tensor in last.tensors.items():
        terms = [one.tensors[name] for one in sets]
        load = functools.partial(_one_sum, name, terms, parts)
        total = Tensor(tensor.dtype, tensor.shape, load, tuple(term.identity for term in terms))
        tensors[name] = total if dtypes.is_inexact(tensor.dtype) else tensor

    # The sources are one model, so what any of them knows holds for all.
    ordered = max(reversed(sets), key=lambda one: (False, None, True).index(one.ordered))
    listed = max(reversed(sets), key=lambda one: (one.buffers is not None, bool(one.parameters)))
    frameworks = {one.framework for one in sets} - {None}
    for first, *twins in (group for one in sets for group in one.ties or ()):
        if all(one.tensors[first].equals(one.tensors[twin]) for one in sets for twin in twins):
            tensors |= dict.fromkeys(twins, tensors[first])
    return Weights(
        {name: tensors[name] for name in ordered},
        "ema",
        frameworks.pop() if len(frameworks) == 1 else None,
        ordered.ordered,
        listed.parameters,
        listed.buffers,
        adapter=last.adapter,
        _folders=last._folders,
        _title=last._title,
        _nest=last._nest,
    )


def require_one_model(sets: Mapping[str, Weights]) -> None:
    *_, (last_label, last) = sets.items()
    for label, other in sets.items():
        if problems := differences(other.tensors, last.tensors, (label, last_label)):
            raise CheckpointError(
                f"These are not weights of one model.{problems}\nRemove the odd one."
            )


def _one_sum(name: str, terms: list[Tensor], shares: np.ndarray) -> np.ndarray:
    return weighted_sums(name, terms, shares[None])[0]


def weighted_sums(name: str, terms: list[Tensor], shares: np.ndarray) -> list[np.ndarray]:
    """One sum for each row of `shares`, in the last term's type. It holds one term at a time.

    The sums are twice as wide as the result, so a constant stays exact.
    """
    dtype, shape = terms[-1].dtype, terms[-1].shape
    real = _WIDER[dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize]
    shares = shares.astype(real) / shares.astype(real).sum(1, keepdims=True)
    totals = np.zeros(
        (len(shares), terms[-1].size), np.result_type(real, 1j if dtype.kind == "c" else 1)
    )
    chunks = [slice(start, start + _CHUNK) for start in range(0, totals.shape[1], _CHUNK)]
    for term, column in zip(terms, shares.T, strict=True):
        values = term.load().reshape(-1) if column.any() else None
        for chunk in chunks if values is not None else ():
            _accumulate(totals[:, chunk], values[chunk], column)  # type: ignore[index]
        del values
    results = [np.empty(totals.shape[1], dtype) for _ in totals]
    for (result, total), chunk in itertools.product(zip(results, totals, strict=True), chunks):
        result[chunk] = cast(name, total[chunk], dtype)
    return [result.reshape(shape) for result in results]


def _accumulate(totals: np.ndarray, values: np.ndarray, shares: np.ndarray) -> None:
    wide, infinite = values.astype(totals.dtype), np.isinf(values)
    for total, share in zip(totals, shares, strict=True):
        if share:  # A mask's infinities keep their sign under a negative share.
            total += np.where(infinite, wide, share * wide) if infinite.any() else share * wide
