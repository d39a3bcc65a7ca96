"""Accounts for every tensor of a checkpoint, as a view of the decision."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import list_prefixes, parent, relative
from jax_ema._files.layouts.claims import Aside, PartRole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.result import Average, Decision

_MOST_LOOSE = 8  # More lone tensors than this in one dict are shown as one part.


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a checkpoint's tensors.

    Attributes:
        location: Where they are, as `at=` and `layout=` take it.
        role: "ema", "online", "weights" (a model, but of neither for sure), "optimizer" or "other".
        tensors: How many there are; 0 for a file or an object that was not read.
        bytes: Their size.
        reason: Why they have that role, in one sentence.
    """

    location: str
    role: PartRole
    tensors: int
    bytes: int
    reason: str


class _Account:
    """The parts so far, and the tensors that none of them has."""

    def __init__(self, whole: Index) -> None:
        self.whole = whole
        self.free = {k: v for k, v in whole.entries.items() if isinstance(v, Tensor | Unreadable)}
        self.parts: list[Part] = []
        self.locations: set[str] = set()

    def enter(self, candidate: Candidate, role: PartRole, reason: str, shown: str = "") -> None:
        if candidate.index.whole is self.whole:
            self.locations.add(candidate.full_location)
            taken = [self.free.pop(name) for name in candidate.full_names if name in self.free]
        else:
            taken = list(candidate.tensors.values())
        if taken:
            size = sum(tensor.nbytes for tensor in taken if isinstance(tensor, Tensor))
            location = shown or candidate.describe(self.whole)
            self.parts.append(Part(location, role, len(taken), size, reason))


def divide(decision: Decision) -> list[Part]:
    decision, whole = decision.without_layers(), decision.index.whole
    account = _Account(whole)
    for aside in _list_decided(decision):
        account.enter(aside.candidate, aside.role, aside.reason)
    for location in optimizer_states.locate(whole):
        account.enter(Candidate(whole, location), "optimizer", _describe_optimizer(whole, location))
    for location, names in _group_rest(whole, account.free, account.locations).items():
        if location in whole.groups:
            rest = Candidate.of_names(whole, location, (relative(name, location) for name in names))
            account.enter(rest, *_explain(rest, decision))
        else:
            shown = whole.show(location).removesuffix(".*")
            account.enter(Candidate(whole, location), "other", "It is a lone tensor.", shown)
    account.parts += _list_opaque(whole)
    unread = whole.contents.unread.items()
    return account.parts + [
        Part(name, "other", 0, 0, f"Not opened: {why}.") for name, why in unread
    ]


def _list_opaque(index: Index) -> list[Part]:
    """One part for the objects of each class under each key of the top."""
    groups = collections.defaultdict(list)
    for name, value in index.opaque.items():
        groups[name.partition(".")[0], value.kind].append(value)
    parts = []
    for (location, kind), found in groups.items():
        verdict = ", and may be weights" if any(one.may_be_weights for one in found) else ""
        reason = f"It has data of the class {kind}, which cannot be read{verdict}."
        parts.append(Part(location, "other", 0, sum(one.nbytes for one in found), reason))
    return parts


def _list_decided(decision: Decision) -> Iterator[Aside]:
    """The averages come first, since one may lie inside another's trained weights."""
    averages = decision.averages.values()
    for average in averages:
        reason = (
            average.claim.reason or f"The {average.claim.layout} layout keeps the average here."
        )
        if average.copies.is_exchanged or not average.copies.derive:
            yield Aside(average.copies.average, "ema", reason)
    for average in averages:
        yield from _list_companions(average)
    for idle in decision.idle.values():
        yield Aside(idle.copies.average, "other", "It is stored as an average, and never acted.")
    if decision.usual and not averages:
        for model in (decision.usual.weights, *decision.usual.rivals):
            yield Aside(model, decision.usual.role, decision.usual.reason)


def _list_companions(average: Average) -> Iterator[Aside]:
    copies, layout = average.copies, average.claim.layout
    if copies.trained and not (copies.derive and copies.is_exchanged):
        reason = f"The {layout} layout keeps the trained weights here."
        if not average.is_sure:
            reason = "It is the copy that the average follows."
        elif copies.derive:
            reason = "The average follows from these weights and the optimizer's state."
        elif average.claim.reason:
            reason = "It has the average's names and shapes, and is not named as another copy."
        yield Aside(copies.trained, "online", reason)
    if copies.buffers:
        reason = f"The {layout} layout keeps that copy's buffers here."
        yield Aside(copies.buffers, "online" if copies.is_exchanged else "ema", reason)
    yield from average.claim.asides


def _describe_optimizer(index: Index, location: str) -> str:
    with contextlib.suppress(CheckpointError):
        groups = optimizer_states.read(index, location).groups
        if kinds := dict.fromkeys(group.kind for group in groups if group.kind):
            return f"It is the state of {' and '.join(kinds)}."
    return "It is an optimizer's state."


def _group_rest(index: Index, names: Iterable[str], taken: set[str]) -> dict[str, list[str]]:
    """The remaining names, under the outermost locations that hold nothing taken."""
    above = {prefix for location in taken for prefix in list_prefixes(location)}
    groups = collections.defaultdict(list)
    for name in names:
        outside = (at for at in list_prefixes(name) if at not in above and not index.is_mid_key(at))
        groups[next(outside, name)].append(name)
    return _gather_loose(groups)


def _gather_loose(groups: dict[str, list[str]]) -> dict[str, list[str]]:
    crowds = collections.Counter(map(parent, groups))
    gathered: dict[str, list[str]] = collections.defaultdict(list)
    for location, names in groups.items():
        is_loose = names == [location] and crowds[parent(location)] > _MOST_LOOSE
        gathered[parent(location) if is_loose else location] += names
    return gathered


def _explain(rest: Candidate, decision: Decision) -> tuple[PartRole, str]:
    """The role of tensors about which nothing was decided."""
    if not rest.has_weights() or len(rest.tensors) < 2:
        return "other", "It is too little to be a model."
    if keywords.says_other(rest.location):
        return "other", "Its name says that it is neither the average nor the trained weights."
    for known in _list_decided(decision):
        theirs = known.candidate.bare
        is_copy = known.role in ("ema", "online") and theirs.keys() == rest.bare.keys()
        if is_copy and values.samples_agree(theirs, rest.bare):
            return known.role, f"A sample of its values is the same as in {known.candidate}."
    if rest.has_layers():
        return "weights", "It is another model, or another copy of this one."
    return "other", "It is not known what this is."
