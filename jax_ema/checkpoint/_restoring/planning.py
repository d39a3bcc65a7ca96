"""Decides where each leaf of a restored tree comes from. It reads no weight."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ema._base.errors import CheckpointError, describe, listing
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import blend
from jax_ema._core import state as states
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import resizing, selecting
from jax_ema.checkpoint._restoring import chain_positions, owners, sources
from jax_ema.checkpoint._restoring.changes import Changes, Leaves
from jax_ema.checkpoint._restoring.sources import Sources
from jax_ema.checkpoint._restoring.stored import Stored


class Sides:
    """The leaves of `like` and of a checkpoint, under the same paths as far as they are the same.

    Attributes:
        wanted: The leaves of `like`.
        links: The paths of its averages' states.
        sources: For each stored leaf that is not ignored, its path in the checkpoint.
        held: The type and shape of each of those.
    """

    def __init__(self, stored: Stored, like: Any, wanted: Leaves, changes: Changes) -> None:
        self._like, self.wanted, self.links = like, wanted, list(states.find(like))
        held = _list_held(stored)
        self.sources = sources.list_all(stored, held, like, wanted, self.links, changes)
        self.optimizers = chain_positions.find_optimizers(like, [*wanted, *self.sources])
        if self.sources.keys() != wanted.keys():
            stops = set(self._like_owners.trees.values())
            self.sources = chain_positions.move(self.sources, wanted, self.optimizers, stops)
        self.held = {path: held[stored_at] for path, stored_at in self.sources.items()}

    @functools.cached_property
    def _like_owners(self) -> owners.Owners:
        return owners.find(self.wanted, self.optimizers, self._like)

    @functools.cached_property
    def owners(self) -> owners.Owners:
        """Of both sides, since a weight that was removed has a name too."""
        return owners.find(self.held, self.optimizers, self._like) | self._like_owners

    def select(self, argument: str, patterns: selecting.Patterns) -> set[Path]:
        """The weights that are named, with their moments and averages."""
        if not patterns:
            return set()
        named = selecting.select(argument, patterns, self.owners.spellings)
        found = set(named)
        for path, weights in self.owners.weights.items():
            if named.issuperset(weights):
                found.add(path)
            elif not named.isdisjoint(weights) and path not in named:
                raise CheckpointError(
                    f"{argument}= names only one of the weights that {paths.show(path)} may belong "
                    "to. Name them all, or restore each network by itself, with ignore= for the "
                    "others." + listing("the weights", map(paths.show, weights))
                )
        return found

    @functools.cached_property
    def misfits(self) -> set[Path]:
        """The leaves that only one side has, or that the two have in different shapes."""
        shared = self.wanted.keys() & self.held.keys()
        reshaped = {p for p in shared if _shape(self.wanted[p]) != _shape(self.held[p])}
        return (self.wanted.keys() ^ self.held.keys()) | reshaped

    def can_resize(self, path: Path) -> bool:
        """A factored moment can be resized only while its axis is the same one of its weight."""
        old, new = self.held.get(path), self.wanted.get(path)
        if not resizing.can_resize(old, new):
            return False
        weight = next(iter(self.owners.weights.get(path, ())), path)
        sizes = zip(_shape(self.held.get(weight)), _shape(self.wanted.get(weight)), strict=False)
        return set(zip(_shape(old), _shape(new), strict=True)) <= set(sizes)


def _shape(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(placement.describe_stored(leaf), "shape", ()))


def _list_held(stored: Stored) -> Leaves:
    """The checkpoint's leaves. `offload` is given as a bool, since either of its types fits."""
    flags = {(*at, "offload"): np.False_ for at in states.find(stored.tree)}
    return paths.named(stored.tree) | flags


@dataclasses.dataclass(frozen=True)
class RestorePlan:
    """What a restore does with each leaf.

    Attributes:
        sides: The leaves of `like` and of the checkpoint.
        read: The stored leaves that are kept, whole or in part.
        resized: Those of them that keep only what overlaps with `like`'s shape.
        own: The leaves that keep `like`'s values.
        lacking: The other leaves of our states that are not stored, with their states' paths.
        started: Those of them that start anew.
    """

    sides: Sides
    read: Sources
    resized: set[Path]
    own: set[Path]
    lacking: dict[Path, Path]
    started: dict[Path, Path]

    @functools.cached_property
    def needed(self) -> Leaves:
        """The leaves of `like` that the checkpoint must have."""
        return paths.without(self.sides.wanted, self.own | self.started.keys())

    @functools.cached_property
    def problems(self) -> str:
        """Lists what does not fit; empty if all does."""
        held = {path: self.sides.held[path] for path in self.read}
        wanted = {path: placement.describe_stored(leaf) for path, leaf in self.needed.items()}
        narrowed = (
            f"{paths.show(path)}: {describe(held[path])} in the checkpoint, {describe(x)} in like"
            for path, x in wanted.items()
            if path in held and not _holds(x, held[path])
        )
        same = {path: wanted[path] for path in self.resized}
        return paths.mismatch(wanted, held | same, ("like", "the checkpoint")) + listing(
            "types that would lose data", narrowed
        )


def make(sides: Sides, changes: Changes) -> RestorePlan:
    dropped = sides.select("fresh", changes.fresh)
    if dropped:
        dropped |= _list_idle_counters(sides, dropped)
    if not changes.optimizer:
        dropped |= chain_positions.list_moments(sides.wanted.keys(), sides.optimizers)
        dropped |= list_stored_moments(sides)
    read = paths.without(sides.sources, dropped)
    resized = set(filter(sides.can_resize, sides.select("resized", changes.resized) - dropped))
    absent = (path for path in sides.wanted if path not in read and path not in dropped)
    links = {path: paths.ancestor(path, sides.links) for path in absent}
    lacking = {path: at for path, at in links.items() if at is not None}
    started = lacking if changes.starts_averages else {}
    return RestorePlan(sides, read, resized, dropped & sides.wanted.keys(), lacking, started)


def _list_idle_counters(sides: Sides, fresh: set[Path]) -> set[Path]:
    """What only one side has of a state whose weights are all fresh, as for a new group of them."""
    found = set()
    for side in (sides.wanted, sides.held):
        is_all_fresh = _judge_holders(sides, side, fresh)
        unmatched = chain_positions.list_moments(side.keys(), sides.optimizers) & sides.misfits
        for counter in unmatched - sides.owners.trees.keys():
            holders = (counter[:n] for n in range(len(counter), 0, -1))
            nearest = next(filter(is_all_fresh.__contains__, holders), ())
            if is_all_fresh.get(nearest):
                found.add(counter)
    return found


def _judge_holders(sides: Sides, side: Leaves, fresh: set[Path]) -> dict[Path, bool]:
    """For each path above a moment, whether all the moments below it are fresh."""
    is_all_fresh: dict[Path, bool] = {}
    for path in side.keys() & sides.owners.trees.keys():
        if AVERAGES in path:
            continue
        for depth in range(len(sides.owners.trees[path])):
            holder = path[:depth]
            is_all_fresh[holder] = is_all_fresh.get(holder, True) and path in fresh
    return is_all_fresh


def list_stored_moments(sides: Sides) -> set[Path]:
    """By their paths in the checkpoint, where each link is still whole."""
    moments = chain_positions.list_moments(list(sides.sources.values()), sides.optimizers)
    return {path for path, stored_at in sides.sources.items() if stored_at in moments}


def _holds(like: Any, stored: Any) -> bool:
    """Whether the target's type can hold every value of the stored one."""
    if not placement.is_array(like) or isinstance(like, str):
        return True  # A Python number or a string is replaced by what was stored.
    if not placement.is_stored_array(stored):
        return not isinstance(stored, str) and (isinstance(stored, int) or blend.is_averaged(like))
    dtype = like.dtype if isinstance(like, np.ndarray | np.generic) else jnp.result_type(like.dtype)
    return blend.is_averaged(like) == blend.is_averaged(stored) and np.can_cast(stored.dtype, dtype)
