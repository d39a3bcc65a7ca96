"""Pairs a port's outputs with PyTorch's, and measures how far they differ."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jax_ema.pytorch._compare import fingerprints

Outputs = list[tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class OutputPair:
    """`position` is among PyTorch's outputs."""

    position: int
    error: float


def measure(expected: np.ndarray, actual: np.ndarray) -> float | None:
    """None if the shapes cannot be reconciled. Channels may be last, and a lone example bare."""
    actual = actual.astype(np.float32) if actual.dtype.kind == "V" else actual
    forms = [expected, np.moveaxis(expected, 1, -1)] if expected.ndim > 2 else [expected]
    fitting = [form for form in forms if np.squeeze(form).shape == np.squeeze(actual).shape]
    return min((fingerprints.measure_error(form, actual) for form in fitting), default=None)


def pair(expected: Outputs, actual: Outputs) -> list[OutputPair]:
    """By key, or by position if both have as many. Otherwise each takes its nearest, in order.

    One side may return more than the other, such as a cache or a pooled output. But a main output
    is never passed over while the other side has one left that could be it.
    """
    found = _pair_fitting(expected, actual)
    rivals = _list_rivals_for_main(expected, actual, found)
    forced = [OutputPair(at, _measure_flat(expected[at][1], actual[n][1])) for at, n in rivals]
    return [*found.values(), *sorted(forced, key=lambda one: one.error)[:1]]


def _list_rivals_for_main(
    expected: Outputs, actual: Outputs, found: dict[int, OutputPair]
) -> list[tuple[int, int]]:
    """PyTorch's position and the port's, for each way to pair a main output that is left over."""
    taken = {one.position for one in found.values()}
    theirs = [at for at in range(len(expected)) if at not in taken]
    ours = [at for at in range(len(actual)) if at not in found]
    if (main := find_main(expected)) in theirs and ours:
        return [(main, number) for number in ours]
    if (main := find_main(actual)) in ours:
        return [(at, main) for at in theirs if _resemble(expected[at][1], actual[main][1])]
    return []


def _pair_fitting(expected: Outputs, actual: Outputs) -> dict[int, OutputPair]:
    """The pairs, by the port's position."""
    keys, found, start = [key for key, _ in expected], {}, 0
    for number, (key, array) in enumerate(actual):
        if key in keys and not _is_position(key):
            found[number] = _pair_with(expected, keys.index(key), array)
        elif len(expected) == len(actual):
            if number == 0 or _resemble(expected[number][1], array):
                found[number] = _pair_with(expected, number, array)
        elif nearest := _find_nearest(expected, range(start, len(expected)), array):
            found[number] = nearest
            start = nearest.position + 1
    return found


def _is_position(key: str) -> bool:
    """Whether the key is only a place in nested tuples, such as `1.0`."""
    return key.replace(".", "0").isdecimal()


def _pair_with(expected: Outputs, position: int, array: np.ndarray) -> OutputPair:
    """Two outputs that belong together but differ in shape differ infinitely."""
    return _find_nearest(expected, [position], array) or OutputPair(position, math.inf)


def find_main(side: Outputs) -> int:
    """The first output that is no scalar, as a loss is."""
    return next((at for at, (_, array) in enumerate(side) if array.size > 1), 0)


def _resemble(a: np.ndarray, b: np.ndarray) -> bool:
    return a.size == b.size or a.ndim == b.ndim


def _measure_flat(expected: np.ndarray, actual: np.ndarray) -> float:
    """Under any shape that fits, or else in the order of the elements."""
    error = measure(expected, np.asarray(actual))
    if error is None and expected.size == actual.size:
        error = measure(expected.ravel(), np.ravel(actual))
    return math.inf if error is None else error


def _find_nearest(
    expected: Outputs, positions: Iterable[int], array: np.ndarray
) -> OutputPair | None:
    errors = {at: measure(expected[at][1], np.asarray(array)) for at in positions}
    fitting = [OutputPair(at, error) for at, error in errors.items() if error is not None]
    return min(fitting, key=lambda pair: pair.error, default=None)
