"""The patterns in rules.

A pattern is a dotted name, and matches whole segments. `{i}` stands for one segment or part of
one, and `*` for anything.
"""

import functools
import re
from collections.abc import Collection


def dotted(pattern: str) -> str:
    if not isinstance(pattern, str):
        raise TypeError(f"A pattern is a string, not {pattern!r}.")
    return pattern.replace("/", ".").strip(".")


def layer_name(pattern: str) -> str:
    return re.sub(r"(^|\.)(weight|kernel)$", "", dotted(pattern))


def placeholders(pattern: str) -> set[str]:
    return set(re.findall(r"\{(\w+)\}", pattern))


def without_numbers(name: str) -> str:
    """What the names of repeated blocks have in common."""
    return re.sub(r"(?<![^._])\d+(?![^.])", "{i}", name)


@functools.cache
def regex(pattern: str) -> re.Pattern[str]:
    """Matches up to the end of a segment. An index may also be spelled `_0` or `.layers.0`."""
    text, seen = "", set()
    for token in re.findall(r"\{\w+\}|.", pattern.lstrip("^")):
        if token[0] == "{" and len(token) > 1:
            text += f"(?P={token[1:-1]})" if token in seen else f"(?P<{token[1:-1]}>[^.]+?)"
            seen.add(token)
        elif token == ".":
            text += r"(?:\.layers[._](?=\d)|\.|_(?=\d))"
        else:
            text += ".*" if token == "*" else re.escape(token)
    return re.compile(text + r"(?=\.|$)")


def select(pattern: str, names: Collection[str], whole: bool = False) -> set[str]:
    """The names that match from their start or, if none does, from any segment."""
    for compiled in (regex(pattern), regex("*." + pattern))[: 1 if pattern[:1] == "^" else 2]:
        if found := set(filter(compiled.fullmatch if whole else compiled.match, names)):
            return found
    return set()
