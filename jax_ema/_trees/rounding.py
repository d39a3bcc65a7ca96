"""Casts between the weights' types and the storage's, and the dithers that keep small steps.

A dither moves the point at which a result rounds up, so that steps below the resolution add up in
the mean. Each follows the multiples of an irrational number: the errors of successive calls then
cancel, where those of fresh noise would add up, and no random state is needed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# At this rate, float32 stalls once the average is within 0.06% of the weights, and that gap grows
# as the rate falls. It lies just below the rate of decay 0.9999, whose results need no dither.
DITHERED_BELOW = 0.99e-4
_LEAST_DITHERED = 1e-15  # No run is long enough for a lower rate to add up to one spacing.
# The fractions of the golden ratio and of the root of 2, in 32 bits. bfloat16 storage passes
# through both dithers, so they must not move together.
_GOLDEN, _SILVER = 0x9E3779B9, 0x6A09E667
_EXPONENT_BITS = 0x7F800000


class Window(NamedTuple):
    """Where a slice lies in its leaf, which is viewed in `shape`."""

    shape: tuple[int, ...]
    axis: int
    start: Any


def working_dtype(dtype: Any) -> Any:
    return jnp.dtype("float32") if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def residual_dtype(storage: Any) -> Any:
    """Eight more bits are enough for float32. bfloat16 with eight more would still stall."""
    return {"float32": jnp.bfloat16}.get(jnp.dtype(storage).name, working_dtype(storage))


def widen(x: jax.Array, dtype: Any) -> jax.Array:
    """`astype`, except that XLA cannot cancel it against the rounding that produced `x`."""
    wide: jax.Array = _widen_bfloat16(x) if x.dtype == jnp.bfloat16 else x
    return wide.astype(dtype)


@jax.custom_jvp
def _widen_bfloat16(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_widen_bfloat16.defjvps(lambda tangent, wide, x: tangent.astype(wide.dtype))


def narrow(x: jax.Array, dtype: Any) -> jax.Array:
    """The inverse of `widen`, for values that the type holds exactly."""
    exact: jax.Array = _narrow_to_bfloat16(x) if dtype == jnp.bfloat16 else x
    return exact.astype(dtype)


@jax.custom_jvp
def _narrow_to_bfloat16(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint32) >> 16
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


_narrow_to_bfloat16.defjvps(lambda tangent, narrowed, x: tangent.astype(narrowed.dtype))


def clip_to_range(x: Any, dtype: Any) -> Any:
    """The array, with the finite values that would overflow the type moved to its largest.

    Attention masks hold `finfo.min`, and float32's rounds to -inf in bfloat16.
    """
    if not all(jnp.issubdtype(one, jnp.floating) for one in (x.dtype, dtype)):
        return x
    limit = float(jnp.finfo(dtype).max)
    if limit >= float(jnp.finfo(x.dtype).max):
        return x
    xp = jnp if isinstance(x, jax.Array) else np
    bound = np.array(limit).astype(x.dtype)
    if float(bound) > limit:
        bound = np.nextafter(bound, np.zeros_like(bound))
    return xp.where(xp.isfinite(x), xp.clip(x, -bound, bound), x).astype(x.dtype)


def draw_noise(rate: jax.Array, turn: jax.Array) -> jax.Array:
    """One call's float32 dither: within ±0.5 / rate, or 0 where the rate needs none."""
    phase = turn.astype(jnp.uint32) * jnp.uint32(_SILVER)
    noise = ((phase >> 8).astype(jnp.float32) + 0.5) * 2.0**-24 - 0.5
    is_needed = (rate > _LEAST_DITHERED) & (rate < DITHERED_BELOW)
    return lax.stop_gradient(jnp.where(is_needed, noise / jnp.where(is_needed, rate, 1), 0))


def find_nudge(gap: jax.Array, total: jax.Array, dtype: Any, noise: jax.Array) -> jax.Array:
    """What to add to the gap, so that the step gains up to half a spacing of the sum it enters.

    `total` is that sum, and `dtype` the type that holds it. The nudge never turns a step round. So
    frozen weights hold still, and an average cannot fall back below a power of two, where the
    spacing halves.
    """
    if jnp.iscomplexobj(gap):
        real, imaginary = (
            find_nudge(part(gap), part(total), dtype, noise) for part in (jnp.real, jnp.imag)
        )
        return lax.complex(real, imaginary)
    gap, total = lax.stop_gradient((gap, total))
    exponent = lax.bitcast_convert_type(total, jnp.uint32) & jnp.uint32(_EXPONENT_BITS)
    scale = (noise * float(jnp.finfo(dtype).eps)).astype(jnp.float32)
    size = scale * lax.bitcast_convert_type(exponent, jnp.float32)
    return jnp.sign(gap) * jnp.maximum(size, -jnp.abs(gap))


def mix(x: jax.Array) -> jax.Array:
    """A 32-bit integer hash. `jax.random.bits` would cost twenty times the whole update."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def draw_thresholds(
    shape: tuple[int, ...], seed: jax.Array, turn: jax.Array, window: Window | None
) -> jax.Array:
    """One call's bfloat16 dither: 16 bits for each element.

    Their phase follows the element's index in the whole array, so no sharding changes it.
    """
    index = jnp.uint32(0)
    for axis, size in enumerate(shape):
        line = tuple(size if other == axis else 1 for other in range(len(shape)))
        along = lax.broadcasted_iota(jnp.uint32, line, axis)
        if window and window.axis == axis:
            along, size = along + jnp.uint32(window.start), window.shape[axis]
        index = index * jnp.uint32(size) + along
    return (mix(index + seed) + turn.astype(jnp.uint32) * jnp.uint32(_GOLDEN)) >> 16


@jax.custom_jvp
def dither_to_bfloat16(
    x: jax.Array, thresholds: jax.Array, stays: jax.Array, old: jax.Array
) -> jax.Array:
    """`x`, rounded at the thresholds, or the old value where it stays; all held in float32.

    The derivative is that of `x`.
    """
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + thresholds) & jnp.uint32(0xFFFF0000)
    return jnp.where(stays, old, lax.bitcast_convert_type(bits, jnp.float32))


dither_to_bfloat16.defjvps(lambda tangent, *_: tangent, None, None, None)
