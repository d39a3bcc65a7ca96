"""Settles the rule by which a run kept its average, and holds it against the values."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax_ema._base.errors import CheckpointError, FlagsNeeded, listing, warn
from jax_ema._core.decay import Decay, Schedule, as_schedule, rates64
from jax_ema._files.optimizers.chain_source import AverageRule
from jax_ema._files.reading.result import Average
from jax_ema._files.saved_run import run_step
from jax_ema.posthoc import _motion
from jax_ema.posthoc._motion import Share
from jax_ema.posthoc._own_rules import StoredRule
from jax_ema.posthoc._profiles import History
from jax_ema.pytorch._runs import average_check

_WRONG_THROUGHOUT, _WRONG_ONCE = 1.2, 2.5  # Factors of 1 - decay.
OVERRULE = "If you know better, pass check_values=False (--no-check-values)."
_SAME_RATE = 0.01  # Relative.


@dataclasses.dataclass(frozen=True)
class Track:
    """One average through a run's checkpoints.

    Attributes:
        name: What the checkpoints call it.
        paths: The checkpoints, as are `counts` and `averages`.
        shares: What the values say of the gap that ends at each position.
        is_checked: Whether they may overrule the caller and the files.
        are_counts_given: Whether `counts` are the caller's.
    """

    name: str
    paths: Sequence[Path]
    counts: Sequence[int]
    averages: Sequence[Average]
    shares: Mapping[int, Share]
    is_checked: bool
    are_counts_given: bool

    def find_history(self, decay: Decay | None, debias: bool) -> History:
        """The files' rule, unless they have none or only the given one fits the values.

        With `debias`, the averages started at zero, and have been divided to make up for that.
        """
        given = None if decay is None else as_schedule(decay)
        saved = [average.claim.saved for average in self.averages if average.claim.saved]
        if len(saved) == len(self.averages):
            history = self._find_own_history(StoredRule(saved, self.counts), given)
        else:
            history = self._find_other_history(None if given is None else History(given))
            history = History(history.schedule, history.every, debias=debias)
        self._require_known_unit(history)
        if self.is_checked:
            self._check_values(history)
        return history

    def _find_own_history(self, rule: StoredRule, given: Schedule | None) -> History:
        """The states can refute a given rule exactly, so the values need not choose."""
        if (schedule := given or rule.find_schedule()) is None:
            raise self._explain_lack_of_rule()
        history = rule.make_history(schedule)
        rule.check(history)
        if given or rule.confirms(history):
            return history
        halved = rule.make_history(rule.find_schedule(assumed_stride=2) or schedule)
        if not self._values_favour(history, over=halved):
            raise FlagsNeeded.of(
                f"The checkpoints in {self.paths[0].parent} store a decay for {self.name!r}, but "
                "not whether it acted on every call, and their values do not confirm that. Open "
                "the folder with posthoc.read(folder, decay=...) (--stored-decay), and pass what "
                f"ema was given: the number, about {schedule(0):.7g}, or a preset that skips "
                "calls.",
                *("--stored-decay", "DECAY"),
            )
        return history

    def _find_other_history(self, given: History | None) -> History:
        stored = self._read_rule()
        history = self._choose(stored, given) if stored and given else stored or given
        if history is None:
            raise self._explain_lack_of_rule()
        return history

    def _require_known_unit(self, history: History) -> None:
        """Under gradient accumulation, a script may update its own average on each micro-step."""
        last = self.averages[-1]
        if self.are_counts_given or last.claim.bookkeeping.count is not None:
            return
        if not run_step.accumulates(last.copies.average.index.whole):
            return
        decay = 1 - _find_mean_rate(history.schedule, self.counts[-1])
        if not self._values_favour(history, over=History(as_schedule(decay**2))):
            raise CheckpointError(
                f"The run in {self.paths[0].parent} accumulates gradients, and nothing shows "
                f"whether {self.name!r} was updated on each step or on each micro-step. Give its "
                "updates up to each checkpoint with steps={name: count, ...} (--stored-step)."
            )

    @property
    def _layout_preset(self) -> str | None:
        last = self.averages[-1]
        return last.claim.bookkeeping.preset or last.layout.preset

    def _read_rule(self) -> History | None:
        """None unless every checkpoint stores the same rule."""
        first, *rest = map(self._describe_rule, self.averages)
        schedule = average_check.make_schedule(first) if all(r == first for r in rest) else None
        return None if schedule is None else History(schedule, first.every)

    def _describe_rule(self, average: Average) -> AverageRule:
        return AverageRule.of(self._layout_preset, average.claim.bookkeeping.settings)

    def _choose(self, stored: History, given: History) -> History:
        """A bare number in the files is only where the rule ends: the caller may know its start."""
        is_whole = self._layout_preset is not None
        count = self.counts[-1] if is_whole else average_check.AFTER_ANY_WARM_UP
        ours, theirs = (_find_mean_rate(history.schedule, count) for history in (stored, given))
        if math.isclose(ours, theirs, rel_tol=_SAME_RATE):
            return stored if is_whole else given
        conflict = (
            f"The checkpoints store a decay of {1 - ours:.7g} for {self.name!r}, and "
            f"{1 - theirs:.7g} was given."
        )
        if self.is_checked and not self._values_favour(given, over=stored):
            raise CheckpointError(
                f"{conflict} The values do not favour the given one. Omit decay= (--stored-decay). "
                + OVERRULE
            )
        warn(f"{conflict} The given one counts.")
        return given

    def _explain_lack_of_rule(self) -> CheckpointError:
        remedy = "Open the folder with posthoc.read(folder, decay=...) (--stored-decay)."
        if preset := self._layout_preset:
            remedy += f" For this layout, the rule is presets.{preset}(...)."
        if self.shares:
            remedy += f" The values suggest a decay of {self._describe_decay()}."
        return FlagsNeeded.of(
            f"The checkpoints in {self.paths[0].parent} do not store one rule for the average "
            f"{self.name!r}. {remedy}",
            *("--stored-decay", "DECAY"),
        )

    def _list_excesses(self, history: History) -> dict[int, float]:
        gaps = dict(enumerate(itertools.pairwise(self.counts), 1))
        return {
            number: share.find_excess(1 - history.find_kept_share(*gaps[number]))
            for number, share in self.shares.items()
        }

    def _is_wrong(self, history: History) -> bool:
        excesses = list(self._list_excesses(history).values())
        bound = _WRONG_THROUGHOUT if len(excesses) > 2 else (_WRONG_THROUGHOUT + _WRONG_ONCE) / 2
        return bool(excesses) and bool(np.median(excesses) > bound)

    def _values_favour(self, history: History, over: History) -> bool:
        """Values that fit both rules, or neither, favour none."""
        return not self._is_wrong(history) and self._is_wrong(over)

    def _check_values(self, history: History) -> None:
        if self._is_wrong(history):
            preset = self._layout_preset
            raise CheckpointError(
                f"The average {self.name!r} in {self.paths[0].parent} does not move as "
                f"{history.schedule!r} says: its values suggest a decay of "
                f"{self._describe_decay()} for each count. Pass decay= (--stored-decay) the rule "
                "that the run used"
                + (f", which for this layout is presets.{preset}(...). " if preset else ". ")
                + OVERRULE
            )
        odd = [n for n, excess in self._list_excesses(history).items() if excess > _WRONG_ONCE]
        if odd:
            raise CheckpointError(
                f"The average {self.name!r} does not follow from the checkpoint before in all of "
                f"{self.paths[0].parent}. It may be that it was reset, had another decay, or is "
                "another run's. "
                "Keep only the checkpoints after the break, or pass decay= a schedule for the "
                f"whole run. {OVERRULE}"
                + listing(
                    "breaks", (f"{self.paths[n - 1].name} to {self.paths[n].name}" for n in odd)
                )
            )

    def _describe_decay(self) -> str:
        gaps = [self.counts[number] - self.counts[number - 1] for number in self.shares]
        return _motion.describe_decay(list(self.shares.values()), gaps)


def _find_mean_rate(schedule: Schedule, count: int) -> float:
    """For each call, over one stride of the schedule."""
    rates = rates64(schedule, np.arange(count, count + schedule._stride))
    return float(1 - np.prod(1 - rates) ** (1 / schedule._stride))
