"""PyTorch's learning-rate schedulers, read from their saved state and moved on to a later step."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import holds_any, join, keep_outermost, last, parent, relative
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Group


def locate(index: Index) -> list[str]:
    """The schedulers that are no part of another. A script may save a `last_epoch` of its own."""
    optimizers = optimizer_states.locate(index)
    counted = (
        at
        for at in index.holders("last_epoch")
        if index.has(at, "base_lrs") or not holds_any(at, optimizers)
    )
    return keep_outermost([*counted, *index.holders("_schedulers")])


def count_calls(index: Index, at: str) -> int | None:
    own = index.count(at, "last_epoch")
    return index.count(at, "_schedulers.0.last_epoch") if own is None else own


def read_list(index: Index, at: str) -> list[Any]:
    locations = (join(at, str(number)) for number in itertools.count())
    return [index.value(location) for location in itertools.takewhile(index.has, locations)]


class _State:
    def __init__(self, index: Index, at: str, group: Group, number: int) -> None:
        self.index, self.at, self.group, self.number = index, at, group, number

    def __getitem__(self, key: str) -> Any:
        return self.index.value(self.at, key)

    @property
    def base(self) -> float:
        return float(self[f"base_lrs.{self.number}"])

    def list_children(self) -> list["_State"]:
        count = len(read_list(self.index, join(self.at, "_schedulers")))
        locations = (join(self.at, "_schedulers", str(n)) for n in range(count))
        return [_State(self.index, location, self.group, self.number) for location in locations]


def _anneal(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _multi_step(s: _State, t: int) -> float:
    milestones = s.index.under(join(s.at, "milestones")).items()
    return float(s.base * s["gamma"] ** sum(n for key, n in milestones if int(last(key)) <= t))


def _find_cycle(s: _State, t: int) -> tuple[int, int]:
    """How far into its cycle a restarting cosine is, and that cycle's length."""
    length = s["T_0"]
    while s["T_mult"] > 1 and t >= length:
        t, length = t - length, length * s["T_mult"]
    return t % length, length


def _one_cycle(s: _State, t: int, what: str = "lr") -> float:
    count, start = len(read_list(s.index, join(s.at, "_schedule_phases"))), 0.0
    for number in range(count):
        phase = f"_schedule_phases.{number}"
        end = s[f"{phase}.end_step"]
        if t <= end or number == count - 1:
            break
        start = end
    first, final = (s.group.settings[s[f"{phase}.{side}_{what}"]] for side in ("start", "end"))
    share = (t - start) / (end - start)
    is_linear = s["_anneal_func_type"] == "linear"
    return float(first + (final - first) * share if is_linear else _anneal(first, final, share))


def _sequential(s: _State, t: int) -> float:
    starts = [0, *read_list(s.index, join(s.at, "_milestones"))]
    active = bisect.bisect_right(starts, t) - 1
    return _compute(s.list_children()[active], t - starts[active])


def _chained(s: _State, t: int) -> float:
    children = s.list_children()
    return children[0].base * math.prod(_compute(c, t) / c.base for c in children)


# By all the keys of its rule: the rate after t calls.
_RATES: dict[str, Callable[[_State, int], float]] = {
    "_milestones _schedulers": _sequential,
    "_schedulers": _chained,
    "_schedule_phases": _one_cycle,
    "step_size gamma": lambda s, t: s.base * s["gamma"] ** (t // s["step_size"]),
    "milestones gamma": _multi_step,
    "T_0 T_mult eta_min": lambda s, t: _anneal(
        s.base, s["eta_min"], operator.truediv(*_find_cycle(s, t))
    ),
    "T_max eta_min": lambda s, t: _anneal(s.base, s["eta_min"], t / s["T_max"]),
    "start_factor end_factor total_iters": lambda s, t: (
        s.base
        * (s["start_factor"] + (s["end_factor"] - s["start_factor"]) * min(t / s["total_iters"], 1))
    ),
    "factor total_iters": lambda s, t: s.base * (s["factor"] if t < s["total_iters"] else 1),
    "power total_iters": lambda s, t: s.base * (1 - min(t / s["total_iters"], 1)) ** s["power"],
    "gamma": lambda s, t: s.base * s["gamma"] ** t,
}


# What any scheduler may keep, and what some keep beside their rule.
_BESIDE_THE_RULE = {
    *("base_lrs", "last_epoch", "_last_lr", "_step_count", "_is_initial", "verbose", "optimizer"),
    *("_get_lr_called_within_step", "T_i", "T_cur", "total_steps", "_anneal_func_type"),
    *("anneal_func", "cycle_momentum", "use_beta1"),
}
_WITHOUT_A_FORMULA = {"lr_lambdas"}  # The function is not in the file.
# CyclicLR's, whose count is all its state.
_CYCLIC = {
    *("max_lrs", "total_size", "step_ratio", "mode", "gamma", "scale_mode", "_scale_fn_custom"),
    *("_scale_fn_ref", "base_momentums", "max_momentums"),
}


def _list_rule_keys(index: Index, at: str) -> set[str]:
    names = (*index.under(at), *(relative(c, at) for c in index.containers if parent(c) == at))
    return {name.partition(".")[0] for name in names} - _BESIDE_THE_RULE - {""}


def list_unknown_keys(index: Index, at: str) -> list[str]:
    """Of a scheduler that may keep or set more than its count and the rate; else nothing."""
    keys = _list_rule_keys(index, at)
    if keys == _WITHOUT_A_FORMULA or any(keys == set(rule.split()) for rule in _RATES):
        return []
    if "max_lrs" in keys and keys <= _CYCLIC:
        return ["cycle_momentum"] if index.value(at, "cycle_momentum") else []
    return sorted(key for key in keys if index.value(at, key) or index.under(join(at, key)))


def _compute(s: _State, t: int) -> float:
    """A scheduler with any further key may follow another rule, as CyclicLR with its `gamma`."""
    own = _list_rule_keys(s.index, s.at)
    return next(formula for keys, formula in _RATES.items() if own == set(keys.split()))(s, t)


def find_settings(index: Index, at: str, group: Group, number: int, t: int) -> dict[str, float]:
    """What the scheduler has set in the optimizer's group after t calls, by key.

    Nothing, unless the formula also gives the rate that is stored: a script may have its own.
    """
    state = _State(index, at, group, number)
    try:
        then = _compute(state, count_calls(index, at) or 0)
        if not math.isclose(then, group.settings["lr"], rel_tol=1e-6, abs_tol=1e-15):
            return {}
        found = {"lr": _compute(state, t)}
        if state["cycle_momentum"]:
            found["betas.0" if state["use_beta1"] else "momentum"] = _one_cycle(
                state, t, "momentum"
            )
    except (StopIteration, TypeError, ValueError, LookupError, ArithmeticError):
        return {}
    return found


def find_counters(index: Index, at: str, t: int, rates: list[float]) -> dict[str, float]:
    """The scheduler's own entries after t calls, by their whole names."""
    found: dict[str, float] = {"last_epoch": t, "_step_count": t + 1}
    found |= {f"_last_lr.{number}": rate for number, rate in enumerate(rates)}
    if index.count(at, "T_0") and index.count(at, "T_mult"):
        found["T_cur"], found["T_i"] = _find_cycle(
            _State(index, at, Group(None, {}, range(0)), 0), t
        )
    found = {join(at, key): value for key, value in found.items() if index.has(at, key)}
    for child, calls, is_running in _list_children_calls(index, at, t):
        if is_running or calls != count_calls(index, child):
            found |= find_counters(index, child, calls, rates if is_running else [])
    return found


def _list_children_calls(index: Index, at: str, t: int) -> Iterator[tuple[str, int, bool]]:
    """Each that has begun, with its calls and whether it still runs. In a sequence, one does."""
    milestones = read_list(index, join(at, "_milestones"))
    count = len(read_list(index, join(at, "_schedulers")))
    spans = itertools.pairwise([0, *milestones, t + 1]) if milestones else [(0, t + 1)] * count
    for number, (start, stop) in enumerate(spans):
        if start <= t:
            yield join(at, "_schedulers", str(number)), min(t, stop - 1) - start, t < stop
