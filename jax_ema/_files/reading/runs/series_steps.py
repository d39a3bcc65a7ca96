"""The order of a run's checkpoints and the step of each, by their names and their counters."""

import itertools
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._files.formats import file_names
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.runs import kohya
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.saved_run import run_step

Series = dict[Path, Checkpoint]
Counts = list[int]
_OTHER_UNIT = re.compile(r"(?i)(?<![a-z])(epochs?|ep|e|kimg|k|snapshot|milestone)(?![a-z])")
_MOST_STEPS = 10**8  # A larger number in a name is a date or a time.
_REMEDY = "Give each one's step with steps={name: step, ...} (--stored-step NAME=STEP)."


def _list_steps(ckpts: Collection[Checkpoint]) -> Counts | None:
    """Each one's stored step, if each has its own."""
    steps = [ckpt.step for ckpt in ckpts if ckpt.step is not None]
    return steps if len(set(steps)) == len(ckpts) else None


def find_places(chosen: Series) -> Iterable[tuple[int, ...]]:
    """For each checkpoint, a key that puts it in the run's order."""
    numbers = [(number,) for number in file_names.find_numbers(list(chosen)) or ()]
    if noted := kohya.list_steps(chosen):
        if not kohya.has_restarted(chosen):
            return [(step,) for step in noted]
    elif not file_names.find_named_steps(list(chosen)) and (stored := _list_steps(chosen.values())):
        _require_one_count(chosen, stored, numbers)
        return [(step,) for step in stored]
    if numbers:
        return numbers
    if len(set(map(file_names.find_pattern, chosen))) > 1:
        raise CheckpointError(
            "Neither the names nor the contents of these checkpoints give their order. If they are "
            "the parts of one checkpoint, pass the folder above. Otherwise put each one's step in "
            f"its name, as in step_500.pt.{listing('they are', map(str, chosen))}"
        )
    return map(file_names.list_whole_numbers, chosen)


def _require_one_count(chosen: Series, steps: list[Any], numbers: list[Any]) -> None:
    """A bare number may be a rank or a seed. But an optimizer's count may also start again."""
    by_number = [step for _, step in sorted(zip(numbers, steps, strict=False))]
    indexes = (ckpt._decision.index.whole for ckpt in chosen.values())
    if by_number != sorted(by_number) and not all(map(run_step.list_script_steps, indexes)):
        raise CheckpointError(
            "The numbers in these names and the optimizers' counts give different orders. Put each "
            "one's step in its name, as in step_500.pt."
            + listing("counts", (f"{path.name}: {ckpt.step}" for path, ckpt in chosen.items()))
        )


def sort_by_step(named: list[tuple[str, Checkpoint]]) -> list[tuple[str, Checkpoint]]:
    """Oldest first, if each shows a step of its own. A shell puts step_10000 before step_9000."""
    ckpts = [ckpt for _, ckpt in named]
    for steps in (_list_steps(ckpts), file_names.find_named_steps([ckpt.path for ckpt in ckpts])):
        if steps and len(set(steps)) == len(named):
            return [named[at] for at in sorted(range(len(named)), key=steps.__getitem__)]
    return named


def end_at(step: int, series: Series) -> list[Path]:
    """The checkpoints up to a step. As for `read`, the number of an Orbax folder comes first."""
    paths = list(series)
    orbax = [ckpt._decision.index.whole.contents.step for ckpt in series.values()]
    stored = [ckpt.step for ckpt in series.values()]
    for steps in (orbax, stored, file_names.find_numbers(paths) or []):
        if step in steps:
            return paths[: list(steps).index(step) + 1]
    raise CheckpointError(
        f"No checkpoint in {paths[0].parent} has the step {step}. Pass the step of one of them."
        + listing("they are", (path.name for path in paths))
    )


def find_steps(run: Series) -> Counts:
    """The steps of checkpoints that are in order. All the counters must agree on them."""
    found, paths = list_counters(run), list(run)
    numbers = file_names.find_numbers(paths)
    is_named = bool(file_names.find_named_steps(paths))
    if numbers and is_rising(numbers) and (is_named or (not found and _may_be_steps(run, numbers))):
        found["the names"] = numbers
    if not found:
        raise CheckpointError(
            f"The checkpoints in {paths[0].parent} store no step, and their names may count epochs "
            f"or saves. {_REMEDY}{listing('they are', (path.name for path in paths))}"
        )
    first, *others = found.values()
    if not all(all(map(are_near, first, other)) for other in others):
        raise CheckpointError(
            f"The counters of the checkpoints in {paths[0].parent} disagree. {_REMEDY}"
            + listing("by", (f"{source}: {steps}" for source, steps in found.items()))
        )
    return first


def list_counters(run: Series) -> dict[str, Counts]:
    """The counters that every checkpoint has and that rise. A run's planned length does not."""
    each = list(map(_read_counters, run.values()))
    shared = [name for name in each[0] if all(name in counters for counters in each)]
    found = {name: [counters[name] for counters in each] for name in shared}
    return {name: steps for name, steps in found.items() if is_rising(steps)}


def _read_counters(ckpt: Checkpoint) -> dict[str, int]:
    index = ckpt._decision.index.whole
    steps = run_step.count_steps(optimizer_states.read_all(index))
    own = {} if steps is None else {"the optimizer": steps}
    return own | run_step.list_script_steps(index)


def _may_be_steps(run: Series, numbers: Counts) -> bool:
    """Whether bare numbers, as in `0002000.pt` or `checkpoint-500`, count steps.

    Numbers that follow one another count epochs or saves, except where Orbax calls them steps.
    """
    if numbers[-1] >= _MOST_STEPS or any(map(_counts_epochs, run, run.values(), numbers)):
        return False
    steps = (ckpt.step for ckpt in run.values())  # Some of them may store one.
    if any(step and not are_near(step, n) for step, n in zip(steps, numbers, strict=True)):
        return False
    is_orbax = all(ckpt._decision.index.contents.step is not None for ckpt in run.values())
    return is_orbax or all(b - a > 1 for a, b in itertools.pairwise(numbers))


def _counts_epochs(path: Path, ckpt: Checkpoint, number: int) -> bool:
    is_stored = run_step.is_epoch(ckpt._decision.index.whole, number)
    return bool(_OTHER_UNIT.search(path.name)) or (is_stored and number > 1)


def is_rising(counts: Counts) -> bool:
    return all(a < b for a, b in itertools.pairwise(counts))


def are_near(a: int, b: int) -> bool:
    """A script may count from 0, and a gradient scaler skips a few of the optimizer's steps."""
    return math.isclose(a, b, rel_tol=0.01, abs_tol=1)
