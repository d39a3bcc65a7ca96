"""Finds the mixture of snapshots whose profile is nearest to a wanted one.

Weights move much like a random walk. The squared error of a mixture is then proportional to the
summed squared error of its cumulative profile, so that is what is fitted. Karras et al. fit the
profile itself, which treats the weights at different steps as independent.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ema.posthoc._profiles import EXACT_UP_TO, Profile


@dataclasses.dataclass(frozen=True)
class Fit:
    """How well the snapshots give one target.

    Attributes:
        coefficients: The share of each stored average, in the order of `Run.averages`.
        error: The expected distance from the true average, as a share of that average's distance
            from the trained weights. 0 is exact, and 1 is no better than not averaging.
        steps: Where the next two are sampled.
        wanted: The share that the target gives to the steps up to each of those.
        fitted: The same, for the mixture.
    """

    coefficients: np.ndarray = dataclasses.field(repr=False)
    error: float
    steps: np.ndarray = dataclasses.field(repr=False)
    wanted: np.ndarray = dataclasses.field(repr=False)
    fitted: np.ndarray = dataclasses.field(repr=False)


def solve(stored: Sequence[Profile], targets: Sequence[Profile], noise: float) -> list[Fit]:
    """`noise` is the stored weights' relative rounding error, which large coefficients magnify."""
    steps, widths = _grid(stored, targets)
    basis = np.stack([profile.at(steps) for profile in stored], axis=1)
    wanted = np.stack([profile.at(steps) for profile in targets], axis=1)
    scale = np.sqrt(widths / widths.sum())[:, None]

    # The last coefficient is 1 less the others. Least squares by SVD: the columns are nearly alike.
    free = len(stored) - 1
    system = np.vstack(
        [(basis[:, :-1] - basis[:, -1:]) * scale, noise * np.eye(free), np.full((1, free), noise)]
    )
    goal = np.vstack(
        [
            (wanted - basis[:, -1:]) * scale,
            np.zeros((free, len(targets))),
            np.full((1, len(targets)), noise),
        ]
    )
    solved = np.linalg.lstsq(system, goal)[0]

    fits = []
    for target, curve, shares in zip(targets, wanted.T, solved.T, strict=True):
        shares = np.append(shares, 1 - shares.sum())
        gaps = np.abs(basis - curve[:, None]).max(axis=0)
        if gaps.min() < 1e-9:  # A stored average is returned as it is.
            shares = (np.arange(len(stored)) == gaps.argmin()).astype(float)
        fitted = basis @ shares
        spread = max(float(widths @ (curve - (steps >= target.count)) ** 2), 1.0)
        error = float(np.sqrt(widths @ (fitted - curve) ** 2 / spread))
        fits.append(Fit(shares, error, steps, curve, fitted))
    return fits


def _grid(stored: Sequence[Profile], targets: Sequence[Profile]) -> tuple[np.ndarray, np.ndarray]:
    """Sample points, and how many steps each stands for. They crowd where some profile rises."""
    end = max(profile.count for profile in stored)
    if end <= EXACT_UP_TO:
        return np.arange(end), np.ones(end)
    edges: list[Any] = [
        np.linspace(0, end, 2049).astype(int),
        [p.count for p in (*stored, *targets)],
    ]
    for group, budget in ((stored, 3072), (targets, 1024)):
        edges += [profile.quantiles(max(3, budget // len(group))) for profile in group]
    cuts = np.unique(np.concatenate(edges))
    return (cuts[:-1] + cuts[1:] - 1) / 2, np.diff(cuts).astype(float)
