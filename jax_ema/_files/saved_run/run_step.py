"""The step at which a run was saved, by its script's counters and its optimizers'."""

from collections.abc import Iterable

from jax_ema._base import keywords
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last, parent
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Optimizer

_GLOBAL_STEP_KEYS = ("global_step", "global_steps")
_STEP_KEYS = (
    *(*_GLOBAL_STEP_KEYS, "step", "iteration", "iter", "iter_num", "current_iter"),
    *("meta.iter", "timestamp.Timestamp.batch", "timestamp.batch"),
)
_STEPS_OR_LENGTH = ("steps", "num_steps", "train_steps")  # These may be the run's planned length.
_KOHYA_STEP = "ss_steps"
_STATE_KEYS = ("", "state", "train_state", "training_state")
_EPOCH_KEYS = ("epoch", "start_epoch", "state.epoch", "meta.epoch")


def list_step_names(states: Iterable[str]) -> list[str]:
    """Where a script may save its step, given the location of each optimizer's state."""
    above = [at for state in states for at in (parent(parent(state)), parent(state))]
    holders = sorted((*_STATE_KEYS, *above), key=keywords.says_other)  # `best_state` is older.
    return [join(at, key) for at in holders for key in (*_STEP_KEYS, *_STEPS_OR_LENGTH)]


def list_script_steps(index: Index) -> dict[str, int]:
    """The counters that the script saved, at the top or beside an optimizer, likeliest first."""
    states = optimizer_states.locate(index)
    counts = {name: index.count(name) for name in list_step_names(states)}
    found = {name: count for name, count in counts.items() if count is not None}
    for state in states:
        if (name := join(parent(state), "step")) in found:
            found[name] = _count_updates(index, state, found[name])
    if (noted := read_kohya_step(index)) is not None:
        found[_KOHYA_STEP] = noted
    return found


def read_kohya_step(index: Index) -> int | None:
    """kohya's scripts note it in the header of each safetensors file."""
    text = index.contents.header.get(_KOHYA_STEP, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _count_updates(index: Index, state: str, step: int) -> int:
    """The `step` of a `TrainState` or an `nnx.Optimizer` counts the micro-steps of `MultiSteps`.

    It does if it is a whole number of those for each update, and then those since the last.
    """
    for at in optimizer_states.list_accumulators(index, state):
        updates, since = index.count(at, "gradient_step") or 0, index.count(at, "mini_step") or 0
        if step == since or (updates and step > since and (step - since) % updates == 0):
            return updates
    return step


def accumulates(index: Index) -> bool:
    """Whether the run has micro-steps between its steps."""
    states = optimizer_states.locate(index)
    return any(optimizer_states.list_accumulators(index, state) for state in states)


def find_step(index: Index) -> int | None:
    """The training step: the script's own, else the optimizer's, else the folder's number."""
    scripts = list_script_steps(index)
    if sure := [step for name, step in scripts.items() if not may_be_length(name)]:
        return sure[0]
    if (step := count_steps(optimizer_states.read_all(index))) is not None:
        return step
    if scripts:
        return next(iter(scripts.values()))
    number = index.contents.step
    return None if number is None or is_epoch(index, number) else number


def is_epoch(index: Index, number: int) -> bool:
    """Whether a number in a checkpoint's name is the epoch that it stores, counted from 0 or 1."""
    epochs = (index.count(key) for key in _EPOCH_KEYS)
    return any(epoch is not None and abs(epoch - number) <= 1 for epoch in epochs)


def count_steps(optimizers: Iterable[Optimizer]) -> int | None:
    """The most steps that any of them has taken. None if none counts its steps."""
    return max((step for optimizer in optimizers for step in optimizer.steps), default=None)


def may_be_length(name: str) -> bool:
    return last(name) in _STEPS_OR_LENGTH


def keeps_pace(index: Index, count: int, updates: int) -> bool:
    """Whether a count in a file is one of steps, where the optimizer has made so many updates.

    `GradScaler` skips the update of a step whose gradients overflow, so the steps may lead. A count
    of accumulated batches leads by at least a half. A `global_step` counts steps however far it
    leads, except that Lightning sums it over several optimizers.
    """
    if count == updates or 0 < count - updates < updates / 2:
        return True
    is_global = any(index.count(key) == count for key in _GLOBAL_STEP_KEYS)
    return is_global and len(optimizer_states.locate(index)) == 1
