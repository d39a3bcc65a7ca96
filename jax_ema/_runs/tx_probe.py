"""Measures an Optax transformation's settings by a few updates of tiny, made-up parameters."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_ema._core import paths, placement
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing
from jax_ema._optimizers import counterparts, group_settings
from jax_ema._optimizers.counterparts import COUNTERPARTS, Moment
from jax_ema._optimizers.optimizer_states import Group
from jax_ema._runs import optax_counters, torch_run
from jax_ema._runs.moments import Crossing

_GRADIENT = 1e-6  # Too small for any clipping.
_DIFFERS = 0.01  # Relative. A float32 probe is good to about a thousandth.
_FORMS = {True: ", decoupled,", False: ", through the gradient,", None: ""}


class _TinyState:
    """tx's state for the tiny parameters. It is made once, and then filled for each trial."""

    def __init__(self, tx: Any, params: Any, crossings: list[Crossing]) -> None:
        tiny, everywhere = _fill(params, 0), placement.replicated(jax.tree.leaves(params))
        if isinstance(everywhere, jax.NamedSharding):  # For `shard_over`.
            tiny = jax.device_put(tiny, everywhere)
        state = jax.device_get(tx.init(tiny))
        self._leaves, self._structure = paths.named(state), jax.tree.structure(state)
        self._counters, self._links = optax_counters.locate(state), list(states.find(state))
        averages = {(*at, states.AVERAGES) for at in self._links}
        self._averages = [path for path in self._leaves if paths.ancestor(path, averages)]
        self._is_divisor = {
            path: moment.is_divisor
            for crossing in crossings
            for moment, places in crossing.places.items()
            for path in places.values()
        }

    def make(self, step: int, weight: float, moment: float, divisor: float, call: int) -> Any:
        values: dict[Path, float] = dict.fromkeys(self._counters, step)
        values |= {(*at, "count"): call - 1 for at in self._links}
        values |= dict.fromkeys(self._averages, weight)
        values |= {
            path: divisor if divides else moment for path, divides in self._is_divisor.items()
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

    def _try_update(
        self,
        step: int,
        weight: float,
        gradient: float,
        moment: float,
        divisor: float,
        call: int = 1,
    ) -> tuple[dict[Path, float], dict[Path, float]]:
        """An element of each update, and of each leaf of the new state. `call` is the link's."""
        try:
            params = _fill(self._params, weight)
            state = self._first_state.make(step, weight, moment, divisor, call)
            updates, state = self._tx.update(_fill(params, gradient), state, params)
        except Exception as error:  # It needs the real shapes, or further arguments.
            self.failure = f"{type(error).__name__}: {str(error)[:200]}"
            return {}, {}
        return _sample(updates), _sample(state)

    @functools.cached_property
    def _first_state(self) -> _TinyState:
        return _TinyState(self._tx, self._params, self._crossings)

    def _move(self, crossing: Crossing, *conditions: Any) -> float:
        """How far down the parameter goes."""
        key = self._keys[crossing.step.unit.leaves[0].key]
        return -self._update(*conditions)[0].get(key, math.nan)

    def _keep(self, crossing: Crossing, moment: Moment, *conditions: Any) -> float:
        path = next(iter(crossing.places[moment].values()))
        return self._update(*conditions)[1].get(path, math.nan)

    def measure_average_rate(self, at: Path, name: str, call: int) -> float:
        """`1 - decay` of the link at a path, on this call. It is 0 if the link does not act."""
        key = paths.trim((*at, "last_rate", name))
        return self._update(self.step, 0, 0, 0, 1, call)[1].get(key, math.nan)

    def measure_decays(self, crossing: Crossing, group: Group) -> dict[str, Any]:
        """The group's settings, with the rates at which tx's moments decay in place of its own."""
        found = dict(group.settings)
        for moment in crossing.places:
            if not moment.rate:
                continue
            name, index = moment.rate
            rate = self._keep(crossing, moment, self.step, 0, 0, 1, 1)
            if name in found and rate < 1:  # It is 1 while gradients only accumulate.
                pair = found[name]
                found[name] = rate if index is None else (*pair[:index], rate, *pair[index + 1 :])
        return found

    def _divide_by_direction(
        self, crossing: Crossing, group: Group, step: int, gradient: float, divisor: float
    ) -> float:
        direction = COUNTERPARTS[crossing.kind].direction
        try:
            size = direction and direction(
                self.measure_decays(crossing, group), step + 1, gradient, divisor
            )
            return self._move(crossing, step, 0, gradient, 0, divisor) / (size or math.nan)
        except (LookupError, TypeError, ArithmeticError):  # The file lacks a usual setting.
            return math.nan

    def measure_rate(self, crossing: Crossing, group: Group, step: int | None = None) -> float:
        """The learning rate, as PyTorch would need it to move the same weight as far."""
        rate = self._divide_by_direction(
            crossing, group, self.step if step is None else step, _GRADIENT, 1
        )
        rate = abs(rate) if group.settings.get("maximize") else rate
        return rate / crossing.scale ** (2 if crossing.kind == "SGD" else 1)

    def is_adamax(self, crossing: Crossing) -> bool | None:
        """Optax gives Adam and Adamax one state. Only Adamax's divisor is as large as the mean."""
        if len(crossing.places) != 2 or not crossing.kind.startswith("Adam"):
            return None
        mean, divisor = (
            self._keep(crossing, m, self.step, 0, _GRADIENT, 0, 0) for m in crossing.places
        )
        return divisor > mean / 2 if mean > 0 else None

    def list_differences(self, crossing: Crossing, group: Group) -> Iterator[str]:
        yield from self._compare_decays(crossing, group)
        wanted, rate = group.settings.get("lr"), self.measure_rate(crossing, group)
        if not isinstance(wanted, int | float) or not rate:
            return
        # A script that sets the rate itself saves the last step's, and a scheduler the next one's.
        if _differ(wanted, rate) and _differ(
            wanted, self.measure_rate(crossing, group, max(self.step - 1, 0))
        ):
            yield f"the learning rate is now {_show(wanted)} in the file and {_show(rate)} in tx"
        yield from self._compare_eps(crossing, group, rate)
        yield from self._compare_weight_decay(crossing, group, wanted if math.isnan(rate) else rate)

    def _compare_decays(self, crossing: Crossing, group: Group) -> Iterator[str]:
        theirs, ours = group.settings, self.measure_decays(crossing, group)
        for name in ("betas", "momentum", "alpha"):
            if name in theirs and any(
                map(_differ, 1 - np.ravel(theirs[name]), 1 - np.ravel(ours[name]))
            ):
                yield f"{name} is {_show(theirs[name])} in the file and {_show(ours[name])} in tx"

    def _compare_eps(self, crossing: Crossing, group: Group, rate: float) -> Iterator[str]:
        eps = group.settings.get("eps")
        if not isinstance(eps, float) or not 1e-15 < eps < 1e-2 or crossing.kind == "AMSGrad":
            return
        near = self._divide_by_direction(crossing, group, self.step, 300 * eps, 0)
        if _differ(near / crossing.scale, rate):
            yield (
                f"eps is {_show(eps)} in the file, and tx has another or, as Optax's rmsprop and "
                "adagrad do, adds it under the square root"
            )

    def _compare_weight_decay(self, crossing: Crossing, group: Group, rate: float) -> Iterator[str]:
        wanted = group.settings.get("weight_decay")
        if not isinstance(wanted, int | float) or not rate:
            return
        shrinks = self._move(crossing, self.step, 1, 0, 0, 1)
        gain = self._move(crossing, self.step, 0, _GRADIENT, 0, 1) / _GRADIENT
        ours = {True: shrinks / rate, False: shrinks / (gain or math.nan)}  # By whether decoupled.
        theirs = counterparts.decouples(crossing.kind, group.settings)
        if all(_differ(wanted, ours[form]) for form in ours if theirs in (None, form)):
            form = self._decouples(crossing, bool(theirs))
            words = _FORMS if wanted and shrinks and form != theirs else dict.fromkeys(_FORMS, "")
            yield (
                f"weight decay is {_show(wanted)}{words[theirs]} in the file and "
                f"{_show(ours[form])}{words[form]} in tx"
            )

    def _decouples(self, crossing: Crossing, default: bool) -> bool:
        """Whether tx's weight decay stays out of its mean of the gradients, if it has one."""
        means = [m for m in crossing.places if not m.is_divisor and m.degree]
        if not means:
            return default
        return not any(self._keep(crossing, mean, self.step, 1, 0, 0, 1) for mean in means)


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


def _differ(a: float, b: float) -> bool:
    return bool(abs(a - b) > _DIFFERS * max(abs(a), abs(b)) + 1e-12)


def _show(value: Any) -> str:
    return f"({', '.join(map(_show, value))})" if isinstance(value, tuple) else f"{value + 0:.5g}"


def require_kind(probe: Probe, crossings: list[Crossing], remedy: str) -> None:
    for crossing in crossings:
        if (is_adamax := probe.is_adamax(crossing)) not in (None, crossing.kind == "Adamax"):
            ours = "Adamax" if is_adamax else "Adam"
            raise CheckpointError(
                f"The file's optimizer is {crossing.kind}, but tx is {ours}. `jax-ema inspect` "
                f"prints the chain that matches. {remedy}"
            )


def list_warnings(probe: Probe, crossings: list[Crossing]) -> list[str]:
    """What to tell the caller about how tx differs from the file's optimizer."""
    warnings = list_rule_differences(crossings)
    groups = {id(p.group): p.group for crossing in crossings for p in crossing.parameters.values()}
    warnings += [line for g in groups.values() for line in group_settings.list_untranslated(g)]
    if any(crossing.follows_rate for crossing in crossings):
        warnings.append(
            "RMSprop with momentum differs in Optax. optax.rmsprop applies the rate before the "
            "momentum, and PyTorch after it. They agree while the rate is constant."
        )
    if lines := _list_differences(probe, crossings):
        warnings.append(listing("tx differs from the file's optimizer", lines).strip())
    if probe.failure:
        warnings.append(
            f"tx could not be tried on tiny, made-up parameters ({probe.failure}), so its settings "
            "were not compared with the file's. `jax-ema inspect` prints those."
        )
    return warnings


def _list_differences(probe: Probe, crossings: list[Crossing]) -> list[str]:
    found = collections.defaultdict(list)
    for crossing in crossings:
        for name, parameter in crossing.parameters.items():
            for line in probe.list_differences(crossing, parameter.group):
                found[line].append(name)
    return [f"{line}, for {_show_names(names)}" for line, names in found.items()]


def _show_names(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def list_rule_differences(crossings: list[Crossing]) -> list[str]:
    """How Optax's version of each optimizer differs from PyTorch's, whatever its settings."""
    found = {}
    for crossing in crossings:
        for parameter in crossing.parameters.values():
            if text := COUNTERPARTS[crossing.kind].difference(parameter.group.settings):
                found[crossing.kind] = f"{crossing.kind} differs in Optax. {text}"
    return list(found.values())
