"""Evaluates a range of widths, to choose among them."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_ema import schedules
from jax_ema._core import statistics
from jax_ema._core.decay import whole
from jax_ema._errors import warn
from jax_ema.posthoc import _plotting, _reconstructing
from jax_ema.posthoc._reconstructing import Folder, Width
from jax_ema.posthoc._solver import Fit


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
    sigma_rels: Iterable[float] = (0.03, 0.05, 0.075, 0.10, 0.15, 0.20, 0.25),
    *,
    like: Any = None,
    count: int | None = None,
    per_pass: int = 8,
    batches: Iterable[Any] | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
) -> Sweep:
    """Evaluates power averages of several widths.

    Args:
        folder: As in `reconstruct`.
        evaluate: From weights to a loss. Lower is better.
        sigma_rels: The widths.
        like: As in `reconstruct`.
        count: As in `reconstruct`.
        per_pass: How many averages to hold in host memory, for each pass over the files.
        batches: Training data, from which each candidate gets its own batch-norm statistics.
        forward: As in `update_bn`.

    Returns:
        The losses, and the best width.

    Raises:
        CheckpointError: The folder cannot be opened as one run, or `count` is past its end.
    """
    if batches is not None and like is None:
        raise ValueError("batches needs the model that runs them. Pass it as like=.")
    if batches is None and statistics.has_statistics(like):
        warn(
            "The model has batch-norm statistics, which suit the trained weights and so favour "
            "narrow averages. Pass batches= to estimate them for each candidate."
        )
    batches = list(batches) if isinstance(batches, Iterator) else batches
    run, per_pass = _reconstructing.as_run(folder), whole("per_pass", per_pass, 1)
    widths = sorted(set(map(Width, sigma_rels)))
    targets = [schedules.power(sigma_rel=width) for width in widths]
    fits = _reconstructing.fits(run, targets, count)
    _reconstructing.warn_of_poor(run, targets, fits)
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
    return Sweep(losses, dict(zip(widths, fits, strict=True)), best)
