"""Scalars that show how an average is doing."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._base.state_fields import NEW_MARK, TREES
from jax_ema._core import blend, readers, taking
from jax_ema._core import state as states
from jax_ema._core.decay import standard_promotion
from jax_ema._trees import covering, paths, placement, rounding


@standard_promotion
def ema_metrics(state: Any, params: Any = None, *, name: str | None = None) -> dict[str, jax.Array]:
    """Scalars about an average, for any logger. It works inside `jit` too.

    >>> import jax.numpy as jnp, jax_ema
    >>> average, weights = jax_ema.averager(0.75), jnp.ones(2)
    >>> state = average.update(weights, average.init(jnp.zeros(2)))
    >>> {key: float(value) for key, value in jax_ema.ema_metrics(state, weights).items()}
    {'count': 1.0, 'decay': 0.75, 'initial_share': 0.75, 'distance': 0.75}

    Args:
        state: As in `ema_params`. Of several states, the first three figures are those of the one
            that averages the most elements.
        params: The trained weights, as `like` in `ema_params`.
        name: Which average, where there are several.

    Returns:
        `count`, the calls so far. `decay`, that of one call whatever `every` is, as of the last
        call that acted. `initial_share`, the share of the average that is still the initial
        weights. Given `params`, also `distance`: the norm of their difference from the average,
        over their own norm.

    Raises:
        ValueError: As in `ema_params`, but a decay above 1 only makes `decay` NaN.
    """
    weights = paths.split_nnx(params)[0]
    levels = None if params is None else taking.place_links(state, weights, name)
    name, parts = taking.choose_last(state, name, levels)
    largest = max(parts, key=lambda at: covering.count_elements(parts[at]))
    metrics = _read_scalars(states.find(state)[largest], name)
    if levels is not None:
        aligned = readers.align(state, weights, name, {at: levels[at] for at in parts})
        metrics["distance"] = _measure_distance(weights, aligned)
    return metrics


def _read_scalars(fields: Mapping[str, Any], name: str) -> dict[str, jax.Array]:
    leaves = paths.named({key: own for key, own in fields.items() if key not in TREES})

    def read(*path: str) -> jax.Array:
        return jnp.asarray(placement.read_ref(leaves[paths.trim(path)]))

    count, every = read("count"), read("every")
    has_copied = (read("start") > 0) & (count > 0)
    mark = states.find_mark(
        read("filled", name), read("filled_residual", name), read("debias"), has_copied
    )
    each_call = jnp.exp(jnp.log1p(-read("last_rate", name)) / every)
    return {
        "count": jnp.copy(count),  # The state's own buffer may be donated before it is logged.
        "decay": jnp.where(every == 1, read("last_decay", name), each_call),
        "initial_share": jnp.where(mark < 0, mark / NEW_MARK, 0),
    }


def _measure_distance(weights: Any, parts: list[Any]) -> jax.Array:
    leaves, averaged = readers.pair_leaves(weights, parts, "params"), readers.leaves_of(parts)
    counted = averaged.keys() | covering.list_parameters(weights)
    gaps = sizes = jnp.zeros((), jnp.float32)
    for path, given in leaves.items():
        leaf = jnp.asarray(given) if isinstance(given, float | complex) else given
        if path not in counted or not placement.is_array(leaf) or not blend.is_averaged(leaf):
            continue
        weight = placement.hold(leaf)
        average = placement.to_device(placement.hold(averaged[path])) if path in averaged else None
        gap, size = _sum_squares(weight, _place_beside(average, weight))
        gaps, sizes = gaps + gap, sizes + size
    return jnp.where(gaps == 0, 0, jnp.sqrt(gaps / sizes))


def _place_beside(average: Any, weight: Any) -> Any:
    """Outside `jit`, an average under `shard_over` is still split."""
    sharding = placement.sharding_of(weight)
    is_movable = sharding is not None and placement.sharding_of(average) is not None
    return jax.device_put(average, sharding) if is_movable else average


@jax.jit
def _sum_squares(weight: jax.Array, average: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Of the weight's difference from its average, and of the weight.

    Elements whose square overflows, as in an attention mask, are left out. A NaN shows.
    """
    wide = weight.astype(rounding.working_dtype(weight.dtype))
    is_mask = jnp.isinf(jnp.abs(wide) ** 2)

    def total(x: jax.Array) -> jax.Array:
        return jnp.where(is_mask, 0, jnp.abs(x) ** 2).sum().astype(jnp.float32)

    return jnp.float32(0) if average is None else total(wide - average), total(wide)
