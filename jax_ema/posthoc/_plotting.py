"""Draws a sweep."""

import math
import os
from collections.abc import Sequence
from typing import Any

from jax_ema.posthoc._scoring import Scored


def make_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib. Install it, or this package's `plot` extra."
        ) from error
    return Figure(figsize=(10, 4.2), layout="constrained")


def draw(
    candidates: Sequence[Scored],
    baselines: Sequence[Scored],
    winner: Scored,
    edge: str | None,
    path: str | os.PathLike[str],
) -> None:
    figure = make_figure()
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_losses(left, [one for one in candidates if math.isfinite(one.loss)], baselines, winner)
    _draw_profile(right, winner)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        legend = axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17))
        for text in legend.get_texts():
            text.set_parse_math(False)  # An average's name comes from a file.
    if edge:
        figure.suptitle(edge.replace("It", "The winner", 1), size="medium")
    figure.savefig(path, dpi=120)


def _draw_losses(
    axes: Any, shown: Sequence[Scored], baselines: Sequence[Scored], winner: Scored
) -> None:
    for number, one in enumerate(baselines):
        axes.axhline(
            one.loss, color="grey", linestyle=("--", ":", "-.")[number % 3], label=one.label
        )
    lengths, counts = [one.length for one in shown], [one.count for one in shown]
    dots = axes.scatter(lengths, [one.loss for one in shown], c=counts, zorder=3, clip_on=False)
    if len(set(counts)) > 1:
        axes.figure.colorbar(dots, ax=axes, label="ends at count")
    star = {"markersize": 18, "markerfacecolor": "none", "color": "crimson", "clip_on": False}
    axes.plot(winner.length, winner.loss, "*", label=f"winner: {winner.label}", **star)
    axes.set(title="Loss of each candidate", xlabel="length: mean age in steps", ylabel="loss")
    decade = math.floor(math.log10(min((n for n in lengths if n >= 1), default=1)))
    axes.set_xscale("symlog", linthresh=10**decade, linscale=0.3)  # The trained weights are at 0.


def _draw_profile(axes: Any, winner: Scored) -> None:
    fit = winner._fit
    for label, curve, style in (("wanted", fit.wanted, "-"), ("made", fit.fitted, "--")):
        axes.plot([*fit.steps, fit.steps[-1] + 1], [*curve, 1], style, label=label, linewidth=1.2)
    title = f"The winner (fit error {fit.error:.1%})"
    axes.set(title=title, xlabel="step", ylabel="share of the steps up to here")
    axes.locator_params(nbins=5)
