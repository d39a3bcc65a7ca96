"""Drifting weights and their exact average, for measuring rounding error."""

from typing import Any

import jax
import numpy as np
from scipy.signal import lfilter

import jax_ema


def drifting(steps: int = 200_000, width: int = 128) -> np.ndarray:
    """A random walk from unit-sized weights, which ends about as far away as it is large."""
    rng = np.random.default_rng(0)
    walk = rng.normal(scale=2e-3, size=(steps + 1, width))
    walk[0] = rng.normal(size=width)
    return np.cumsum(walk, axis=0).astype(np.float32)


def error(found: Any, history: np.ndarray, decay: float) -> float:
    """The relative error against the average in float64."""
    wide = history.astype(np.float64)
    exact = lfilter([1 - decay], [1, -decay], wide[1:], axis=0, zi=decay * wide[:1])[0][-1]
    return float(np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact))


def ours(history: np.ndarray, decay: float, **options: Any) -> jax.Array:
    average = jax_ema.averager(decay, **options)
    state, _ = jax.lax.scan(
        lambda state, p: (average.update(p, state), None), average.init(history[0]), history[1:]
    )
    return jax_ema.ema_params(state)
