"""How many updates lie behind each of a run's checkpoints. It never guesses."""

from collections.abc import Sequence

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._files.reading.result import Average
from jax_ema._files.reading.runs import series_steps
from jax_ema._files.reading.runs.series_steps import Counts, Series
from jax_ema.pytorch._runs import average_counts


def find_counts(run: Series, averages: Sequence[Average]) -> Counts:
    """The average's own counter if it has one, since its rule follows that; else the steps."""
    stored = [average.claim.bookkeeping.count for average in averages]
    if not stored or None in stored:
        return series_steps.find_steps(run)
    counts = [
        (count or 0) * average_counts.count_calls_per_update(average)
        for count, average in zip(stored, averages, strict=True)
    ]
    if not series_steps.is_rising(counts):
        raise CheckpointError(
            "The average's counter starts again or stands still within this folder, so these are "
            "not one run's averages. Keep the checkpoints from its last start on."
            + listing("counters", (f"{p.name}: {n}" for p, n in zip(run, counts, strict=True)))
        )
    _warn_unless_steps(run, counts)
    return counts


def _warn_unless_steps(run: Series, counts: Counts) -> None:
    spans = [steps[-1] - steps[0] for steps in series_steps.list_counters(run).values()]
    span = counts[-1] - counts[0]
    if spans and not any(series_steps.are_near(span, other) for other in spans):
        warn(
            f"The average was updated {span} times in {spans[0]} steps of this run. Counts and "
            "decays here go by its updates, and not by steps."
        )
