"""Accounts for every tensor of a checkpoint."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from jax_ema._errors import CheckpointError
from jax_ema._layouts import mirrors, optimizers, unnamed, values, words
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.tree import Tree, join, parent
from jax_ema._weights.tensors import Tensor, Unreadable

Role = Literal["ema", "online", "weights", "optimizer", "other"]
_UNSURE = "It is a model, and the file does not say whether an averaged or a trained one."
_MOST_LOOSE = 8


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a checkpoint's tensors.

    Attributes:
        location: Where they are, as `at=` and `layout=` take it.
        role: "ema", "online", "weights" (a model, but of neither for sure), "optimizer" or "other".
        tensors: How many there are; 0 for a file that was not opened.
        bytes: Their size.
        reason: Why they have that role, in one sentence.
    """

    location: str
    role: Role
    tensors: int
    bytes: int
    reason: str


def divide(tree: Tree, family: str, found: Iterable[Copies]) -> list[Part]:
    whole, found = tree.whole, list(found)
    free = {k: v for k, v in whole.entries.items() if isinstance(v, Tensor | Unreadable)}
    parts: list[Part] = []
    claimed: set[str] = set()

    def claim(location: str, role: Role, reason: str, taken: Iterable[object]) -> None:
        sizes = [getattr(value, "nbytes", 0) for value in taken if value is not None]
        parts.extend([Part(location, role, len(sizes), sum(sizes), reason)] if sizes else [])

    for place, role, reason in (row for copies in found for row in _roles(family, copies)):
        if place.tree.whole is whole:
            claimed.add(join(place.tree.base, place.location))
            claim(locate(place), role, reason, (free.pop(k, None) for k in place.full_names()))
        else:
            location = f"{place.tree.path.name}: {place}"
            claim(location, role, reason, place.tensors.values())
    for at in optimizers.locations(whole):
        claimed.add(at)
        taken = (free.pop(name, None) for name in Place(whole, at).full_names())
        claim(whole.show(at), "optimizer", _describe_optimizer(whole, at), taken)
    for at, names in _group(whole, free, claimed).items():
        place = Place(whole, at, keep=tuple(name[len(at) :].lstrip(".") for name in names))
        shown = whole.show(at) if at in whole.groups else whole.show(at).removesuffix(".*")
        role, reason = (
            _explain(place, found) if at in whole.groups else ("other", "It is a lone tensor.")
        )
        claim(shown, role, reason, (free[name] for name in names))
    unread = whole.contents.unread.items()
    return parts + [Part(name, "other", 0, 0, f"Not opened: {why}.") for name, why in unread]


def locate(place: Place) -> str:
    return place.tree.whole.show(join(place.tree.base, place.location))


def _roles(family: str, copies: Copies) -> Iterator[tuple[Place, Role, str]]:
    known = f"The {family} layout keeps %s here."
    partner = "It has the average's names and shapes, and is not named as another copy."
    if copies.tentative:
        partner = "It is the near copy that the average follows."
    rows: list[tuple[Place | None, Role, str]] = [
        (copies.ema, "ema", copies.reason or known % "the average"),
        (copies.online, "online", partner if copies.reason else known % "the trained weights"),
        (copies.weights, "weights", _UNSURE),
        (copies.spare, "online" if copies.exchanged else "ema", known % "that copy's buffers"),
        (copies.collected, "other", "It is the trained weights as of the last evaluation."),
        *((twin, "ema", "It is the same average, stored again.") for twin in copies.twins),
        *((rival, "weights", _UNSURE) for rival in copies.rivals),
    ]
    return ((place, role, reason) for place, role, reason in rows if place)


def _describe_optimizer(tree: Tree, at: str) -> str:
    with contextlib.suppress(CheckpointError):
        if kinds := {group.kind: None for group in optimizers.read(tree, at).groups if group.kind}:
            return f"It is the state of {' and '.join(kinds)}."
    return "It is an optimizer's state."


def _group(tree: Tree, names: Iterable[str], claimed: set[str]) -> dict[str, list[str]]:
    """The remaining names, under the outermost locations that hold nothing claimed."""
    above = {at for one in claimed for at in itertools.accumulate(one.split("."), join, initial="")}
    groups = collections.defaultdict(list)
    for name in names:
        prefixes = itertools.accumulate(name.split("."), join)
        outside = (at for at in prefixes if at not in above and not tree.is_split(at))
        groups[next(outside, name)].append(name)
    crowds = collections.Counter(map(parent, groups))
    joined: dict[str, list[str]] = collections.defaultdict(list)
    for at, own in groups.items():
        joined[parent(at) if own == [at] and crowds[parent(at)] > _MOST_LOOSE else at] += own
    return joined


def _explain(place: Place, found: list[Copies]) -> tuple[Role, str]:
    if not unnamed.is_model(place) or len(place.tensors) < 2:
        return "other", "It is too little to be a model."
    if words.is_other(place.location):
        return "other", "Its name says that it is neither the average nor the trained weights."
    for copies in found:
        for role, known in (("ema", copies.ema), ("online", copies.online)):
            is_twin = known and mirrors.bare(known).keys() == mirrors.bare(place).keys()
            if known and is_twin and values.are_same(mirrors.bare(known), mirrors.bare(place)):
                return role, f"It has the same values as {locate(known)}."  # type: ignore[return-value]
    if any(key.endswith(("weight", "kernel", ".w")) for key in place.tensors):
        return "weights", "It is another model, or another copy of this one."
    return "other", "It is not known what this is."
