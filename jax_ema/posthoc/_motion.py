"""What a sample of the values says about the way from each checkpoint to the next."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import values
from jax_ema.posthoc._profiles import Pace

_TELLING_SHARE = 0.6  # An average that closes more of its way could have any shorter memory.
_FEWEST_VALUES = 32
_SLOWEST = 1e-8  # Of the highest pace. Steps that seem to stand still keep a little weight.


@dataclasses.dataclass(frozen=True)
class Move:
    """How one copy of the weights changed between two checkpoints.

    Attributes:
        gap: The updates between the two.
        distance: The mean square of the change.
        size: The mean square of the weights.
        is_unrelated: Whether the two are no more alike than two initialisations.
    """

    gap: float
    distance: float
    size: float
    is_unrelated: bool

    @classmethod
    def measure(cls, before: Weights, after: Weights, gap: float) -> "Move":
        samples = values.list_differing(before.tensors, after.tensors)
        likeness = values.judge_likeness(before.tensors, after.tensors, samples)
        if not samples:
            return cls(gap, 0, 0, False)
        a, b = np.concatenate([s.a for s in samples]), np.concatenate([s.b for s in samples])
        is_unrelated = likeness in values.STRANGERS
        return cls(gap, float(np.mean((b - a) ** 2)), float(np.mean(b**2)), is_unrelated)


@dataclasses.dataclass(frozen=True)
class Share:
    """The bounds on `1 - decay**gap` that the values give.

    Between two checkpoints, an average closes that share of its way to the mean of the weights.
    Only the two ends of the weights' path are known, so their mean is noisy. Regressing the
    average's change on it gives too little, and regressing the other way gives too much.
    """

    low: float
    high: float

    @classmethod
    def measure(cls, trained: Sequence[Weights], averages: Sequence[Weights]) -> "Share | None":
        """From two checkpoints' copies. None if too few of their values move."""
        changes, ways = [np.zeros(0)], [np.zeros(0)]
        for name, first, second in values.list_differing(trained[0].tensors, trained[1].tensors):
            old, new = (values.take_finite(one.tensors[name], values.GLANCE) for one in averages)
            if not np.array_equal(new, second):  # Else it is copied, and not averaged.
                changes.append(new - old)
                ways.append((first + second) / 2 - old)
        change, way = np.concatenate(changes), np.concatenate(ways)
        if len(way) < _FEWEST_VALUES or not way.any():
            return None
        if (product := float(change @ way)) <= 0:
            return cls(0, math.inf if change.any() else 0)
        return cls(product / float(way @ way), float(change @ change) / product)

    @property
    def is_carried_on(self) -> bool:
        """Whether the later average is mostly the earlier one, so that both are one run's."""
        return self.high < _TELLING_SHARE

    def find_excess(self, stated: float) -> float:
        """The factor by which a share lies outside the bounds; 1 if it is within them."""
        low, high, stated = (
            min(max(share, 1e-9), _TELLING_SHARE) for share in (self.low, self.high, stated)
        )
        return max(low / stated, stated / high, 1)


def describe_decay(shares: Sequence[Share], gaps: Sequence[int]) -> str:
    """The constant decay that the shares suggest."""
    middles = np.array([math.sqrt(s.low * min(s.high, 1)) for s in shares])
    rate = np.median(1 - (1 - np.minimum(middles, _TELLING_SHARE)) ** (1 / np.array(gaps)))
    decay = f"{1 - float(f'{rate:.2g}'):.10g}"
    return f"{decay} or less" if np.median(middles) > _TELLING_SHARE else f"about {decay}"


def find_pace(counts: Sequence[int], moves: Sequence[Move], first: Move | None) -> Pace:
    """The pace between these counts, as a share of the weights' mean square.

    Before the first count, it is that of `first` where that is higher. It follows the learning
    rate, so an error early in a run may cost far more than one at its end.
    """
    rates = [move.distance / move.gap for move in moves]
    rates.insert(0, max([*rates[:1], first.distance / first.gap if first else 0]))
    size = max((move.size for move in (*moves, first) if move), default=0)
    if not size or not max(rates):
        return Pace.assume(counts[-1])
    return Pace(counts, [max(rate, max(rates) * _SLOWEST) / size for rate in rates])
