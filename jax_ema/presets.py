"""The rules of PyTorch's EMA libraries, as schedules that match them call for call.

Each takes its library's own names and defaults. On a call that the library skips the decay is 1,
and the average is neither read nor written.

>>> import jax_ema
>>> link = jax_ema.ema(jax_ema.presets.diffusers(use_ema_warmup=True))
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ema import schedules
from jax_ema._core import timing
from jax_ema._core.decay import Schedule, as_schedule, is_traced, number, positive, setting

__all__ = [
    "averaged_model",
    "diffusers",
    "edm",
    "ema_pytorch",
    "karras_ema",
    "lit_ema",
    "mmdetection",
    "mmengine",
    "stylegan3",
    "timm",
    "torch_ema",
    "ultralytics",
]


def ema_pytorch(
    beta: float = 0.9999,
    update_after_step: int = 100,
    update_every: int = 10,
    inv_gamma: float = 1.0,
    power: float = 2 / 3,
    min_value: float = 0.0,
) -> Schedule:
    """ema-pytorch's `EMA`. As there, `beta=1` freezes the average after the copies.

    Args:
        beta: The decay that the rule ends at.
        update_after_step: Until this call, the average is a copy of the weights.
        update_every: It acts on one call in so many.
        inv_gamma: As in `schedules.inverse`.
        power: Likewise.
        min_value: The least decay.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    beta, floor = number("beta", beta, 0, 1), number("min_value", min_value, 0, 1)
    xp = jnp if is_traced(beta) or is_traced(floor) else np
    least = xp.where(beta == 1, 1.0, xp.minimum(floor, beta))
    ramp = schedules.inverse(beta, inv_gamma, power, least)
    every = setting("update_every", update_every, 1)
    schedule = _copying_first("ema_pytorch", ramp._formula, update_after_step, every)
    return dataclasses.replace(schedule, _has_own_switch=True)


def karras_ema(
    sigma_rel: float | None = None, gamma: float | None = None, update_every: int = 100
) -> Schedule:
    """ema-pytorch's `KarrasEMA`, which leads `schedules.power` by one call.

    Args:
        sigma_rel: As in `schedules.power`.
        gamma: Likewise.
        update_every: It acts on one call in so many.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    profile = schedules.power(sigma_rel=sigma_rel, gamma=gamma)
    every = setting("update_every", update_every, 1)
    return _copying_first("karras_ema", lambda xp, t: profile._formula(xp, t + 1), every=every)


def diffusers(
    decay: float = 0.9999,
    min_decay: float = 0.0,
    update_after_step: int = 0,
    use_ema_warmup: bool = False,
    inv_gamma: float = 1.0,
    power: float = 2 / 3,
) -> Schedule:
    """diffusers' `EMAModel`.

    Args:
        decay: The decay that the rule ends at.
        min_decay: The least decay.
        update_after_step: Until this call, the average is a copy of the weights.
        use_ema_warmup: Whether it rises as `schedules.inverse` does, and not as `schedules.warmup`.
        inv_gamma: As in `schedules.inverse`.
        power: Likewise.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    ramp = schedules.inverse(decay, inv_gamma, power) if use_ema_warmup else schedules.warmup(decay)
    return _copying_first("diffusers", _at_least(min_decay, ramp), update_after_step)


def torch_ema(decay: float, use_num_updates: bool = True) -> Schedule:
    """torch-ema's `ExponentialMovingAverage`.

    Args:
        decay: The decay that the rule ends at.
        use_num_updates: Whether it rises to that as `schedules.warmup` does.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    if not use_num_updates:
        return as_schedule(number("decay", decay, 0, 1))
    ramp = schedules.warmup(decay)
    return Schedule("presets.torch_ema(...)", lambda xp, t: ramp._formula(xp, t + 1))


def lit_ema(decay: float = 0.9999, use_num_updates: bool = True) -> Schedule:
    """Stable Diffusion's `LitEma`, which rounds its decay to float32.

    Args:
        decay: The decay that the rule ends at.
        use_num_updates: Whether it rises to that as `schedules.warmup` does.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    decay = number("decay", decay, 0, 1)
    rounded = decay if is_traced(decay) else float(np.float32(decay))
    return torch_ema(rounded, use_num_updates)


def timm(
    decay: float = 0.9999,
    min_decay: float = 0.0,
    update_after_step: int = 0,
    use_warmup: bool = False,
    warmup_gamma: float = 1.0,
    warmup_power: float = 2 / 3,
) -> Schedule:
    """timm's `ModelEmaV3`, called with `step=1, 2, ...`. Without `step` it is a constant decay.

    Args:
        decay: The decay that the rule ends at.
        min_decay: The least decay of the warm-up.
        update_after_step: Until this call, the average is a copy of the weights.
        use_warmup: Whether it rises as `schedules.inverse` does.
        warmup_gamma: That schedule's `inv_gamma`.
        warmup_power: Its `power`.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    ramp = _at_least(min_decay, schedules.inverse(decay, warmup_gamma, warmup_power))
    formula = ramp if use_warmup else as_schedule(decay)._formula
    return _copying_first("timm", formula, update_after_step)


def averaged_model(decay: float | None = 0.999) -> Schedule:
    """PyTorch's `AveragedModel` with `get_ema_multi_avg_fn(decay)`; None is its plain mean.

    Args:
        decay: The decay after the first call, which copies.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    if decay is None:
        return schedules.uniform()
    return _copying_first("averaged_model", as_schedule(number("decay", decay, 0, 1))._formula)


def mmengine(momentum: float = 0.0002, interval: int = 1, gamma: float | None = None) -> Schedule:
    """MMEngine's `ExponentialMovingAverage` or, given `gamma`, its `MomentumAnnealingEMA`.

    Args:
        momentum: 1 less the decay.
        interval: It acts on one call in so many.
        gamma: With it, the momentum is at least `gamma / (gamma + count)`.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    momentum = number("momentum", momentum, 0, 1)
    scale = None if gamma is None else positive("gamma", gamma)

    def formula(xp: ModuleType, t: Any) -> Any:
        return momentum if scale is None else xp.maximum(momentum, scale / (scale + t))

    return _copying_first("mmengine", formula, every=setting("interval", interval, 1))


def mmdetection(momentum: float = 0.0002, gamma: float = 2000, interval: int = 1) -> Schedule:
    """MMDetection's `ExpMomentumEMA`, whose momentum falls from 1 over about `gamma` calls.

    Args:
        momentum: 1 less the decay that it ends at.
        gamma: The length of the fall.
        interval: It acts on one call in so many.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    momentum, scale = number("momentum", momentum, 0, 1), positive("gamma", gamma)
    return _copying_first(
        "mmdetection",
        lambda xp, t: (1 - momentum) * xp.exp(-(t + 1.0) / scale) + momentum,
        every=setting("interval", interval, 1),
    )


def ultralytics(decay: float = 0.9999, tau: float = 2000) -> Schedule:
    """Ultralytics' `ModelEMA`: `decay * (1 - exp(-n / tau))` on call n.

    Args:
        decay: The decay that the rule ends at.
        tau: The length of the warm-up.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    decay, tau = number("decay", decay, 0, 1), positive("tau", tau)
    return Schedule(
        "presets.ultralytics(...)", lambda xp, t: (1 - decay) + decay * xp.exp(-(t + 1.0) / tau)
    )


def edm(
    batch_size: int = 512, ema_halflife_kimg: float = 500, ema_rampup_ratio: float | None = 0.05
) -> Schedule:
    """The half-life rule of EDM, counted in thousands of images.

    Args:
        batch_size: The images in a step.
        ema_halflife_kimg: The half-life.
        ema_rampup_ratio: As `rampup` in `schedules.half_life`.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    images = 1000 * positive("ema_halflife_kimg", ema_halflife_kimg)
    return schedules.half_life(images / positive("batch_size", batch_size), ema_rampup_ratio)


def stylegan3(
    batch_size: int = 4, ema_kimg: float = 10, ema_rampup: float | None = 0.05
) -> Schedule:
    """StyleGAN3's training loop. Its `train.py` sets `ema_kimg` to `batch_size * 10 / 32`.

    Args:
        batch_size: The images in a step.
        ema_kimg: The half-life, in thousands of images.
        ema_rampup: As `rampup` in `schedules.half_life`.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    return edm(batch_size, positive("ema_kimg", ema_kimg), ema_rampup)


_Formula = Callable[[ModuleType, Any], Any]


def _at_least(min_decay: float, schedule: Schedule) -> _Formula:
    ceiling = 1 - number("min_decay", min_decay, 0, 1)
    return lambda xp, t: xp.minimum(schedule._formula(xp, t), ceiling)


def _copying_first(name: str, formula: _Formula, after: int = 0, every: int = 1) -> Schedule:
    """Acts when `t % every == 0`: a copy while `t <= after`, then the formula at `t - after`."""
    after = setting("update_after_step", after, 0)

    def rate(xp: ModuleType, t: Any) -> Any:
        acting = xp.where(t <= after, 1.0, formula(xp, xp.maximum(t - after, 1)))
        return acting if timing.is_fixed(every, 1) else xp.where(t % every == 0, acting, 0.0)

    return Schedule(f"presets.{name}(...)", rate, _stride=every)
