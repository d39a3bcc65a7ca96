"""The update rule for one leaf, `e += rate * (p - e)`, and how its result is rounded."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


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
    rate: Any,
    copy: Any,
    seed: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Moves the average toward the weight, and returns it with its new residual.

    `copy` says that the rate is 1, where the sum would round; None if it never is. `seed` is
    needed only for bfloat16 storage.
    """
    if not is_averaged(average):
        return weight.astype(average.dtype), residual
    storage, dtype = average.dtype, working_dtype(average.dtype)
    old, target = widen(average, dtype), widen(weight, dtype)
    rate = jnp.asarray(rate).astype(jnp.finfo(dtype).dtype)
    carried = None if residual is None else widen(residual, dtype)

    # Zeroing the gap is the cheapest way to keep non-finite weights out.
    gap = old - target if carried is None else (old - target) + carried
    step = rate * jnp.where(jnp.isfinite(gap), gap, 0)
    step = step if carried is None else step - carried
    exact = old - step

    if storage == jnp.bfloat16 and residual is None:
        assert seed is not None
        # An average that is already the weight's nearest neighbour stays: frozen leaves hold still.
        settled = target.astype(storage) == average
        new = jnp.where(settled, average, _round_stochastically(exact, seed))
    else:
        new = exact.astype(storage)
    lost = None if residual is None else (old - widen(new, dtype)) - step

    if copy is not None:
        copy = copy & jnp.isfinite(target)
        new = jnp.where(copy, target.astype(storage), new)
        lost = None if lost is None else jnp.where(copy, target - widen(new, dtype), lost)
    if residual is None or lost is None:
        return new, None
    return new, jnp.where(jnp.isfinite(lost), lost, 0).astype(residual.dtype)


def mix(x: jax.Array) -> jax.Array:
    """A 32-bit integer hash. `jax.random.bits` would cost twenty times the whole update."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _round_stochastically(x: jax.Array, seed: jax.Array) -> jax.Array:
    # The noise follows each element's index in the whole array, so no sharding changes it.
    index = jnp.uint32(0)
    for axis, size in enumerate(x.shape):
        shape = tuple(size if other == axis else 1 for other in range(x.ndim))
        index = index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits = lax.bitcast_convert_type(x, jnp.uint32) + (mix(index + seed) >> 16)
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
