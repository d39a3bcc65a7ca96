"""Finds the mixture of snapshots whose profile is nearest to a wanted one.

Weights move much like a random walk. The squared error of a mixture is then proportional to the
summed squared error of its cumulative profile, so that is what is fitted. Karras et al. fit the
profile itself, which treats the weights at different steps as independent.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ema.posthoc._movement import Movement
from jax_ema.posthoc._profiles import EXACT_UP_TO, Break, Grid, Pace, Profile
from jax_ema.posthoc._runs import StoredAverage

_NEGLIGIBLE = 1e-3  # Of the error.
_LEAST_NOISE = 1e-12  # It keeps the system regular where two profiles are the same.
_MOST_AVERAGES = 512  # Memory grows with their number, and time with its square.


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


def choose(counts: np.ndarray, targets: Sequence[Profile]) -> np.ndarray:
    """The positions of the stored averages to fit with, given the count of each.

    Of a long run, they are the nearest to the targets' count, some where the targets have their
    weight, and some from all over.
    """
    if len(counts) <= _MOST_AVERAGES:
        return np.arange(len(counts))
    times = np.unique(counts)
    quarter = max(_MOST_AVERAGES * len(times) // len(counts) // 4, 1)
    nearest = np.argsort(np.abs(times - targets[0].count), stable=True)[:quarter]
    quantiles = np.sort(np.concatenate([target.quantiles(2 * quarter) for target in targets]))
    weighty = np.searchsorted(times, quantiles[:: len(targets)]).clip(max=len(times) - 1)
    spread = np.linspace(0, len(times) - 1, quarter).astype(int)
    return np.flatnonzero(np.isin(counts, times[np.concatenate([nearest, weighty, spread])]))


def solve(
    stored: Sequence[StoredAverage],
    targets: Sequence[Profile],
    pace: Pace,
    movement: Movement | None,
) -> list[Fit]:
    """The shares are the best for a random walk of this pace. `movement` refines their error."""
    profiles, noise = [one.profile for one in stored], np.array([one.noise for one in stored])
    grid = _make_grid(profiles, targets)
    steps, widths = grid.steps, grid.widths * pace.at(grid.steps)
    breaks = sorted({cause for profile in profiles for cause in profile.unknown})
    curves, basis = _lay_out(profiles, breaks, steps, widths)
    target_curves, wanted = _lay_out(targets, breaks, steps, widths)
    samples = np.stack([one.sample for one in stored], axis=1)

    # The nearest in time come first, so that a narrow average needs only a few files.
    order = np.argsort([abs(one.count - targets[0].count) for one in profiles], stable=True)
    mixes = _mix(basis[:, order], wanted, noise[order])[:, np.argsort(order)]

    fits = []
    for target, curve, goal, shares in zip(targets, target_curves.T, wanted.T, mixes, strict=True):
        one_step = float(pace.at(np.array(target.count - 1)))
        lag = curve - (steps >= target.count)
        # The average's expected distance from the trained weights, or else that of one step.
        spread = math.sqrt(max(widths @ lag**2, one_step))
        gaps = np.abs(curves - curve[:, None]).max(axis=0)
        if is_stored := gaps.min() < 1e-9:  # It is returned as it is.
            shares, rounding = (np.arange(len(stored)) == gaps.argmin()).astype(float), 0.0
        else:
            shares = _drop_negligible(shares, basis - goal[:, None], spread)
            rounding = float(np.linalg.norm(shares * noise))
        fitted, miss = curves @ shares, float(np.linalg.norm(basis @ shares - goal))
        if movement and not is_stored:
            excess = movement.find_excess(samples @ shares, fitted, target.count, grid)
            miss = math.sqrt(movement.expect(fitted - curve, grid))
            spread = math.sqrt(excess * movement.expect(lag, grid)) or spread
        fits.append(Fit(shares, math.hypot(miss, rounding) / spread, steps, curve, fitted))
    return fits


def _lay_out(
    profiles: Sequence[Profile], breaks: Sequence[Break], steps: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two columns for each profile: its curve at the steps, and a point.

    The distance between two points is that expected of their averages. An unknown history may
    differ from the assumed one at every step up to its break.
    """
    curves = np.stack([profile.at(steps) for profile in profiles], axis=1)
    unknown = [[profile.unknown.get(cause, 0) for profile in profiles] for cause in breaks]
    scale = np.sqrt([*widths, *(widths[steps < cause.count].sum() for cause in breaks)])
    return curves, np.vstack([curves, *unknown]) * scale[:, None]


def _mix(basis: np.ndarray, wanted: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A row of shares that add up to 1 for each target, from as few leading columns as will do.

    The columns are nearly alike, so it solves by QR and not by the normal equations.
    """
    free, targets, noise = len(noise) - 1, wanted.shape[1], np.maximum(noise, _LEAST_NOISE)
    # The first share is 1 less the others.
    system = [basis[:, 1:] - basis[:, :1], np.diag(noise[1:]), np.full((1, free), noise[0])]
    goals = [wanted - basis[:, :1], np.zeros((free, targets)), np.full((1, targets), noise[0])]
    triangle: Any = np.linalg.qr(np.hstack([np.vstack(system), np.vstack(goals)]), mode="r")
    mixes = np.zeros((targets, free + 1))
    for shares, goal in zip(mixes, triangle[:, free:].T, strict=True):
        errors = np.sqrt(np.cumsum(goal[::-1] ** 2))[::-1]  # With 0, 1, ... more columns.
        used = int(np.argmax(errors <= errors[free] * (1 + _NEGLIGIBLE)))
        shares[1 : used + 1] = np.linalg.solve(triangle[:used, :used], goal[:used])
        shares[0] = 1 - shares.sum()
    return mixes


def _drop_negligible(shares: np.ndarray, offsets: np.ndarray, spread: float) -> np.ndarray:
    """Sets to 0 the shares that together hardly change the error, so their files stay unread."""
    allowed = _NEGLIGIBLE * max(float(np.linalg.norm(offsets @ shares)), 1e-6 * spread)
    effects = np.abs(shares) * np.maximum(np.linalg.norm(offsets, axis=0), spread)
    rising = np.argsort(effects)
    kept = shares.copy()
    kept[rising[np.cumsum(effects[rising]) < min(allowed, _NEGLIGIBLE * spread)]] = 0
    return np.asarray(kept / kept.sum())


def _make_grid(stored: Sequence[Profile], targets: Sequence[Profile]) -> Grid:
    """Its steps crowd where some profile rises."""
    end = max(profile.count for profile in stored)
    if end <= EXACT_UP_TO:
        return Grid(np.arange(end), np.ones(end))
    edges: list[Any] = [
        np.linspace(0, end, 2049).astype(int),
        [p.count for p in (*stored, *targets)],
    ]
    for group, budget in ((stored, 3072), (targets, 1024)):
        edges += [profile.quantiles(max(3, budget // len(group))) for profile in group]
    cuts = np.unique(np.concatenate(edges))
    return Grid((cuts[:-1] + cuts[1:] - 1) / 2, np.diff(cuts).astype(float))
