"""The one description of a stored run. Every reader asks it, and none works these out again."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax_ema._base import chains
from jax_ema._base.errors import CheckpointError
from jax_ema._base.state_fields import AVERAGES
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.saved_run import networks, run_step
from jax_ema._files.saved_run.links import Piece, SavedLink


class Fault(NamedTuple):
    """Why an average is wrong, and the location at which it can be read all the same."""

    cause: str
    location: str


@dataclasses.dataclass(frozen=True)
class Scalars:
    """What the links' scalars say of an average.

    Attributes:
        count: Its calls.
        settings: Those of its last call, with the decay. A snapshot has none.
        new: Its links that have yet to be called.
        frozen: One that has met a decay above 1, or NaN.
        damage: Why all that is unknown. The average itself may still be whole.
    """

    count: int | None
    settings: dict[str, Any]
    new: frozenset[SavedLink]
    frozen: SavedLink | None
    damage: CheckpointError | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class SavedAverage:
    """An average that one link keeps, or that several over disjoint weights keep between them.

    Attributes:
        name: What the links call it.
        parts: The tensors in each link, the largest first.
        is_rivalled: Another link has an average of this name over weights of the same names.
    """

    name: str
    parts: dict[SavedLink, Candidate]
    is_rivalled: bool = False

    @property
    def link(self) -> SavedLink:
        """The one whose count and settings stand. Another may only average batch statistics."""
        return next(iter(self.parts))

    @functools.cached_property
    def whole(self) -> Candidate:
        first, *more = self.parts.values()
        return dataclasses.replace(first, more=tuple(more))

    @functools.cached_property
    def scalars(self) -> Scalars:
        name, first = self.name, self.link
        try:
            decay = {"last_decay": first.read_last_decay(name)} if first.settings else {}
            new = frozenset(link for link in self.parts if link.is_new(name))
            frozen = next((link for link in self.parts if link.is_frozen(name)), None)
            return Scalars(first.count, first.settings | decay, new, frozen)
        except CheckpointError as error:
            return Scalars(None, {}, frozenset(), None, damage=error)

    @functools.cached_property
    def fault(self) -> Fault | None:
        for link in self.parts:
            if link.is_misplaced:
                return Fault(chains.MISPLACED, link.location)
        if frozen := self.scalars.frozen:
            cause = f"The average {self.name!r} was given a decay above 1, or NaN, which froze it."
            return Fault(cause, self.parts[frozen].full_location)
        return None

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """Each part, with the network that it has averaged."""
        shared = networks.list_fitting(self.whole) if len(self.parts) > 1 else []
        return tuple(
            networks.pair(Piece(part, link in self.scalars.new), link, shared)
            for link, part in self.parts.items()
        )


class SavedRun:
    """What a checkpoint, or a part of one, holds of this package's states."""

    def __init__(self, index: Index) -> None:
        self.index = index

    @functools.cached_property
    def links(self) -> list[SavedLink]:
        """The states of `ema` and `averager`."""
        return [SavedLink(self.index, key) for key in self.index.holders(AVERAGES)]

    @property
    def step(self) -> int | None:
        return run_step.find_step(self.index.whole)

    def list_averages(self, among: Iterable[SavedLink] | None = None) -> list[SavedAverage]:
        """In the order of their names. With `among`, only those links count."""
        by_name: dict[str, dict[SavedLink, Candidate]] = collections.defaultdict(dict)
        for link in self.links if among is None else among:
            for name, part in link.list_averages().items():
                by_name[name][link] = part
        return [one for name in sorted(by_name) for one in _join_parts(name, by_name[name])]


def _join_parts(name: str, parts: dict[SavedLink, Candidate]) -> list[SavedAverage]:
    weights = [key for part in parts.values() for key in part.tensors]
    if len(set(weights)) < len(weights):
        return [SavedAverage(name, {link: part}, is_rivalled=True) for link, part in parts.items()]
    sizes = {link: sum(t.size for t in part.tensors.values()) for link, part in parts.items()}
    return [SavedAverage(name, {k: parts[k] for k in sorted(parts, key=lambda k: -sizes[k])})]
