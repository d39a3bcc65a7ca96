"""The names that `fresh=` and `resized=` take, and the names that would settle a mismatch."""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jax_ema._base.errors import CheckpointError, listing, nearest
from jax_ema._trees import covering, paths
from jax_ema._trees.paths import Path

Key = TypeVar("Key")
Patterns = tuple[str, ...]
Arguments = dict[str, Any]
_FEW = 8  # So many weights are named one by one, and more by wildcards where those fit.
_MOST_PATTERNS = 24  # A message must fit a screen.
_LINE = 500  # Characters. `CheckpointError` cuts a line that is much longer.
_PURPOSES = {
    "fresh": "keep like's values for changed weights",
    "resized": "keep stored values where the shapes overlap",
    "optimizer": "start all the moments anew",
}


class Spelling(NamedTuple):
    """How a leaf can be named.

    Attributes:
        root: The path of its model.
        names: What the model calls it, the usual name first. A leaf of no model has none.
        full: Its whole path, with dots.
    """

    root: Path
    names: tuple[str, ...]
    full: str

    @classmethod
    def of(cls, root: Path, full: str) -> "Spelling":
        """A weight also goes by its name within Linen's collection."""
        name = full[len(".".join(root)) :].lstrip(".")
        inner = re.search(rf"(?:^|\.)(?:{covering.WEIGHTS}|{covering.STATISTICS})\.(.+)", name)
        return cls(root, tuple(filter(None, (inner and inner[1], name))), full)


def parse(argument: str, value: str | Iterable[str]) -> Patterns:
    patterns = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument}= takes a name or a sequence of names, not {value!r}.")
    return patterns


def select(argument: str, patterns: Patterns, leaves: Mapping[Key, Spelling]) -> set[Key]:
    """The leaves that are named. A name that matches nothing is a slip, and raises."""
    found = {pattern: match(pattern, leaves) for pattern in patterns}
    if idle := [pattern for pattern, keys in found.items() if not keys]:
        raise _explain_idle(argument, idle, leaves.values())
    return set().union(*found.values())


def _explain_idle(argument: str, idle: list[str], leaves: Iterable[Spelling]) -> CheckpointError:
    known = {start: None for leaf in leaves for start in _list_starts(leaf.names[:1])}
    near = {pattern: nearest(pattern, None, known) for pattern in idle[:_FEW]}
    lines = (f"{p!r}  (nearest: {near[p]})" if near.get(p) else repr(p) for p in idle)
    return CheckpointError(
        f"{argument}= takes the model's own names, from its top, with dots between the levels."
        + listing("these match nothing", lines)
        + listing("the top level has", (name for name in known if "." not in name))
    )


def match(pattern: str, leaves: Mapping[Key, Spelling]) -> set[Key]:
    """By the model's own names. Failing those, the pattern may start with keys of the run."""
    return match_own(pattern, leaves) or {
        key for key, leaf in leaves.items() if _matches_from_root(paths.with_dots(pattern), leaf)
    }


def match_own(pattern: str, leaves: Mapping[Key, Spelling]) -> set[Key]:
    pattern = paths.with_dots(pattern)
    return {key for key, leaf in leaves.items() if _matches(pattern, leaf.names)}


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(
        f"{name}.".startswith(f"{pattern}.") or fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*")
        for name in map(paths.with_dots, names)
    )


def _matches_from_root(pattern: str, leaf: Spelling) -> bool:
    """Those keys must be spelled out, or `m*` would match all of `model`."""
    levels = paths.with_dots(leaf.full).split(".")
    for first in range(max(len(leaf.root), 1)):
        if f"{'.'.join(levels[first:])}.".startswith(f"{pattern}."):
            return True
        for start in _list_starts([".".join(leaf.root[first:])]):
            if pattern.startswith(f"{start}.") and _matches(pattern[len(start) + 1 :], leaf.names):
                return True
    return False


def _list_starts(names: Iterable[str]) -> Iterator[str]:
    for name in filter(None, names):
        yield from paths.list_starts(name)


def list_options(
    changed: Sequence[Key],
    reshaped: Collection[Key],
    allowed: Collection[Key],
    leaves: Mapping[Key, Spelling],
    before: Mapping[str, Patterns],
) -> list[Arguments]:
    """The arguments with which the changed weights start anew, and with which some are resized.

    Each includes the names that the caller passed `before`, so that it can be pasted over them. An
    option that would take too many names is left out.
    """
    options = [{"fresh": _suggest(changed, allowed, leaves)}]
    if reshaped:
        resized = [key for key in changed if key in reshaped]
        others = [key for key in changed if key not in reshaped]
        # `resized` leaves a weight that fits as it is, so at need it may name those too.
        names = _suggest(resized, allowed, leaves) or _suggest(resized, leaves.keys(), leaves)
        options.append({"fresh": _suggest(others, allowed, leaves), "resized": names})
    return [_add_to(before, option) for option in options if None not in option.values()]


def _add_to(before: Mapping[str, Patterns], option: Mapping[str, Patterns | None]) -> Arguments:
    return {argument: before[argument] + names for argument, names in option.items() if names}


def _suggest(
    wanted: Collection[Key], allowed: Collection[Key], leaves: Mapping[Key, Spelling]
) -> Patterns | None:
    """A few patterns that name all the wanted leaves and only allowed ones, if there are such."""
    find = functools.cache(lambda pattern: match(pattern, leaves))
    found, left, has_many = list[str](), dict.fromkeys(wanted), len(wanted) > _FEW
    while left and len(found) < _MOST_PATTERNS:
        first = next(iter(left))
        options = _list_patterns(leaves[first], has_many)
        fitting = [one for one in options if first in find(one) and find(one).issubset(allowed)]
        if not fitting:
            return None
        found.append(
            max(fitting, key=lambda p: len(find(p) & left.keys())) if has_many else fitting[0]
        )
        left = {key: None for key in left if key not in find(found[-1])}
    return None if left else tuple(found)


def _list_patterns(leaf: Spelling, has_many: bool) -> Iterator[str]:
    """The patterns that could name a leaf, widest first."""
    own = list(_list_starts(leaf.names[:1]))
    if has_many and own:
        levels = own[-1].split(".")
        ends = [".".join(("*", *levels[n:])) for n in range(len(levels) - 1, 0, -1)]
        numbered = [re.sub(r"(?<![^._])\d+(?![^.])", "*", start) for start in own]
        own += numbered + ends
    yield from own
    for start in _list_starts([".".join(leaf.root)]):
        yield start
        yield from (f"{start}.{pattern}" for pattern in own)
    yield leaf.full


def advise(options: Sequence[Arguments]) -> str:
    """The lines that offer each set of arguments, as they are typed."""
    if not options:
        return "\nTo keep like's own values for weights that have changed, name them with `fresh`."
    text = ""
    for arguments in filter(None, options):
        purposes = [purpose for key, purpose in _PURPOSES.items() if key in arguments]
        typed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        typed = typed if len(typed) < _LINE else typed.replace("', '", "',\n    '")
        text += f"\nTo {' and '.join(purposes)}, pass\n  {typed}"
    return text
