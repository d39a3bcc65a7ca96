"""Makes and scores the averages that a sweep asks for, each of them once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_ema._base.errors import printable
from jax_ema.posthoc import _reconstructing
from jax_ema.posthoc._reconstructing import Width
from jax_ema.posthoc._runs import TRAINED, Run
from jax_ema.posthoc._solver import Fit


@dataclasses.dataclass(frozen=True)
class Point:
    """An average: a stored one's name, a `Width` or a decay, and the count at which it ends."""

    target: str | float
    count: int

    @property
    def label(self) -> str:
        if self.target == TRAINED:
            return f"trained weights at {self.count}"
        if isinstance(self.target, str):
            return f"stored average {printable(self.target)} at {self.count}"
        kind = "sigma_rel" if isinstance(self.target, Width) else "decay"
        return f"{kind} {self.target:.9g} at {self.count}"


@dataclasses.dataclass(frozen=True, eq=False)
class Scored:
    """Weights that a sweep has scored. `Sweep` describes the attributes."""

    label: str
    loss: float
    error: float
    count: int
    length: float
    _point: Point = dataclasses.field(repr=False)
    _fit: Fit = dataclasses.field(repr=False)

    @classmethod
    def of(cls, point: Point, fit: Fit, loss: float, scale: int | None) -> "Scored":
        end = point.count * (scale or 1)
        steps = np.append(fit.steps[fit.steps < end], end)
        length = max(float(fit.fitted[: len(steps) - 1] @ np.diff(steps)), 0) / (scale or 1)
        return cls(point.label, loss, fit.error, point.count, length, point, fit)

    def has_weights_of(self, other: "Scored") -> bool:
        return np.array_equal(self._fit.coefficients, other._fit.coefficients)

    @property
    def _rank(self) -> float:
        return math.inf if math.isnan(self.loss) else self.loss


class Scorer:
    """Two points may amount to the same weights, as a stored average and its decay do.

    Attributes:
        candidates: The weights that were evaluated, in order.
        scored: For each point that was asked for, the loss of its weights and its own fit.
    """

    def __init__(
        self,
        run: Run,
        last: int,
        evaluate: Callable[[Any], Any],
        build: Callable[[Sequence[Fit], int], Any],
        report: Callable[[int, Scored], None],
    ) -> None:
        self.run, self.last = run, last
        self._evaluate, self._build, self._report = evaluate, build, report
        self.candidates: list[Scored] = []
        self.scored: dict[Point, Scored] = {}

    def fit(self, targets: Sequence[str | float], count: int) -> list[Fit]:
        """An earlier end uses nothing that was saved after it, since the run may have diverged."""
        stored = [one for one in self.run._stored if count == self.last or one.count <= count]
        found = _reconstructing.fits(dataclasses.replace(self.run, _stored=stored), targets, count)
        unused = (0, len(self.run._stored) - len(stored))
        return [dataclasses.replace(f, coefficients=np.pad(f.coefficients, unused)) for f in found]

    def score(self, point: Point) -> None:
        if point in self.scored:
            return
        [fit] = self.fit([point.target], point.count)
        same = (c for c in self.candidates if np.array_equal(c._fit.coefficients, fit.coefficients))
        if twin := next(same, None):
            self.scored[point] = Scored.of(point, fit, twin.loss, self.run._scale)
        else:
            self.score_together([point], [fit])

    def score_together(self, points: Sequence[Point], fits: Sequence[Fit]) -> None:
        """Points with one end, in one pass over the files."""
        losses = map(self._evaluate, self._build(fits, points[0].count))
        for point, fit, loss in zip(points, fits, losses, strict=True):
            number = float(loss.item() if hasattr(loss, "item") else loss)
            self.scored[point] = Scored.of(point, fit, number, self.run._scale)
            self.candidates.append(self.scored[point])
            self._report(len(self.candidates), self.scored[point])
