"""The two ways to keep an average: as the last link of an Optax chain, or on its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jax_ema._core import decay as decays
from jax_ema._core import splitting, starting, stepping, switching
from jax_ema._core.averaging import Averaging, Leaves
from jax_ema._core.decay import Decay
from jax_ema._core.state import ScalarsOnly, WeightEmaState
from jax_ema._trees import paths, placement

_USE_AVERAGER = (
    "To average a tree that you pass in, as with optax.ema, use jax_ema.averager(...) and its "
    "update(tree, state)."
)


class Averager(NamedTuple):
    """A pair of pure functions: `init(tree) -> state` and `update(tree, state) -> state`."""

    init: Callable[[Any], WeightEmaState]
    update: Callable[[Any, WeightEmaState], WeightEmaState]


def ema(
    decay: Decay | Mapping[str, Decay] = decays.DEFAULT,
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
    switch_share: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average of the weights. Make it the last link of `optax.chain`.

    The average starts as a copy of the `params` of the first call, so weights may be loaded after
    `init`. Each call does `e += (1 - decay) * (p - e)`, where `p` is the weights after this step,
    and passes the updates through. Integer, boolean and key leaves are copied. A non-finite
    element never replaces a finite one, and gives way to the first finite weight.

    `optax.ema` is something else: it averages the updates.

    >>> import jax.numpy as jnp, jax_ema, optax
    >>> tx = optax.chain(optax.sgd(1.0), jax_ema.ema(0.75))
    >>> params = {"w": jnp.array(8.0)}
    >>> updates, state = tx.update({"w": jnp.array(4.0)}, tx.init(params), params)
    >>> float(jax_ema.ema_params(state)["w"])
    7.0

    Args:
        decay: A number in [0, 1]; or a schedule, given 0 on the first call after `start`; or a dict
            of those by name, for several averages. The default is `schedules.warmup(0.9999)`.
        every: Act on each k-th call after `start`, with the product of the k decays.
        start: For this many calls the average is a copy of the weights.
        debias: Give the starting copy no share.
        mask: As in `optax.masked`, or an NNX filter such as `nnx.LoRAParam`. Leaves that are left
            out take no memory. It must select some.
        dtype: The storage type; by default the leaf's own, but at least float32. bfloat16 is
            dithered, reproducibly.
        compensated: Carry the rounding error, so that steps below the storage's resolution add up.
        offload: Keep the average in host memory. It saves a model's worth, and costs time.
        switch_every: On each such call after `start`, return updates that move the weights onto the
            average. A multiple of `every`. With `presets.ema_pytorch` it is that library's
            `update_model_with_ema_every`.
        shard_over: A mesh axis, or a tuple of them, over which the weights are replicated. Each of
            the N replicas then keeps and updates an N-th of the average.
        switch_share: The share of the way to the average that a switch moves the weights; by
            default all of it. It is 1 less ema-pytorch's `update_model_with_ema_beta`.

    Returns:
        A gradient transformation. Its `update` needs `params`.

    Raises:
        ValueError: An argument is out of its range, or the weights do not match the state.
    """
    averaging = _averaging(
        decay, every, start, debias, mask, dtype, compensated, offload, shard_over
    )
    switch = switching.check(switch_every, switch_share, averaging)
    step = jax.jit(
        functools.partial(_step, averaging, switch), static_argnames="is_traced", inline=True
    )

    def init(params: optax.Params) -> WeightEmaState:
        return averaging.init(params, is_link=True)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, WeightEmaState]:
        if params is None:
            raise ValueError(
                "jax_ema.ema averages the weights, so it needs them: "
                f"call tx.update(grads, opt_state, params). {_USE_AVERAGER}"
            )
        if isinstance(state, ScalarsOnly):
            bare = state._replace(weight_ema=dict.fromkeys(state.weight_ema), residual={})
            bare = step({}, {}, bare, is_traced=False)[1]
            return updates, bare._replace(weight_ema=state.weight_ema, residual=state.residual)
        old = averaging.checked(params, state)
        steps = _pair_updates(old, params, updates)
        is_traced = any(isinstance(weight, jax.core.Tracer) for weight in old.values())
        replaced, state = step(old, steps, state, is_traced=is_traced)
        return (paths.replace(updates, replaced) if replaced else updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def averager(
    decay: Decay | Mapping[str, Decay] = decays.DEFAULT,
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

    The arguments, the rule and the state's fields are those of `ema`. The average starts as a copy
    of the tree that `init` is given.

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
    # An eager call is then one fused program.
    advance = jax.jit(functools.partial(stepping.advance, averaging), inline=True)

    def update(tree: Any, state: WeightEmaState) -> WeightEmaState:
        return advance(averaging.checked(tree, state), state)

    return Averager(averaging.init, update)


def _pair_updates(weights: Leaves, params: Any, updates: Any) -> Leaves:
    """The updates of the averaged weights. As in Equinox, one whose update is None stays."""
    steps = paths.named(updates)
    still = set() if weights.keys() <= steps.keys() else paths.left_out(params, updates)
    expected = {path: weight for path, weight in weights.items() if path not in still}
    steps = {path: steps[path] for path in weights if path in steps}
    if steps.keys() != expected.keys():
        problems = paths.mismatch(expected, steps, ("the weights", "the updates"))
        raise ValueError(f"The updates must have the structure of the weights.{problems}")
    if steps and all(step is weights[path] for path, step in steps.items()):
        raise ValueError(
            "The weights were passed as the updates. jax_ema.ema takes an optimizer's updates, and "
            f"adds them to the weights. {_USE_AVERAGER}"
        )
    return steps


@decays.standard_promotion
def _step(
    averaging: Averaging,
    switch: switching.Switch | None,
    old: Leaves,
    steps: Leaves,
    state: WeightEmaState,
    is_traced: bool,
) -> tuple[Leaves, WeightEmaState]:
    """The updates that replace the optimizer's own, if any, and the new state."""
    steps = {path: step for path, step in steps.items() if _is_number(old[path], step)}
    state, has_started = starting.start(averaging, old, state)
    # The start reads the weights that the caller's step overwrites. Unless the updates wait for it,
    # XLA copies the model. Those of a switch do so anyway.
    must_wait = is_traced and has_started is not None and switch is None
    if must_wait:
        steps = {path: _wait_for(has_started, step) for path, step in steps.items()}
    new = old | optax.apply_updates({path: old[path] for path in steps}, steps)
    state = stepping.advance(averaging, new, state)
    if switch is not None:
        return switching.switch(averaging, switch, old, steps, state), state
    return (steps if must_wait else {}), state


@jax.jit
def _wait_for(flag: jax.Array, step: jax.Array) -> jax.Array:
    """The same step, which now depends on a flag.

    XLA keeps this condition, and LLVM removes it from the kernel. Anything that stayed, such as a
    product with 1, would change how the caller's sum of weight and step is rounded.
    """
    return jnp.where((flag.astype(jnp.int32) | 1) != 0, step, jnp.zeros_like(step))


def _is_number(weight: jax.Array, step: jax.Array) -> bool:
    return not placement.is_key(weight) and step.dtype != jax.dtypes.float0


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
        every=decays.setting("every", every, 1),
        start=decays.setting("start", start, 0),
        debias=debias,
        mask=mask,
        dtype=None if dtype is None else _storage(dtype),
        compensated=compensated,
        offload=offload,
        shard_over=() if shard_over is None else splitting.parse_axes(shard_over),
    )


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
