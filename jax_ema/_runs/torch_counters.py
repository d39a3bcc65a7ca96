"""Moves a PyTorch checkpoint's counters and learning rates on to a later step."""

import dataclasses
import math
import re
from collections.abc import Callable

from jax_ema._index import keywords
from jax_ema._index.index import Index
from jax_ema._index.locations import join, parent
from jax_ema._optimizers import optimizer_states, schedulers
from jax_ema._optimizers.optimizer_states import Group, Optimizer
from jax_ema._read.decision import Average

Numbers = dict[str, float]
# Batch norm's count, and fairseq's and Lightning's progress, if they have kept pace with the steps.
_PACED = re.compile(
    r"num_batches_tracked$|^optimizer_history\.\d+\.num_updates$"
    r"|^loops\.fit_loop\.epoch_loop\.(state_dict\._batches_that_stepped"
    r"|(batch_progress|scheduler_progress|.*optim_progress\.optimizer\.\w+)\.total\.\w+"
    r"|manual_optimization\.optim_step_progress\.total\.\w+)$"
)
_EPOCHS = re.compile(r"([^.]*\.)?(epoch|start_epoch|cur_nimg)")
_SAME_RATE = 1e-4  # Relative. Optax works in float32.


def advance_steps(index: Index, found: list[Optimizer], then: int | None, now: int) -> Numbers:
    """`then` is the step of the file, if that is known."""
    steps = (join(o.location, "state", key, "step") for o in found for key in o.keys)
    numbers: Numbers = dict.fromkeys(filter(index.entries.__contains__, steps), now)
    if then is None:
        return numbers
    own = optimizer_states.list_step_names(o.location for o in found)
    for name in (*own, *filter(_PACED.search, index.entries)):
        # A script may save the number of its last step, counted from 0.
        if (count := index.count(name)) is not None and count - then in (-1, 0):
            numbers[name] = now + count - then
    return numbers


def advance_average(average: Average, count: int) -> Numbers:
    """The average's own counter, which lies in it or beside it."""
    stored, old = average.copies.average, average.claim.bookkeeping.count
    at = stored.location
    holders = (
        at,
        join(at, "config.json"),
        parent(at),
        parent(parent(at)),
        "averaging_state",
        "ema_state_dict",
        *(parent(aside.candidate.location) for aside in average.claim.asides),
    )
    for name in (join(holder, key) for holder in holders for key in keywords.COUNTERS):
        if old is not None and stored.index.count(name) == old:
            return {name: count}
    return {}


@dataclasses.dataclass
class SchedulerAdvance:
    """Moves learning-rate schedulers from the step `then` to `now`, if they count steps.

    `numbers` collects the new entries, and `stuck` the reason for each one that stays.
    """

    index: Index
    optimizers: list[Optimizer]
    then: int | None
    now: int
    measure_rate: Callable[[Group, int], float]
    numbers: Numbers = dataclasses.field(default_factory=dict)
    stuck: list[str] = dataclasses.field(default_factory=list)

    def run(self) -> None:
        if self.now == self.then:
            return
        for location in schedulers.locate(self.index):
            self._advance(location)
        epochs = filter(_EPOCHS.fullmatch, self.index.entries)
        self.stuck += [f"{name}: JAX counts only steps" for name in epochs]

    def _advance(self, location: str) -> None:
        rates = schedulers.read_list(self.index, join(location, "_last_lr"))
        owners = [o for o in self.optimizers if [g.settings.get("lr") for g in o.groups] == rates]
        if not self._counts_steps(location, owners):
            if owners or not rates:
                self.stuck.append(f"{location} and its rate: it is not known to count steps")
        elif not owners:
            self.stuck.append(f"{location}: it is no scheduler of this optimizer")
        else:
            for optimizer in owners:
                self._set_rates(location, optimizer)

    def _counts_steps(self, location: str, owners: list[Optimizer]) -> bool:
        if self.index.has(location, "patience"):
            return False
        if self.then is None:
            return any(self._follows_tx(location, optimizer.groups[0]) for optimizer in owners)
        return schedulers.count_calls(self.index, location) == self.then

    def _set_rates(self, location: str, optimizer: Optimizer) -> None:
        changes = [
            schedulers.find_settings(self.index, location, group, number, self.now)
            or {"lr": self.measure_rate(group, self.now)}
            for number, group in enumerate(optimizer.groups)
        ]
        if unknown := schedulers.list_unknown_keys(self.index, location):
            self.stuck.append(
                f"whatever {location} sets besides the rate: its rule is not known here "
                f"({', '.join(unknown)})"
            )
        if any(math.isnan(own["lr"]) for own in changes):
            self.stuck.append(
                f"the rate of {location}: the file lacks its formula, and no tx= gave it"
            )
            changes = [{"lr": group.settings["lr"]} for group in optimizer.groups]
        for group, own in zip(optimizer.groups, changes, strict=True):
            self.numbers |= {join(group.location, key): value for key, value in own.items()}
        rates = [own["lr"] for own in changes]
        self.numbers = (
            schedulers.find_counters(self.index, location, self.now, rates) | self.numbers
        )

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
