"""Weighted sums of sets of weights."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import ArgumentError, CheckpointError, differences, listing, warn
from jax_ema._weights import adapters, dtypes, order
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

    Returns:
        The merged weights, for `write`.

    Raises:
        CheckpointError: The sources differ in their names or shapes, or are adapters of different
            scales.
        ValueError: The shares do not fit the sources.
    """
    parts = np.ones(len(sources)) if shares is None else np.array(list(shares), float)
    if len(parts) != len(sources) or not 0 < parts.sum() < np.inf:
        raise ArgumentError(f"shares must be {len(sources)} numbers that have a positive sum.")
    sets = list(map(as_weights, sources))
    require_one_model({f"source {number}": one for number, one in enumerate(sets, 1)})
    _require_one_scale(sets)
    if {"ema", "online"} <= {one.role for one in sets}:
        warn("Some of these are averages, and some are trained weights. They are merged as given.")
    tensors = {name: _sum_lazily(name, sets, parts) for name in sets[-1]}
    return _add_shared_facts(_keep_ties(tensors, sets), sets)


def _require_one_scale(sets: list[Weights]) -> None:
    """An adapter's factors mean something only with its scale, and the result can have just one."""
    if not adapters.is_adapter(sets[-1]):
        return
    scales = {}
    for number, one in enumerate(sets, 1):
        with contextlib.suppress(CheckpointError):  # Its scale is not stored.
            layers = adapters.parse(one.tensors, one.adapter).layers
            scales[number] = {name: factors.scale for name, factors in layers.items()}
    first, *others = list(scales.values()) or [{}]
    for layer, scale in first.items():
        if any(other[layer] != scale for other in others):
            lines = (f"source {number}: {own[layer]:g}" for number, own in scales.items())
            raise CheckpointError(
                "These adapters have different scales, so their factors cannot be averaged. Fold "
                "each into the base with pytorch.merge_adapter (convert --base), and merge the "
                f"results.{listing(f'the scale of {layer}', lines)}"
            )


def _sum_lazily(name: str, sets: list[Weights], shares: np.ndarray) -> Tensor:
    terms = [one.tensors[name] for one in sets]
    if not dtypes.is_inexact(terms[-1].dtype):
        return terms[-1]
    load = functools.partial(_one_sum, name, terms, shares)
    return Tensor(terms[-1].dtype, terms[-1].shape, load, tuple(term.identity for term in terms))


def _keep_ties(tensors: dict[str, Tensor], sets: list[Weights]) -> dict[str, Tensor]:
    """A tie that one source knows of stays, if its names are equal in all of them."""
    for first, *twins in (group for one in sets for group in one.ties or ()):
        if all(one.tensors[first].equals(one.tensors[twin]) for one in sets for twin in twins):
            tensors |= dict.fromkeys(twins, tensors[first])
    return tensors


def _add_shared_facts(tensors: dict[str, Tensor], sets: list[Weights]) -> Weights:
    """The sources are one model, so what any of them knows holds for all."""
    ordered = max(reversed(sets), key=lambda one: order.rank_certainty(one.ordered))
    listed = max(
        reversed(sets), key=lambda one: (one.buffers is not None, one.parameters is not None)
    )
    frameworks = {one.framework for one in sets} - {None}
    return Weights(
        {name: tensors[name] for name in ordered},
        "ema",
        frameworks.pop() if len(frameworks) == 1 else None,
        ordered.ordered,
        listed.parameters,
        listed.buffers,
        adapter=next((one.adapter for one in reversed(sets) if one.adapter is not None), None),
        _origin=dataclasses.replace(sets[-1]._origin, rest={}),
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
    dtype, shape, size = terms[-1].dtype, terms[-1].shape, terms[-1].size
    is_complex = dtype.kind == "c"
    real = _WIDER[dtype.itemsize // 2 if is_complex else dtype.itemsize]
    shares = shares.astype(real) / shares.astype(real).sum(1, keepdims=True)
    totals = np.zeros((len(shares), size), np.result_type(real, 1j) if is_complex else real)
    for term, column in zip(terms, shares.T, strict=True):
        if column.any():
            _add_term(totals, term.load().reshape(-1), column)
    return [_narrow(name, total, dtype).reshape(shape) for total in totals]


def _list_chunks(size: int) -> list[slice]:
    return [slice(start, start + _CHUNK) for start in range(0, size, _CHUNK)]


def _add_term(totals: np.ndarray, values: np.ndarray, shares: np.ndarray) -> None:
    for chunk in _list_chunks(len(values)):
        _accumulate(totals[:, chunk], values[chunk], shares)


def _narrow(name: str, total: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = np.empty(len(total), dtype)
    for chunk in _list_chunks(len(total)):
        result[chunk] = cast(name, total[chunk], dtype)
    return result


def _accumulate(totals: np.ndarray, values: np.ndarray, shares: np.ndarray) -> None:
    wide, infinite = values.astype(totals.dtype), np.isinf(values)
    for total, share in zip(totals, shares, strict=True):
        if share:  # A mask's infinities keep their sign under a negative share.
            total += np.where(infinite, wide, share * wide) if infinite.any() else share * wide
