"""The update rule for one leaf, `e += rate * (p - e)`, and how its result is rounded."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_GOLDEN = 0x9E3779B9  # The golden ratio's fraction, in 32 bits.
# Marks an element of a debiased average that has had no finite weight yet. It is all but 0, exact
# in bfloat16, and large enough that no device flushes it.
_EMPTY = -131 * 2.0**-132


class Window(NamedTuple):
    """Where a slice lies in its leaf, which is viewed in `shape`."""

    shape: tuple[int, ...]
    axis: int
    start: Any


class Call(NamedTuple):
    """What one call does to every leaf.

    Attributes:
        rate: `1 - decay`.
        copies: Whether the rate is 1, where the sum would round; None if it never is.
        is_first: Whether it is the first to fill a debiased average; None without `debias`.
        turn: How many calls have acted.
    """

    rate: jax.Array
    copies: jax.Array | None
    is_first: jax.Array | None
    turn: jax.Array


def is_averaged(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def working_dtype(dtype: Any) -> Any:
    return jnp.dtype("float32") if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def residual_dtype(storage: Any) -> Any:
    """Eight more bits are enough for float32. bfloat16 with eight more would still stall."""
    return {"float32": jnp.bfloat16}.get(jnp.dtype(storage).name, working_dtype(storage))


def widen(x: jax.Array, dtype: Any) -> jax.Array:
    """`astype`, except that XLA cannot cancel it against the rounding that produced `x`."""
    if x.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
        x = lax.bitcast_convert_type(bits << 16, jnp.float32)
    return x.astype(dtype)


def blend(
    average: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    call: Call,
    seed: Any,
    window: Window | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Moves the average toward the weight, and returns it with its new residual.

    `seed` and `window` matter only to bfloat16 storage.
    """
    if not is_averaged(average):
        return weight.astype(average.dtype), residual
    storage, dtype = average.dtype, working_dtype(average.dtype)
    old, target = widen(average, dtype), widen(weight, dtype)
    carried = None if residual is None else widen(residual, dtype)
    step = _find_step(old, target, carried, call.rate.astype(jnp.finfo(dtype).dtype))

    if storage == jnp.bfloat16 and residual is None:
        # An average that is already the weight's nearest neighbour stays: frozen leaves hold still.
        settled = target.astype(storage) == average
        new = jnp.where(settled, average, _dither(old - step, seed, call.turn, window))
    else:
        new = (old - step).astype(storage)
    lost = None if residual is None else (old - widen(new, dtype)) - step

    new, lost = _copy_where_due(new, lost, old, target, call)
    if residual is None or lost is None:
        return new, None
    return new, jnp.where(jnp.isfinite(lost), lost, 0).astype(residual.dtype)


def _find_step(
    old: jax.Array, target: jax.Array, carried: jax.Array | None, rate: jax.Array
) -> jax.Array:
    """What to take off the average. Zeroing the gap is the cheapest way to keep out a NaN."""
    gap = old - target if carried is None else (old - target) + carried
    step = rate * jnp.where(jnp.isfinite(gap), gap, 0)
    return step if carried is None else step - carried


def _copy_where_due(
    new: jax.Array, lost: jax.Array | None, old: jax.Array, target: jax.Array, call: Call
) -> tuple[jax.Array, jax.Array | None]:
    """A decay of 0 is an exact copy. Under `debias`, so is an element's first finite weight."""
    storage = new.dtype
    is_first = call.is_first if jnp.issubdtype(old.dtype, jnp.floating) else None
    is_empty = False if is_first is None else old == _EMPTY
    if call.copies is not None:
        copy = (call.copies | is_empty) & jnp.isfinite(target)
        new = jnp.where(copy, target.astype(storage), new)
        lost = None if lost is None else jnp.where(copy, target - widen(new, old.dtype), lost)
    if is_first is not None:
        is_empty = (is_first | is_empty) & ~jnp.isfinite(target) & jnp.isfinite(old)
        new = jnp.where(is_empty, _EMPTY, new).astype(storage)
    return new, lost


def mix(x: jax.Array) -> jax.Array:
    """A 32-bit integer hash. `jax.random.bits` would cost twenty times the whole update."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _dither(x: jax.Array, seed: Any, turn: jax.Array, window: Window | None) -> jax.Array:
    """Rounds to bfloat16 with a threshold that each element advances by the golden ratio.

    The errors of successive calls then cancel, where those of fresh noise would add up. The phase
    follows each element's index in the whole array, so no sharding changes it.
    """
    index = jnp.uint32(0)
    for axis, size in enumerate(x.shape):
        shape = tuple(size if other == axis else 1 for other in range(x.ndim))
        along = lax.broadcasted_iota(jnp.uint32, shape, axis)
        if window and window.axis == axis:
            along, size = along + jnp.uint32(window.start), window.shape[axis]
        index = index * jnp.uint32(size) + along
    phase = mix(index + jnp.uint32(seed)) + turn.astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    bits = lax.bitcast_convert_type(x, jnp.uint32) + (phase >> 16)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
