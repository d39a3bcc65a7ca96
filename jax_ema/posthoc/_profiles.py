"""An average's cumulative profile: the share that it gives to the steps up to each step."""

import base64
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_ema._core.decay import Schedule, rates64

EXACT_UP_TO = 4096  # A run this short has a knot at every step.
_COPY = 50.0  # -log(decay) for a decay of 0. Infinity would spoil every later difference.


@dataclasses.dataclass(frozen=True, order=True)
class Break:
    """A point up to which an average's history is unknown: it was set, or had another decay."""

    name: str
    count: int  # Of the first snapshot after it.


@dataclasses.dataclass(frozen=True)
class Profile:
    """Linear between its knots, which run from step 0 (the initial weights) to the count.

    `unknown` has the share that dates from before a break. The knots only assume that part.
    """

    steps: np.ndarray
    shares: np.ndarray
    unknown: Mapping[Break, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_weights(cls, count: int) -> "Profile":
        """The trained weights at one count."""
        steps = np.unique([0, max(count - 1, 0), count])
        return cls(steps, (steps == count).astype(float))

    @property
    def count(self) -> int:
        return int(self.steps[-1])

    def at(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps, self.steps, self.shares)

    def quantiles(self, number: int) -> np.ndarray:
        return self.steps[np.searchsorted(self.shares, (np.arange(number) + 0.5) / number)]

    def find_decay(self) -> float | None:
        """The constant decay that has this profile, if one has."""
        ages, telling = self.count - self.steps, np.abs(self.shares - 0.5).argmin()
        if not ages[telling]:
            return None
        decay = round(float(self.shares[telling] ** (1 / ages[telling])), 12)
        if not (0 < decay < 1 and np.allclose(self.shares, decay**ages, 0, 1e-7)):
            return None
        stored = np.float32(decay)  # A state holds 0.99 as 0.9900000095.
        return float(str(stored)) if abs(float(stored) - decay) < 1e-11 else decay

    def encode(self) -> dict[str, str]:
        """The stored form: base64 of little-endian int32 steps and float64 shares."""
        arrays = {"steps": self.steps.astype("<i4"), "shares": self.shares.astype("<f8")}
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}

    @classmethod
    def decode(cls, stored: dict[str, str]) -> "Profile":
        steps = np.frombuffer(base64.b64decode(stored["steps"]), "<i4")
        shares = np.frombuffer(base64.b64decode(stored["shares"]), "<f8")
        rising = len(steps) == len(shares) and (np.diff(steps) > 0).all()
        if not (rising and np.isfinite(shares).all() and shares[-1] == 1):
            raise ValueError("a profile is malformed")
        return cls(steps, shares)


@dataclasses.dataclass(frozen=True)
class Pace:
    """How fast the weights wander: the variance that a step adds, over their mean square.

    Each of `rates` holds up to its entry in `counts`, and the last from there on.
    """

    counts: Sequence[int]
    rates: Sequence[float]

    @classmethod
    def assume(cls, count: int) -> "Pace":
        """An even one, at which the weights go as far as they are large in so many steps."""
        return cls([count], [1 / max(count, 1)])

    def at(self, steps: np.ndarray) -> np.ndarray:
        stretch = np.searchsorted(self.counts, steps, side="right")
        return np.take(self.rates, stretch, mode="clip")


class Grid(NamedTuple):
    """The steps at which profiles are compared, and for how many steps each stands."""

    steps: np.ndarray
    widths: np.ndarray


class History:
    """What a schedule does over a run. It keeps what it has worked out, for the next snapshot."""

    def __init__(
        self, schedule: Schedule, every: int = 1, start: int = 0, debias: bool = False
    ) -> None:
        self.schedule, self.every, self.start, self.debias = schedule, every, start, debias
        self._forgotten = np.zeros(1)  # At t: -log of the product of the first t decays.

    def _applied(self, counts: np.ndarray | int) -> np.ndarray:
        """How many of the schedule's decays have acted after this many calls."""
        applied: np.ndarray = (
            np.maximum(np.asarray(counts) - self.start, 0) // self.every * self.every
        )
        return applied

    def _up_to(self, count: int) -> np.ndarray:
        known, needed = len(self._forgotten) - 1, int(self._applied(count))
        if needed > known:
            with np.errstate(divide="ignore"):
                logs = np.minimum(
                    -np.log1p(-rates64(self.schedule, np.arange(known, needed))), _COPY
                )
            logs[0] += self._forgotten[-1]
            self._forgotten = np.concatenate([self._forgotten, np.cumsum(logs, out=logs)])
        return self._forgotten[: needed + 1]

    def last_rate(self, count: int) -> float:
        """`1 - decay` on the last call that changed the average, as the state records it."""
        acted = self._up_to(count)[:: self.every]
        before = np.searchsorted(acted, acted[-1]) - 1
        if before < 0:
            return float(min(count, self.start) > 0)
        return float(-np.expm1(acted[before] - acted[-1]))

    def find_kept_share(self, before: int, count: int) -> float:
        """The share that the average at one count still has in the average at a later one."""
        return float(self._list_shares(np.array([before]), count)[0])

    def _find_removed_share(self, total: float) -> float:
        """The starting copy's share, which debiasing takes away."""
        return float(np.exp(-total)) if self.debias and total > 0 else 0.0

    def _list_shares(self, steps: np.ndarray, count: int) -> np.ndarray:
        forgotten = self._up_to(count)
        removed = self._find_removed_share(forgotten[-1])
        kept = (np.exp(forgotten[self._applied(steps)] - forgotten[-1]) - removed) / (1 - removed)
        return np.where(steps < min(self.start, count), 0, np.clip(kept, 0, 1))

    def profile(self, count: int) -> Profile:
        forgotten = self._up_to(count)
        total = forgotten[-1]
        removed = self._find_removed_share(total)
        shares = functools.partial(self._list_shares, count=count)
        steps = np.arange(count + 1) if count <= EXACT_UP_TO else np.zeros(0, int)
        if not len(steps):
            levels = removed + (1 - removed) * np.append(
                np.geomspace(1e-7, 1e-3, 64), np.linspace(1e-3, 1, 2048)
            )
            reached = np.searchsorted(forgotten, total + np.log(levels))
            steps = np.minimum(self.start + -(-reached // self.every) * self.every, count)
            jumps = steps[(steps > 0) & (shares(steps) - shares(np.maximum(steps - 1, 0)) > 1e-4)]
            steps = np.unique(
                np.concatenate([steps, jumps - 1, np.linspace(0, count, 513).astype(int)])
            )
        return Profile(steps, np.append(shares(steps[:-1]), 1))
