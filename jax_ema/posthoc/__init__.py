"""Choose the average after training: make any average from snapshots or checkpoints."""

from jax_ema.posthoc._opening import read
from jax_ema.posthoc._reconstructing import fit, reconstruct, weights
from jax_ema.posthoc._runs import Run
from jax_ema.posthoc._snapshots import Snapshots, profiles
from jax_ema.posthoc._solver import Fit
from jax_ema.posthoc._sweeping import Sweep, sweep

__all__ = [
    "Fit",
    "Run",
    "Snapshots",
    "Sweep",
    "fit",
    "profiles",
    "read",
    "reconstruct",
    "sweep",
    "weights",
]
