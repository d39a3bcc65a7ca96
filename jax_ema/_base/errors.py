"""The error and warning types, and the wording of lists of names."""

import difflib
import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMPARISONS = 20_000  # Bounds the search for near matches.
_MOST_LINES = 10  # Of one list. A message has up to three, and must fit a screen.
_MOST_CHARACTERS = 700  # Of one line, into which a file may put a name of any length.


class CheckpointError(ValueError):
    """A file is damaged, is ambiguous or does not fit. The message says what to do."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class FlagsNeeded(CheckpointError):
    """A run is sound, but does not store something. `flags` would say it, with placeholders."""

    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, message: str, *flags: str) -> "FlagsNeeded":
        error = cls(message)
        error.flags = flags
        return error


class ArgumentError(ValueError):
    """A wrong argument that the command line can pass on. It reports these as wrong usage."""


class EmaWarning(UserWarning):
    """The result is right, and may not be the one that you expected."""


def printable(text: object) -> str:
    """Spells out control characters, so that text from a file cannot steer a terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: object) -> str:
    """`printable`, for a message whose own line breaks must stay."""
    return "\n".join(_shorten(printable(line)) for line in str(text).split("\n"))


def _shorten(line: str) -> str:
    """The cause is at a line's start and the remedy at its end, so the middle goes."""
    half = _MOST_CHARACTERS // 2
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


def warn(message: str) -> None:
    """Issues an `EmaWarning` from the first caller outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable_lines(message), EmaWarning, stacklevel=level)


def describe(array: Any) -> str:
    """An array's type, as in `float32[3, 4]`."""
    if not hasattr(array, "shape"):
        return type(array).__name__
    return f"{array.dtype}{list(array.shape)}"


def listing(title: str, lines: Iterable[str]) -> str:
    """The start of a list, indented under a title; or nothing if the list is empty."""
    lines = list(lines)
    shown = [printable(line) for line in lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        shown[-1] = f"and {len(lines) - _MOST_LINES + 1:,} more"
    body = "".join(f"\n    {line}" for line in shown)
    return f"\n  {title}:{body}" if body else ""


def unpaired(title: str, these: Mapping[str, Any], others: Mapping[str, Any]) -> str:
    """Lists arrays that found no partner, each with the likeliest one among `others`."""

    def line(name: str, array: Any) -> str:
        near = nearest(name, array, others) if len(others) <= _COMPARISONS else None
        return f"{name} {describe(array)}" + (f"  (nearest: {near})" if near else "")

    shown = [line(name, array) for name, array in itertools.islice(these.items(), _MOST_LINES)]
    return listing(title, [*shown, *itertools.islice(these, _MOST_LINES, None)])


def nearest(name: str, array: Any, others: Mapping[str, Any]) -> str | None:
    """The most similar name among arrays of the same shape, or a very similar one among all."""
    shape = getattr(array, "shape", None)
    alike = [key for key, other in others.items() if getattr(other, "shape", None) == shape]
    close = difflib.get_close_matches(name, alike or others, 1, 0.0 if alike else 0.8)
    return close[0] if close else None


def differences(left: Mapping[str, Any], right: Mapping[str, Any], sides: tuple[str, str]) -> str:
    """Lists the names and shapes in which two sets of arrays differ; empty if they agree."""
    only_left = {name: array for name, array in left.items() if name not in right}
    only_right = {name: array for name, array in right.items() if name not in left}
    reshaped = (
        f"{name}: {describe(array)} in {sides[0]}, {describe(right[name])} in {sides[1]}"
        for name, array in left.items()
        if name in right and _shape(array) != _shape(right[name])
    )
    return (
        unpaired(f"only in {sides[0]}", only_left, only_right)
        + unpaired(f"only in {sides[1]}", only_right, {})
        + listing("different shapes", reshaped)
    )


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ()))
