"""Writes the rules for the leaves in which the port has stacked one of PyTorch's lists."""

import collections
from collections.abc import Iterator

from jax_ema._trees.paths import Path
from jax_ema.pytorch._converting import patterns, rules
from jax_ema.pytorch._converting.torch_names import Namer
from jax_ema.pytorch._find_rules import printed_rules
from jax_ema.pytorch._find_rules.printed_rules import INDEX, Line
from jax_ema.pytorch._find_rules.targets import Target, write_rename


def write_stacks(targets: list[Target], given: Namer) -> list[Line]:
    """A stack that is no whole list of PyTorch's gets no rule."""
    groups = collections.defaultdict(list)
    for target in targets:
        stack = target.site.unit.stack
        if stack is not None and given.stack_axis(stack) is None:
            groups[stack].append(target)
    others = {".".join(t.places[0][:n]) for t in targets for n in range(len(t.places[0]) + 1)}
    others -= set(map(".".join, groups))
    found = {}
    for place, own in groups.items():
        is_common = any(place[0] in other.places[0][1:] for other in targets)
        for line in _write_stack(place, own, "^" if is_common else "", others):
            found[line.text] = line
    return list(found.values())


def _write_stack(place: Path, own: list[Target], anchor: str, others: set[str]) -> Iterator[Line]:
    if (start := _find_list(own)) is None:
        return
    first, flax = own[0], anchor + ".".join(place)
    # A stack that is a single layer or leaf needs the rest of its name here, and its packing.
    if len(place) < len(first.site.unit.layer) + first.site.is_bare or "." in first.tensor:
        (torch,), (flax,) = _generalise([".".join(start)], [flax], others)
        yield printed_rules.write(rules.stack, torch, flax, axis=first.site.unit.axis)
        return
    kept = len(first.places[0]) - len(place)
    names = [(*start, *name.split(".")[len(start) : -kept or None]) for name in first.names]
    parts = [anchor + ".".join(part[: -kept or None]) for part in first.places]
    torches, (flax, *parts) = _generalise(list(map(".".join, names)), [flax, *parts], others)
    yield printed_rules.write(rules.stack, torches[0], flax, axis=first.site.unit.axis)
    if first.choice.sizes and (packing := write_rename(torches, parts, first.choice)):
        yield packing


def _generalise(torch: list[str], flax: list[str], others: set[str]) -> tuple[list[str], list[str]]:
    """With a placeholder for the first number if both sides have it, as each block's experts do."""
    numbers = {tuple(INDEX.findall(name)[:1]) for name in (*torch, *flax)}
    theirs, ours = ([INDEX.sub("{j}", name, count=1) for name in side] for side in (torch, flax))
    is_safe = len(numbers) == 1 and not patterns.select(ours[0], others, whole=True)
    return (theirs, ours) if is_safe else (torch, flax)


def _find_list(own: list[Target]) -> tuple[str, ...] | None:
    """The start that all the names share, up to the segment that is each one's block."""
    names = [(name.split("."), str(t.site.block)) for t in own for name in t.names]
    for at in range(len(names[0][0])):
        if all(parts[: at + 1] == [*names[0][0][:at], block] for parts, block in names):
            return (*names[0][0][:at], "{i}")
    return None
