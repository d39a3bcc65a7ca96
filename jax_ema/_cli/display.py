"""Prints to the terminal. Whatever came from a file is shown as text."""

import collections
import contextlib
import dataclasses
import itertools
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_ema import Weights
from jax_ema._base.errors import describe, printable, printable_lines
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.reading.views.parts import Part
from jax_ema._files.storage import addresses

ROLES = {"ema": "the average", "online": "the trained weights", "weights": "the weights"}
_MOST_PARTS = 20
_MOST_NAMES = 40
_FRAMEWORKS = {"pytorch": "PyTorch", "jax": "Flax"}


def say(line: str = "") -> None:
    print(printable(line))


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable_lines(message)}", file=sys.stderr)


def columns(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def report(found: dict[str, Any]) -> None:
    """Shows what `inspect` found."""
    rows = [("path", found["path"]), ("layout", f"{found['layout']} ({found['container']})")]
    rows += list_copies(found)
    rows += titled("components", [f"{name}: {kind}" for name, kind in found["components"].items()])
    if found["step"] is not None:
        rows.append(("step", str(found["step"])))
    for optimizer in found["optimizers"]:
        rows += [("optimizer", _describe_group(group)) for group in optimizer["groups"]]
    rows += titled("parts", list(itertools.chain(*map(_describe_part, found["parts"]))))
    if found["preset"]:
        rows.append(("preset", found["preset"]))
    for warning in found["warnings"]:
        rows += titled("warning", warning.split("\n"))
    columns([*rows, ("next", found["next"])])
    _show_chain(found["chain"])


def list_copies(found: dict[str, Any]) -> list[tuple[str, str]]:
    return [row for copy in found["copies"] for row in titled(*_describe_copy(copy))]


def titled(text: str, lines: list[str]) -> list[tuple[str, str]]:
    """Rows that have the title before the first line."""
    return [("" if number else text, line) for number, line in enumerate(lines)]


def _describe_copy(copy: dict[str, Any]) -> tuple[str, list[str]]:
    title = {"ema": "average", "online": "trained", "unlabelled": "weights"}[copy["role"]]
    types = ", ".join(f"{count} {dtype}" for dtype, count in copy["dtypes"].items())
    amount = f"{copy['values']:,} values, {size(copy['bytes'])}"
    lines = [f"at {copy['at']}", f"{copy['tensors']} tensors ({types}), {amount}"]
    if copy["count"] is not None:
        lines.append(f"count {copy['count']}")
    if copy["wrappers"]:
        lines.append(f"wrappers removed: {', '.join(copy['wrappers'])}")
    if copy["settings"]:
        lines.append("settings: " + ", ".join(f"{k}={v}" for k, v in copy["settings"].items()))
    return title if copy["name"] in (None, "ema") else f"{title} {copy['name']}", lines


def _describe_group(group: dict[str, Any]) -> str:
    settings = ", ".join(f"{k}={v}" for k, v in group["settings"].items() if v is not False)
    title = f"{group['kind'] or 'of an unknown kind'} for {group['parameters']} tensors"
    return f"{title}: {settings}" if settings else title


def _describe_part(part: dict[str, Any]) -> tuple[str, str]:
    amount = f"{part['tensors']} tensors, {size(part['bytes'])}"
    return f"{part['location']}: {part['role']}, {amount}", f"  {part['reason']}"


def _show_chain(source: str | None) -> None:
    if source:
        for line in ("", "To go on in JAX, pass this to pytorch.resume:", *source.split("\n")):
            say(line)


def account(source: str, parts: Sequence[Part], taken: Sequence[Weights]) -> None:
    """Says which parts of a checkpoint some weights are, and which they leave behind."""
    roles = {part.location: part.role for part in reversed(parts)}
    locations = [weights._origin.location for weights in taken]
    titles = (
        ROLES.get(roles.get(at, ""), ROLES[w.role]) for at, w in zip(locations, taken, strict=True)
    )
    say(f"Took {' and '.join(titles)} from {addresses.show(source)}, at {' and '.join(locations)}.")
    for weights in taken:
        if weights._origin.borrowed:
            say(f"Of these, {weights._origin.borrowed} tensors are the trained weights' own.")
    left = (part for part in parts if not any(_is_taken(part, weights) for weights in taken))
    rest = [f"{part.location} ({part.role})" for part in left]
    if rest:
        say(f"Left behind: {'; '.join(rest[:_MOST_PARTS])}.")


def _is_taken(part: Part, weights: Weights) -> bool:
    """A whole state dict has any probable average in it, and that one's twin."""
    location = weights._origin.location
    is_inside = part.role in ("ema", "online") and part.location.startswith(location.rstrip("*"))
    return part.location == location or (weights.role == "weights" and is_inside)


def framework(name: str, is_converted: bool) -> None:
    if is_converted:
        say(f"Names and axes are now those of {_FRAMEWORKS[name]}.")
    else:
        say(f"Names and axes stay as they are ({_FRAMEWORKS[name]}'s); --model converts them.")


def written(weights: Weights, path: str, base: str | None, borrowed: Sequence[str] | None) -> None:
    """`borrowed` are the names of the weights that came from the base."""
    if not base:
        say(f"Wrote {len(weights)} tensors to {path}.")
        return
    say(f"Wrote {len(weights)} tensors to {path}, over {addresses.show(base)}.")
    names = borrowed or []
    say(f"{len(names)} of the weights came from the base{':' if names else '.'}")
    for line in _summarise(names):
        say(f"  {line}")


def _summarise(names: Sequence[str]) -> list[str]:
    """Lines that cover every name: as it is, or with those of other blocks, or by its start."""
    if len(names) <= _MOST_NAMES:
        return list(names)
    parts = [["*" if part.isdecimal() else part for part in name.split(".")] for name in names]
    for depth in range(max(map(len, parts)), 0, -1):
        counts = collections.Counter(
            ".".join(own if len(own) <= depth else [*own[:depth], "*"]) for own in parts
        )
        if len(counts) <= _MOST_NAMES:
            break
    return [f"{pattern}  ({count})" for pattern, count in counts.items()]


def command(*words: object) -> str:
    return shlex.join(addresses.show(str(word)) for word in ("jax-ema", *words))


def distances(left: Weights, right: Weights, apart: dict[str, tuple[float, float]]) -> None:
    """Shows what `diff` found."""
    rows, matched = [["tensor", "type", "largest difference", "relative difference"]], []
    for name, tensor in {**left.tensors, **right.tensors, **left.tensors}.items():
        if name not in left or name not in right:
            found = [f"only in {'A' if name in left else 'B'}", ""]
        elif tensor.shape != right.tensors[name].shape:
            found = [f"{describe(right.tensors[name])} in B", ""]
        else:
            found = [f"{value:.3g}" for value in apart[name]]
            matched.append(apart[name][0])
        rows.append([name, describe(tensor), *found])
    columns(rows)
    same, unmatched = matched.count(0), len(apart) - len(matched)
    say(f"{same} identical, {len(matched) - same} different, {unmatched} unmatched.")


@contextlib.contextmanager
def progress(title: str, *sets: Weights) -> Iterator[Sequence[Weights]]:
    """The same weights, which advance a bar as they are read if there is a terminal."""
    if not sys.stderr.isatty():
        yield sets
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=sum(weights.nbytes for weights in sets))
        yield [_watch(weights, lambda size: bar.advance(task, size)) for weights in sets]


def _watch(weights: Weights, advance: Callable[[int], object]) -> Weights:
    """The same weights, which tell `advance` the size of each tensor as it is read."""

    def report(tensor: Tensor) -> Tensor:
        def load() -> np.ndarray:
            advance(tensor.nbytes)
            return tensor.load()

        return dataclasses.replace(tensor, load=load, region=None, parts=None)

    return dataclasses.replace(weights, tensors={k: report(t) for k, t in weights.tensors.items()})
