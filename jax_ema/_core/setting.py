"""Puts an average into a state: a tree of weights, or the average of another state."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jax_ema._base.state_fields import AVERAGES, FRESH, RESIDUALS, SETTINGS
from jax_ema._core import blend, decay, readers, taking
from jax_ema._core import state as states
from jax_ema._trees import covering, paths, placement, rounding
from jax_ema._trees.paths import Path

Tree = TypeVar("Tree")
Leaves = dict[Path, Any]


@decay.standard_promotion
def set_ema(state: Tree, tree: Any, *, count: int | None = None, name: str | None = None) -> Tree:
    """A copy of `state` in which the average is a tree of weights, or that of another state.

    A tree counts as a full average: debiasing ends, and any carried error is cleared. From another
    state, as when you change the optimizer, the average goes on as it was, with its count and its
    debiasing. All the averages of a state share its counter.

    Args:
        state: As in `ema_params`.
        tree: The new average, shaped like the weights; or any pytree that holds an average.
        count: The updates that it stands for. Schedules go on from there. A tree needs it.
        name: Which average, where there are several. By default another state gives them all.

    Returns:
        The new state, of the same type.

    Raises:
        ValueError: `state` has no such average, or the weights do not match it.
        TypeError: A tree came without `count`.
    """
    if count is not None and not isinstance(count, jax.core.Tracer):
        count = decay.whole("count", count, 0)
    old = paths.named(state)
    if states.find(tree):
        new = _take_state(state, tree, name)
        if count is not None:
            new |= {(*at, "count"): count for at in states.find(state) if (*at, "count") in new}
    elif count is None:
        raise TypeError(
            "Pass count=, the number of updates that these weights stand for. Or pass the state "
            "that holds their average, and its count comes with it."
        )
    else:
        new = _take_tree(state, tree, count, name)
    new = {paths.trim(path): value for path, value in new.items()}
    return paths.replace(state, {p: placement.place_weight(v, old[p]) for p, v in new.items()})


def _take_tree(state: Any, tree: Any, count: Any, name: str | None) -> Leaves:
    name, parts = states.choose(state, name)
    values = readers.pair_leaves(tree, parts.values(), "the new average")
    links, new = states.find(state), Leaves()
    for at, part in parts.items():
        new |= states.list_full_average(at, name, count, {p: values[p] for p in paths.named(part)})
        for path, leaf in _list_residuals(links[at], name).items():
            new[*at, RESIDUALS, name, *path] = np.zeros(leaf.shape, leaf.dtype)
    return new


def _list_residuals(fields: Mapping[str, Any], name: str) -> Leaves:
    return paths.named(fields.get(RESIDUALS, {}).get(name))


def _take_state(state: Any, source: Any, name: str | None) -> Leaves:
    ours, theirs = (states.names_in(states.find(tree)) for tree in (state, source))
    if name is not None or len(ours) < 2:
        ours = [states.choose(state, name)[0]]
    new: Leaves = {}
    for own in ours:
        if own not in theirs and len(ours) + len(theirs) > 2:
            raise ValueError(
                f"The other state has no average named {own!r}, only {theirs}. Pass name= with one "
                "that both have, or pass ema_params(other, name=...) and count=."
            )
        new |= _take_average(state, own, source, own if own in theirs else theirs[0])
    return new


def _take_average(state: Any, name: str, source: Any, their_name: str) -> Leaves:
    """Each state of ours takes its scalars from the one that gives it the most leaves."""
    parts, links = states.choose(state, name)[1], states.find(state)
    wanted, their_links = readers.leaves_of(parts.values()), states.find(source)
    outlines = {at: paths.named(own[AVERAGES].get(their_name)) for at, own in their_links.items()}
    among = [at for at, leaves in outlines.items() if not wanted.keys().isdisjoint(leaves)]
    donors = taking.choose(source, their_name, among or None)[1]

    values, carried = Leaves(), Leaves()
    for at, part in donors.items():
        values |= paths.named(
            taking.start_with_params(source, at, their_links[at], their_name, part)
        )
        carried |= _list_residuals(their_links[at], their_name)
    _require_fit(wanted, values, [covering.Outline.of(part) for part in parts.values()])

    new: Leaves = {}
    for at, part in parts.items():
        leaves, residuals = paths.named(part), _list_residuals(links[at], name)
        donor = max(donors, key=lambda other: len(outlines[other].keys() & leaves.keys()))
        new |= _take_scalars(at, name, their_links[donor], their_name)
        for path, leaf in leaves.items():
            average, lost = _store(values[path], carried.get(path), leaf.dtype, path in residuals)
            new[*at, AVERAGES, name, *path] = average
            if path in residuals:
                new[*at, RESIDUALS, name, *path] = lost
    return new


def _require_fit(wanted: Leaves, values: Leaves, parts: list[covering.Outline]) -> None:
    relevant = {
        path: value
        for path, value in values.items()
        if path in wanted or not any(part.leaves_out(".".join(path)) for part in parts)
    }
    if problems := paths.mismatch(wanted, relevant, ("the state", "the other state")):
        raise ValueError(
            f"The two states do not average the same weights.{problems}\nPass a tree of the new "
            "average, such as ema_params(other, params), and count=."
        )


def _take_scalars(at: Path, name: str, fields: Mapping[str, Any], their_name: str) -> Leaves:
    """The settings come too, since they are those of the average's last call."""
    shared = {(*at, field): fields[field] for field in ("count", *SETTINGS)}
    own = {(*at, field, name): fields[field][their_name] for field in FRESH}
    return {path: jax.tree.leaves(node)[0] for path, node in (shared | own).items()}


def _store(average: Any, carried: Any, storage: Any, is_compensated: bool) -> tuple[Any, Any]:
    """An average and its carried error, if any, as another state stores them."""
    if carried is None and not is_compensated:
        return average, None
    average = placement.to_device(placement.read_ref(average))
    dtype = rounding.working_dtype(average.dtype)
    exact = rounding.widen(average, dtype)
    error = 0 if carried is None else placement.to_device(placement.read_ref(carried)).astype(dtype)
    stored = average if average.dtype == storage else blend.copy(exact + error, storage)
    lost = (exact - rounding.widen(stored, dtype)) + error
    return stored, blend.keep_finite(lost)
