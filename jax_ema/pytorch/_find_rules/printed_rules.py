"""Rules that print as the Python source that makes them."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jax_ema.pytorch._converting import patterns
from jax_ema.pytorch._converting.rules import Rule

INDEX = re.compile(r"(?<![^._])\d+(?![^.])")  # As in `blocks.0` and `blocks_0`.


@dataclasses.dataclass(frozen=True)
class Line:
    """An error shows `draft` in place of the text of a rule that only a match could justify."""

    rule: Rule
    text: str
    draft: str | None = None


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
        unpaired: The learned weights that the inputs reach, and that only one model has.
        unwritten: What the search found, and no rule says.
    """

    def __init__(
        self,
        lines: Sequence[Line],
        unreached: Sequence[str],
        unpaired: Sequence[str],
        unwritten: Sequence[str],
    ) -> None:
        super().__init__(line.rule for line in lines)
        self.unreached, self.unpaired = list(unreached), list(unpaired)
        self.unwritten = list(unwritten)
        self._lines = {id(line.rule): line for line in lines}

    def __repr__(self) -> str:
        return _show(line.text for line in self._list_lines())

    def show_draft(self) -> str:
        """The source for an error, where the rules are not proved."""
        return _show(line.draft or line.text for line in self._list_lines())

    def _list_lines(self) -> list[Line]:
        return [self._lines.get(id(rule)) or quote(rule) for rule in self]


def _show(texts: Iterable[str]) -> str:
    body = "".join(f"    {text}\n" for text in texts)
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
