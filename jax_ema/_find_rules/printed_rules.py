"""Rules that print as the Python source that makes them."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jax_ema._convert import patterns
from jax_ema._convert.rules import Rule

INDEX = re.compile(r"(?<![^._])\d+(?![^.])")  # As in `blocks.0` and `blocks_0`.


@dataclasses.dataclass(frozen=True)
class Line:
    rule: Rule
    text: str


def write(function: Callable[..., Rule], *args: Any, **keywords: Any) -> Line:
    return quote(function(*args, **keywords))


def quote(rule: Rule) -> Line:
    return Line(rule, _spell(rule))


def _spell(rule: Rule) -> str:
    if rule._source:
        return f"{rule._source},"
    where = getattr(rule, "pattern", None) or ".".join(getattr(rule, "path", ()))
    return f"# Keep your own rule for {where!r} here."


class Rules(list[Rule]):
    """A list of rules that prints as source.

    Attributes:
        unreached: The port's weights that no input met, and that no rule gives a value.
        unwritten: What the search found, and no rule says.
    """

    def __init__(
        self, lines: Sequence[Line], unreached: Sequence[str], unwritten: Sequence[str]
    ) -> None:
        super().__init__(line.rule for line in lines)
        self.unreached, self.unwritten = list(unreached), list(unwritten)
        self._texts = {id(line.rule): line.text for line in lines}

    def __repr__(self) -> str:
        body = "".join(f"    {self._texts.get(id(rule)) or _spell(rule)}\n" for rule in self)
        return f"from jax_ema import pytorch\n\nrules = [\n{body}]"


def generalise(name: str) -> str:
    """The name with a placeholder for each index."""
    letters = iter("ijklmnop")
    return INDEX.sub(lambda m: f"{{{next(letters, m[0])}}}", name)


def cover(
    names: Iterable[str], among: Collection[str], whole: bool, exact: bool = False
) -> list[str]:
    """Few patterns that select the names and no others. With `exact`, they start where names do."""
    wanted, found = dict.fromkeys(names), []
    rest = dict(wanted)
    while rest:
        name = next(iter(rest))
        options = {f"^{name}": {name}}
        for pattern in _list_patterns(name, exact):
            chosen = patterns.select(pattern, among, whole)
            if name in chosen and chosen <= wanted.keys():
                options[pattern] = chosen
        best = min(options, key=lambda p: (-len(options[p] & rest.keys()), len(p)))
        found.append(best)
        rest = {name: None for name in rest if name not in options[best]}
    return found


def _list_patterns(name: str, exact: bool) -> Iterator[str]:
    """Each stretch of the name's segments that says something, also with placeholders."""
    for parts in (name.split("."), generalise(name).split(".")):
        for start, stop in itertools.combinations(range(len(parts) + 1), 2):
            pattern = ".".join(parts[start:stop])
            is_telling = not re.match(r"[{\d]|(weight|bias|kernel)$", pattern)
            if not start or (is_telling and not exact):
                yield pattern
