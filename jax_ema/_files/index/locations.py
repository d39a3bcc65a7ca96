"""Locations: positions inside a checkpoint, written as dotted names. "" is the top."""

import itertools
import re
from collections.abc import Iterable, Iterator

_SEPARATING_SLASH = re.compile(r"(?<=[^./])/(?=.)", re.DOTALL)
_IDLE_DOT = re.compile(r"\A\.|(?<=\.)\.|\.\Z")  # One that separates no two parts.
PSEUDO_DOT = "\u2024"  # It stands for such a dot in the index, so that no part of a name is empty.


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent(location: str) -> str:
    return location.rpartition(".")[0]


def last(location: str) -> str:
    return location.rpartition(".")[2]


def relative(name: str, location: str) -> str:
    """A name within a location, from there."""
    return name[len(location) :].lstrip(".")


def list_prefixes(name: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return itertools.accumulate(name.split("."), join)


def is_within(name: str, location: str) -> bool:
    return not location or name == location or name.startswith(location + ".")


def is_within_any(name: str, locations: Iterable[str]) -> bool:
    return any(is_within(name, location) for location in locations)


def holds_any(location: str, names: Iterable[str]) -> bool:
    return any(is_within(name, location) for name in names)


def keep_outermost(locations: Iterable[str]) -> list[str]:
    """The locations that lie inside no other, each once."""
    every = dict.fromkeys(locations)
    if "" in every:
        return [""]
    return [at for at in every if every.keys().isdisjoint(list_prefixes(parent(at)))]


def without_empty_parts(key: str) -> str:
    return _IDLE_DOT.sub(PSEUDO_DOT, key)


def with_dots(name: str) -> str:
    """A stored name as the index has it. It keeps its length."""
    name = without_empty_parts(name)
    return without_empty_parts(_SEPARATING_SLASH.sub(".", name)) if "/" in name else name


def parse(text: str) -> str:
    """The location that `inspect` prints as `state_dict/model.*`."""
    return text.replace("/", ".").rstrip("*").strip(".")
