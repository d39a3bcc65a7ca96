"""Adds the steps that were taken in JAX to the counters of a PyTorch checkpoint."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last
from jax_ema._files.optimizers.optimizer_states import Optimizer
from jax_ema._files.saved_run import run_step
from jax_ema.pytorch._runs import optax_counters, schedulers
from jax_ema.pytorch._runs.torch_run import TorchRun

Numbers = dict[str, float]


@dataclasses.dataclass
class Advance:
    """New `numbers` by location. `stuck` says by location why something cannot be moved on."""

    numbers: Numbers = dataclasses.field(default_factory=dict)
    stuck: dict[str, str] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Advance") -> "Advance":
        return Advance(self.numbers | other.numbers, self.stuck | other.stuck)


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has come since a file was saved.

    Attributes:
        index: The file.
        then: The step at which JAX took over, if the file shows it.
        now: JAX's step.
        updates_then: The count of the file's optimizer, or `then` if that keeps none.
        updates_now: The count of Optax's moments, or `now` if they keep none.
    """

    index: Index
    then: int | None
    now: int
    updates_then: int | None
    updates_now: int

    @classmethod
    def of(cls, run: TorchRun, found: list[Optimizer], state: Any, now: int) -> "Progress":
        """Optax's moments may lag behind its step, by a number that stays as `resume` set it.

        That is the steps which PyTorch skipped or, for moments that were started anew, all the
        steps before. Either way it leads to the counter of the file at which JAX took over.
        """
        then, ours = run.find_step(found), optax_counters.count_updates(state)
        theirs = run_step.count_steps(found)
        if ours is not None and theirs is not None:
            counts = {theirs, *run_step.list_script_steps(run.index).values()}
            counts.add(run.find_scheduler_calls() or theirs)
            then = next((n for n in (theirs + now - ours, now - ours) if n in counts), then)
        return cls(
            run.index, then, now, then if theirs is None else theirs, now if ours is None else ours
        )

    @property
    def taken(self) -> int:
        return 0 if self.then is None else self.now - self.then

    def keeps_pace(self, count: int | None) -> bool:
        """Whether a count in the file is one of steps."""
        if count is None or self.updates_then is None:
            return False
        return count == self.then or run_step.keeps_pace(self.index, count, self.updates_then)


def advance(progress: Progress, found: list[Optimizer], given: Numbers) -> Advance:
    """For the optimizers' and the script's counters. `given` has the caller's numbers."""
    index = progress.index
    steps = (join(o.location, "state", key, "step") for o in found for key in o.keys)
    result = Advance(dict.fromkeys(filter(index.entries.__contains__, steps), progress.updates_now))
    names = run_step.list_step_names(o.location for o in found)
    needed = {name for name in names if name not in given and not run_step.may_be_length(name)}
    for name, count in _read_counts(index, [*names, *_list_bystanders(index)]).items():
        if _counts_steps(progress, name, count):
            result.numbers[name] = count + progress.taken
        elif progress.taken and name in needed:
            result.stuck[name] = (
                f"it is {count} after {progress.updates_then} updates, so it may count something "
                f"else, such as batches. Pass counters={{{name!r}: ...}}"
            )
    return result


def _read_counts(index: Index, names: Iterable[str]) -> dict[str, int]:
    return {name: count for name in names if (count := index.count(name)) is not None}


def _list_bystanders(index: Index) -> list[str]:
    """Batch norm's and fairseq's counts, which move on if they have kept pace with the steps."""
    return [
        name
        for name in index.entries
        if last(name) == "num_batches_tracked"
        or (name.startswith("optimizer_history.") and last(name) == "num_updates")
    ]


def _counts_steps(progress: Progress, name: str, count: int) -> bool:
    """A script may save the number of its last step, counted from 0.

    A number that may be the run's planned length needs another count that is the same.
    """
    if run_step.may_be_length(name):
        calls = (
            schedulers.count_calls(progress.index, at) for at in schedulers.locate(progress.index)
        )
        others = {progress.then, progress.updates_then, *filter(progress.keeps_pace, calls)}
        return not others.isdisjoint((count, count + 1))
    return progress.keeps_pace(count) or progress.keeps_pace(count + 1)
