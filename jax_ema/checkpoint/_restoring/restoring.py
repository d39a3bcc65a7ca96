"""Restores a whole tree by name, after checking every leaf."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._base.state_fields import AVERAGES, FRESH, RESIDUALS, SET_MARK, SETTINGS
from jax_ema._core import state as states
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import loading
from jax_ema.checkpoint._restoring import new_values, planning, refusals, targets
from jax_ema.checkpoint._restoring.changes import Adoption, Changes, Leaves
from jax_ema.checkpoint._restoring.sources import Sources
from jax_ema.checkpoint._restoring.stored import Stored

_NEW_STATE = {"count": 0, "every": 1, "start": 0, "debias": False, "offload": False}


def restore(stored: Stored, like: Any, changes: Changes) -> Any:
    if not stored.by_item and isinstance(like, Mapping) and set(like) <= stored.item_names:
        # `like` names the lone item, unless that item has such children of its own.
        stored.by_item = paths.named(like).keys().isdisjoint(paths.named(stored.tree))
    if not stored.by_item or not isinstance(like, Mapping):
        return _restore(stored, like, changes)
    others = {name: stored.read_other(name) for name in stored.other_items if name in like}
    trees = {name: tree for name, tree in like.items() if name not in others}
    return _restore(stored, trees, changes) | others


def _restore(stored: Stored, like: Any, changes: Changes) -> Any:
    # An Equinox model has its activation functions for leaves. They stay as they are.
    leaves = {path: leaf for path, leaf in paths.named(like).items() if not callable(leaf)}
    wanted = {path: placement.read_ref(leaf) for path, leaf in leaves.items()}
    sides = planning.Sides(stored, like, wanted, changes)
    plan = planning.make(sides, changes)
    refusals.check(stored, like, plan, changes)
    copies = new_values.list_copies(like, plan)
    if changes.init_ema_from is not None:
        restored = plan.needed.keys() | plan.own
        trained = paths.resolve(changes.init_ema_from, wanted)
        copies |= _list_starts(stored, plan.started, restored, trained)
        _warn_of_other_average(stored, plan.started, changes)

    wanted = targets.complete(wanted, like, sides.links)
    values = _adopt(changes.adoption, wanted, sides.links) if changes.adoption else {}
    values |= new_values.resize(stored, plan, wanted, copies)
    values |= _read(stored, paths.without(plan.read, plan.resized), wanted)
    values |= new_values.keep(plan, wanted, copies)
    for path, of in paths.without(copies, values).items():
        values[path] = placement.place_weight(values[of], wanted[path])
    values |= _start_new(paths.without(plan.started, values), wanted, values)
    for at in sides.links:
        _compare_settings(stored, at, wanted, values)
    return paths.replace(like, {p: placement.keep_ref(v, leaves[p]) for p, v in values.items()})


def _read(stored: Stored, sources: Sources, wanted: Leaves) -> Leaves:
    """Where a `partition` has split a link, several leaves come from one."""
    first = {stored_at: path for path, stored_at in sources.items()}
    loaded = stored.read({stored_at: wanted[path] for stored_at, path in first.items()})
    values = {
        path: loading.place(path, loaded.pop(at), wanted[path], is_ours=True)
        for at, path in first.items()
    }
    return values | {
        path: placement.place_like(values[first[stored_at]], wanted[path])
        for path, stored_at in paths.without(sources, values).items()
    }


def _adopt(adoption: Adoption, wanted: Leaves, ours: list[Path]) -> Leaves:
    """The leaves that make each average of each link the adopted one."""
    new: Leaves = {}
    for name in sorted({path[0] for at in ours for path in paths.below(wanted, (*at, "filled"))}):
        parts = {at: paths.below(wanted, (*at, AVERAGES, name)) for at in ours}
        whole = dict(collections.ChainMap(*parts.values()))
        if sum(map(len, parts.values())) > len(whole):
            raise CheckpointError(
                f"Several links in `like` average weights with the same names under {name!r}. "
                "Give each average a name of its own."
            )
        values = adoption.load(whole, name)
        for at, part in parts.items():
            new |= states.list_full_average(at, name, adoption.count, {p: values[p] for p in part})
    return {
        path: value if placement.is_array(value) else placement.place_like(value, wanted[path])
        for path, value in new.items()
        if path in wanted
    }


def _warn_of_other_average(stored: Stored, started: dict[Path, Path], changes: Changes) -> None:
    is_new_link = any(path[len(at) :] == ("count",) for path, at in started.items())
    if is_new_link and (location := changes.find_other_average()):
        warn(
            f"{stored.path} has an average at {location}, and init_ema_from= passes it over. To go "
            "on with that one and its count, use checkpoint.adopt."
        )


def _start_new(started: dict[Path, Path], wanted: Leaves, restored: Leaves) -> Leaves:
    """An average that joins a link in mid-run shares its count, so it is marked as set."""
    first = {path: _first_value(path[len(at) :], wanted[path]) for path, at in started.items()}
    for path, at in started.items():
        if path[len(at)] == "filled_residual" and (*at, "count") in restored:
            first[path] = SET_MARK
    return {path: placement.place_like(value, wanted[path]) for path, value in first.items()}


def _list_starts(
    stored: Stored, started: dict[Path, Path], restored: Collection[Path], trained: Path
) -> dict[Path, Path]:
    """For each leaf of an average that the checkpoint lacks, the trained weight to copy."""
    copies = {
        path: paths.trim((*trained, *path[len(at) + 2 :]))
        for path, at in started.items()
        if path[len(at)] == AVERAGES
    }
    lacking = sorted({paths.show(path) for path in copies.values() if path not in restored})
    if lacking:
        raise CheckpointError(
            f"init_ema_from={paths.show(trained)!r} does not lead to the trained weights in "
            f"{stored.path}. Pass their path in `like`, with dots or slashes between the levels."
            + listing("not found", lacking)
            + listing("the top level has", sorted({path[0] for path in restored if path}))
        )
    return copies


def _first_value(path: Path, like: Any) -> Any:
    field = path[0]
    if field == RESIDUALS:
        return np.zeros(like.shape, like.dtype)
    if field in (*SETTINGS, "offload") and not placement.is_abstract(like):
        return like
    return (FRESH | _NEW_STATE)[field]


def _compare_settings(stored: Stored, at: Path, wanted: Leaves, values: Leaves) -> None:
    changes = [
        f"{field}={was} in the checkpoint, {field}={now} now"
        for field in SETTINGS
        if not placement.is_abstract(wanted[*at, field])
        and (was := states.scalar(values[*at, field])) != (now := states.scalar(wanted[*at, field]))
    ]
    if changes:
        warn(
            f"The average in {stored.path} was kept under other settings: {'; '.join(changes)}. "
            "It goes on under the new ones."
        )
