"""Advances the state by one call: every option, over whole trees."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ema._core import blend, branching, paths, placement, rounding, timing
from jax_ema._core import state as states
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.blend import Call
from jax_ema._core.decay import standard_promotion
from jax_ema._core.offloading import Pipeline
from jax_ema._core.paths import Path
from jax_ema._core.rounding import Window
from jax_ema._core.state import FRESH, WeightEmaState
from jax_ema._errors import warn

# Each is traced and lowered once for each shape, however many leaves have it.
_blend_leaf = jax.jit(blend.blend)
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
        stored, is_new = _list_stored(state, name), states.is_new(state._asdict(), name)
        pipeline = _find_pipeline(averaging, stored, weights)
        if pipeline and pipeline.moves:
            stored = pipeline.send(stored)
        if pipeline or averaging.skips_calls(name) or _starts_in_branch(averaging, stored, weights):
            overwrite = functools.partial(_overwrite, averaging, pipeline)
            stored, has_run = branching.run_if(is_new, overwrite, (stored, ~is_new), weights)
            results.append(has_run)
        else:
            sliced = averaging.slice_weights(weights, _list_averages(stored))
            stored = {p: _select_start(is_new, arrays, sliced[p]) for p, arrays in stored.items()}
        state = _replace_stored(state, name, stored)
    return state, functools.reduce(jnp.logical_and, results) if results else None


def _starts_in_branch(averaging: Averaging, stored: Leaves, weights: Leaves) -> bool:
    """On a CPU, XLA would copy the model to read the old weights beside the new ones.

    An accelerator reads both in one kernel. A branch cannot change an array's sharding.
    """
    if placement.find_platform(weights.values()) != "cpu":
        return False
    averages = _list_averages(stored).items()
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
    weights = averaging.slice_weights(weights, _list_averages(stored))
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


@standard_promotion
def advance(averaging: Averaging, weights: Leaves, state: WeightEmaState) -> WeightEmaState:
    """One call. The weights must be computed already: doing so in a branch copies the model."""
    count = optax.safe_increment(state.count)
    weights = averaging.slice_weights(weights, paths.named(next(iter(state.weight_ema.values()))))
    scalars: dict[str, Any] = {field: {} for field in FRESH}
    for name in averaging.schedules:
        call, values = _plan_call(averaging, name, count, state)
        for field, value in values.items():
            scalars[field][name] = value
        stored = _update_average(averaging, name, _list_stored(state, name), weights, call)
        state = _replace_stored(state, name, stored)
    settings: dict[str, Any] = {
        field: jnp.where(count > 0, value, getattr(state, field))  # Keeps the old placement.
        for field, value in averaging.list_settings().items()
    }
    return state._replace(count=count, **scalars, **settings)


def _plan_call(
    averaging: Averaging, name: str, count: jax.Array, state: WeightEmaState
) -> tuple[Call, dict[str, jax.Array]]:
    """What this call does to one average, and that average's scalars after it."""
    schedule = averaging.schedules[name]
    old = {field: getattr(state, field)[name] for field in FRESH}
    is_new = states.is_new(state._asdict(), name)
    old["filled_residual"] = jnp.where(is_new, 0, old["filled_residual"])

    wanted = timing.rate_of_call(schedule, count, averaging.every, averaging.start)
    is_checked = isinstance(schedule._constant, float)
    rate = wanted if is_checked else jnp.where(jnp.isnan(wanted), 0, wanted)
    weigh = timing.debiased if averaging.debias else timing.undebiased
    share, filled, filled_residual = weigh(rate, old["filled"], old["filled_residual"])
    copies = count <= averaging.start  # A copy leaves nothing of a set value.
    new = {
        "last_decay": 1 - rate,
        "last_rate": rate,
        "filled": jnp.where(copies, old["filled"], filled),
        "filled_residual": jnp.where(
            copies, jnp.minimum(old["filled_residual"], 0), filled_residual
        ),
    }
    new = {k: jnp.where(rate > 0, value.astype(jnp.float32), old[k]) for k, value in new.items()}
    # A compiled step cannot raise. So a bad decay leaves a NaN that stays, for the readers.
    had_bad_decay = jnp.isnan(wanted) | jnp.isnan(old["last_rate"])
    new |= {k: jnp.where(had_bad_decay, jnp.nan, new[k]) for k in ("last_decay", "last_rate")}

    is_first = (old["filled"] == 0) & (share > 0) & ~copies if averaging.debias else None
    turn = (count - averaging.start) // jnp.maximum(averaging.every, schedule._stride)
    may_stall = schedule._least_rate < rounding.DITHERED_BELOW
    noise = rounding.draw_noise(share, turn) if may_stall else None
    is_steady = is_checked and schedule._constant < 1
    never_copies = is_steady and timing.is_fixed(averaging.start, 0) and not averaging.debias
    return Call(share, None if never_copies else share < 1, is_first, turn, noise), new


def _update_average(
    averaging: Averaging, name: str, stored: Leaves, weights: Leaves, call: Call
) -> Leaves:
    pipeline = _find_pipeline(averaging, stored, weights)
    update = functools.partial(_update_leaves, pipeline)
    # Left alone, XLA makes a kernel for each seed, and works out a schedule in each leaf's kernel.
    # Both are slow to compile. A constant rate stays in sight, which keeps its rounding as it is.
    hide = functools.partial(branching.hide, number=call.turn, beside=stored)
    seeds = _list_seeds(name, stored)
    is_constant = averaging.schedules[name]._constant is not None
    operands = weights, call if is_constant else hide(call), hide(seeds) if seeds else seeds
    if pipeline:
        # A branch even if it is always taken, so that the gradients are freed before it begins.
        acts = (call.rate > 0) & branching.hide_true(call.turn)
        return branching.run_if(acts, update, pipeline.send(stored), *operands)
    if averaging.skips_calls(name):
        return branching.run_if(call.rate > 0, update, stored, *operands)
    return update(stored, *operands)


def _update_leaves(
    pipeline: Pipeline | None, stored: Leaves, weights: Leaves, call: Call, seeds: Leaves
) -> Leaves:
    def update(path: Path, arrays: Any, weight: jax.Array, window: Window | None) -> Any:
        average, residual = arrays
        if window:
            return blend.blend(average, residual, weight, call, seeds.get(path), window)
        return _blend_leaf(average, residual, weight, call, seeds.get(path))

    if pipeline:
        return pipeline.run(update, stored, weights)
    return {path: update(path, arrays, weights[path], None) for path, arrays in stored.items()}


def _list_seeds(name: str, stored: Leaves) -> Leaves:
    """A seed for each leaf that is dithered to bfloat16."""
    return {
        path: np.uint32(zlib.crc32("/".join((name, *path)).encode()))
        for path, (average, residual) in stored.items()
        if average.dtype == jnp.bfloat16 and residual is None
    }


def _list_stored(state: WeightEmaState, name: str) -> Leaves:
    """For each leaf of one average, that leaf and its residual or None."""
    residuals = paths.named(state.residual.get(name))
    averages = paths.named(state.weight_ema[name])
    return {path: (average, residuals.get(path)) for path, average in averages.items()}


def _list_averages(stored: Leaves) -> Leaves:
    return {path: average for path, (average, _) in stored.items()}


def _replace_stored(state: WeightEmaState, name: str, stored: Leaves) -> WeightEmaState:
    average = paths.replace(state.weight_ema[name], _list_averages(stored))
    state = state._replace(weight_ema=state.weight_ema | {name: average})
    if name not in state.residual:
        return state
    residual = paths.replace(state.residual[name], {p: lost for p, (_, lost) in stored.items()})
    return state._replace(residual=state.residual | {name: residual})


def _find_pipeline(averaging: Averaging, stored: Leaves, weights: Leaves) -> Pipeline | None:
    """How an offloaded average is updated. None if it is on the device."""
    averages = _list_averages(stored).values()
    if any(map(placement.on_host, averages)):
        return Pipeline(moves=True)
    if not averaging.offload:
        return None
    # Only on a mesh does a tracer say for sure where its array is.
    on_mesh = [x for x in averages if not jax.typeof(x).sharding.mesh.empty]
    if on_mesh and placement.has_host_memory(on_mesh):
        warn(
            "offload=True, but the average is on the device, and stays there. jax.eval_shape drops "
            "memory kinds, so restore with jax_ema.checkpoint.restore, or into a concrete state."
        )
        return None
    return Pipeline(moves=placement.has_host_memory(weights.values()))
