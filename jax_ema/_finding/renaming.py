"""Writes few, short rules under which every site has the name that the search gave it."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._finding import lines
from jax_ema._finding.choices import Choice
from jax_ema._finding.lines import Line
from jax_ema._finding.sites import Site
from jax_ema._layers import patterns, rules, slots
from jax_ema._layers.kinds import Spelled
from jax_ema._layers.naming import Index, Namer
from jax_ema._layers.rules import Packing
from jax_ema._layers.units import several

_NO_NAMES = Index(())  # An export without `like` must get the names right too.


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One of a site's tensors. `places` has every part of a split, and `names` of a fusion."""

    site: Site
    choice: Choice
    tensor: str
    places: tuple[Path, ...]
    names: tuple[str, ...]

    def is_met(self, namer: Namer) -> bool:
        found = slots.name_tensor(self.site.unit, self.site.block, self.tensor, namer, _NO_NAMES)
        packing, choice = found.packing or Packing(), self.choice
        link = self.site.unit.link
        axis = link.packed_axis if isinstance(link, Spelled) else 0
        is_packed_alike = (packing.part, packing.heads) == (choice.part, choice.heads) and (
            not choice.sizes or not choice.axis or bool(packing.axis or axis)
        )
        return (found.pieces or (found.text,)) == self.names and is_packed_alike and not found.doubt


def _place(site: Site, tensor: str) -> Path:
    return (*site.unit.layer, *tensor.split("."))


def list_targets(made: Mapping[Site, Choice]) -> list[Target]:
    parts = collections.defaultdict(list)
    for site, choice in sorted(made.items(), key=lambda item: item[1].part or 0):
        if choice.part is not None:
            parts[choice.names].append(_place(site, several(site.unit.link.torch)[0]))
    found = []
    for site, choice in made.items():
        tensors = several(site.unit.link.torch)
        for number, tensor in enumerate(tensors if choice.names else ()):
            names = choice.names[number : number + 1] if tensors[1:] else choice.names
            places = parts[names] if choice.part is not None else [_place(site, tensor)]
            found.append(Target(site, choice, tensor, tuple(places), names))
    return found


def _write_stacks(targets: list[Target]) -> list[Line]:
    groups = collections.defaultdict(list)
    for target in targets:
        if target.site.unit.stack is not None:
            groups[target.site.unit.stack].append(target)
    found = []
    for place, own in groups.items():
        names = [(name.split("."), str(t.site.block)) for t in own for name in t.names]
        for end in range(1, len(names[0][0]) + 1):
            starts = {
                (*parts[: end - 1], "{i}") if parts[end - 1 : end] == [i] else None
                for parts, i in names
            }
            if len(starts) == 1 and (start := starts.pop()):
                break
        else:
            raise CheckpointError(
                f"The blocks of {'.'.join(place)} are not those of one PyTorch list, numbered "
                f"from 0: the first is {own[0].names[0]}. Stack a whole list, or none of it."
            )
        # A stack that is a single layer or leaf needs the rest of its name here.
        kept = len(own[0].places[0]) - len(place)
        is_single = len(place) >= len(own[0].site.unit.layer) + own[0].site.is_bare
        rest = (
            names[0][0][end : len(names[0][0]) - kept]
            if is_single and "." not in own[0].tensor
            else []
        )
        torch, flax = ".".join((*start, *rest)), ".".join(place)
        is_common = any(place[0] in other.places[0][1:] for other in targets)
        found.append(
            lines.write(rules.stack, torch, "^" * is_common + flax, axis=own[0].site.unit.axis)
        )
    return found


def _list_cuts(target: Target) -> Iterator[tuple[list[Line], str, int, int]]:
    """Where the two names might divide into a block and the rest.

    Each cut has the block's rule, its Flax pattern, and its length on either side.
    """
    place, name, stack = target.places[0], target.names[0].split("."), target.site.unit.stack
    if stack is not None:
        ends = (end for end, part in enumerate(name, 1) if part == str(target.site.block))
        yield from (([], ".".join(stack), len(stack), end) for end in ends)
        return
    yield [], "", 0, 0
    ours, theirs = list(place[:-1]), name[:-1]
    numbers = [
        [(n, m[0]) for n, part in enumerate(side) for m in re.finditer(r"\d+", part)]
        for side in (ours, theirs)
    ]
    for count in range(1, min(*map(len, numbers), 3) + 1):
        for pairs in itertools.product(*(itertools.combinations(side, count) for side in numbers)):
            if [text for _, text in pairs[0]] == [text for _, text in pairs[1]]:
                flax, torch = (
                    _mark(side, own) for side, own in zip((ours, theirs), pairs, strict=True)
                )
                yield (
                    [lines.write(rules.rename, ".".join(torch), ".".join(flax))],
                    ".".join(flax),
                    len(flax),
                    len(torch),
                )
    for n, m in itertools.product(*({n for n, _ in side} for side in numbers)):
        block = ".".join(ours[: n + 1])
        yield [lines.write(rules.rename, ".".join(theirs[: m + 1]), block)], block, n + 1, m + 1


def _mark(parts: list[str], numbers: Sequence[tuple[int, str]]) -> list[str]:
    """The segments up to the last of these numbers, with a placeholder for each."""
    parts = parts[: numbers[-1][0] + 1]
    for (at, text), letter in zip(numbers, "ijk", strict=False):
        parts[at] = re.sub(rf"(?<!\d){text}(?!\d)", f"{{{letter}}}", parts[at], count=1)
    return parts


def _list_proposals(target: Target) -> Iterator[tuple[list[Line], list[Line]]]:
    """A rule for the block, if there is one, and one for the rest of the name."""
    choice, layer = target.choice, target.site.unit.layer
    for block, pattern, ours, theirs in _list_cuts(target):
        places = [place[ours:] for place in target.places]
        names = [tuple(name.split(".")[theirs:]) for name in target.names]
        yield block, []
        rests = [(places, names)]
        while len({side[-1:] for side in (*places, *names)}) == 1 and min(map(len, places)) > 1:
            places, names = [p[:-1] for p in places], [n[:-1] for n in names]
            rests.append((places, names))
        for scope, anchor in [("", ""), (pattern, "") if pattern else ("", "^")]:
            for places, names in rests:
                flax, torch = [anchor + ".".join(p) for p in places], [".".join(n) for n in names]
                if all(places) and (line := _write_rest(torch, flax, choice, scope)):
                    yield block, [line]
            if "." in target.tensor and layer[ours:]:  # The layer's kind may know the rest.
                for cut in (-1, -2, -3):
                    torch_layer = ".".join(target.names[0].split(".")[theirs:cut])
                    yield (
                        block,
                        [
                            lines.write(
                                rules.rename,
                                torch_layer,
                                anchor + ".".join(layer[ours:]),
                                under=scope,
                            ),
                        ],
                    )


def _write_rest(torch: list[str], flax: list[str], choice: Choice, under: str) -> Line | None:
    if not choice.sizes:
        return lines.write(rules.rename, torch[0], flax[0], under=under)
    options = {"heads": choice.heads, "axis": -1 if choice.axis else None, "under": under}
    if choice.part is not None:
        return lines.write(rules.split, torch[0], flax, **options) if flax[1:] else None
    sizes = list(choice.sizes) if len(set(choice.sizes)) > 1 else None
    return lines.write(rules.fuse, torch, flax[0], sizes=sizes, **options)


def write_renames(targets: list[Target], spellings: Mapping[Path, str]) -> list[Line]:
    """Takes, for each name that is still wrong, the rules that put most right and none wrong."""

    def make_namer(chosen: list[Line]) -> Namer:
        return Namer(rules.of_type([line.rule for line in chosen], rules.Rename), "", spellings)

    texts = {
        t: [".".join(place) for place in (*t.places, t.site.place.split("."))] for t in targets
    }

    @functools.cache
    def find_touched(line: Line) -> frozenset[Target]:
        own = rules.of_type([line.rule], rules.Rename)
        found = [patterns.regex(rule.flax).search for rule in own]
        return frozenset(t for t in targets if any(f(text) for f in found for text in texts[t]))

    @functools.cache
    def count_members(block: Line) -> int:
        """How many layers a block's rule starts rightly, or 0 if it starts any wrongly."""
        namer, members = make_namer([block]), find_touched(block)
        starts = ((namer.name(t.places[0], anywhere=False), t) for t in members)
        own = [(namer.name(t.places[0][: n.reach]).text, t) for n, t in starts if n.reach]
        is_right = all(t.names[0].startswith(f"{start}.") for start, t in own)
        return len({t.places[0][:-1] for _, t in own}) * is_right

    chosen = _write_stacks(targets)
    stacks, namer = len(chosen), make_namer(chosen)
    met = {target for target in targets if target.is_met(namer)}
    for target in (target for target in targets if target not in met):
        scored = []
        for block, rest in _list_proposals(target):
            # A block's rule pays off with the layers that are still to come.
            if (reach := count_members(block[0]) if block else 1) == 0:
                continue
            proposal = block + rest
            new = [line for line in proposal if line not in chosen]
            if new and target.is_met(namer := make_namer(chosen + new)):
                touched = frozenset().union(*map(find_touched, new))
                if all(other.is_met(namer) for other in touched & met):
                    gained = {other for other in touched - met if other.is_met(namer)} | {target}
                    length = sum(len(line.text) for line in new)
                    scored.append(((-reach, -len(gained), length), new, gained))
        if not scored:
            raise CheckpointError(
                f"{target.site.place} takes {list(target.names)}, but no rule can say that beside "
                "the others. Give the Flax layer another name."
            )
        _, new, gained = min(scored, key=lambda item: item[0])
        chosen += new
        met |= gained
    for line in chosen[stacks:][::-1]:
        namer = make_namer(rest := [other for other in chosen if other is not line])
        chosen = rest if all(target.is_met(namer) for target in find_touched(line)) else chosen
    return chosen
