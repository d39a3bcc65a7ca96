"""Moves a PyTorch checkpoint's epochs, schedulers and learning rates on to a later step."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

from jax_ema._base import keywords
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within_any, join
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer
from jax_ema.pytorch._runs import schedulers
from jax_ema.pytorch._runs.step_counters import Advance, Numbers, Progress

_EPOCHS = re.compile(
    r"([^.]*\.)?(((start|cur|current|last|next)_)?epoch|epochs_(done|run|trained|completed))"
)
_IMAGES = re.compile(r"([^.]*\.)?cur_nimg")
_SAME_RATE = 1e-4  # Relative. Optax works in float32.
_NEW_RATE = 0.01  # Relative. A smaller change may be only the error of the probe.


@dataclasses.dataclass
class SchedulerAdvance:
    """`given` has the caller's numbers, and `epochs_ended` is from a trainer that counts those.

    `numbers` and `stuck` collect the result.
    """

    progress: Progress
    optimizers: list[Optimizer]
    measure_rate: Callable[[Group, int], float]
    given: Numbers
    epochs_ended: int | None
    numbers: Numbers = dataclasses.field(default_factory=dict)
    stuck: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def index(self) -> Index:
        return self.progress.index

    @property
    def now(self) -> int:
        return self.progress.now

    def run(self) -> Advance:
        if self.now == self.progress.then:
            return Advance()
        self._advance_epochs()
        scheduled = [o for at in schedulers.locate(self.index) for o in self._advance(at)]
        for optimizer in self.optimizers:
            if not any(optimizer is other for other in scheduled):
                self._copy_rates(optimizer)
        return Advance(self.numbers, self.stuck)

    def _list_counters(self, pattern: re.Pattern[str]) -> Numbers:
        """Less the schedulers' own, and a script's arguments, which say where it began."""
        apart = [*keywords.ARGUMENTS, *schedulers.locate(self.index)]
        names = filter(pattern.fullmatch, self.index.entries)
        found = {name: self.index.value(name) for name in names if not is_within_any(name, apart)}
        return {name: value for name, value in found.items() if isinstance(value, int | float)}

    @functools.cached_property
    def _epochs_passed(self) -> float | None:
        """By the first of the file's epochs that the caller has given anew."""
        epochs = self._list_counters(_EPOCHS).items()
        return next((self.given[name] - old for name, old in epochs if name in self.given), None)

    def _advance_epochs(self) -> None:
        epochs, unknown = self._list_counters(_EPOCHS), self._list_counters(_IMAGES)
        if self._epochs_passed is None:
            unknown |= epochs
        else:
            self.numbers |= {name: old + self._epochs_passed for name, old in epochs.items()}
        for name in unknown.keys() - self.given.keys():
            self.stuck[name] = f"JAX counts only steps. Pass counters={{{name!r}: ...}}"

    def _advance(self, location: str) -> list[Optimizer]:
        """Moves a scheduler on, and gives the optimizers whose rate it settles."""
        if self.index.has(location, "patience"):
            return []  # It follows the loss, and reads the rate from its optimizer.
        owners = self._find_owners(location)
        if owners is None:
            self.stuck[location] = "nothing says which optimizer's scheduler it is"
        if not owners:
            return []
        if (calls := self._find_calls(location, owners)) is None:
            counter = join(location, "last_epoch")
            self.stuck[location] = f"it may count epochs. Pass counters={{{counter!r}: ...}}"
            return owners
        for optimizer in owners:
            self._set_rates(location, optimizer, calls)
        return owners

    def _find_owners(self, location: str) -> list[Optimizer] | None:
        """Nothing if it is another model's scheduler, and None if it may be."""
        rates = schedulers.read_list(self.index, join(location, "_last_lr"))
        owners = [o for o in self.optimizers if [g.settings.get("lr") for g in o.groups] == rates]
        if owners or len(optimizer_states.locate(self.index)) == 1:
            return owners or self.optimizers
        return [] if rates else None

    def _find_calls(self, location: str, owners: list[Optimizer]) -> int | None:
        """By the steps, the caller or the epochs, whichever the scheduler has kept pace with."""
        calls = schedulers.count_calls(self.index, location)
        if calls is not None and self.progress.keeps_pace(calls):
            return calls + self.progress.taken
        groups = (optimizer.groups[0] for optimizer in owners)
        if self.progress.then is None and any(self._follows_tx(location, g) for g in groups):
            return self.now
        if (given := self.given.get(join(location, "last_epoch"))) is not None:
            return int(given)
        passed = self._epochs_passed if self.epochs_ended is None else self.epochs_ended
        if calls is None or passed is None:
            return None
        is_paced = any(abs(calls - old) <= 1 for old in self._list_counters(_EPOCHS).values())
        return calls + int(passed) if is_paced else None

    def _copy_rates(self, optimizer: Optimizer) -> None:
        """Without a scheduler, PyTorch goes on at the rate in the file."""
        for group in optimizer.groups:
            old, new = group.settings.get("lr"), self.measure_rate(group, self.now)
            if (
                isinstance(old, float)
                and new >= 0
                and not math.isclose(old, new, rel_tol=_NEW_RATE)
            ):
                self.numbers[join(group.location, "lr")] = new

    def _set_rates(self, location: str, optimizer: Optimizer, calls: int) -> None:
        changes = [
            schedulers.find_settings(self.index, location, group, number, calls)
            or {"lr": self.measure_rate(group, self.now)}
            for number, group in enumerate(optimizer.groups)
        ]
        if unknown := schedulers.list_unknown_keys(self.index, location):
            self.stuck[location] = (
                "its count and its rate can be moved on, but not what else it may keep or set "
                f"({', '.join(unknown)})"
            )
        if any(math.isnan(own["lr"]) for own in changes):
            self.stuck[location] = "the file lacks the formula for its rate. Pass tx="
            changes = [{"lr": group.settings["lr"]} for group in optimizer.groups]
        for group, own in zip(optimizer.groups, changes, strict=True):
            self.numbers |= {join(group.location, key): value for key, value in own.items()}
        rates = [own["lr"] for own in changes]
        self.numbers = schedulers.find_counters(self.index, location, calls, rates) | self.numbers

    def _follows_tx(self, location: str, group: Group) -> bool:
        """Whether it has tx's rates, call for step, over a stretch in which they change."""

        def is_rate_at(step: int, rate: float) -> bool:
            return math.isclose(rate, self.measure_rate(group, step), rel_tol=_SAME_RATE)

        stored, calls = group.settings["lr"], schedulers.count_calls(self.index, location)
        if calls is None or not is_rate_at(calls, stored):
            return False
        later = schedulers.find_settings(self.index, location, group, 0, self.now).get("lr", stored)
        will_change = not math.isclose(later, stored, rel_tol=_SAME_RATE) and is_rate_at(
            self.now, later
        )
        return will_change or not is_rate_at(0, stored)
