"""What a sweep has found."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

from jax_ema._base.errors import ArgumentError
from jax_ema.posthoc import _plotting
from jax_ema.posthoc._reconstructing import Width
from jax_ema.posthoc._scoring import Scored, Scorer
from jax_ema.posthoc._search import WIDTHS
from jax_ema.posthoc._solver import Fit

_SAME_LENGTH = 1e-6  # Of the run up to the average's end.


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The result of `sweep`. Printing it gives a table.

    Attributes:
        candidates: All that were scored, in order. Each has a `label`, its `loss`, its fit's
            `error`, the `count` at which it ends, and its `length`: the mean age in steps of the
            weights that it averages.
        winner: The candidate with the lowest loss.
        decay: The best constant decay, at whichever end it did best. None if the run gives none
            within `max_error`, or `sigma_rels` were given.
        best: The best `sigma_rel` that ends at the last checkpoint; None if the run gives none
            within `max_error`. Pass it on as `schedules.power(sigma_rel=best)`: once it is a plain
            float, it reads as a decay.
        losses: The loss of each `sigma_rel` that `best` was chosen from.
        fits: How well the run gave each of those.
    """

    candidates: list[Scored] = dataclasses.field(repr=False)
    winner: Scored
    decay: float | None
    best: float | None
    losses: dict[float, float] = dataclasses.field(repr=False)
    fits: dict[float, Fit] = dataclasses.field(repr=False)
    _baselines: list[Scored] = dataclasses.field(repr=False)
    _advised: dict[str, Scored] = dataclasses.field(repr=False)  # Behind `decay` and `best`.
    _make: Callable[[Scored], Any] = dataclasses.field(repr=False)

    def weights(self) -> Any:
        """The winner's weights, in the form that `evaluate` got. It reads the run's files again."""
        return self._make(self.winner)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the candidates' losses, and the winner's profile. Needs the `plot` extra.

        Args:
            path: The image to write, in the format of its suffix.
        """
        _plotting.draw(self.candidates, self._baselines, self.winner, self._find_edge(), path)

    def __str__(self) -> str:
        others = (one for one in self.candidates if one not in self._baselines)
        listed = [*self._baselines, *sorted(others, key=lambda one: (-one.count, one.length))]
        width = max(len(one.label) for one in listed)
        rows = (
            f"{one.label:{width}}  {one.loss:12.6g}  {one.error:9.2%}  {self._mark(one)}".rstrip()
            for one in listed
        )
        header = f"{'candidate':{width}}  {'loss':>12}  fit error"
        return "\n".join((header, *rows, "", *self._conclude()))

    def _mark(self, candidate: Scored) -> str:
        titles = {"winner": self.winner} | self._advised
        return ", ".join(title for title, one in titles.items() if one.has_weights_of(candidate))

    def _conclude(self) -> Iterator[str]:
        yield f"The winner is {self.winner.label}, with a loss of {self.winner.loss:.6g}."
        if edge := self._find_edge():
            yield edge
        if advised := self._advised.get("decay"):
            yield f"For the next run, the best decay is {self.decay}, at count {advised.count}."
        elif self._baselines:
            yield "The run gives no constant decay closely enough to advise one for the next."

    def _find_edge(self) -> str | None:
        """Says if no candidate lies beyond the winner in some direction."""
        won, counts = self.winner, {one.count for one in self.candidates}
        lengths = [one.length / max(one.count, 1) for one in self.candidates]
        own = lengths[self.candidates.index(won)]
        edges = {
            "no shorter average was scored": own <= min(lengths) + _SAME_LENGTH,
            "no longer average was scored": own >= max(lengths) - _SAME_LENGTH,
            "no wider sigma_rel was scored": won._point.target is WIDTHS[-1],
            "no earlier end was scored": won.count == min(counts) < max(counts),
        }
        return next((f"It lies at an edge: {edge}." for edge in edges if edges[edge]), None)


def conclude(scorer: Scorer, max_error: float, make: Callable[[Scored], Any]) -> Sweep:
    """Of equal losses the first counts, so a baseline wins a tie."""
    numbers = [one for one in scorer.candidates if one.loss == one.loss]
    if not numbers:
        raise ArgumentError("The loss of every candidate is NaN. Check the function that gives it.")
    good = {point: one for point, one in scorer.scored.items() if one.error <= max_error}
    widths = {
        point.target: one
        for point, one in sorted(good.items(), key=lambda item: item[1].length)
        if isinstance(point.target, Width) and point.count == scorer.last
    }
    decays = [one for point, one in good.items() if type(point.target) is float]
    advised = {
        title: min(usable, key=lambda one: one.loss)
        for title, among in {"decay": decays, "best": widths.values()}.items()
        if (usable := [one for one in among if one.loss == one.loss])
    }
    targets: dict[str, Any] = {title: one._point.target for title, one in advised.items()}
    stored = [one for one in scorer.candidates if isinstance(one._point.target, str)]
    return Sweep(
        scorer.candidates,
        min(numbers, key=lambda one: one.loss),
        targets.get("decay"),
        targets.get("best"),
        {width: one.loss for width, one in widths.items()},
        {width: one._fit for width, one in widths.items()},
        [one for one in stored if one.count == stored[0].count],
        advised,
        make,
    )
