"""`resume`: a PyTorch training run, continued in Optax."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import jax
import numpy as np
import optax
from flax import nnx

from jax_ema._core import paths, placement, readers
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, warn
from jax_ema._layers import fitting, models
from jax_ema._layers.rules import Rule
from jax_ema._layouts import optimizers, pairing, positions
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.reading import read
from jax_ema._layouts.tree import Tree
from jax_ema._porting import converting, moments
from jax_ema._porting.moments import Bridge
from jax_ema._weights import wrappers
from jax_ema._weights.weights import Weights

_COUNTERS = ("count", "gradient_step")


def resume(
    ckpt: Checkpoint | str | os.PathLike[str],
    tx: optax.GradientTransformation,
    like: Any,
    *,
    name: str | None = None,
    wrt: Any = None,
    rules: Iterable[Rule] = (),
    param_names: Iterable[str] | None = None,
    optimizer: str | Literal[False] | None = None,
    step: int | None = None,
) -> tuple[Any, Any]:
    """Continues a PyTorch run: weights, average, Adam, AdamW or SGD-momentum state, and the step.

    Returns `(model, nnx.Optimizer)` for an NNX model. Otherwise `(like's type, opt_state)`, with
    the state over `variables["params"]` for Linen and over the inexact arrays for Equinox.

    Args:
        ckpt: From `read`, or a path.
        tx: The Optax counterpart of the run's optimizer. All hyperparameters come from here.
        like: The model, as in `to_flax`.
        name: Which average, and with it which model, where the file has several.
        wrt: For NNX, the Variables to train; by default `nnx.Param`.
        rules: As in `to_flax`.
        param_names: The optimizer's parameters in the order of its groups, frozen ones too.
            Without it or names in the file, an order is assumed only if exactly one fits.
        optimizer: Its location, where the file has several. False starts a new one.
        step: The steps taken so far, where the file does not say.
    """
    ckpt = ckpt if isinstance(ckpt, Checkpoint) else read(ckpt)
    copies, model = ckpt._pair(name).copies, models.survey(like)
    stored = ckpt.online(name) if copies.ema else ckpt.weights(name)
    plan, weights = fitting.fit(model, rules, stored)
    trained = converting.load_model(model, plan, weights)
    root, params, holder = _start(trained, tx, wrt)
    state = tx.init(params) if holder is None else holder.opt_state
    keys = {(*root, *key): key for key in paths.named(params)}
    bridge = Bridge(plan, weights, dict(zip(stored, weights, strict=True)), keys)

    tree, steps = copies.model.tree, set()
    if optimizer is not False and (moments.fields(state) or optimizers.locations(tree)):
        found = optimizers.choose(tree, optimizer or copies.optimizer, stored.tensors)
        names = wrappers.checked_names(param_names)
        slots = positions.by_name(
            found, stored.tensors, _order(ckpt, name, stored), bridge.trainable(), names
        )
        state, steps = moments.fill(state, slots, bridge), found.steps
    step = _step(tree, steps, copies.count) if step is None else step
    taken = (
        0 if optimizer is False else step
    )  # A new Adam needs its bias correction from the start.
    state = _set_average(_set_counters(state, taken), ckpt, name, step, params, bridge)
    if holder is None:
        return trained, state
    holder.opt_state = nnx.data(state)
    holder.step[...] += taken or 0
    return trained, holder


def _start(trained: Any, tx: Any, wrt: Any) -> tuple[Path, Any, Any]:
    """Where the parameters are in the model, their tree, and for NNX a new optimizer."""
    if isinstance(trained, nnx.Module):
        wrt = nnx.Param if wrt is None else wrt
        return (), nnx.state(trained, wrt), nnx.Optimizer(trained, tx, wrt=wrt)
    if models.has_collections(trained):
        return ("params",), trained["params"], None
    root, module = (("0",), trained[0]) if type(trained) is tuple else ((), trained)
    return root, jax.tree.map(lambda leaf: leaf if _is_inexact(leaf) else None, module), None


def _is_inexact(leaf: Any) -> bool:
    return placement.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _order(ckpt: Checkpoint, name: str | None, stored: Weights) -> list[str] | None:
    """The model's names in their order, from anything that keeps it."""
    pair = ckpt._pair(name)
    if stored.ordered is not False:
        return list(stored)
    if stored.buffers is not None:
        return list(stored.parameters or ())
    is_kept = pair.copies.ema and pairing.ordering(pair.copies.ema) is not False
    return list(pair.averaged.tensors) if is_kept else None


def _step(tree: Tree, steps: set[int], count: int | None) -> int | None:
    if len(steps) > 1:
        warn(
            f"The optimizer's parameters took from {min(steps)} to {max(steps)} steps. Optax keeps "
            "one count, so the largest serves for all."
        )
    found = (
        max(steps, default=None),
        optimizers.run_step(tree),
        count,
        optimizers.scheduler_step(tree),
    )
    return next((step for step in found if step is not None), None)


def _set_counters(state: Any, step: int | None) -> Any:
    ours = states.find(state)
    counters = {
        path: leaf
        for path, leaf in paths.named(state).items()
        if path[-1] in _COUNTERS and not _is_inexact(leaf) and paths.ancestor(path, ours) is None
    }
    if counters and step is None:
        raise CheckpointError(
            "tx counts steps, but the file does not say how many were taken. Pass step=."
        )
    return paths.replace(state, {p: placement.place_like(step, x) for p, x in counters.items()})


def _set_average(
    state: Any,
    ckpt: Checkpoint,
    name: str | None,
    step: int | None,
    params: Any,
    bridge: Bridge,
) -> Any:
    names = states.names_in(states.find(state))
    if not names or not ckpt.names:
        if ckpt.names:
            warn("The file has an average, but tx keeps none. End its chain in jax_ema.ema(...).")
        if names:
            warn("The file has no average, so the one in tx starts as a copy of the weights.")
        return state
    count = step if ckpt.count(name) is None else ckpt.count(name)
    if count is None:
        warn("The file has no count for the average, so its schedule starts again. Pass step=.")
    tensors = bridge.carry({bridge.names[key]: t for key, t in ckpt.ema(name).tensors.items()})
    average = paths.replace(params, {key: tensor.load() for key, tensor in tensors.items()})
    for ours in names:
        state = readers.set_ema(state, average, count=count or 0, name=ours)
    return state
