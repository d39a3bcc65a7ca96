"""Weighted sums of sets of weights, and the facts that hold for such a sum."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._base.errors import ArgumentError, CheckpointError, differences, warn
from jax_ema._base.weights import adapter_sums, adapters, dtypes, notes, order
from jax_ema._base.weights.tensor_sums import weighted_sums
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights, as_weights

MAX_GAP = 0.05


def merge(
    sources: Sequence[Mapping[str, Any]],
    shares: Iterable[float] | None = None,
    *,
    max_gap: float = MAX_GAP,
) -> Weights:
    """The average of several sets of one model's weights, worked out as each tensor is read.

    The result has the last source's types, and its integer tensors.

    >>> import jax_ema, numpy as np
    >>> jax_ema.merge([{"w": np.array([1.0])}, {"w": np.array([5.0])}], [3, 1])["w"]
    array([2.])

    Args:
        sources: From `read`, or any state dicts.
        shares: A number for each, scaled to add up to 1. By default they are equal.
        max_gap: For LoRA adapters, whose factors are averaged: how far their product may be from
            the average of the sources' products, as a share of that.

    Returns:
        The merged weights, for `write`.

    Raises:
        CheckpointError: The sources differ in their names or shapes, or are adapters of different
            scales or with a gap above `max_gap`.
        ValueError: The shares do not fit the sources.
    """
    if not max_gap >= 0:
        raise ArgumentError(f"max_gap must not be negative, but it is {max_gap}.")
    sets, parts = _check(sources, shares)
    adapter_sums.require_one_scale(sets)
    adapter_sums.require_small_gap(sets, parts, max_gap)
    return _add_up(sets, parts)


def merge_for_base(
    sources: Sequence[Weights], shares: Iterable[float], *, max_gap: float
) -> Weights:
    """As `merge`, for a result that goes over a base. It is as if each adapter were folded in."""
    if not adapters.is_adapter(sources[-1]):
        return merge(sources, shares, max_gap=max_gap)
    sets, parts = _check(sources, shares)
    mean = _add_up(sets, parts)
    scaled = [
        dataclasses.replace(s, adapter=mean.adapter) if s.adapter is None else s for s in sets
    ]
    return adapter_sums.stack(mean, scaled, parts)


def _check(
    sources: Sequence[Mapping[str, Any]], shares: Iterable[float] | None
) -> tuple[list[Weights], np.ndarray]:
    parts = np.ones(len(sources)) if shares is None else np.array(list(shares), float)
    if len(parts) != len(sources) or not 0 < parts.sum() < np.inf:
        raise ArgumentError(f"shares must be {len(sources)} numbers that have a positive sum.")
    sets = list(map(as_weights, sources))
    require_one_model({f"source {number}": one for number, one in enumerate(sets, 1)})
    return sets, parts


def _add_up(sets: list[Weights], shares: np.ndarray) -> Weights:
    if {"ema", "online"} <= {one.role for one in sets}:
        warn("Some of these are averages, and some are trained weights. They are merged as given.")
    tensors = {name: _sum_lazily(name, sets, shares) for name in sets[-1]}
    return _add_shared_facts(_keep_ties(tensors, sets), sets)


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
    shared = notes.keep_shared([one._origin.notes for one in sets])
    return Weights(
        {name: tensors[name] for name in ordered},
        "ema",
        frameworks.pop() if len(frameworks) == 1 else None,
        ordered.ordered,
        listed.parameters,
        listed.buffers,
        adapter=next((one.adapter for one in reversed(sets) if one.adapter is not None), None),
        _origin=dataclasses.replace(sets[-1]._origin, rest={}, notes=shared),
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
