"""The two ways to keep an average: as the last link of an Optax chain, or on its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jax_ema._core import blend, branching, paths, placement, splitting, timing
from jax_ema._core import decay as decays
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.decay import Decay
from jax_ema._core.splitting import Split
from jax_ema._core.state import WeightEmaState


class Averager(NamedTuple):
    """A pair of pure functions: `init(tree) -> state` and `update(tree, state) -> state`."""

    init: Callable[[Any], WeightEmaState]
    update: Callable[[Any, WeightEmaState], WeightEmaState]


def ema(
    decay: Decay | Mapping[str, Decay] = 0.9999,
    *,
    every: int = 1,
    start: int = 0,
    debias: bool = False,
    mask: Any = None,
    dtype: DTypeLike | None = None,
    compensated: bool = False,
    offload: bool = False,
    switch_every: int | None = None,
    shard_over: str | tuple[str, ...] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average of the weights. Make it the last link of `optax.chain`.

    The average starts as a copy of the weights. Each call does `e += (1 - decay) * (p - e)`,
    where `p` is the weights after this step, and passes the updates through. Integer, boolean
    and key leaves are copied. A non-finite element never enters the average.

    `optax.ema` is something else: it averages the updates.

    >>> import jax.numpy as jnp, jax_ema, optax
    >>> tx = optax.chain(optax.sgd(1.0), jax_ema.ema(0.75))
    >>> params = {"w": jnp.array(8.0)}
    >>> updates, state = tx.update({"w": jnp.array(4.0)}, tx.init(params), params)
    >>> float(jax_ema.ema_params(state)["w"])
    7.0

    Args:
        decay: A number in [0, 1]; or a schedule, given 0 on the first call after `start`; or a dict
            of those by name, for several averages.
        every: Act on each k-th call after `start`, with the product of the k decays.
        start: For this many calls the average is a copy of the weights.
        debias: Give the starting copy no share.
        mask: As in `optax.masked`, or an NNX filter such as `nnx.LoRAParam`. Leaves that are left
            out take no memory.
        dtype: The storage type; by default the leaf's own, but at least float32. bfloat16 is
            dithered, reproducibly.
        compensated: Carry the rounding error, so that steps below the storage's resolution add up.
        offload: Keep the average in host memory. It saves a model's worth, and costs time.
        switch_every: On each such call after `start`, return updates that move the weights onto the
            average. A multiple of `every`.
        shard_over: A mesh axis, or a tuple of them, over which the weights are replicated. Each of
            the N replicas then keeps and updates an N-th of the average.

    Returns:
        A gradient transformation. Its `update` needs `params`.

    Raises:
        ValueError: An argument is out of its range, or the weights do not match the state.
    """
    averaging = _averaging(
        decay, every, start, debias, mask, dtype, compensated, offload, shard_over
    )
    if switch_every is not None:
        switch_every = _check_switch_every(switch_every, averaging)
    step = _compiled(averaging, switch_every)(functools.partial(_step, averaging, switch_every))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, WeightEmaState]:
        if params is None:
            raise ValueError(
                "jax_ema.ema averages the weights, so it needs them: "
                "call tx.update(grads, opt_state, params)."
            )
        old = averaging.checked(params, state)
        switched, state = step(old, _pair_updates(old, params, updates), state)
        return (paths.replace(updates, switched) if switched else updates), state

    return optax.GradientTransformationExtraArgs(averaging.init, update)


def averager(
    decay: Decay | Mapping[str, Decay] = 0.9999,
    *,
    every: int = 1,
    start: int = 0,
    debias: bool = False,
    mask: Any = None,
    dtype: DTypeLike | None = None,
    compensated: bool = False,
    offload: bool = False,
    shard_over: str | tuple[str, ...] | None = None,
) -> Averager:
    """Averages any pytree outside an optimizer, such as a teacher network or batch statistics.

    The arguments, the rule and the state are those of `ema`.

    >>> import jax.numpy as jnp, jax_ema
    >>> average = jax_ema.averager(0.75)
    >>> state = average.update({"w": jnp.array(4.0)}, average.init({"w": jnp.array(8.0)}))
    >>> float(jax_ema.ema_params(state)["w"])
    7.0

    Args:
        decay: As in `ema`.
        every: As in `ema`.
        start: As in `ema`.
        debias: As in `ema`.
        mask: As in `ema`.
        dtype: As in `ema`.
        compensated: As in `ema`.
        offload: As in `ema`.
        shard_over: As in `ema`.

    Returns:
        An `Averager`, with `init(tree)` and `update(tree, state)`.

    Raises:
        ValueError: An argument is out of its range.
    """
    averaging = _averaging(
        decay, every, start, debias, mask, dtype, compensated, offload, shard_over
    )
    advance = _compiled(averaging)(averaging.advance)

    def update(tree: Any, state: WeightEmaState) -> WeightEmaState:
        return advance(averaging.checked(tree, state), state)

    return Averager(averaging.init, update)


def _compiled(
    averaging: Averaging, *settings: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an eager call one fused program, unless the settings belong to an outer trace."""
    values = (
        averaging.every,
        averaging.start,
        *settings,
        *(s._constant for s in averaging.schedules.values()),
    )
    if any(isinstance(value, jax.core.Tracer) for value in values):
        return lambda function: function
    return lambda function: jax.jit(function, inline=True)


def _check_switch_every(switch_every: Any, averaging: Averaging) -> Any:
    switch_every, every = _setting("switch_every", switch_every, 1), averaging.every
    if len(averaging.schedules) > 1:
        raise ValueError("switch_every needs a single average to switch to; pass one decay.")
    if isinstance(switch_every, int) and isinstance(every, int) and switch_every % every:
        raise ValueError(f"switch_every={switch_every} must be a multiple of every={every}.")
    return switch_every


def _pair_updates(weights: Leaves, params: Any, updates: Any) -> Leaves:
    """The updates of the averaged weights. As in Equinox, one whose update is None stays."""
    steps = paths.named(updates)
    still = set() if weights.keys() <= steps.keys() else paths.left_out(params, updates)
    expected = {path: weight for path, weight in weights.items() if path not in still}
    steps = {path: steps[path] for path in weights if path in steps}
    if steps.keys() != expected.keys():
        problems = paths.mismatch(expected, steps, ("the weights", "the updates"))
        raise ValueError(f"The updates must have the structure of the weights.{problems}")
    return steps


@decays.standard_promotion
def _step(
    averaging: Averaging, switch_every: Any, old: Leaves, steps: Leaves, state: WeightEmaState
) -> tuple[Leaves, WeightEmaState]:
    """The updates that replace the optimizer's own, if any, and the new state."""
    moved = {path: w for path, w in old.items() if path in steps and _is_number(w, steps[path])}
    new = old | optax.apply_updates(moved, {path: steps[path] for path in moved})
    state = averaging.advance(new, state)
    if switch_every is None:
        return {}, state
    since = state.count - averaging.start
    now = (since > 0) & (since % switch_every == 0)
    usual = {path: steps[path] for path, w in moved.items() if blend.is_averaged(w)}
    split = averaging.find_split(new, state)
    switch = functools.partial(_switch, averaging.offload, split)
    (average,) = map(paths.named, state.weight_ema.values())
    if averaging.offload or split or not timing.is_fixed(averaging.every, 1):
        return branching.run_if(now, switch, usual, moved, average), state
    # The average has just been read, and a branch would hold all the updates at once.
    switched = switch(usual, moved, average)
    return jax.tree.map(functools.partial(jnp.where, now), switched, usual), state


def _is_number(weight: jax.Array, step: jax.Array) -> bool:
    return not placement.is_key(weight) and step.dtype != jax.dtypes.float0


def _switch(
    offload: bool, split: Split | None, steps: Leaves, old: Leaves, average: Leaves
) -> Leaves:
    """The updates that move the weights onto the average."""
    moves = offload and placement.has_host_memory(old.values())
    switched: Leaves = {}
    for path, step in steps.items():
        weight, dtype, stored = old[path], blend.working_dtype(old[path].dtype), average[path]
        if moves and switched:  # Or XLA fetches every leaf at once.
            last = next(reversed(switched))
            stored, switched[last] = jax.lax.optimization_barrier((stored, switched[last]))
        target = placement.to_device(stored, moves).astype(weight.dtype)
        target = split.gather(target) if split else target
        switched[path] = (blend.widen(target, dtype) - blend.widen(weight, dtype)).astype(
            step.dtype
        )
    return switched


def _averaging(
    decay: Decay | Mapping[str, Decay],
    every: Any,
    start: Any,
    debias: bool,
    mask: Any,
    dtype: DTypeLike | None,
    compensated: bool,
    offload: bool,
    shard_over: Any,
) -> Averaging:
    for name, flag in {"debias": debias, "compensated": compensated, "offload": offload}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    return Averaging(
        schedules=decays.by_name(decay),
        every=_setting("every", every, 1),
        start=_setting("start", start, 0),
        debias=debias,
        mask=mask,
        dtype=None if dtype is None else _storage(dtype),
        compensated=compensated,
        offload=offload,
        shard_over=() if shard_over is None else splitting.parse_axes(shard_over),
    )


def _setting(name: str, value: Any, low: int) -> Any:
    return value if isinstance(value, jax.core.Tracer) else decays.whole(name, value, low)


def _storage(dtype: Any) -> Any:
    if isinstance(dtype, jax.Array):
        raise TypeError(
            "dtype arrived as an array. With optax.inject_hyperparams, pass static_args=('dtype',)."
        )
    dtype = jnp.dtype(dtype)
    if dtype.name not in ("bfloat16", "float32", "float64"):
        raise ValueError(
            f"An average cannot be stored in {dtype}: small steps would be lost. "
            "Use float32, or bfloat16, which is dithered."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("dtype=float64 needs jax_enable_x64. Or use compensated=True.")
    return dtype
