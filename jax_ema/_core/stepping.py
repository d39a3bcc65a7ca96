"""Advances the state by one call: every option, over whole trees."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ema._base.state_fields import FRESH
from jax_ema._core import blend, branching, decay, timing
from jax_ema._core import state as states
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.blend import Call
from jax_ema._core.decay import Schedule, standard_promotion
from jax_ema._core.offloading import Pipeline, find_pipeline
from jax_ema._core.state import WeightEmaState
from jax_ema._trees import paths, rounding
from jax_ema._trees.paths import Path
from jax_ema._trees.rounding import Window

_blend_leaf = jax.jit(blend.blend)  # Traced and lowered once for each shape.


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
        stored = _update_average(averaging, name, states.list_stored(state, name), weights, call)
        state = states.replace_stored(state, name, stored)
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
    turn = (count - averaging.start) // jnp.maximum(averaging.every, schedule._stride)
    copies = count <= averaging.start
    if averaging.debias:
        share, filled, residual = timing.debiased(rate, old["filled"], old["filled_residual"])
        # A copy leaves nothing of a set value.
        residual = jnp.where(copies, jnp.minimum(old["filled_residual"], 0), residual)
        noise = _draw_noise(schedule, share, turn)
    else:
        share, filled, noise = rate, jnp.ones_like(old["filled"]), _draw_noise(schedule, rate, turn)
        has_copied = averaging.start > 0
        mark = states.find_mark(old["filled"], old["filled_residual"], state.debias, has_copied)
        residual = timing.fade(mark, rate, noise)
    filled = jnp.where(copies, old["filled"], filled)
    new = {
        "last_decay": 1 - rate,
        "last_rate": rate,
        "filled": filled,
        "filled_residual": states.note_stride(filled, residual, decay.find_stride(schedule)),
    }
    new = {k: jnp.where(rate > 0, value.astype(jnp.float32), old[k]) for k, value in new.items()}
    # A compiled step cannot raise. So a bad decay leaves a NaN that stays, for the readers.
    had_bad_decay = jnp.isnan(wanted) | jnp.isnan(old["last_rate"])
    new |= {k: jnp.where(had_bad_decay, jnp.nan, new[k]) for k in ("last_decay", "last_rate")}

    is_first = (old["filled"] == 0) & (share > 0) & ~copies if averaging.debias else None
    blends = share < 1 if _may_copy(averaging, schedule) else None
    return Call(share, blends, is_first, turn, noise), new


def _draw_noise(schedule: Schedule, share: jax.Array, turn: jax.Array) -> jax.Array | None:
    may_stall = schedule._least_rate < rounding.DITHERED_BELOW
    return rounding.draw_noise(share, turn) if may_stall else None


def _may_copy(averaging: Averaging, schedule: Schedule) -> bool:
    """Whether some call may make the average a copy of the weights."""
    is_steady = isinstance(schedule._constant, float) and schedule._constant < 1
    return averaging.debias or not is_steady or not timing.is_fixed(averaging.start, 0)


def _update_average(
    averaging: Averaging, name: str, stored: Leaves, weights: Leaves, call: Call
) -> Leaves:
    pipeline = find_pipeline(averaging.offload, stored, weights)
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
