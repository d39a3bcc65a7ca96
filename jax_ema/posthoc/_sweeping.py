"""Evaluates a range of widths, to choose among them."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_ema import schedules
from jax_ema._base.errors import warn
from jax_ema._core import statistics
from jax_ema._core.decay import whole
from jax_ema.posthoc import _plotting, _reconstructing
from jax_ema.posthoc._reconstructing import Folder, Width
from jax_ema.posthoc._runs import Run
from jax_ema.posthoc._solver import Fit

_USUAL_WIDTHS = (0.03, 0.05, 0.075, 0.10, 0.15, 0.20, 0.25)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The result of `sweep`. Printing it gives a table.

    Attributes:
        losses: The loss at each `sigma_rel`.
        fits: How well the snapshots gave each.
        best: The `sigma_rel` with the lowest loss. Pass it on as
            `schedules.power(sigma_rel=best)`: once it is a plain float, it reads as a decay.
    """

    losses: dict[float, float]
    fits: dict[float, Fit]
    best: float

    def __str__(self) -> str:
        rows = (
            f"{width:9.4g}  {loss:12.6g}  {self.fits[width].error:9.2%}"
            + ("  best" if width == self.best else "")
            for width, loss in self.losses.items()
        )
        return "\n".join(("sigma_rel          loss  fit error", *rows))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws loss against width, and the best profile with its fit. Needs the `plot` extra.

        Args:
            path: The image to write, in the format of its suffix.
        """
        _plotting.draw(self.losses, self.best, self.fits[self.best], path)


def sweep(
    folder: Folder,
    evaluate: Callable[[Any], Any],
    sigma_rels: Iterable[float] | None = None,
    *,
    like: Any = None,
    count: int | None = None,
    per_pass: int = 8,
    batches: Iterable[Any] | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    max_error: float = _reconstructing.MAX_ERROR,
) -> Sweep:
    """Evaluates power averages of several widths.

    Args:
        folder: As in `reconstruct`.
        evaluate: From weights to a loss. Lower is better.
        sigma_rels: The widths. By default, those of 0.03, 0.05, 0.075, 0.1, 0.15, 0.2 and 0.25 that
            the snapshots give within `max_error`.
        like: As in `reconstruct`.
        count: As in `reconstruct`.
        per_pass: How many averages to hold in host memory, for each pass over the files.
        batches: Training data, from which each candidate gets its own batch-norm statistics. A
            model that has such statistics needs it.
        forward: As in `update_bn`.
        max_error: As in `reconstruct`.

    Returns:
        The losses, and the best width.

    Raises:
        CheckpointError: As in `reconstruct`.
        ValueError: The model has batch-norm statistics, and there are no `batches`.
    """
    if batches is not None and like is None:
        raise ValueError("batches needs the model that runs them. Pass it as like=.")
    if batches is None and statistics.has_statistics(like):
        raise ValueError(
            "The model has batch-norm statistics, which suit the trained weights and so favour "
            "narrow averages. Pass batches= to estimate them for each candidate."
        )
    batches = list(batches) if isinstance(batches, Iterator) else batches
    run, per_pass = _reconstructing.as_run(folder), whole("per_pass", per_pass, 1)
    chosen = _fit_widths(run, sigma_rels, count, max_error)
    widths, fits = list(chosen), list(chosen.values())
    values = [
        float(
            evaluate(
                average if batches is None else statistics.update_bn(average, batches, forward)
            )
        )
        for first in range(0, len(fits), per_pass)
        for average in _reconstructing.build(run, fits[first : first + per_pass], count, like)
    ]
    losses: dict[float, float] = dict(zip(widths, values, strict=True))
    best = min(losses, key=lambda width: (math.isnan(losses[width]), losses[width]))
    return Sweep(losses, chosen, best)


def _fit_widths(
    run: Run, given: Iterable[float] | None, count: int | None, max_error: float
) -> dict[float, Fit]:
    widths = sorted(set(map(Width, _USUAL_WIDTHS if given is None else given)))
    found: dict[float, Fit] = dict(
        zip(widths, _reconstructing.fits(run, widths, count), strict=True)
    )
    good = {width: fit for width, fit in found.items() if fit.error <= max_error}
    if given is None and 0 < len(good) < len(found):
        poor = sorted(found.keys() - good)
        warn(f"The snapshots cannot give the widths {poor}, so those are left out.")
        found = good
    targets = [schedules.power(sigma_rel=width) for width in found]
    _reconstructing.require_good(run, targets, list(found.values()), max_error)
    return found
