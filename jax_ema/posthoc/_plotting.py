"""Draws a sweep."""

import os

import numpy as np

from jax_ema.posthoc._solver import Fit


def draw(losses: dict[float, float], best: float, fit: Fit, path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib. Install it, or this package's `plot` extra."
        ) from error

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(list(losses), list(losses.values()), marker="o", markersize=4)
    left.plot(best, losses[best], "*", markersize=14, label=f"best: {best:.3g}")
    left.set(title="Loss against width", xlabel="sigma_rel", ylabel="loss")

    edges = np.unique(np.linspace(fit.steps[0], fit.steps[-1], 400).round())
    for label, curve, style in (("wanted", fit.wanted, "-"), ("fitted", fit.fitted, "--")):
        shares = np.diff(np.interp(edges, fit.steps, curve)) / np.diff(edges)
        right.plot(edges[1:], shares, style, label=label, linewidth=1.2)
    right.set(
        title=f"Best profile (fit error {fit.error:.2%})",
        xlabel="step",
        ylabel="share of each step",
    )
    for axes in (left, right):
        axes.locator_params(nbins=5)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
