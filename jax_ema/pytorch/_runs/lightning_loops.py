"""Moves Lightning's place in its epoch on to a later step.

Lightning resumes by the trackers under `loops`, and not by `epoch` or `global_step`. It saves them
after a batch or after an epoch, and tells which by how `completed` lags behind the other counts.
"""

import dataclasses
import math
import re

from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, parent
from jax_ema.pytorch._runs.step_counters import Advance, Numbers

_EPOCHS = "loops.fit_loop.epoch_progress"
_BATCHES = "loops.fit_loop.epoch_loop.batch_progress"
_LOGGED_STEPS = "loops.fit_loop.epoch_loop.state_dict._batches_that_stepped"
_TOTAL = re.compile(r"loops\.fit_loop\.epoch_loop\.(?!val_loop|batch_progress).*\.total\.completed")
_STAGES = ("ready", "started", "processed", "completed")


@dataclasses.dataclass(frozen=True)
class _EpochPlace:
    """The epoch of the last batch, from 0, and the batches and steps that it has had so far."""

    epoch: int
    batches: int
    steps: int
    is_last: bool

    @property
    def whole_epochs(self) -> int:
        return self.epoch + self.is_last


@dataclasses.dataclass(frozen=True)
class Loops:
    """Lightning's trackers in a file. `steppers` are those that have counted every step."""

    index: Index
    steppers: list[str]

    @classmethod
    def find(cls, index: Index) -> "Loops | None":
        step = index.count("global_step")
        if not step or not index.has(_BATCHES, "is_last_batch"):
            return None
        totals = filter(_TOTAL.fullmatch, index.entries)
        steppers = [parent(parent(name)) for name in totals if index.count(name) == step]
        return cls(index, steppers) if steppers else None

    def advance(
        self, step: int, steps_per_epoch: int | None, epoch: float | None
    ) -> tuple[Advance, int | None]:
        """The numbers at this `global_step`, and the epochs that have ended since the file's.

        `epoch` is the caller's, if any.
        """
        old, taken = self._read_place(), step - self._count("global_step")
        if not (length := self._find_length(old, steps_per_epoch)):
            why = "the file does not show how long an epoch is. Pass steps_per_epoch="
            return self._stay(taken, epoch, why), None
        passed, before = divmod(old.steps + taken - 1, length.steps)
        is_last = before + 1 == length.steps
        batches = length.batches if is_last else round((before + 1) * _count_per_step(old, length))
        new = _EpochPlace(old.epoch + passed, batches, before + 1, is_last)
        more = passed * length.batches + new.batches - old.batches
        numbers = self._add_steps(taken) | self._place_steps(new)
        if old.is_last and new.is_last:
            numbers |= self._add_epochs(passed) | self._add(_BATCHES, "total", more)
        else:
            numbers[_LOGGED_STEPS] = step - 1
            numbers |= self._write_after_batch(new, self._count(_BATCHES, "total.ready") + more)
        if epoch not in (None, numbers["epoch"]):
            why = (
                f"at {length.steps} steps in an epoch, Lightning's epoch is now "
                f"{numbers['epoch']}, and not {epoch}. Leave it out of counters="
            )
            return self._stay(taken, epoch, why), None
        return Advance(numbers), new.whole_epochs - old.whole_epochs

    def _count(self, *location: str) -> int:
        return self.index.count(*location) or 0

    def _read_place(self) -> _EpochPlace:
        return _EpochPlace(
            self._count(_EPOCHS, "total.started") - 1,
            self._count(_BATCHES, "current.ready"),
            self._count(self.steppers[-1], "current.completed"),
            bool(self.index.value(_BATCHES, "is_last_batch")),
        )

    def _read_length(self, old: _EpochPlace) -> _EpochPlace | None:
        """The place at an epoch's end, if this epoch has reached it or the earlier ones show it."""
        if old.is_last and old.steps:
            return old
        batches = self._count(_BATCHES, "total.ready") - old.batches
        steps = self._count("global_step") - old.steps
        if old.epoch > 0 and all(n > 0 and n % old.epoch == 0 for n in (batches, steps)):
            return _EpochPlace(0, batches // old.epoch, steps // old.epoch, True)
        return None

    def _find_length(self, old: _EpochPlace, steps: int | None) -> _EpochPlace | None:
        """The place at an epoch's end. The caller's `steps` overrule the file."""
        known = self._read_length(old)
        if steps is None or (known and known.steps == steps):
            return known
        if steps < old.steps:
            raise ValueError(
                f"steps_per_epoch is {steps}, but like has had {old.steps} steps in one epoch."
            )
        return _EpochPlace(0, round(steps * _count_per_step(old, known or old)), steps, True)

    def _stay(self, taken: int, epoch: float | None, why: str) -> Advance:
        """For a caller who keeps the place in the epoch."""
        passed = 0 if epoch is None else int(epoch) - self._count("epoch")
        return Advance(self._add_steps(taken) | self._add_epochs(passed), {_BATCHES: why})

    def _add(self, tracker: str, part: str, count: int) -> Numbers:
        names = (join(tracker, part, stage) for stage in _STAGES)
        return {name: self._count(name) + count for name in names if name in self.index.entries}

    def _add_steps(self, taken: int) -> Numbers:
        totals = (self._add(tracker, "total", taken) for tracker in self.steppers)
        numbers = {name: count for own in totals for name, count in own.items()}
        return numbers | {_LOGGED_STEPS: self._count(_LOGGED_STEPS) + taken}

    def _add_epochs(self, passed: int) -> Numbers:
        numbers = self._add(_EPOCHS, "total", passed) | self._add(_EPOCHS, "current", passed)
        return numbers | {"epoch": self._count("epoch") + passed}

    def _place_steps(self, new: _EpochPlace) -> Numbers:
        return {join(at, "current", stage): new.steps for at in self.steppers for stage in _STAGES}

    def _write_after_batch(self, new: _EpochPlace, all_batches: int) -> Numbers:
        """As Lightning saves in `on_train_batch_end`: neither batch nor epoch is completed."""
        numbers: Numbers = {"epoch": new.epoch, join(_BATCHES, "is_last_batch"): new.is_last}
        for part, batches in (("total", all_batches), ("current", new.batches)):
            for stage in _STAGES:
                numbers[join(_BATCHES, part, stage)] = batches - (stage == "completed")
                numbers[join(_EPOCHS, part, stage)] = new.epoch + (stage in ("ready", "started"))
        return numbers


def _count_per_step(old: _EpochPlace, length: _EpochPlace) -> float:
    """The batches in a step. An epoch's last step may have fewer, and a batch may take several."""
    if length.batches < length.steps:
        return length.batches / length.steps
    if old.steps and not old.is_last:
        return old.batches // old.steps
    return math.ceil(length.batches / max(length.steps, 1))
