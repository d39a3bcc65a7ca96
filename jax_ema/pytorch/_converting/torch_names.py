"""From a place in the Flax model to the name that PyTorch has for it."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping

from jax_ema._trees.paths import Path
from jax_ema.pytorch._converting import patterns
from jax_ema.pytorch._converting.rules import Packing, Rename


@dataclasses.dataclass(frozen=True)
class Name:
    """`reach` is how many of the place's segments lie up to the end of the last rule.

    `ambiguous` is a rule that is only a placeholder, and could as well have met an earlier segment.
    """

    text: str
    packing: Packing | None = None
    reach: int = 0
    rules: tuple[Rename, ...] = ()
    pieces: tuple[str, ...] = ()  # All of PyTorch's names, where Flax has fused several.
    ambiguous: Rename | None = None


@dataclasses.dataclass(frozen=True)
class Namer:
    renames: list[Rename]
    prefix: str
    spellings: Mapping[Path, str]

    def name(
        self, place: Path, index: int | None = None, anywhere: bool = True, tail: int = 0
    ) -> Name:
        """Applies the rules in one pass from the left, so none sees what another wrote.

        The last `tail` segments name a tensor in its layer.
        """
        parts = [[self.prefix], *([rule.torch] for rule in self.renames if not rule.flax)]
        own = max(len(place) - tail - 1, 0) if anywhere else 0
        renames = self._list_rules_for(place)
        at, found, has_passed = 0, Name(""), False
        while at < len(place):
            usable = [rule for rule in renames if _may_apply(rule, at, anywhere, own)]
            if hit := _find_longest_match(usable, ".".join(place[at:])):
                match, rule = hit
                parts.append(_write_names(rule, match, index or 0))
                at += _count_segments(place[at:], match.end())
                found = _add_rule(found, rule, at, has_passed)
            else:
                parts.append([self.spellings.get(place[: at + 1], place[at])])
                has_passed |= not place[at].isdecimal()
                at += 1
        return _with_texts(found, parts)

    def _list_rules_for(self, place: Path) -> list[Rename]:
        whole = ".".join(place)
        return [r for r in self.renames if not r.under or patterns.regex(r.under).match(whole)]

    def stack_axis(self, place: Path) -> int | None:
        """The axis on which the block at exactly this place is stacked."""
        stacks = (rule for rule in self.renames if rule.axis is not None)
        name = [".".join(place)]
        return next((r.axis for r in stacks if patterns.select(r.flax, name, whole=True)), None)


def _find_longest_match(rules: list[Rename], text: str) -> tuple[re.Match[str], Rename] | None:
    """Of two that reach as far, the one with the narrower scope wins, and then one that packs."""
    hits = [(match, rule) for rule in rules if (match := patterns.regex(rule.flax).match(text))]
    return max(
        hits, key=lambda hit: (hit[0].end(), len(hit[1].under), bool(hit[1].packing)), default=None
    )


def _write_names(rule: Rename, match: re.Match[str], block: int) -> list[str]:
    """PyTorch's side of a rule. A placeholder that Flax's side lacks is a stack's block."""
    values = collections.defaultdict(lambda: str(block), match.groupdict())
    pieces = rule.packing.pieces if rule.packing else ()
    return [_fill(text, values) for text in pieces or [rule.torch]]


def _count_segments(segments: Path, length: int) -> int:
    """How many segments it takes to make up so many characters of a dotted name."""
    count = 0
    while length > 0:
        length -= len(segments[count]) + 1
        count += 1
    return count


def _add_rule(name: Name, rule: Rename, reach: int, has_passed: bool) -> Name:
    ambiguous = rule if has_passed and _is_placeholder(rule.flax) else name.ambiguous
    return Name("", rule.packing or name.packing, reach, (*name.rules, rule), (), ambiguous)


def _with_texts(name: Name, parts: list[list[str]]) -> Name:
    """`parts` has the choices for each stretch of the name: one, or one for each fused layer."""
    texts = tuple(".".join(filter(None, choice)) for choice in itertools.product(*parts))
    return dataclasses.replace(name, text=texts[0], pieces=texts if len(texts) > 1 else ())


def _may_apply(rule: Rename, at: int, anywhere: bool, own: int) -> bool:
    """A lone placeholder would match every segment, so it stands for the layer's own name."""
    if _is_placeholder(rule.flax):
        return at == own
    return bool(rule.flax) and (at == 0 or (anywhere and rule.flax[0] != "^"))


def _is_placeholder(pattern: str) -> bool:
    return pattern[:1] == "{" and pattern.find("}") == len(pattern) - 1


def _fill(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], text)


def _indexed(name: str) -> str:
    return re.sub(r"_(\d+)(?=\.|$)", r".\1", name)


def _unlisted(name: str) -> str:
    return re.sub(r"(?<![^.])layers\.(?=\d)", "", _indexed(name))


class NameLookup:
    """Looks a name up as it is, then with `blocks_0` as `blocks.0`, then with `layers.0` as `0`."""

    def __init__(self, names: Collection[str]) -> None:
        self._levels: list[tuple[Callable[[str], str], dict[str, list[str]]]] = []
        for loosen in (str, _indexed, _unlisted):
            index = collections.defaultdict(list)
            for name in names:
                index[loosen(name)].append(name)
            self._levels.append((loosen, index))

    def first(self, candidates: list[Name]) -> Name | None:
        for loosen, index in self._levels:
            for candidate in candidates:
                texts = candidate.pieces or [candidate.text]
                found = [index.get(loosen(text), []) for text in texts]
                if any(len(names) == 1 for names in found):
                    own = [(names or [text])[0] for names, text in zip(found, texts, strict=True)]
                    pieces = tuple(own) if candidate.pieces else ()
                    return dataclasses.replace(candidate, text=own[0], pieces=pieces)
        return None
