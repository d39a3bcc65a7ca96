"""Rules that print as the Python source that makes them."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jax_ema._layers import patterns
from jax_ema._layers.rules import Rule


@dataclasses.dataclass(frozen=True)
class Line:
    rule: Rule
    text: str


def write(function: Callable[..., Rule], *args: Any, **keywords: Any) -> Line:
    """Keywords that have their default values are left out."""
    defaults = function.__kwdefaults__ or {}
    given = {k: v for k, v in keywords.items() if k not in defaults or defaults[k] != v}
    texts = [*map(json.dumps, args), *(f"{k}={json.dumps(v)}" for k, v in given.items())]
    return Line(function(*args, **given), f"pytorch.{function.__name__}({', '.join(texts)}),")


class Rules(list[Rule]):
    """A list of rules that prints as source. `unreached` names the weights that no input met."""

    def __init__(self, lines: Sequence[Line], unreached: Sequence[str]) -> None:
        super().__init__(line.rule for line in lines)
        self.unreached, self._texts = list(unreached), {id(x.rule): x.text for x in lines}

    def __repr__(self) -> str:
        body = "".join(f"    {self._texts.get(id(rule)) or f'# {rule!r}'}\n" for rule in self)
        return f"from jax_ema import pytorch\n\nrules = [\n{body}]"


def generalise(name: str) -> str:
    """The name with a placeholder for each index."""
    letters = iter("ijklmnop")
    return re.sub(r"(?<![^._])\d+(?![^.])", lambda m: f"{{{next(letters, m[0])}}}", name)


def cover(
    names: Iterable[str], among: Collection[str], whole: bool, exact: bool = False
) -> list[str]:
    """Few patterns that select the names and no others. With `exact`, they start where names do."""
    wanted, found = dict.fromkeys(names), []
    rest = dict(wanted)
    while rest:
        name = next(iter(rest))
        options = {f"^{name}": {name}}
        for parts in (name.split("."), generalise(name).split(".")):
            for start, stop in itertools.combinations(range(len(parts) + 1), 2):
                pattern = ".".join(parts[start:stop])
                is_telling = not re.match(r"[{\d]|(weight|bias|kernel)$", pattern)
                if not start or (is_telling and not exact):
                    chosen = patterns.select(pattern, among, whole)
                    options |= (
                        {pattern: chosen} if name in chosen and chosen <= wanted.keys() else {}
                    )
        best = min(options, key=lambda p: (-len(options[p] & rest.keys()), len(p)))
        found.append(best)
        rest = {name: None for name in rest if name not in options[best]}
    return found
