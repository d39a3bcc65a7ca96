"""Writes few, short rules under which every site has the name that the search gave it."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_ema.pytorch._converting import patterns, rules
from jax_ema.pytorch._converting.torch_names import Namer
from jax_ema.pytorch._find_rules import printed_rules, stack_rules
from jax_ema.pytorch._find_rules.packings import Choice
from jax_ema.pytorch._find_rules.printed_rules import Line
from jax_ema.pytorch._find_rules.sites import Site
from jax_ema.pytorch._find_rules.targets import Target, list_targets, write_rename


class _Cut(NamedTuple):
    """Where two names divide into a block and the rest.

    Attributes:
        lines: The block's rule, if it needs one.
        pattern: The block's Flax pattern.
        flax: The block's length on Flax's side.
        torch: Its length on PyTorch's.
    """

    lines: list[Line]
    pattern: str
    flax: int
    torch: int

    @classmethod
    def renaming(cls, flax: list[str], torch: list[str]) -> "_Cut":
        line = printed_rules.write(rules.rename, ".".join(torch), ".".join(flax))
        return cls([line], ".".join(flax), len(flax), len(torch))


def _list_cuts(target: Target) -> Iterator[_Cut]:
    place, name, stack = target.places[0], target.names[0].split("."), target.site.unit.stack
    if stack is not None:
        ends = (end for end, part in enumerate(name, 1) if part == str(target.site.block))
        yield from (_Cut([], ".".join(stack), len(stack), end) for end in ends)
        return
    yield _Cut([], "", 0, 0)
    ours, theirs = list(place[:-1]), name[:-1]
    yield from _list_numbered_cuts(ours, theirs)
    our_ends, their_ends = ({at for at, _ in _list_numbers(side)} for side in (ours, theirs))
    for n, m in itertools.product(our_ends, their_ends):
        yield _Cut.renaming(ours[: n + 1], theirs[: m + 1])


def _list_numbered_cuts(ours: list[str], theirs: list[str]) -> Iterator[_Cut]:
    """The cuts after up to three numbers that both sides have, with placeholders for those."""
    for count in range(1, 4):
        choices = (itertools.combinations(_list_numbers(side), count) for side in (ours, theirs))
        for flax, torch in itertools.product(*choices):
            if [text for _, text in flax] == [text for _, text in torch]:
                yield _Cut.renaming(_mark(ours, flax), _mark(theirs, torch))


def _list_numbers(parts: list[str]) -> list[tuple[int, str]]:
    return [(at, number) for at, part in enumerate(parts) for number in re.findall(r"\d+", part)]


def _mark(parts: list[str], numbers: Sequence[tuple[int, str]]) -> list[str]:
    """The segments up to the last of these numbers, with a placeholder for each."""
    parts = parts[: numbers[-1][0] + 1]
    for (at, text), letter in zip(numbers, "ijk", strict=False):
        parts[at] = re.sub(rf"(?<!\d){text}(?!\d)", f"{{{letter}}}", parts[at], count=1)
    return parts


def _list_proposals(target: Target) -> Iterator[tuple[list[Line], list[Line]]]:
    """A rule for the block, if there is one, and one for the rest of the name."""
    for cut in _list_cuts(target):
        yield cut.lines, []
        scopes = dict.fromkeys(("", cut.pattern, printed_rules.generalise(cut.pattern)))
        anchors = [] if cut.pattern else [("", "^")]
        for scope, anchor in (*((scope, "") for scope in scopes), *anchors):
            lines = (
                *_write_rests(target, cut, scope, anchor),
                *_write_layers(target, cut, scope, anchor),
            )
            yield from ((cut.lines, [line]) for line in lines)


def _write_rests(target: Target, cut: _Cut, scope: str, anchor: str) -> Iterator[Line]:
    """Rules for all that follows the block, and for that less each ending that both sides share."""
    places = [place[cut.flax :] for place in target.places]
    names = [tuple(name.split(".")[cut.torch :]) for name in target.names]
    while all(places):
        flax, torch = [anchor + ".".join(place) for place in places], list(map(".".join, names))
        if line := write_rename(torch, flax, target.choice, scope):
            yield line
        if len({side[-1:] for side in (*places, *names)}) > 1:
            return
        places, names = [place[:-1] for place in places], [name[:-1] for name in names]


def _write_layers(target: Target, cut: _Cut, scope: str, anchor: str) -> Iterator[Line]:
    """Rules for the layer alone, whose kind may know the rest."""
    layer = target.site.unit.layer[cut.flax :]
    if "." in target.tensor and layer:
        for end in (-1, -2, -3):
            torch = ".".join(target.names[0].split(".")[cut.torch : end])
            yield printed_rules.write(rules.rename, torch, anchor + ".".join(layer), under=scope)


def write_renames(made: Mapping[Site, Choice], given: Namer) -> tuple[list[Line], list[str]]:
    """The rules to add to the given ones, and what they leave unsaid.

    It takes, for each name that is still wrong, the rules that put most right and none wrong.
    """
    targets = list_targets(made, given.prefix)
    writer = _Writer(targets, given)
    for target in targets:
        if target not in writer.met:
            writer.add_rules_for(target)
    return writer.drop_needless(), [str(target) for target in targets if target not in writer.met]


class _Offer(NamedTuple):
    """New rules, and the targets that they put right. The lowest `cost` is the best."""

    cost: tuple[int, ...]
    lines: list[Line]
    gained: set[Target]


class _Writer:
    """`met` are the targets that have their names under the rules chosen so far."""

    def __init__(self, targets: list[Target], given: Namer) -> None:
        self._given, self._stacks = given, stack_rules.write_stacks(targets, given)
        self._chosen = list(self._stacks)
        self._texts = {t: [*map(".".join, t.places), t.site.place] for t in targets}
        self._find_touched = functools.cache(self._list_touched)
        self._count_members = functools.cache(self._count_layers)
        namer = self._make_namer(self._chosen)
        self.met = {target for target in targets if target.is_met(namer)}

    def add_rules_for(self, target: Target) -> None:
        offers = (self._weigh(target, block, rest) for block, rest in _list_proposals(target))
        best = min(filter(None, offers), key=lambda offer: offer.cost, default=None)
        if best is not None:
            self._chosen += best.lines
            self.met |= best.gained

    def drop_needless(self) -> list[Line]:
        """The chosen rules, less any that later ones have made needless."""
        chosen = self._chosen
        for line in reversed(chosen[len(self._stacks) :]):
            rest = [other for other in chosen if other is not line]
            if _are_met(self._find_touched(line) & self.met, self._make_namer(rest)):
                chosen = rest
        return chosen

    def _weigh(self, target: Target, block: list[Line], rest: list[Line]) -> _Offer | None:
        # A block's rule pays off with the layers that are still to come.
        reach = self._count_members(block[0]) if block else 1
        new = [line for line in block + rest if line not in self._chosen]
        if not reach or not new:
            return None
        namer = self._make_namer(self._chosen + new)
        if not target.is_met(namer):
            return None
        touched = frozenset[Target]().union(*map(self._find_touched, new))
        if not _are_met(touched & self.met, namer):
            return None
        gained = set(filter(lambda other: other.is_met(namer), touched - self.met)) | {target}
        promise = sum(map(self._count_suited, rest))
        cost = (-reach, -len(gained), -promise, sum(len(line.text) for line in new))
        return _Offer(cost, new, gained)

    def _count_suited(self, line: Line) -> int:
        """How many names a rule suits, also in the blocks that have no rule yet."""
        rule = rules.of_type([line.rule], rules.Rename)[0]
        return sum(
            f".{rule.torch}." in f".{target.names[0]}."
            for target in self._find_touched(line)
            if not rule.under or patterns.regex(rule.under).match(".".join(target.places[0]))
        )

    def _make_namer(self, lines: list[Line]) -> Namer:
        found = rules.of_type([line.rule for line in lines], rules.Rename)
        return Namer([*self._given.renames, *found], "", self._given.spellings)

    def _list_touched(self, line: Line) -> frozenset[Target]:
        searches = [patterns.regex(r.flax).search for r in rules.of_type([line.rule], rules.Rename)]
        return frozenset(
            t for t, own in self._texts.items() if any(any(map(s, own)) for s in searches)
        )

    def _count_layers(self, block: Line) -> int:
        """How many layers a block's rule starts rightly, or 0 if it starts any wrongly."""
        namer, layers = self._make_namer([block]), set()
        for target in self._find_touched(block):
            if reach := namer.name(target.places[0], anywhere=False).reach:
                if not target.names[0].startswith(namer.name(target.places[0][:reach]).text + "."):
                    return 0
                layers.add(target.places[0][:-1])
        return len(layers)


def _are_met(targets: Iterable[Target], namer: Namer) -> bool:
    return all(target.is_met(namer) for target in targets)
