"""The rate of one call, from a schedule and the settings `every`, `start` and `debias`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._core.decay import Schedule
from jax_ema._trees import rounding


def is_fixed(value: Any, at: int) -> bool:
    """Whether a setting is known to have this value. `inject_hyperparams` passes tracers."""
    return isinstance(value, int) and value == at


def rate_of_call(schedule: Schedule, count: jax.Array, every: Any, start: Any) -> jax.Array:
    """`1 - d` for call number `count`, counted from 1: 1 for a copy, 0 for a skipped call."""
    since = jnp.maximum(count - start, 1)
    if is_fixed(every, 1):
        rate = schedule.rate(since - 1)
    else:
        rate = jnp.where(since % every == 0, _compounded(schedule, since, every), 0)
    return rate if is_fixed(start, 0) else jnp.where(count <= start, 1, rate)


def _compounded(schedule: Schedule, since: jax.Array, every: Any) -> jax.Array:
    """One less the product of the last `every` decays."""

    def log_decay(back: jax.Array) -> jax.Array:
        return jnp.log1p(-schedule.rate(jnp.maximum(since - 1 - back, 0)))

    if not isinstance(every, int):
        total = jax.lax.fori_loop(1, every, lambda i, s: s + log_decay(i), log_decay(0 * since))
    elif isinstance(schedule._constant, float):
        rate = schedule._constant
        return jnp.asarray(1.0 if rate == 1 else -math.expm1(every * math.log1p(-rate)))
    else:
        total = jax.vmap(log_decay)(jnp.arange(every)).sum()
    return -jnp.expm1(total)


def fade(mark: jax.Array, rate: jax.Array, noise: jax.Array | None) -> jax.Array:
    """A mark after one call. It loses the share that the average's old value loses."""
    if noise is None:
        return mark - rate * mark
    return mark - rate * (mark + rounding.find_nudge(mark, mark, jnp.float32, noise))


def debiased(
    rate: jax.Array, filled: jax.Array, residual: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rate that leaves the starting copy no share, and the new `filled` with its residual.

    `filled` is the same average taken of the constant 1, starting from 0. It carries its rounding
    error, since a float32 sum would stall short of 1.
    """
    high, low = filled.astype(rate.dtype), residual.astype(rate.dtype)
    step = rate * ((1 - high) - low) + low
    total = high + step
    rounded = jax.lax.reduce_precision(total, 8, 23)
    first = (high == 0) & (rate > 0)
    scaled = jnp.minimum(rate / jnp.where(total > 0, total, 1), 1)
    return jnp.where(first | (rate == 1), 1, scaled), rounded, step - (rounded - high)
