"""Finds the weights of a finished run that have the lowest loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax_ema import schedules
from jax_ema._base.weights.progress import make_reporter
from jax_ema._core.decay import whole
from jax_ema.posthoc import _reconstructing, _renewing, _results
from jax_ema.posthoc._reconstructing import Folder, Width
from jax_ema.posthoc._renewing import Batches
from jax_ema.posthoc._results import Sweep
from jax_ema.posthoc._scoring import Point, Scored, Scorer
from jax_ema.posthoc._search import AverageSearch
from jax_ema.posthoc._solver import Fit


def sweep(
    folder: Folder,
    evaluate: Callable[[Any], Any],
    sigma_rels: Iterable[float] | None = None,
    *,
    like: Any = None,
    count: int | None = None,
    per_pass: int = 8,
    batches: Batches = None,
    forward: Callable[[Any, Any], Any] | None = None,
    max_error: float = _reconstructing.MAX_ERROR,
    max_evaluations: int = 24,
    progress: bool | None = None,
) -> Sweep:
    """Finds the best average of a run, by a search over how long it is and where it ends.

    It first scores the last trained weights and the stored averages, so the winner is never worse
    than those. It holds one candidate at a time.

    Args:
        folder: As in `reconstruct`.
        evaluate: From weights to a loss. Lower is better, and NaN never wins.
        sigma_rels: In place of the search, the widths of the power averages to score.
        like: As in `reconstruct`. `evaluate` gets a copy, so it never changes.
        count: The latest end. By default it is the last checkpoint's.
        per_pass: With `sigma_rels`, how many averages to hold in host memory, for each pass over
            the files.
        batches: Training data, from which each candidate gets its own batch-norm statistics. A
            model that has such statistics needs it, or else False to keep the stored ones.
        forward: As in `update_bn`. For a PyTorch module, the default calls it on each batch, or on
            the first entry of a list or tuple, as PyTorch's `update_bn` does.
        max_error: The largest fit error of the result's `decay` and `best`. Any candidate may win,
            since its loss is measured.
        max_evaluations: The most calls of `evaluate` in the search.
        progress: Whether to print each loss as it comes. By default it does on a terminal, and
            in a notebook.

    Returns:
        The candidates, the winner with its weights, and the decay for the next run.

    Raises:
        CheckpointError: As in `reconstruct`. Only `sigma_rels` are refused for a poor fit.
        ValueError: The model has batch-norm statistics and there are no `batches`, or every loss
            is NaN.
    """
    per_pass, budget = whole("per_pass", per_pass, 1), whole("max_evaluations", max_evaluations, 1)
    _reconstructing.check_max_error(max_error)
    run = _reconstructing.as_run(folder)
    renew, say = _renewing.choose(run, like, batches, forward), make_reporter(progress)
    widths = None if sigma_rels is None else sorted(set(map(Width, sigma_rels)))
    total = f"at most {budget}" if widths is None else len(widths)

    def build(fits: Sequence[Fit], end: int) -> Iterator[Any]:
        return map(renew, _reconstructing.build(run, fits, end, like))

    def report(number: int, one: Scored) -> None:
        say(f"{number} of {total}: {one.label} has a loss of {one.loss:.6g}")

    scorer = Scorer(run, _reconstructing.check_count(run, count), evaluate, build, report)
    if widths is None:
        AverageSearch(scorer, budget, max_error).run()
    else:
        _score_widths(scorer, widths, per_pass, max_error)
    return _results.conclude(scorer, max_error, lambda one: next(build([one._fit], one.count)))


def _score_widths(scorer: Scorer, widths: list[Width], per_pass: int, max_error: float) -> None:
    fits, points = scorer.fit(widths, scorer.last), [Point(w, scorer.last) for w in widths]
    targets = [schedules.power(sigma_rel=width) for width in widths]
    _reconstructing.require_good(scorer.run, targets, fits, max_error)
    for first in range(0, len(fits), per_pass):
        scorer.score_together(points[first : first + per_pass], fits[first : first + per_pass])
