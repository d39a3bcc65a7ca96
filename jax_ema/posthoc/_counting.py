"""How many updates lie behind each of a run's checkpoints. It never guesses."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading import series
from jax_ema._files.reading.checkpoint import Checkpoint
from jax_ema._files.reading.decision import Average
from jax_ema._files.reading.series import Series
from jax_ema.pytorch._runs import torch_run

Counts = list[int]
_OTHER_UNIT = re.compile(r"(?i)(?<![a-z])(epochs?|ep|e|kimg|k|snapshot|milestone)(?![a-z])")
_MOST_STEPS = 10**8  # A larger number in a name is a date or a time.
_REMEDY = "Give each one's step with steps={name: step, ...} (--stored-step NAME=STEP)."


def find_counts(run: Series, averages: Sequence[Average]) -> Counts:
    """The average's own counter if it has one, since its rule follows that; else the steps."""
    stored = [average.claim.bookkeeping.count for average in averages]
    if not stored or None in stored:
        return _find_steps(run)
    counts = [
        (count or 0) * torch_run.count_calls_per_update(average)
        for count, average in zip(stored, averages, strict=True)
    ]
    if not _is_rising(counts):
        raise CheckpointError(
            "The average's counter starts again or stands still within this folder, so these are "
            "not one run's averages. Keep the checkpoints from its last start on."
            + listing("counters", (f"{p.name}: {n}" for p, n in zip(run, counts, strict=True)))
        )
    _warn_unless_steps(run, counts)
    return counts


def _warn_unless_steps(run: Series, counts: Counts) -> None:
    spans = [steps[-1] - steps[0] for steps in _list_stored_steps(run).values()]
    span = counts[-1] - counts[0]
    if spans and not any(_are_near(span, other) for other in spans):
        warn(
            f"The average was updated {span} times in {spans[0]} steps of this run. Counts and "
            "decays here go by its updates, and not by steps."
        )


def _find_steps(run: Series) -> Counts:
    found, paths = _list_stored_steps(run), list(run)
    numbers = series.find_name_numbers(paths)
    if numbers and _is_rising(numbers):
        is_named = all(series.NAMED_STEP.search(path.name) for path in paths)
        if is_named or (not found and _may_be_steps(run, numbers)):
            found["the names"] = numbers
    if not found:
        raise CheckpointError(
            f"The checkpoints in {paths[0].parent} store no step, and their names may count epochs "
            f"or saves. {_REMEDY}{listing('they are', (path.name for path in paths))}"
        )
    first, *others = found.values()
    if not all(all(map(_are_near, first, other)) for other in others):
        raise CheckpointError(
            f"The counters of the checkpoints in {paths[0].parent} disagree. {_REMEDY}"
            + listing("by", (f"{source}: {steps}" for source, steps in found.items()))
        )
    return first


def _list_stored_steps(run: Series) -> dict[str, Counts]:
    """The counters that every checkpoint has and that rise. A run's planned length does not."""
    each = list(map(_list_counters, run.values()))
    shared = [name for name in each[0] if all(name in counters for counters in each)]
    found = {name: [counters[name] for counters in each] for name in shared}
    return {name: steps for name, steps in found.items() if _is_rising(steps)}


def _list_counters(ckpt: Checkpoint) -> dict[str, int]:
    index = ckpt._decision.index.whole
    steps = optimizer_states.count_steps(index)
    own = {} if steps is None else {"the optimizer": steps}
    return own | optimizer_states.list_script_steps(index)


def _may_be_steps(run: Series, numbers: Counts) -> bool:
    """Whether bare numbers, as in `0002000.pt` or `checkpoint-500`, count steps.

    Numbers that follow one another count epochs or saves, except where Orbax calls them steps.
    """
    if numbers[-1] >= _MOST_STEPS or any(map(_counts_epochs, run, run.values(), numbers)):
        return False
    steps = (ckpt.step for ckpt in run.values())  # Some of them may store one.
    if any(step and not _are_near(step, n) for step, n in zip(steps, numbers, strict=True)):
        return False
    is_orbax = all(ckpt._decision.index.contents.step is not None for ckpt in run.values())
    return is_orbax or all(b - a > 1 for a, b in itertools.pairwise(numbers))


def _counts_epochs(path: Path, ckpt: Checkpoint, number: int) -> bool:
    is_stored = optimizer_states.is_epoch(ckpt._decision.index.whole, number)
    return bool(_OTHER_UNIT.search(path.name)) or (is_stored and number > 1)


def _is_rising(counts: Counts) -> bool:
    return all(a < b for a, b in itertools.pairwise(counts))


def _are_near(a: int, b: int) -> bool:
    """A script may count from 0, and a gradient scaler skips a few of the optimizer's steps."""
    return math.isclose(a, b, rel_tol=0.01, abs_tol=1)
