"""From a place in the Flax model to the name that PyTorch has for it."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping

from jax_ema._core.paths import Path
from jax_ema._layers import rules
from jax_ema._layers.rules import Rename


@dataclasses.dataclass(frozen=True)
class Name:
    text: str
    part: int | None = None  # Its place in a packed tensor.
    reach: int = 0  # How many of the place's segments lie up to the end of the last rule.


@dataclasses.dataclass(frozen=True)
class Namer:
    renames: list[Rename]
    prefix: str
    spellings: Mapping[Path, str]

    def name(self, place: Path, index: int | None = None, anywhere: bool = True) -> Name:
        """Applies the rules in one pass from the left, so none sees what another wrote."""
        out = [self.prefix, *(rule.torch for rule in self.renames if not rule.flax)]
        at, part, reach = 0, None, 0
        while at < len(place):
            rest = ".".join(place[at:])
            usable = (
                r for r in self.renames if r.flax and (at == 0 or (anywhere and r.flax[0] != "^"))
            )
            hits = [(m, r) for r in usable if (m := rules.regex(r.flax).match(rest))]
            if not hits:
                out.append(self.spellings.get(place[: at + 1], place[at]))
                at += 1
                continue
            match, rule = max(hits, key=lambda hit: hit[0].end())
            found = collections.defaultdict(lambda: str(index or 0), match.groupdict())
            out.append(re.sub(r"\{(\w+)\}", lambda m, found=found: found[m[1]], rule.torch))  # type: ignore[misc]
            end = match.end()
            while end > 0:
                end, at = end - len(place[at]) - 1, at + 1
            part, reach = part if rule.part is None else rule.part, at
        return Name(".".join(filter(None, out)), part, reach)

    def stack_axis(self, place: Path) -> int | None:
        """The axis on which the block at exactly this place is stacked."""
        stacks = (rule for rule in self.renames if rule.axis is not None)
        name = [".".join(place)]
        return next((r.axis for r in stacks if rules.select(r.flax, name, whole=True)), None)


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
                if len(found := index.get(loosen(candidate.text), [])) == 1:
                    return dataclasses.replace(candidate, text=found[0])
        return None
