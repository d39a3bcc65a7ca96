"""`switch_every`: updates that move the weights onto their average."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._core import blend, branching, decay, timing
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.splitting import Split
from jax_ema._core.state import WeightEmaState
from jax_ema._trees import paths, placement, rounding


@dataclasses.dataclass(frozen=True)
class Switch:
    """Checked settings, which may be tracers. `share` is None for the whole way."""

    every: Any
    share: Any


def check(switch_every: Any, switch_share: Any, averaging: Averaging) -> Switch | None:
    if switch_every is None:
        if switch_share is not None:
            raise ValueError("switch_share needs switch_every, the calls between two switches.")
        return None
    if switch_share is not None:
        switch_share = decay.number("switch_share", switch_share, 0, 1)
    return Switch(_check_period(switch_every, averaging), switch_share)


def _check_period(switch_every: Any, averaging: Averaging) -> Any:
    """A switch on a call that the average skips would throw away the steps since it last acted."""
    switch_every = decay.setting("switch_every", switch_every, 1)
    if len(averaging.schedules) > 1:
        raise ValueError("switch_every needs a single average to switch to; pass one decay.")
    (schedule,) = averaging.schedules.values()
    periods = {f"every={averaging.every}": averaging.every}
    if not schedule._has_own_switch:
        periods[f"{schedule._stride}, since {schedule} acts once in so many"] = schedule._stride
    for words, period in periods.items():
        if isinstance(switch_every, int) and isinstance(period, int) and switch_every % period:
            raise ValueError(f"switch_every={switch_every} must be a multiple of {words}.")
    return switch_every


def switch(
    averaging: Averaging, settings: Switch, old: Leaves, steps: Leaves, state: WeightEmaState
) -> Leaves:
    """The updates of one call, which has given this state: the optimizer's own, or the switch."""
    (average,) = map(paths.named, state.weight_ema.values())
    usual = {path: step for path, step in steps.items() if blend.is_averaged(old[path])}
    split = averaging.find_split(old, average)
    aim = functools.partial(_aim_at_average, averaging.offload, split)
    is_due = _is_due(averaging, settings.every, state.count)
    if averaging.offload or split or not timing.is_fixed(averaging.every, 1):
        return branching.run_if(is_due, aim, usual, old, average, settings.share)
    # The average has just been read, and a branch would hold all the updates at once.
    switched: Leaves = jax.tree.map(
        functools.partial(jnp.where, is_due), aim(usual, old, average, settings.share), usual
    )
    return switched


def _is_due(averaging: Averaging, switch_every: Any, count: jax.Array) -> jax.Array:
    """Presets that skip calls act on their first, as does ema-pytorch. `every` acts on its last."""
    (schedule,) = averaging.schedules.values()
    counts_from_zero = (schedule._has_own_switch | (schedule._stride > 1)) & (averaging.every == 1)
    since: jax.Array = count - averaging.start - jnp.where(counts_from_zero, 1, 0)
    is_due: jax.Array = (since > 0) & (since % switch_every == 0)
    return is_due


def _aim_at_average(
    offload: bool, split: Split | None, steps: Leaves, old: Leaves, average: Leaves, share: Any
) -> Leaves:
    moves = offload and placement.has_host_memory(old.values())
    switched: Leaves = {}
    for path, step in steps.items():
        weight, stored = old[path], average[path]
        if moves and switched:  # Or XLA fetches every leaf at once.
            last = next(reversed(switched))
            stored, switched[last] = jax.lax.optimization_barrier((stored, switched[last]))
        target = blend.copy(placement.to_device(stored, moves), weight.dtype)
        target = split.gather(target) if split else target
        dtype = rounding.working_dtype(weight.dtype)
        gap = rounding.widen(target, dtype) - rounding.widen(weight, dtype)
        # A mask's -inf, less its own average, would be NaN.
        gap = blend.keep_finite(gap)
        if share is not None:  # The way starts at the weights after the optimizer's own step.
            gap = share * gap + (1 - share) * rounding.widen(step, dtype)
        switched[path] = gap.astype(step.dtype)
    return switched
