"""Pairs a port's outputs with PyTorch's, and measures how far they differ."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jax_ema._comparing import fingerprints

Outputs = list[tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Pair:
    """`position` is among PyTorch's outputs."""

    position: int
    error: float


def measure(expected: np.ndarray, actual: np.ndarray) -> float | None:
    """None if the shapes cannot be reconciled. Channels may be last, and a lone example bare."""
    actual = actual.astype(np.float32) if actual.dtype.kind == "V" else actual
    forms = [expected] + [np.moveaxis(expected, 1, -1) for _ in range(expected.ndim > 2)]
    fitting = [form for form in forms if np.squeeze(form).shape == np.squeeze(actual).shape]
    return min((fingerprints.measure_error(form, actual) for form in fitting), default=None)


def pair(expected: Outputs, actual: Outputs) -> list[Pair]:
    """By key, or by position if both have as many. Otherwise each takes its nearest, in order."""
    keys, found, start = [key for key, _ in expected], [], 0
    for number, (key, array) in enumerate(actual):
        places: Iterable[int] = range(start, len(expected))
        is_named = key in keys and not key.replace(".", "0").isdecimal()
        is_fixed = is_named or len(expected) == len(actual)
        if is_fixed:
            places = [keys.index(key) if is_named else number]
        errors = {at: measure(expected[at][1], np.asarray(array)) for at in places}
        fitting = [Pair(at, error) for at, error in errors.items() if error is not None]
        if is_fixed and not fitting:
            fitting = [Pair(at, math.inf) for at in places]
        if fitting:
            found.append(min(fitting, key=lambda pair: pair.error))
            start = start if is_fixed else found[-1].position + 1
    return found
