"""A link's start: on its first call, each new average becomes a copy of the weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._core import blend, branching
from jax_ema._core import state as states
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.offloading import Pipeline, find_pipeline
from jax_ema._core.state import WeightEmaState
from jax_ema._trees import placement
from jax_ema._trees.paths import Path
from jax_ema._trees.rounding import Window

# Each is traced and lowered once for each shape, however many leaves have it.
_copy_weight = jax.jit(blend.copy, static_argnums=1)
_find_first_residual = jax.jit(blend.find_first_residual, static_argnums=1)


def start(
    averaging: Averaging, weights: Leaves, state: WeightEmaState
) -> tuple[WeightEmaState, jax.Array | None]:
    """The state, in which each average that has yet to start is a copy of these weights.

    If that takes a branch, a True comes with it that is known only once the branch has run.
    """
    results = []
    for name in averaging.schedules:
        stored, is_new = states.list_stored(state, name), states.is_new(state._asdict(), name)
        pipeline = find_pipeline(averaging.offload, stored, weights)
        if pipeline and pipeline.moves:
            stored = pipeline.send(stored)
        if pipeline or averaging.skips_calls(name) or _starts_in_branch(averaging, stored, weights):
            overwrite = functools.partial(_overwrite, averaging, pipeline)
            stored, has_run = branching.run_if(is_new, overwrite, (stored, ~is_new), weights)
            results.append(has_run)
        else:
            sliced = averaging.slice_weights(weights, states.list_averages(stored))
            stored = {p: _select_start(is_new, arrays, sliced[p]) for p, arrays in stored.items()}
        state = states.replace_stored(state, name, stored)
    return state, functools.reduce(jnp.logical_and, results) if results else None


def _starts_in_branch(averaging: Averaging, stored: Leaves, weights: Leaves) -> bool:
    """On a CPU, XLA would copy the model to read the old weights beside the new ones.

    An accelerator reads both in one kernel. A branch cannot change an array's sharding.
    """
    if placement.find_platform(weights.values()) != "cpu":
        return False
    averages = states.list_averages(stored).items()
    return bool(averaging.shard_over) or all(_lies_alike(x, weights[p]) for p, x in averages)


def _lies_alike(average: jax.Array, weight: jax.Array) -> bool:
    """Whether they are split alike over Explicit axes, and vary alike inside `shard_map`."""
    ours, theirs = jax.typeof(average), jax.typeof(weight)
    same = theirs.update(dtype=ours.dtype, weak_type=ours.weak_type, sharding=ours.sharding)
    return bool(ours.sharding.spec == theirs.sharding.spec and ours == same)


def _overwrite(
    averaging: Averaging, pipeline: Pipeline | None, carried: Any, weights: Leaves
) -> tuple[Leaves, jax.Array]:
    stored, has_run = carried
    weights = averaging.slice_weights(weights, states.list_averages(stored))
    if pipeline and pipeline.moves:
        return pipeline.run(_copy_leaf, stored, weights, reads=False), has_run | True
    new = {}
    for path, arrays in stored.items():
        copies = _copy_leaf(path, arrays, weights[path], None)
        # A plain copy compiles faster, but a branch must keep each array's type and sharding.
        fits = jax.typeof(copies[0]) == jax.typeof(arrays[0]) and not averaging.shard_over
        new[path] = copies if fits else _select_start(~has_run, arrays, weights[path])
    return new, has_run | True


def _copy_leaf(path: Path, arrays: Any, weight: jax.Array, window: Window | None) -> Any:
    average, residual = arrays
    lost = None if residual is None else _find_first_residual(weight, average.dtype)
    is_same_type = weight.dtype == average.dtype
    return (weight if is_same_type else _copy_weight(weight, average.dtype)), lost


@jax.jit
def _select_start(is_new: jax.Array, arrays: Any, weight: jax.Array) -> Any:
    copies = _copy_leaf((), arrays, weight, None)
    return jax.tree.map(functools.partial(jnp.where, is_new), copies, arrays)
