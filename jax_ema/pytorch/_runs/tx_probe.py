"""Measures an Optax transformation's settings by a few updates of tiny, made-up parameters."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._base import chains
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import state as states
from jax_ema._files.optimizers.counterparts import COUNTERPARTS, Moment
from jax_ema._files.optimizers.optimizer_states import Group
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.pytorch._runs import optax_counters, torch_run
from jax_ema.pytorch._runs.moments import Crossing

GRADIENT = 1e-6  # Too small for any clipping.


class Trial(NamedTuple):
    """The value of every element before one update. `call` is the number of the link's call."""

    step: int
    weight: float = 0
    gradient: float = 0
    moment: float = 0
    divisor: float = 1
    call: int = 1


class _Accumulation(NamedTuple):
    """For `optax.MultiSteps`: the call on which it acts, and whether it takes a mean or a sum."""

    last_call: int = 0
    is_mean: bool = False


def _init_tiny(tx: Any, params: Any) -> Any:
    tiny, everywhere = _fill(params, 0), placement.replicated(jax.tree.leaves(params))
    if isinstance(everywhere, jax.NamedSharding):  # For `shard_over`.
        tiny = jax.device_put(tiny, everywhere)
    return jax.tree.map(
        lambda node: states.ScalarsOnly(*node) if _is_link(node) else node,
        jax.device_get(tx.init(tiny)),
        is_leaf=_is_link,
    )


def _is_link(node: Any) -> bool:
    return isinstance(node, states.WeightEmaState) and not chains.is_averager(node)


def _mark_divisors(crossings: list[Crossing]) -> dict[Path, bool]:
    """For each moment's leaf in the state, whether the update is divided by it."""
    return {
        path: moment.is_divisor
        for crossing in crossings
        for moment, places in crossing.places.items()
        for path in places.values()
    }


class _TinyState:
    """tx's state for the tiny parameters. It is made once, and then filled for each trial."""

    def __init__(self, tx: Any, params: Any, crossings: list[Crossing]) -> None:
        state = _init_tiny(tx, params)
        self._leaves, self._structure = paths.named(state), jax.tree.structure(state)
        self._counters, self._links = optax_counters.locate(state), list(states.find(state))
        averages = {(*at, AVERAGES) for at in self._links}
        self._averages = [path for path in self._leaves if paths.ancestor(path, averages)]
        self.epsilons = {
            path: float(jnp.finfo(leaf.dtype).eps)
            for path, leaf in self._leaves.items()
            if torch_run.is_inexact(leaf)
        }
        self.accumulated = [path for path in self._leaves if "acc_grads" in path]
        self.mini_steps = [path for path in self._leaves if path[-1] == "mini_step"]
        self._is_divisor = _mark_divisors(crossings)

    def make(self, trial: Trial, accumulation: _Accumulation) -> Any:
        values: dict[Path, float] = dict.fromkeys(self._counters, trial.step)
        values |= {(*at, "count"): trial.call - 1 for at in self._links}
        values |= dict.fromkeys(self._averages, trial.weight)
        values |= dict.fromkeys(self.mini_steps, accumulation.last_call)
        values |= dict.fromkeys(self.accumulated, trial.gradient * accumulation.is_mean)
        values |= {
            path: trial.divisor if divides else trial.moment
            for path, divides in self._is_divisor.items()
        }
        new = {path: np.full_like(self._leaves[path], value) for path, value in values.items()}
        return jax.tree.unflatten(self._structure, (self._leaves | new).values())


class Probe:
    """Whatever cannot be measured is NaN, and so never differs. `failure` then says why."""

    def __init__(
        self, tx: Any, params: Any, keys: Mapping[Path, Path], crossings: list[Crossing], step: int
    ) -> None:
        self._tx, self._params, self._keys = tx, _unbox(params), keys
        self._crossings, self.step = crossings, step
        self.failure: str | None = None
        self._update = functools.cache(self._try_update)

    def _try_update(self, trial: Trial) -> tuple[dict[Path, float], dict[Path, float]]:
        """An element of each update, and of each leaf of the new state."""
        try:
            updates, state = self._run(trial, self._accumulation)
        except Exception as error:  # It needs the real shapes, or further arguments.
            self.failure = f"{type(error).__name__}: {str(error)[:200]}"
            return {}, {}
        return _sample(updates), _sample(state)

    def _run(self, trial: Trial, accumulation: _Accumulation) -> Any:
        params, state = _fill(self._params, trial.weight), self._tiny.make(trial, accumulation)
        gradients = _fill(params, trial.gradient)
        try:
            return self._tx.update(gradients, state, params)
        except TypeError:  # A link such as `reduce_on_plateau` wants the loss.
            return self._tx.update(gradients, state, params, value=1.0)

    @functools.cached_property
    def _tiny(self) -> _TinyState:
        return _TinyState(self._tx, self._params, self._crossings)

    @functools.cached_property
    def _accumulation(self) -> _Accumulation:
        """`MultiSteps` counts modulo its length, so after -2 comes its last call.

        On call -2, a running mean gives the gradient a negative share, and a sum does not.
        """
        if not self._tiny.mini_steps:
            return _Accumulation()
        state = paths.named(self._run(Trial(self.step, gradient=GRADIENT), _Accumulation(-2))[1])
        is_mean = any((np.asarray(state[path]) < 0).any() for path in self._tiny.accumulated)
        return _Accumulation(int(state[self._tiny.mini_steps[0]]), is_mean)

    def move(self, crossing: Crossing, trial: Trial) -> float:
        """How far down the parameter goes."""
        key = self._keys[crossing.step.unit.leaves[0].key]
        return -self._update(trial)[0].get(key, math.nan)

    def keep(self, crossing: Crossing, moment: Moment, trial: Trial) -> float:
        """The moment's new value."""
        return self._update(trial)[1].get(_find_path(crossing, moment), math.nan)

    def trains(self, leaf: Path) -> bool:
        """Whether tx moves a leaf of the model, now or just after a warm-up's start at rate 0."""
        trials = (Trial(step, weight=1, gradient=GRADIENT) for step in (self.step, self.step + 1))
        key = self._keys.get(leaf)
        return key is not None and any(self._update(one)[0].get(key, math.nan) for one in trials)

    def measure_average_rate(self, at: Path, name: str, call: int) -> float:
        """`1 - decay` of the link at a path, on this call. It is 0 if the link does not act."""
        key = paths.trim((*at, "last_rate", name))
        return self._update(Trial(self.step, call=call))[1].get(key, math.nan)

    def measure_decays(self, crossing: Crossing, group: Group) -> dict[str, Any]:
        """The group's settings, with the rates at which tx's moments decay in place of its own."""
        found = dict(group.settings)
        for moment in crossing.places:
            if not moment.rate:
                continue
            name, index = moment.rate
            rate = self.keep(crossing, moment, Trial(self.step, moment=1))
            stored = _pick(found.get(name), index)
            if stored is None or not rate < 1:  # It is 1 if tx skips this step.
                continue
            # A moment in bfloat16 shows its rate only to that precision.
            if abs(rate - stored) > self._tiny.epsilons[_find_path(crossing, moment)] / 2:
                pair = found[name]
                found[name] = rate if index is None else (*pair[:index], rate, *pair[index + 1 :])
        return found

    def divide_by_direction(self, crossing: Crossing, group: Group, trial: Trial) -> float:
        """tx's update over PyTorch's at rate 1. Under `maximize`, the sign is left out."""
        direction, settings = COUNTERPARTS[crossing.kind].direction, group.settings
        try:
            ours = self.measure_decays(crossing, group)
            size = direction(ours, trial.step + 1, trial.gradient, trial.divisor)
            ratio = self.move(crossing, trial) / (size or math.nan)
        except (LookupError, TypeError, ValueError, ArithmeticError):  # It lacks a usual setting.
            return math.nan
        return abs(ratio) if settings.get("maximize") else ratio

    def measure_rate(self, crossing: Crossing, group: Group, step: int | None = None) -> float:
        """The learning rate, as PyTorch would need it to move the same weight as far."""
        gradient = COUNTERPARTS[crossing.kind].gradient
        trial = Trial(self.step if step is None else step, gradient=gradient)
        rate = self.divide_by_direction(crossing, group, trial)
        return rate / crossing.scale ** (2 if crossing.kind == "SGD" else 1)

    def is_adamax(self, crossing: Crossing) -> bool | None:
        """Optax gives Adam and Adamax one state. Only Adamax's divisor is as large as the mean."""
        if len(crossing.places) != 2 or not crossing.kind.startswith("Adam"):
            return None
        trial = Trial(self.step, gradient=GRADIENT, divisor=0)
        mean, divisor = (abs(self.keep(crossing, moment, trial)) for moment in crossing.places)
        return divisor > mean / 2 if mean > 0 else None


def _find_path(crossing: Crossing, moment: Moment) -> Path:
    return next(iter(crossing.places[moment].values()))


def _pick(setting: Any, index: int | None) -> float | None:
    if index is not None:
        setting = setting[index] if isinstance(setting, tuple) and index < len(setting) else None
    return setting if isinstance(setting, int | float) else None


def _unbox(params: Any) -> Any:
    def is_variable(node: Any) -> bool:
        return paths.is_nnx(node, "Variable")

    return jax.tree.map(
        lambda x: paths.unbox(x) if is_variable(x) else x, params, is_leaf=is_variable
    )


def _fill(tree: Any, value: float) -> Any:
    """A tiny array of one value for each leaf, with as many axes."""
    return jax.tree.map(lambda x: np.full([min(n, 2) for n in x.shape], value, "f4"), tree)


def _sample(tree: Any) -> dict[Path, float]:
    leaves = paths.named(tree).items()
    return {
        k: float(np.asarray(x).flat[0]) for k, x in leaves if torch_run.is_inexact(x) and x.size
    }
