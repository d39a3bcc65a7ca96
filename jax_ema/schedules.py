"""Decays as functions of the count t = 0, 1, ...

Each is an ordinary Optax-style schedule. Each also gives the update rule `1 - decay` at full
relative precision, which a decay in float32 cannot. Their arguments may be traced, so they can be
swept with `jax.vmap` and `optax.inject_hyperparams`.

>>> from jax_ema import schedules
>>> float(schedules.uniform()(3))
0.75
"""

import math
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ema._base.errors import ArgumentError
from jax_ema._core.decay import Schedule, is_traced, number, positive, ramp, unless_traced

__all__ = ["Schedule", "cosine", "half_life", "inverse", "power", "uniform", "warmup"]

_WIDEST = 12**-0.5  # The sigma_rel of a plain mean.
_NEWTON_STEPS = 10  # The widest profile is the slowest, and reaches float64's precision in 9.


def warmup(decay: float, offset: float = 10) -> Schedule:
    """`min(decay, (t + 1) / (t + offset))`.

    Args:
        decay: The decay that the rule ends at.
        offset: A larger one makes the decay rise more slowly.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    offset = number("offset", offset, 1)
    return ramp(f"warmup({decay}, offset={offset})", number("decay", decay, 0, 1), offset)


def inverse(
    decay: float, inv_gamma: float = 1, power: float = 2 / 3, min_decay: float = 0
) -> Schedule:
    """`1 - (1 + t / inv_gamma) ** -power`, held within `[min_decay, decay]`.

    Args:
        decay: The upper bound.
        inv_gamma: It stretches the warm-up.
        power: A larger one makes the decay rise faster.
        min_decay: The lower bound.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    decay = number("decay", decay, 0, 1)
    min_decay = number("min_decay", min_decay, 0, decay)
    inv_gamma, power = positive("inv_gamma", inv_gamma), number("power", power)
    return Schedule(
        f"inverse({decay}, inv_gamma={inv_gamma}, power={power}, min_decay={min_decay})",
        lambda xp, t: xp.clip((1 + t / inv_gamma) ** -power, 1 - decay, 1 - min_decay),
        _least_rate=unless_traced(1 - decay),
    )


def power(*, sigma_rel: float | None = None, gamma: float | None = None) -> Schedule:
    """`(1 - 1 / (t + 1)) ** (gamma + 1)`, the profile of Karras et al. (arXiv 2312.02696).

    Give either `gamma` or `sigma_rel`: the profile's width as a share of the run, at most 0.2887.

    Args:
        sigma_rel: The profile's width.
        gamma: Its exponent.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: Both or neither is given, or one is out of its range.
    """
    if (sigma_rel is None) == (gamma is None):
        raise ArgumentError("Pass either sigma_rel or gamma, and not both.")
    exponent = number("gamma", gamma) if sigma_rel is None else _gamma(sigma_rel)
    return Schedule(
        f"power(gamma={gamma})" if sigma_rel is None else f"power(sigma_rel={sigma_rel})",
        lambda xp, t: -xp.expm1((exponent + 1) * xp.log1p(-1 / (t + 1.0))),
        _gamma=exponent,
    )


def half_life(steps: float, rampup: float | None = None) -> Schedule:
    """`0.5 ** (1 / min(steps, rampup * t))`: a weight's share halves in that many steps.

    Args:
        steps: The half-life.
        rampup: Until it is reached, the half-life is this share of the run so far.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    steps = positive("steps", steps)
    slope = None if rampup is None else positive("rampup", rampup)

    def formula(xp: ModuleType, t: Any) -> Any:
        life = xp.full(xp.shape(t), steps) if slope is None else xp.minimum(steps, slope * t)
        return -xp.expm1(-math.log(2) / life)

    return Schedule(f"half_life({steps}, rampup={rampup})", formula)


def cosine(init_value: float, end_value: float, steps: int) -> Schedule:
    """Half a cosine from `init_value` to `end_value`, then level, as in BYOL and DINO.

    Args:
        init_value: The first decay.
        end_value: The last.
        steps: The count at which that is reached.

    Returns:
        A schedule, to pass to `ema` as its decay.

    Raises:
        ValueError: An argument is out of its range.
    """
    first, last = number("init_value", init_value, 0, 1), number("end_value", end_value, 0, 1)
    length = positive("steps", steps)

    def formula(xp: ModuleType, t: Any) -> Any:
        remaining = xp.sin(xp.maximum(steps - t, 0) * (math.pi / 2 / length)) ** 2
        return (1 - last) * (1 - remaining) + (1 - first) * remaining

    return Schedule(f"cosine({first}, {last}, {steps})", formula)


def uniform() -> Schedule:
    """`t / (t + 1)`: the plain mean of the weights after each step, as in SWA.

    Returns:
        A schedule, to pass to `ema` as its decay.
    """
    return Schedule("uniform()", lambda xp, t: 1 / (t + 1.0))


def _gamma(sigma_rel: Any) -> Any:
    """Solves `sigma_rel ** 2 == (gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3))`."""
    width = positive("sigma_rel", sigma_rel)
    if is_traced(width):
        return _solve_traced_gamma(number("sigma_rel", width, 0, round(_WIDEST, 4)))
    if width > round(_WIDEST, 4):
        raise ArgumentError(
            f"sigma_rel must be at most {_WIDEST:.4f}, a plain mean's width, not {sigma_rel}."
        )
    k = width**-2
    return max(0.0, float(np.roots([1, 7, 16 - k, 12 - k]).real.max()))


def _solve_traced_gamma(width: Any) -> Any:
    """The same root by Newton's method, since `jnp.roots` does not run on every device."""
    k, gamma = width**-2, 1 / width
    for _ in range(_NEWTON_STEPS):
        value = (gamma + 2) ** 2 * (gamma + 3) - k * (gamma + 1)
        gamma -= value / ((gamma + 2) * (3 * gamma + 8) - k)
    return jnp.maximum(gamma, 0)
