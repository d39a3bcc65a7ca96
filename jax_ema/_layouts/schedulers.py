"""PyTorch's learning-rate schedulers, read from their saved state and moved on to a later step."""

import bisect
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from jax_ema._layouts.optimizers import Group
from jax_ema._layouts.tree import Tree, is_within, join, last


def locate(tree: Tree) -> list[str]:
    """The schedulers that are no part of another."""
    found = dict.fromkeys([*tree.holders("last_epoch"), *tree.holders("_schedulers")])
    return [at for at in found if not any(at != o and is_within(at, o) for o in found)]


def count_calls(tree: Tree, at: str) -> int | None:
    own = tree.count(at, "last_epoch")
    return tree.count(at, "_schedulers.0.last_epoch") if own is None else own


def read_list(tree: Tree, at: str) -> list[Any]:
    places = (join(at, str(number)) for number in itertools.count())
    return [tree.value(place) for place in itertools.takewhile(tree.has, places)]


class _State:
    def __init__(self, tree: Tree, at: str, group: Group, number: int) -> None:
        self.tree, self.at, self.group, self.number = tree, at, group, number

    def __getitem__(self, key: str) -> Any:
        return self.tree.value(self.at, key)

    @property
    def base(self) -> float:
        return float(self[f"base_lrs.{self.number}"])

    def list_children(self) -> list["_State"]:
        count = len(read_list(self.tree, join(self.at, "_schedulers")))
        places = (join(self.at, "_schedulers", str(n)) for n in range(count))
        return [_State(self.tree, place, self.group, self.number) for place in places]


def _anneal(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _multi_step(s: _State, t: int) -> float:
    milestones = s.tree.under(join(s.at, "milestones")).items()
    return float(s.base * s["gamma"] ** sum(n for key, n in milestones if int(last(key)) <= t))


def _find_cycle(s: _State, t: int) -> tuple[int, int]:
    """How far into its cycle a restarting cosine is, and that cycle's length."""
    length = s["T_0"]
    while s["T_mult"] > 1 and t >= length:
        t, length = t - length, length * s["T_mult"]
    return t % length, length


def _one_cycle(s: _State, t: int, what: str = "lr") -> float:
    count, start = len(read_list(s.tree, join(s.at, "_schedule_phases"))), 0.0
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
    starts = [0, *read_list(s.tree, join(s.at, "_milestones"))]
    active = bisect.bisect_right(starts, t) - 1
    return _compute(s.list_children()[active], t - starts[active])


def _chained(s: _State, t: int) -> float:
    children = s.list_children()
    return children[0].base * math.prod(_compute(c, t) / c.base for c in children)


# By the keys that give it away: the rate after t calls. The first fit counts.
_RATES: dict[str, Callable[[_State, int], float]] = {
    "_milestones": _sequential,
    "_schedulers": _chained,
    "_schedule_phases": _one_cycle,
    "step_size gamma": lambda s, t: s.base * s["gamma"] ** (t // s["step_size"]),
    "milestones gamma": _multi_step,
    "T_0": lambda s, t: _anneal(s.base, s["eta_min"], operator.truediv(*_find_cycle(s, t))),
    "T_max": lambda s, t: _anneal(s.base, s["eta_min"], t / s["T_max"]),
    "start_factor": lambda s, t: (
        s.base
        * (s["start_factor"] + (s["end_factor"] - s["start_factor"]) * min(t / s["total_iters"], 1))
    ),
    "factor total_iters": lambda s, t: s.base * (s["factor"] if t < s["total_iters"] else 1),
    "power total_iters": lambda s, t: s.base * (1 - min(t / s["total_iters"], 1)) ** s["power"],
    "gamma": lambda s, t: s.base * s["gamma"] ** t,
}


def _compute(s: _State, t: int) -> float:
    return next(f for keys, f in _RATES.items() if s.tree.has(s.at, *keys.split()))(s, t)


def find_settings(tree: Tree, at: str, group: Group, number: int, t: int) -> dict[str, float]:
    """What the scheduler has set in the optimizer's group after t calls, by key.

    Nothing, unless the formula also gives the rate that is stored: a script may have its own.
    """
    state = _State(tree, at, group, number)
    try:
        then = _compute(state, count_calls(tree, at) or 0)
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


def find_counters(tree: Tree, at: str, t: int, rates: list[float]) -> dict[str, float]:
    """The scheduler's own entries after t calls, by their whole names."""
    found: dict[str, float] = {"last_epoch": t, "_step_count": t + 1}
    found |= {f"_last_lr.{number}": rate for number, rate in enumerate(rates)}
    if tree.count(at, "T_0") and tree.count(at, "T_mult"):
        found["T_cur"], found["T_i"] = _find_cycle(
            _State(tree, at, Group(None, {}, range(0)), 0), t
        )
    found = {join(at, key): value for key, value in found.items() if tree.has(at, key)}
    starts = [0, *read_list(tree, join(at, "_milestones"))]
    for number in range(len(read_list(tree, join(at, "_schedulers")))):
        start = starts[number] if starts[1:] else 0
        if start <= t:
            found |= find_counters(tree, join(at, "_schedulers", str(number)), t - start, rates)
    return found
