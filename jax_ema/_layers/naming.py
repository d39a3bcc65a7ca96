"""From a place in the Flax model to the name that PyTorch has for it."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping

from jax_ema._core.paths import Path
from jax_ema._layers import patterns
from jax_ema._layers.rules import Packing, Rename


@dataclasses.dataclass(frozen=True)
class Name:
    """`reach` is how many of the place's segments lie up to the end of the last rule.

    `doubt` is a rule that is only a placeholder, and could as well have met an earlier segment.
    """

    text: str
    packing: Packing | None = None
    reach: int = 0
    rules: tuple[Rename, ...] = ()
    pieces: tuple[str, ...] = ()  # All of PyTorch's names, where Flax has fused several.
    doubt: Rename | None = None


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
        out = [[self.prefix], *([rule.torch] for rule in self.renames if not rule.flax)]
        whole = ".".join(place)
        renames = [r for r in self.renames if not r.under or patterns.regex(r.under).match(whole)]
        own = max(len(place) - tail - 1, 0) if anywhere else 0
        at, found, has_passed = 0, Name(""), False
        while at < len(place):
            rest = ".".join(place[at:])
            usable = (r for r in renames if _may_apply(r, at, anywhere, own))
            hits = [(m, r) for r in usable if (m := patterns.regex(r.flax).match(rest))]
            if not hits:
                out.append([self.spellings.get(place[: at + 1], place[at])])
                at, has_passed = at + 1, has_passed or not place[at].isdecimal()
                continue
            match, rule = max(hits, key=lambda hit: (hit[0].end(), len(hit[1].under)))
            values = collections.defaultdict(lambda: str(index or 0), match.groupdict())
            texts = (rule.packing and rule.packing.pieces) or [rule.torch]
            out.append([_fill(text, values) for text in texts])
            end = match.end()
            while end > 0:
                end, at = end - len(place[at]) - 1, at + 1
            doubt = rule if has_passed and _is_placeholder(rule.flax) else found.doubt
            found = Name("", rule.packing or found.packing, at, (*found.rules, rule), (), doubt)
        names = tuple(".".join(filter(None, choice)) for choice in itertools.product(*out))
        return dataclasses.replace(found, text=names[0], pieces=names if names[1:] else ())

    def stack_axis(self, place: Path) -> int | None:
        """The axis on which the block at exactly this place is stacked."""
        stacks = (rule for rule in self.renames if rule.axis is not None)
        name = [".".join(place)]
        return next((r.axis for r in stacks if patterns.select(r.flax, name, whole=True)), None)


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


class Index:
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
