"""Short summaries of activations that do not depend on the order of their elements."""

import functools
import math
from typing import Any

import numpy as np

_LARGEST = 1e15  # Masks hold infinities, or the least float.
_CHUNK = 2**18


def take(array: Any) -> np.ndarray:
    """The values at fixed ranks, and last their root mean square."""
    values = np.sort(np.asarray(array, np.float32), axis=None)
    np.clip(values, -_LARGEST, _LARGEST, out=values)
    return np.append(values[_ranks(values.size)], _measure_scale(values))


@functools.cache
def _ranks(size: int) -> np.ndarray:
    """The tails tell most: there, values lie too far apart for errors to cancel."""
    tail = np.geomspace(1, max(size // 16, 1), 16).astype(int) - 1
    return np.concatenate([tail, np.linspace(0, size - 1, 32).astype(int), size - 1 - tail])


def _measure_scale(values: np.ndarray) -> float:
    chunks = (values[at : at + _CHUNK] for at in range(0, values.size, _CHUNK))
    total = sum(np.square(c[np.abs(c) < _LARGEST], dtype=float).sum() for c in chunks)
    return math.sqrt(total / max(values.size, 1))


def distance(fingerprint: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From one fingerprint to one, or to each of several."""
    gaps = np.abs(others - fingerprint) / (np.abs(fingerprint) + fingerprint[-1] + 1e-30)
    return np.nan_to_num(gaps.max(-1), nan=np.inf)


def is_constant(fingerprint: np.ndarray) -> bool:
    return bool(np.ptp(fingerprint[:-1]) == 0)


def measure_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference, as a share of that element's size plus the typical size."""
    expected, actual = expected.reshape(-1), actual.reshape(-1)
    scale, worst = _measure_scale(np.abs(expected)) + 1e-30, 0.0
    for at in range(0, expected.size, _CHUNK):
        a, b = (
            side[at : at + _CHUNK].astype(np.result_type(side, float))
            for side in (expected, actual)
        )
        with np.errstate(invalid="ignore"):
            gaps = np.where(a == b, 0, np.abs(a - b) / (np.abs(a) + scale))
        worst = max(worst, float(np.nan_to_num(gaps.max(), nan=np.inf, posinf=np.inf)))
    return worst
