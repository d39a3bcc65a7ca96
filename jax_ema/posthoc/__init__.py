"""Choose the average after training: find the best, or make any, from what a run saved."""

from jax_ema.posthoc._opening import read
from jax_ema.posthoc._reconstructing import fit, reconstruct, weights
from jax_ema.posthoc._results import Sweep
from jax_ema.posthoc._runs import Run
from jax_ema.posthoc._snapshots import Snapshots, profiles
from jax_ema.posthoc._solver import Fit
from jax_ema.posthoc._sweeping import sweep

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
