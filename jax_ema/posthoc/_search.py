"""Chooses which averages to score, given the losses so far.

The loss mostly has one valley over an average's length, and one over its end. So each is searched
in turn by golden sections. The two interact, since a later end wants a longer average, and what is
left of the budget goes to the best point's neighbours and to the ends that were not tried.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jax_ema._base.errors import ArgumentError
from jax_ema.posthoc._reconstructing import Width
from jax_ema.posthoc._runs import Run
from jax_ema.posthoc._scoring import Point, Scorer

WIDTHS = tuple(map(Width, (0.03, 0.05, 0.075, 0.10, 0.15, 0.20, 0.25, 0.28)))
_ROUND_RATES = (7, 5, 3, 2, 1.5, 1)  # In each power of ten, for 1 - decay.
_SHORTEST, _LONGEST = 1 / 16, 2.0  # An average's memory: of a gap between checkpoints, of the run.
_RUNG = 1.45  # About the ratio of the lengths of neighbouring widths, and of decays.
_GOLDEN = 0.382
# Moves along the ends and along the lengths. The valley runs along the last two.
_MOVES = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1))


def list_decays(run: Run, last: int) -> list[float]:
    """Round ones from short to long, and those of the stored averages."""
    if run._scale:
        return []  # The run's steps are not known.
    gap = np.median(np.diff(np.unique([0, last, *(one.count for one in run._stored)])))
    rates = (digit / 10**power for power in range(1, 10) for digit in _ROUND_RATES)
    decays = {
        round(1 - r, 12) for r in rates if max(_SHORTEST * gap, 2) <= 1 / r <= _LONGEST * last
    }
    stored = (one.profile.find_decay() for one in run._stored if one.count == last)
    return sorted(decays | {decay for decay in stored if decay and decay >= 0.5})


class AverageSearch:
    """`budget` is the most calls of `evaluate`."""

    def __init__(self, scorer: Scorer, budget: int, max_error: float) -> None:
        self._scorer, self._budget, self._max_error = scorer, budget, max_error
        self._decays = list_decays(scorer.run, scorer.last)
        self._ends = [scorer.last]  # The larger the budget, the closer they may be.
        for count, _ in reversed(scorer.run.averages):
            if 0 < count <= self._ends[0] * (1 - 1 / (budget + 1)):
                self._ends.insert(0, count)

    def run(self) -> None:
        scorer, last = self._scorer, self._scorer.last
        widths = self._prefer_good(WIDTHS, last)
        # Fitting those has held the snapshots against one another, and once is enough.
        scorer.run = dataclasses.replace(scorer.run, _checks_snapshots=False)
        baselines = self._list_stored(last)
        if len(baselines) >= self._budget:
            raise ArgumentError(f"max_evaluations must be above {len(baselines)} for this run.")
        self._score_all(baselines)
        middle = (len(widths) - 1) // 2
        self._descend(widths, [middle])

        # A wider average would blur the best end. A run may also recover a little after it has
        # overfitted, so an early end is always tried.
        width = min(self._find_best().target, widths[middle].target, key=float)
        early = int(np.searchsorted(self._ends, last / 4))
        ends = [Point(width, count) for count in self._ends]
        self._descend(ends, [len(ends) - 1, early], most=self._budget // 3)

        best = self._find_best()
        if decays := self._prefer_good(self._decays, best.count):
            memory = scorer.scored[best].length + 1
            misses = [abs(math.log((1 - float(point.target)) * memory)) for point in decays]
            self._descend(decays, [int(np.argmin(misses))], stride=2)
        self._score_all(self._list_stored(best.count)[:1])
        self._polish()

    def _find_best(self) -> Point:
        """Among the widths and decays. A tie goes to the earlier end."""
        scored = self._scorer.scored
        made = (point for point in scored if not isinstance(point.target, str))
        return min(made, key=lambda point: (scored[point]._rank, point.count))

    def _list_stored(self, end: int) -> list[Point]:
        """Those of the latest checkpoint up to there, the trained weights first."""
        stored = [Point(name, count) for count, name in self._scorer.run.averages if count <= end]
        return [point for point in reversed(stored) if point.count == stored[-1].count]

    def _prefer_good(self, targets: Sequence[float], count: int) -> list[Point]:
        """Only a good fit says anything of a next run, so those come first if there are any."""
        fits = self._scorer.fit(targets, count) if targets else []
        good = [t for t, fit in zip(targets, fits, strict=True) if fit.error <= self._max_error]
        return [Point(target, count) for target in good or targets]

    def _score_all(self, points: Sequence[Point]) -> None:
        for point in points:
            if len(self._scorer.candidates) < self._budget:
                self._scorer.score(point)

    def _descend(
        self,
        line: Sequence[Point],
        starts: list[int],
        most: float = math.inf,
        stride: float = math.inf,
    ) -> None:
        """Seeks the best point on a line, within `most` calls and in moves of up to `stride`."""
        scored, candidates = self._scorer.scored, self._scorer.candidates
        limit = min(len(candidates) + most, self._budget)
        self._score_all([line[at] for at in starts])
        while known := [at for at, point in enumerate(line) if point in scored]:
            # A tie goes to the earlier, which leads away from a run's NaNs.
            best = min(known, key=lambda at: scored[line[at]]._rank)
            bounds = [-1, *known, len(line)]
            below, above = bounds[bounds.index(best) - 1], bounds[bounds.index(best) + 1]
            room = max(above - best, below - best, key=abs)
            if abs(room) == 1 or len(candidates) >= limit:
                return
            move = min(round(_GOLDEN * abs(room)), stride)
            self._scorer.score(line[best + int(math.copysign(move, room))])

    def _polish(self) -> None:
        """Moves to a better neighbour while there is one, and then looks for another valley."""
        moves, scored = list(_MOVES), self._scorer.scored
        while len(self._scorer.candidates) < self._budget:
            best = self._find_best()
            if move := next((one for one in moves if self._move(best, *one) not in scored), None):
                self._scorer.score(self._move(best, *move))
                moves.remove(move)  # One that has gained is tried again first.
                moves.insert(len(moves) if self._find_best() == best else 0, move)
            elif end := self._find_untried_end():
                self._scorer.score(Point(best.target, end))
            else:
                return

    def _move(self, point: Point, later: int, longer: int) -> Point:
        """Along the valley, it keeps the middle of the average in place. It stops at the edges."""
        targets: Sequence[float] = WIDTHS if isinstance(point.target, Width) else self._decays
        length = min(max(targets.index(point.target) + longer, 0), len(targets) - 1)
        ends = [end for end in self._ends if (end - point.count) * later > 0] or [point.count]
        wanted = point.count + self._scorer.scored[point].length * (_RUNG**longer - 1)
        return Point(targets[length], min(ends, key=lambda end: abs(end - wanted)))

    def _find_untried_end(self) -> int | None:
        """The one that is furthest from all that were tried."""
        tried = {0, *(point.count for point in self._scorer.scored)}
        untried = (end for end in self._ends if end not in tried)
        return max(untried, key=lambda end: min(abs(end - t) for t in tried), default=None)
