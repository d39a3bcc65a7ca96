"""The update rule for one leaf: `e += rate * (p - e)`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ema._trees import rounding
from jax_ema._trees.rounding import Window, widen

# Marks an element of a debiased average that has had no finite weight yet. It is all but 0, exact
# in bfloat16, and large enough that no device flushes it.
_EMPTY = -131 * 2.0**-132


class Call(NamedTuple):
    """What one call does to every leaf.

    Attributes:
        rate: `1 - decay`.
        blends: Whether the rate is below 1; None if it always is. At 1 the sum would round, so
            the weight is copied.
        is_first: Whether it is the first to fill a debiased average; None without `debias`.
        turn: How many calls have acted.
        noise: From `rounding.draw_noise`; None if the rate is never small enough to need it.
    """

    rate: jax.Array
    blends: jax.Array | None
    is_first: jax.Array | None
    turn: jax.Array
    noise: jax.Array | None


def is_averaged(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def copy(weight: jax.Array, storage: Any) -> jax.Array:
    """An average that starts at this weight."""
    if weight.dtype == storage:
        return weight
    copied: jax.Array = rounding.clip_to_range(weight, storage).astype(storage)
    return copied


def find_first_residual(weight: jax.Array, storage: Any) -> jax.Array:
    """What that copy loses."""
    dtype = rounding.working_dtype(storage)
    exact = rounding.clip_to_range(weight, storage).astype(dtype)
    lost = exact - widen(copy(weight, storage), dtype)
    return keep_finite(lost).astype(rounding.residual_dtype(storage))


def blend(
    average: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    call: Call,
    seed: jax.Array | None,
    window: Window | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Moves the average toward the weight, and returns it with its new residual.

    With a seed, the result is dithered to bfloat16, and `window` says where a slice lies.
    """
    if not is_averaged(average):
        return weight.astype(average.dtype), residual
    storage, dtype = average.dtype, rounding.working_dtype(average.dtype)
    old, target = widen(average, dtype), widen(rounding.clip_to_range(weight, storage), dtype)
    if residual is None:
        step = _take_share(old - target, call, old, dtype)
    else:
        carried = widen(residual, dtype)
        step = _take_share((old - target) + carried, call, carried, residual.dtype) - carried

    # Rounded values stay in the working type to the end, since a CPU is slow at bfloat16.
    nearest = widen(target.astype(storage), dtype)
    if seed is None:
        blended = widen((old - step).astype(storage), dtype)
    else:
        # An average that is already the weight's nearest neighbour stays: frozen leaves hold still.
        thresholds = rounding.draw_thresholds(old.shape, seed, call.turn, window)
        blended = rounding.dither_to_bfloat16(old - step, thresholds, nearest == old, old)

    # An element that is not blended is a copy of the weight if that is finite, and else stays.
    is_blended, is_finite = jnp.isfinite(old), jnp.isfinite(target)
    if call.blends is not None:
        is_blended &= call.blends
    unblended = jnp.where(is_finite, nearest, old)
    if call.is_first is not None and jnp.issubdtype(dtype, jnp.floating):
        is_blended &= old != _EMPTY
        unblended = jnp.where(call.is_first & ~is_finite & jnp.isfinite(old), _EMPTY, unblended)
    new = jnp.where(is_blended, blended, unblended)
    if residual is None:
        return rounding.narrow(new, storage), None
    lost = jnp.where(is_blended, (old - new) - step, jnp.where(is_finite, target - new, carried))
    return rounding.narrow(new, storage), keep_finite(lost).astype(residual.dtype)


def _take_share(gap: jax.Array, call: Call, total: jax.Array, dtype: Any) -> jax.Array:
    """`rate * gap`, dithered if need be for the sum that it enters, which is held in `dtype`."""
    real = jnp.finfo(gap.dtype).dtype
    nudge = None
    if call.noise is not None and real == jnp.float32:
        nudge = rounding.find_nudge(gap, total, dtype, call.noise)
    step: jax.Array = _scale(call.rate.astype(real), gap, nudge)
    return step


@jax.custom_jvp
def _scale(rate: jax.Array, gap: jax.Array, nudge: jax.Array | None) -> jax.Array:
    """Zeroing the gap is the cheapest way to keep out a NaN."""
    return rate * keep_finite(gap if nudge is None else gap + nudge)


@_scale.defjvp
def _differentiate_scale(primals: Any, tangents: Any) -> Any:
    """The nudge has no part in the derivative."""
    change = jax.jvp(lambda rate, gap: rate * keep_finite(gap), primals[:2], tangents[:2])[1]
    return _scale(*primals), change


def keep_finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)
