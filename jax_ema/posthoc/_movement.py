"""How the weights of a run moved, from which follows the error to expect of a mixture.

The solver takes the weights for a random walk. Real weights also drift steadily, and jitter around
their path. Drift makes every move resemble those after it, and jitter makes a move undo half of the
one before. So the likeness of nearby moves tells the three apart.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import values
from jax_ema.posthoc._profiles import Grid, Pace

_MOST_VALUES = 2048  # Of each stored average. They stay in memory.
_LEAST_WALK = 0.02  # A share of each move. No drift is so steady that the ends give its path.
_JITTERS = 4  # In each gap. Checkpoints cannot show how fast the weights jitter.
_START = 1.5  # Training is fastest at its start, which lies before any checkpoint.


def take_sample(weights: Weights, names: Sequence[str]) -> np.ndarray:
    parts = [values.take_finite(weights.tensors[name], values.GLANCE) for name in names]
    joined = np.concatenate(parts)
    return joined[:: -(-len(joined) // _MOST_VALUES)].astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Movement:
    """The three kinds of movement in each gap between trained weights, in the unit of `Pace`.

    Attributes:
        counts: Where the gaps begin and end.
        walk: Its pace.
        drift: The distance that it goes in one step.
        jitter: Its variance.
        trained: A sample of the trained weights at each count.
        unit: The mean square of a sample that has the size 1.
    """

    counts: np.ndarray
    walk: Pace
    drift: np.ndarray
    jitter: np.ndarray
    trained: Sequence[np.ndarray]
    unit: float

    @classmethod
    def measure(cls, trained: Mapping[int, np.ndarray], pace: Pace) -> "Movement | None":
        """From samples by count. None if they are all the same."""
        counts, samples = np.array(list(trained)), list(trained.values())
        gaps, moves = np.diff(counts), np.diff(np.array(samples, float), axis=0)
        squares = np.mean(moves**2, axis=1)
        if not squares.any():
            return None
        unit = float(squares.sum() / (pace.at(counts[:-1]) @ gaps))
        squares /= unit
        next_likeness, later_likeness = _compare_moves(moves, 1), _compare_moves(moves, 2)
        drift = np.maximum(next_likeness, later_likeness).clip(0, 1)
        jitter = (drift - next_likeness).clip(0, (1 - drift) / 2)
        walk = (1 - drift - 2 * jitter).clip(_LEAST_WALK)
        start = max(pace.rates[0], _START * squares[0] / gaps[0])
        walked = Pace(list(trained), [start, *(walk * squares / gaps)])
        return cls(counts, walked, np.sqrt(drift * squares) / gaps, jitter * squares, samples, unit)

    def expect(self, offset: np.ndarray, grid: Grid) -> float:
        """The squared distance between two averages whose cumulative profiles differ by this."""
        steps, widths = grid
        middles = (self.counts[:-1] + self.counts[1:]) / 2
        walked = (widths * self.walk.at(steps)) @ offset**2
        drifted = ((widths * np.interp(steps, middles, self.drift)) @ offset) ** 2
        jitters = steps * _JITTERS // np.median(np.diff(self.counts))
        starts = np.flatnonzero(np.diff(jitters, prepend=-1))
        shares = np.diff(offset[starts], prepend=0, append=0)
        variances = np.interp([*steps[starts], steps[-1]], middles, self.jitter)
        return float(walked + drifted + variances @ shares**2)

    def find_excess(self, sample: np.ndarray, curve: np.ndarray, count: int, grid: Grid) -> float:
        """How much further a mixture is from the trained weights near `count` than expected.

        It is a ratio of squares. `curve` is the mixture's cumulative profile on the grid.
        """
        nearest = int(np.abs(self.counts - count).argmin())
        measured = float(np.mean((sample - self.trained[nearest]) ** 2)) / self.unit
        expected = self.expect(curve - (grid.steps >= self.counts[nearest]), grid)
        return measured / expected if measured and expected else 1.0


def _compare_moves(moves: np.ndarray, lag: int) -> np.ndarray:
    """For each move, the cosine of two around it that are so many apart; 0 if there are none."""
    cosines = [values.cosine(a, b) for a, b in zip(moves, moves[lag:], strict=False)] or [0]
    return np.interp(np.arange(len(moves)), np.arange(len(cosines)) + lag / 2, cosines)
