"""Prints to the terminal. Whatever came from a file is shown as text."""

import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import printable, printable_lines
from jax_ema._weights.tensors import Tensor


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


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
    rows = [("path", found["path"]), ("family", f"{found['layout']} ({found['container']})")]
    titles = {"ema": "average", "online": "trained", "unlabelled": "weights"}
    for copy in found["copies"]:
        name = "" if copy["name"] in (None, "ema") else f" {copy['name']}"
        types = ", ".join(f"{count} {dtype}" for dtype, count in copy["dtypes"].items())
        amount = f"{copy['values']:,} values, {size(copy['bytes'])}"
        rows.append((titles[copy["role"]] + name, f"at {copy['at']}"))
        rows.append(
            (
                "",
                f"{copy['tensors']} tensors ({types}), {amount}",
            )
        )
        if copy["count"] is not None:
            rows.append(("", f"count {copy['count']}"))
        if copy["wrappers"]:
            rows.append(("", f"wrappers removed: {', '.join(copy['wrappers'])}"))
        if copy["settings"]:
            rows.append(
                ("", "settings: " + ", ".join(f"{k}={v}" for k, v in copy["settings"].items()))
            )
    if found["preset"]:
        rows.append(("preset", found["preset"]))
    for warning in found["warnings"]:
        rows += [("" if n else "warning", line) for n, line in enumerate(warning.split("\n"))]
    columns([*rows, ("next", found["next"])])


def command(*words: object) -> str:
    return shlex.join(map(str, ("jax-ema", *words)))


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and nothing elsewhere. Yields the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def watching(title: str, *state_dicts: dict[str, Tensor]) -> Iterator[list[dict[str, Tensor]]]:
    """The same tensors, which advance a bar as they are read."""
    total = sum(tensor.nbytes for tensors in state_dicts for tensor in tensors.values())
    with progress(title, total) as advance:

        def watched(tensor: Tensor) -> Tensor:
            def load() -> np.ndarray:
                advance(tensor.nbytes)
                return tensor.load()

            return dataclasses.replace(tensor, load=load)

        yield [{name: watched(t) for name, t in tensors.items()} for tensors in state_dicts]
