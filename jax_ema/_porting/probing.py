"""Measures an Optax transformation's settings by a few updates of tiny, made-up parameters."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_ema._core import paths
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts import counterparts
from jax_ema._layouts.counterparts import COUNTERPARTS, Moment
from jax_ema._layouts.optimizers import Group
from jax_ema._porting import counters, runs
from jax_ema._porting.moments import Crossing

_GRADIENT = 1e-6  # Too small for any clipping.
_DIFFERS = 0.01


class Probe:
    """Whatever cannot be measured is NaN, and so never differs."""

    def __init__(
        self, tx: Any, params: Any, keys: Mapping[Path, Path], crossings: list[Crossing], step: int
    ) -> None:
        self._tx, self._params, self._keys = tx, params, keys
        self._crossings, self.step = crossings, step
        self._update = functools.cache(self._try_update)

    def _try_update(
        self, step: int, weight: float, gradient: float, moment: float, divisor: float
    ) -> tuple[dict[Path, float], dict[Path, float]]:
        """An element of each update, and of each leaf of the new state."""

        def fill(tree: Any, value: float) -> Any:
            return jax.tree.map(
                lambda x: np.full(np.minimum(x.shape, 2).astype(int), value, "f4"), tree
            )

        def is_variable(node: Any) -> bool:
            return paths.is_nnx(node, "Variable")

        def sample(tree: Any) -> dict[Path, float]:
            leaves = paths.named(tree).items()
            return {k: float(np.ravel(x)[0]) for k, x in leaves if runs.is_inexact(x) and x.size}

        params = jax.tree.map(
            lambda x: paths.unbox(x) if is_variable(x) else x, self._params, is_leaf=is_variable
        )
        try:
            state = self._tx.init(params := fill(params, weight))
            old = paths.named(state)
            new = {path: np.asarray(step, old[path].dtype) for path in counters.locate(state)}
            for own, places in (item for c in self._crossings for item in c.places.items()):
                value = divisor if own.is_divisor else moment
                new |= {path: fill(old[path], value) for path in places.values()}
            updates, state = self._tx.update(
                fill(params, gradient), paths.replace(state, new), params
            )
            return sample(updates), sample(state)
        except Exception:  # It needs the real shapes, or further arguments.
            return {}, {}

    def _move(self, crossing: Crossing, *conditions: Any) -> float:
        """How far down the parameter goes."""
        key = self._keys[crossing.step.unit.leaves[0].key]
        return -self._update(*conditions)[0].get(key, math.nan)

    def _keep(self, crossing: Crossing, moment: Moment, *conditions: Any) -> float:
        path = next(iter(crossing.places[moment].values()))
        return self._update(*conditions)[1].get(path, math.nan)

    def measure_decays(self, crossing: Crossing, group: Group) -> dict[str, Any]:
        """The group's settings, with the rates at which tx's moments decay in place of its own."""
        found = dict(group.settings)
        for moment in (moment for moment in crossing.places if moment.rate):
            (name, index), rate = (
                moment.rate or ("", None),
                self._keep(crossing, moment, self.step, 0, 0, 1, 1),
            )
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
        theirs, ours = group.settings, self.measure_decays(crossing, group)
        for name in ("betas", "momentum", "alpha"):
            if name in theirs and any(
                map(_differ, *(1 - np.ravel(s[name]) for s in (theirs, ours)))
            ):
                yield f"{name} is {_show(theirs[name])} in the file and {_show(ours[name])} in tx"
        wanted, rate = theirs.get("lr"), self.measure_rate(crossing, group)
        if not isinstance(wanted, int | float) or not rate:
            return
        # A script that sets the rate itself saves the last step's, and a scheduler the next one's.
        if _differ(wanted, rate) and _differ(
            wanted, self.measure_rate(crossing, group, max(self.step - 1, 0))
        ):
            yield f"the learning rate is now {_show(wanted)} in the file and {_show(rate)} in tx"
        if isinstance(eps := theirs.get("eps"), float) and 1e-15 < eps < 1e-2:
            near = self._divide_by_direction(crossing, group, self.step, 300 * eps, 0)
            if crossing.kind != "AMSGrad" and _differ(near / crossing.scale, rate):
                yield (
                    f"eps is {_show(eps)} in the file, and tx has another or, as Optax's rmsprop "
                    "and adagrad do, adds it under the square root"
                )
        yield from self._compare_weight_decay(crossing, group, wanted if math.isnan(rate) else rate)

    def _compare_weight_decay(self, crossing: Crossing, group: Group, rate: float) -> Iterator[str]:
        wanted, form = (
            group.settings.get("weight_decay"),
            counterparts.decouples(crossing.kind, group.settings),
        )
        if not isinstance(wanted, int | float) or not rate:
            return
        shrinks = self._move(crossing, self.step, 1, 0, 0, 1)
        gain = self._move(crossing, self.step, 0, _GRADIENT, 0, 1) / _GRADIENT
        ours = {True: shrinks / rate, False: shrinks / (gain or math.nan)}
        forms = [True, False] if form is None else [bool(form)]
        if all(_differ(wanted, ours[own]) for own in forms):
            means = [m for m in crossing.places if not m.is_divisor and m.degree]
            is_decoupled = not any(self._keep(crossing, m, self.step, 1, 0, 0, 1) for m in means)
            is_decoupled = is_decoupled if means else bool(form)
            words = {True: ", decoupled,", False: ", through the gradient,", None: ""}
            both = (
                words if wanted and shrinks and is_decoupled != form else dict.fromkeys(words, "")
            )
            yield (
                f"weight decay is {_show(wanted)}{both[form]} in the file and "
                f"{_show(ours[is_decoupled])}{both[is_decoupled]} in tx"
            )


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


def list_doubts(probe: Probe, crossings: list[Crossing]) -> list[str]:
    """What to tell the caller about how tx differs from the file's optimizer."""
    found, notes = collections.defaultdict(list), {}
    for crossing in crossings:
        for name, parameter in crossing.parameters.items():
            for line in probe.list_differences(crossing, parameter.group):
                found[line].append(name)
            notes[crossing.kind] = COUNTERPARTS[crossing.kind].difference(parameter.group.settings)
        if crossing.follows_rate:
            notes["RMSprop with momentum"] = (
                "optax.rmsprop applies the rate before the momentum, and PyTorch after it. They "
                "agree while the rate is constant."
            )
    lines = (
        f"{line}, for {own[0]}" + f" and {len(own) - 1} more" * (len(own) > 1)
        for line, own in found.items()
    )
    differences = listing(
        "tx differs from the file's optimizer", itertools.islice(lines, 12)
    ).strip()
    return [
        *(f"{kind} differs in Optax. {note}" for kind, note in notes.items() if note),
        *[differences] * bool(found),
    ]
