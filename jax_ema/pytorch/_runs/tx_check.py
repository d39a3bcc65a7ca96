"""Holds what the probe measures of an Optax transformation against the file's optimizer."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._files.optimizers import counterparts
from jax_ema._files.optimizers.counterparts import COUNTERPARTS, Moment
from jax_ema._files.optimizers.optimizer_states import Group
from jax_ema.pytorch._runs import group_settings
from jax_ema.pytorch._runs.changes import Difference, show_names
from jax_ema.pytorch._runs.moments import Crossing
from jax_ema.pytorch._runs.tx_probe import GRADIENT, Probe, Trial

_DIFFERS = 0.01  # Relative. A float32 probe is good to about a thousandth.
_NEGLIGIBLE = 1e-4  # Of a schedule's usual rate. Near its end, float32 makes it no finer than that.
_LION_MARGIN = 0.05  # Relative. It allows for a momentum in bfloat16.
_LATE_STEP = 10**8
_FORMS = {True: ", decoupled,", False: ", through the gradient,", None: ""}


def require_kind(probe: Probe, crossings: list[Crossing], remedy: str) -> None:
    for crossing in crossings:
        if (is_adamax := probe.is_adamax(crossing)) not in (None, crossing.kind == "Adamax"):
            ours = "Adamax" if is_adamax else "Adam"
            raise CheckpointError(
                f"The file's optimizer is {crossing.kind}, but tx is {ours}. `jax-ema inspect` "
                f"prints the chain that matches. {remedy}"
            )


def list_groups(crossings: list[Crossing]) -> list[Group]:
    found = {id(p.group): p.group for crossing in crossings for p in crossing.parameters.values()}
    return list(found.values())


def list_differences(probe: Probe, crossings: list[Crossing]) -> Iterator[Difference]:
    """The settings in which tx differs from the file's optimizer, or may."""
    weights = collections.defaultdict(list)
    for crossing in crossings:
        for name, parameter in crossing.parameters.items():
            for difference in _Check(probe, crossing, parameter.group).list_differences():
                weights[difference].append(name)
    for (name, text), names in weights.items():
        yield Difference(name, f"{text}, for {show_names(names)}")
    for group in list_groups(crossings):
        for key in group_settings.list_unknown(group):
            setting = f"{key}={group.settings[key]!r}"
            yield Difference(key, f"the file's {group.kind} has {setting}, which is not known here")
    if probe.failure and crossings:
        cause = f"tx could not be tried on tiny, made-up parameters ({probe.failure})"
        yield Difference("optimizer", f"{cause}, so its settings are unknown")


def has_reached_files_rates(probe: Probe, crossings: list[Crossing]) -> bool:
    """Whether tx has the file's learning rates at the probe's step, and began with others."""
    pairs = [(c, p.group) for c in crossings for p in c.parameters.values()]
    rates = [(g.settings.get("lr", math.nan), probe.measure_rate(c, g)) for c, g in pairs]
    has_moved = any(
        _differ(probe.measure_rate(c, g), probe.measure_rate(c, g, 0)) for c, g in pairs
    )
    return has_moved and all(math.isclose(*pair, rel_tol=_DIFFERS / 10) for pair in rates)


def list_warnings(crossings: list[Crossing]) -> list[str]:
    """How Optax's version of each optimizer differs from PyTorch's, under any settings."""
    found = []
    for crossing in crossings:
        if text := COUNTERPARTS[crossing.kind].difference:
            found.append(f"{crossing.kind} differs in Optax. {text}")
    if any(crossing.follows_rate for crossing in crossings):
        found.append(
            "RMSprop with momentum differs in Optax. optax.rmsprop applies the rate before the "
            "momentum, and PyTorch after it. They agree while the rate is constant."
        )
    return list(dict.fromkeys(found))


@dataclasses.dataclass(frozen=True)
class _Check:
    """For the parameters of one crossing that are in one group."""

    probe: Probe
    crossing: Crossing
    group: Group

    def list_differences(self) -> Iterator[Difference]:
        yield from self._compare_decays()
        yield from self._compare_sign()
        yield from self._compare_lions_mixture()
        # Another rule would also pass for another rate, though AMSGrad's does not.
        rules = list(self._compare_rules())
        yield from rules
        wanted = self.group.settings.get("lr")
        if not isinstance(wanted, int | float):
            return
        rate = self.probe.measure_rate(self.crossing, self.group)
        if not rules or self.crossing.kind == "AMSGrad":
            yield from self._compare_rate(wanted, rate)
        if rate:
            yield from self._compare_eps(rate)
            yield from self._look_for_trust_ratio()
            yield from self._compare_weight_decay(wanted if math.isnan(rate) else rate)

    def _try(self, **values: float) -> Trial:
        return Trial(self.probe.step)._replace(**values)  # type: ignore[arg-type]

    def _move(self, **values: float) -> float:
        return self.probe.move(self.crossing, self._try(**values))

    def _list_means(self) -> list[Moment]:
        """The moments that are means of the gradients."""
        return [m for m in self.crossing.places if not m.is_divisor and m.degree]

    def _compare_decays(self) -> Iterator[Difference]:
        theirs, ours = self.group.settings, self.probe.measure_decays(self.crossing, self.group)
        for name in ("betas", "momentum", "alpha"):
            if name in theirs and any(
                map(_differ, 1 - np.ravel(theirs[name]), 1 - np.ravel(ours[name]))
            ):
                yield _state(name, name, theirs[name], ours[name])

    def _compare_sign(self) -> Iterator[Difference]:
        """Under `maximize`, PyTorch negates each gradient before it enters the moments."""
        if not self.group.settings.get("maximize"):
            return
        trial = self._try(gradient=GRADIENT)
        kept = [self.probe.keep(self.crossing, mean, trial) for mean in self._list_means()]
        if any(value > 0 for value in (self._move(gradient=GRADIENT), *kept)):
            text = "the file has maximize=True, and tx does not begin with optax.scale(-1)"
            yield Difference("maximize", text)

    def _compare_lions_mixture(self) -> Iterator[Difference]:
        """Its first beta is in no state. It decides which gradient just outweighs the momentum."""
        betas = self.group.settings.get("betas")
        if self.crossing.kind != "Lion" or not isinstance(betas, tuple) or not 0 < betas[0] < 1:
            return
        balance = GRADIENT * betas[0] / (1 - betas[0])
        sign = 1 if self.group.settings.get("maximize") else -1
        weak, strong = (
            self._move(moment=GRADIENT, gradient=sign * balance * factor)
            for factor in (1 - _LION_MARGIN, 1 + _LION_MARGIN)
        )
        if weak * strong > 0:
            yield Difference("betas", f"the first beta is {betas[0]} in the file, and not in tx")

    def _look_for_trust_ratio(self) -> Iterator[Difference]:
        """LAMB and LARS keep the moments of Adam and SGD, and scale a step by the weight's size."""
        parts = self._move(weight=1) + self._move(gradient=GRADIENT)
        if self.crossing.kind != "Muon" and _differ(self._move(weight=1, gradient=GRADIENT), parts):
            yield Difference("optimizer", "tx's step grows with the weight, as LAMB's does")

    def _compare_rules(self) -> Iterator[Difference]:
        kind, settings = self.crossing.kind, self.group.settings
        if text := COUNTERPARTS[kind].other_rule(settings):
            yield Difference("optimizer", text)
        if kind == "SGD":
            yield from self._compare_momentum_rule()
        if (fading := settings.get("lr_decay")) and self._has_steady_rate():
            text = f"the file has lr_decay={fading!r}, and tx's learning rate is constant"
            yield Difference("optimizer", text)

    def _has_steady_rate(self) -> bool:
        first, late = (self._move(step=step, gradient=GRADIENT) for step in (0, _LATE_STEP))
        return first == late

    def _compare_momentum_rule(self) -> Iterator[Difference]:
        settings, means = self.group.settings, self._list_means()
        if not means or not settings.get("momentum") or self.crossing.scale != 1:
            return
        gain = (
            abs(self.probe.keep(self.crossing, means[0], self._try(gradient=GRADIENT))) / GRADIENT
        )
        if _differ(gain, counterparts.find_gain(settings)):
            yield _state("dampening", "dampening", settings.get("dampening", 0), round(1 - gain, 4))
            return
        # The old momentum and a new gradient count alike, except under Nesterov's rule.
        beta = self.probe.measure_decays(self.crossing, self.group)["momentum"]
        old, new = self._move(moment=GRADIENT), abs(self._move(gradient=GRADIENT))
        is_nesterov = _differ(old * gain / (new or math.nan), beta)
        if new > 0 and is_nesterov != bool(settings.get("nesterov")):
            text = f"nesterov is {not is_nesterov} in the file and {is_nesterov} in tx"
            yield Difference("nesterov", text)

    def _compare_rate(self, wanted: float, rate: float) -> Iterator[Difference]:
        """A script that sets the rate itself saves the last step's, and a scheduler the next's."""
        if not _differ(wanted, rate):
            return
        steps = max(self.probe.step - 1, 0), self.probe.step // 2, 0
        rates = [self.probe.measure_rate(self.crossing, self.group, step) for step in steps]
        if _differ(wanted, rates[0]) and abs(wanted - rate) > _NEGLIGIBLE * max(rates):
            yield _state("learning_rate", "the learning rate", wanted, rate)

    def _compare_eps(self, rate: float) -> Iterator[Difference]:
        eps, crossing = self.group.settings.get("eps"), self.crossing
        if not isinstance(eps, float) or not 1e-18 < eps < 1e-2:
            return
        if crossing.kind in ("AMSGrad", "Muon"):
            return
        trial = self._try(gradient=300 * eps, divisor=0)
        near = self.probe.divide_by_direction(crossing, self.group, trial)
        if _differ(near / crossing.scale, rate):
            yield Difference(
                "eps",
                f"eps is {_show(eps)} in the file, and tx has another or, as Optax's rmsprop and "
                "adagrad do, adds it under the square root",
            )

    def _compare_weight_decay(self, rate: float) -> Iterator[Difference]:
        wanted = self.group.settings.get("weight_decay")
        if not isinstance(wanted, int | float) or not rate:
            return
        shrinks, gain = self._move(weight=1), abs(self._move(gradient=GRADIENT)) / GRADIENT
        ours = {True: shrinks / rate, False: shrinks / (gain or math.nan)}  # By whether decoupled.
        theirs = counterparts.decouples(self.crossing.kind, self.group.settings)
        if all(_differ(wanted, ours[form]) for form in ours if theirs in (None, form)):
            form = self._decouples(bool(theirs))
            words = _FORMS if wanted and shrinks and form != theirs else dict.fromkeys(_FORMS, "")
            yield Difference(
                "weight_decay",
                f"weight decay is {_show(wanted)}{words[theirs]} in the file and "
                f"{_show(ours[form])}{words[form]} in tx",
            )

    def _decouples(self, default: bool) -> bool:
        """Whether tx's weight decay stays out of its mean of the gradients, if it has one."""
        if not (means := self._list_means()):
            return default
        return not any(self.probe.keep(self.crossing, mean, self._try(weight=1)) for mean in means)


def _state(name: str, title: str, theirs: Any, ours: Any) -> Difference:
    return Difference(name, f"{title} is {_show(theirs)} in the file and {_show(ours)} in tx")


def _differ(a: float, b: float) -> bool:
    return bool(abs(a - b) > _DIFFERS * max(abs(a), abs(b)) + 1e-12)


def _show(value: Any) -> str:
    return f"({', '.join(map(_show, value))})" if isinstance(value, tuple) else f"{value + 0:.5g}"
