"""The leaves of a restored tree that are, in whole or in part, `like`'s own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.state_fields import AVERAGES, RESIDUALS
from jax_ema._core import state as states
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import resizing
from jax_ema.checkpoint._restoring.changes import Leaves
from jax_ema.checkpoint._restoring.planning import RestorePlan, Sides
from jax_ema.checkpoint._restoring.stored import Stored

Originals = Mapping[Path, Path]  # By each leaf that is a copy, its weight.
# The fields in which an Optax optimizer starts with a copy of the weights, as `schedule_free` does.
_START_FIELDS = frozenset({"z", "x0", "params0", "init_params", "init_particles", "cache"})


def list_copies(like: Any, plan: RestorePlan) -> dict[Path, Path]:
    """The leaves that take their weight's new value in place of `like`'s, each with that weight.

    Raises if any other leaf needs a value that `like` lacks.
    """
    sides = plan.sides
    needed = plan.own | {p for p in plan.resized if resizing.grows(sides.held[p], sides.wanted[p])}
    placeholders = _list_placeholders(like) if needed else set()
    copies = {p: sides.owners.weights[p][0] for p in needed if _is_copy(sides, p, placeholders)}
    rest = (path for path in needed - copies.keys() if not _is_residual(plan, path))
    resizing.require_values({paths.show(path): sides.wanted[path] for path in rest})
    return copies


def _is_copy(sides: Sides, path: Path, placeholders: set[Path]) -> bool:
    if len(sides.owners.weights.get(path, ())) != 1:
        return False
    tree = sides.owners.trees[path]
    if AVERAGES in tree:
        return tree in placeholders or placement.is_abstract(sides.wanted[path])
    return not _START_FIELDS.isdisjoint(tree[-1:])


def _list_placeholders(like: Any) -> set[Path]:
    """The averages that have yet to start. The weights may have been loaded since `init`."""
    return {
        (*at, AVERAGES, name)
        for at, fields in states.find(like).items()
        for name in fields.get(AVERAGES, ())
        if np.all(states.is_new(fields, name))
    }


def _is_residual(plan: RestorePlan, path: Path) -> bool:
    at = paths.ancestor(path, plan.sides.links)
    return at is not None and path[len(at)] == RESIDUALS


def keep(plan: RestorePlan, targets: Leaves, copies: Originals) -> Leaves:
    """The leaves that keep `like`'s values, in buffers of their own."""
    kept = plan.own - copies.keys()
    return {path: placement.place_like(_get_own(plan, path), targets[path]) for path in kept}


def _get_own(plan: RestorePlan, path: Path) -> Any:
    leaf = plan.sides.wanted[path]
    return np.zeros(leaf.shape, leaf.dtype) if placement.is_abstract(leaf) else leaf


def resize(stored: Stored, plan: RestorePlan, targets: Leaves, copies: Originals) -> Leaves:
    """The resized leaves."""
    tensors = stored.open_arrays({plan.read[path] for path in plan.resized}) if plan.resized else {}

    def describe(path: Path) -> resizing.Job:
        tensor, base = tensors[plan.read[path]], targets[path]
        assert tensor.region is not None
        if resizing.grows(tensor, base):
            own = _get_own(plan, copies.get(path, path))
            base = own if _is_placed_alike(own, base) else placement.place_weight(own, base)
        return resizing.Job(tensor.region, tensor.shape, base)

    resized = sorted(plan.resized)
    return dict(zip(resized, resizing.overlay(map(describe, resized)), strict=True))


def _is_placed_alike(leaf: Any, target: Any) -> bool:
    return type(leaf) is type(target) and placement.describe(leaf) == placement.describe(target)
