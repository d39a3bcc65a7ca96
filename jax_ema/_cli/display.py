"""Prints to the terminal. Whatever came from a file is shown as text."""

import contextlib
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jax_ema import Weights
from jax_ema._errors import describe, printable, printable_lines
from jax_ema.pytorch import Part

ROLES = {"ema": "the average", "online": "the trained weights", "weights": "the only weights"}
FRAMEWORKS = {"pytorch": "PyTorch", "jax": "Flax"}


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
        rows.append(("", f"{copy['tensors']} tensors ({types}), {amount}"))
        if copy["count"] is not None:
            rows.append(("", f"count {copy['count']}"))
        if copy["wrappers"]:
            rows.append(("", f"wrappers removed: {', '.join(copy['wrappers'])}"))
        if copy["settings"]:
            rows.append(
                ("", "settings: " + ", ".join(f"{k}={v}" for k, v in copy["settings"].items()))
            )
    for number, (name, kind) in enumerate(found["components"].items()):
        rows.append(("" if number else "components", f"{name}: {kind}"))
    if found["step"] is not None:
        rows.append(("step", str(found["step"])))
    for group in (group for optimizer in found["optimizers"] for group in optimizer["groups"]):
        settings = ", ".join(f"{k}={v}" for k, v in group["settings"].items() if v is not False)
        title = f"{group['kind'] or 'of an unknown kind'} for {group['parameters']} tensors"
        rows.append(("optimizer", f"{title}: {settings}" if settings else title))
    for number, part in enumerate(found["parts"]):
        amount = f"{part['tensors']} tensors, {size(part['bytes'])}"
        rows.append(("" if number else "parts", f"{part['location']}: {part['role']}, {amount}"))
        rows.append(("", f"  {part['reason']}"))
    if found["preset"]:
        rows.append(("preset", found["preset"]))
    for warning in found["warnings"]:
        rows += [("" if n else "warning", line) for n, line in enumerate(warning.split("\n"))]
    columns([*rows, ("next", found["next"])])
    if found["chain"]:
        for line in (
            "",
            "To go on in JAX, pass this to pytorch.resume:",
            *found["chain"].split("\n"),
        ):
            say(line)


def left_behind(parts: Sequence[Part], taken: list[str], has_more: bool) -> None:
    """`taken` has the role of each copy that was. Those come first among the parts."""
    rest, unseen = [], list(taken)
    for part in parts:
        unseen.remove(part.role) if part.role in unseen else rest.append(part)
    if has_more:
        say("Left behind: the other averages.")
        rest = [part for part in rest if part.role not in taken]
    if rest:
        say("Left behind: " + "; ".join(f"{p.location} ({p.role})" for p in rest[:20]) + ".")


def command(*words: object) -> str:
    return shlex.join(map(str, ("jax-ema", *words)))


def distances(left: Weights, right: Weights, apart: dict[str, tuple[float, float]]) -> None:
    """Shows what `diff` found."""
    rows = [["tensor", "type", "largest difference", "relative difference"]]
    for name, tensor in {**left.tensors, **right.tensors, **left.tensors}.items():
        if name in apart:
            found = [f"{value:.3g}" for value in apart[name]]
        elif name in left and name in right:
            found = [f"{describe(right.tensors[name])} in B", ""]
        else:
            found = [f"only in {'A' if name in left else 'B'}", ""]
        rows.append([name, describe(tensor), *found])
    columns(rows)
    same = sum(largest == 0 for largest, _ in apart.values())
    say(f"{same} identical, {len(apart) - same} different, {len(rows) - 1 - len(apart)} unmatched.")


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
        yield [weights.watch(lambda size: bar.advance(task, size)) for weights in sets]
