"""How far apart two sets of weights are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import as_weights

_CHUNK = 2**20


def diff(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """Two distances for each name in either set of weights.

    They are the largest difference, and the differences' norm relative to the larger tensor's.
    Both are infinite for a name that only one side has, or whose shapes differ.

    >>> import jax_ema, numpy as np
    >>> jax_ema.diff({"w": np.array([3.0, 4.0])}, {"w": np.array([3.0, 3.0])})
    {'w': (1.0, 0.2)}

    Args:
        a: From `read`, or any state dict.
        b: Likewise.

    Returns:
        The pair of distances, by name.
    """
    left, right = as_weights(a).tensors, as_weights(b).tensors
    return {name: _distances(left.get(name), right.get(name)) for name in {**left, **right}}


def _distances(a: Tensor | None, b: Tensor | None) -> tuple[float, float]:
    if a is None or b is None or a.shape != b.shape:
        return math.inf, math.inf
    left, right = a.load().reshape(-1), b.load().reshape(-1)
    wide = complex if "c" in (a.dtype.kind, b.dtype.kind) else float
    largest, squares = np.float64(0), np.zeros(3)
    for start in range(0, len(left), _CHUNK):
        x, y = (side[start : start + _CHUNK].astype(wide) for side in (left, right))
        with np.errstate(all="ignore"):
            gap = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
            largest = np.maximum(largest, gap.max())
            squares += [gap @ gap, *(np.sum(np.abs(v[np.isfinite(v)]) ** 2) for v in (x, y))]
    return float(largest), float(np.sqrt(squares[0] / (squares[1:].max() or 1)))
