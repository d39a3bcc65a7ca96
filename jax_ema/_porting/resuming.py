"""`resume`: a PyTorch training run, continued in Optax."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np
import optax
from flax import nnx

from jax_ema._core import paths, placement, readers
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layers import models, moving
from jax_ema._layers.plan import Plan
from jax_ema._layers.rules import Rule
from jax_ema._layers.units import Unit, several
from jax_ema._layouts import optimizers
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.reading import Checkpoint, read
from jax_ema._layouts.tree import Tensors, Tree, parse
from jax_ema._porting import converting as _converting
from jax_ema._weights import names as _names
from jax_ema._weights import tensors
from jax_ema._weights.tensors import Tensor

# Optax's state and field for each tensor that a PyTorch optimizer keeps for a parameter.
_MOMENTS = {
    (optax.ScaleByAdamState, "mu"): "exp_avg",
    (optax.ScaleByAdamState, "nu"): "exp_avg_sq",
    (optax.TraceState, "trace"): "momentum_buffer",
}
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
    pair, model = ckpt._pair(name), models.describe(like)
    stored = tensors.lazily(ckpt.online(name) if pair.copies.ema else ckpt.weights(name))
    plan, weights = _converting.fitted(model, rules, stored)
    trained = _converting.loaded(model, plan, weights)

    root: Path = ()
    if isinstance(trained, nnx.Module):
        wrt = nnx.Param if wrt is None else wrt
        params, holder = nnx.state(trained, wrt), nnx.Optimizer(trained, tx, wrt=wrt)
        state = holder.opt_state
    else:
        if models.has_collections(trained):
            root, params = ("params",), trained["params"]
        else:
            root, params = (("0",), trained[0]) if type(trained) is tuple else ((), trained)
            params = jax.tree.map(lambda x: x if _is_inexact(x) else None, params)
        holder, state = None, tx.init(params)
    keys = {(*root, *key): key for key in paths.named(params)}

    def converted(source: Mapping[str, Tensor]) -> Iterable[tuple[Path, np.ndarray]]:
        leaves = moving.imported(plan, source, keys)
        return ((keys[leaf.key], value) for leaf, value in leaves if leaf.key in keys)

    steps: set[int] = set()
    tree = (pair.copies.online or pair.copies.unlabelled or pair.copies.ema).tree  # type: ignore[union-attr]
    fields = _fields(state)
    if optimizer is not False and (fields or optimizers.locations(tree)):
        trainable = {s.name for unit, s in plan.slots() if any(x.key in keys for x in unit.leaves)}
        renamed = dict(zip(stored, weights, strict=True))
        slots, steps = _optimizer_state(
            tree,
            pair,
            stored,
            {old for old, new in renamed.items() if new in trainable},
            _names.checked_names(param_names),
            optimizer,
        )
        slots = {renamed[old]: slot for old, slot in slots.items()}
        _require_counterparts(fields, slots, plan, keys)
        for field, places in fields.items():
            state = _filled(state, places, converted(_moments(field, slots, weights, plan)))
    step = _step(tree, steps, ckpt.count(name)) if step is None else step
    # A new Adam needs its bias correction from the start.
    taken = 0 if optimizer is False else step
    state = _counted(state, taken)
    state = _with_average(
        state,
        ckpt,
        name,
        step,
        params,
        lambda ema: converted(dict(zip(weights, ema.values(), strict=True))),
    )
    if holder is None:
        return trained, state
    holder.opt_state = nnx.data(state)
    holder.step[...] += taken or 0
    return trained, holder


def _is_inexact(leaf: Any) -> bool:
    return placement.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _fields(state: Any) -> dict[str, list[Path]]:
    """Where the Optax state wants each of PyTorch's tensors."""
    known = (*(cls for cls, _ in _MOMENTS), states.WeightEmaState)
    found: dict[str, list[Path]] = {}
    for path, node in paths.named(state, lambda node: isinstance(node, known)).items():
        for (cls, field), torch in _MOMENTS.items():
            if isinstance(node, cls):
                found.setdefault(torch, []).append((*path, field))
        if placement.is_array(node) and node.shape and "acc_grads" not in path:
            found.setdefault(paths.show(path[:3]), [])
    return found


def _optimizer_state(
    tree: Tree,
    pair: Pair,
    weights: Tensors,
    trainable: set[str],
    param_names: list[str] | None,
    location: str | None,
) -> tuple[dict[str, Tensors], set[int]]:
    present = optimizers.locations(tree)
    chosen = parse(location) if location else pair.copies.optimizer
    candidates = [optimizers.read(tree, at) for at in present if chosen in (None, at)]
    if len(candidates) > 1:
        shapes = {None, *(tensor.shape for tensor in weights.values())}
        candidates = [found for found in candidates if set(found.shapes()) <= shapes]
    if not present:
        raise CheckpointError(
            f"{tree.path} holds no optimizer. Pass optimizer=False to start a new one."
        )
    if len(candidates) != 1:
        raise CheckpointError(
            f"{tree.path} has no single optimizer for this model. Pass optimizer= its location, or "
            f"optimizer=False to start a new one.{listing('optimizers', present)}"
        )
    (found,) = candidates
    if not any(found.slots):
        return {}, found.steps
    return optimizers.by_name(
        found, weights, pair.model_order(), trainable, param_names
    ), found.steps


def _require_counterparts(
    fields: Mapping[str, Any], slots: dict[str, Tensors], plan: Plan, keys: Mapping[Path, Path]
) -> None:
    kept = {field for slot in slots.values() for field in slot}
    if kept != set(fields) and (kept or set(fields) - set(_MOMENTS.values())):
        raise CheckpointError(
            f"The file's optimizer keeps {sorted(kept)}, but tx keeps {sorted(fields)}. Only Adam, "
            "AdamW and SGD with momentum carry over: pass the same kind as tx, or optimizer=False."
        )
    merged = [
        slot.name
        for unit, slot in plan.slots()
        if any(leaf.key in keys for leaf in unit.leaves)
        and any(name in slots for name in (slot.name, *plan.norms.get(slot.name, ())))
        and (slot.name in plan.norms or not _only_rearranges(unit))
    ]
    if merged:
        raise CheckpointError(
            "Flax stores these parameters in another form, so their optimizer state has no "
            f"counterpart. Pass optimizer=False to start a new one.{listing('names', merged)}"
        )


def _only_rearranges(unit: Unit) -> bool:
    size = sum(map(math.prod, unit.torch_shapes))
    if size * unit.depth != sum(math.prod(leaf.value.shape) for leaf in unit.leaves):
        return False
    probes = (np.broadcast_to(np.float32(3), shape) for shape in unit.torch_shapes)
    return all((np.asarray(value) == 3).all() for value in several(unit.link.to_flax(*probes)))


def _moments(field: str, slots: dict[str, Tensors], weights: Tensors, plan: Plan) -> Tensors:
    """One moment as a state dict. A parameter that was never updated has zeros."""
    found = {name: slot[field] for name, slot in slots.items()}
    found |= {b: found[a] for a, b in plan.ties if a in found and b not in found}
    tied = {weights[name].identity: tensor for name, tensor in found.items() if name in weights}
    return {
        name: found.get(name)
        or tied.get(t.identity)
        or Tensor(t.dtype, t.shape, functools.partial(np.zeros, t.shape, t.dtype), t.identity)
        for name, t in weights.items()
    }


def _filled(state: Any, places: list[Path], values: Iterable[tuple[Path, np.ndarray]]) -> Any:
    old, new = paths.named(state), {}
    for key, value in values:
        for path in filter(old.__contains__, ((*place, *key) for place in places)):
            new[path] = _converting.placed(paths.show(path), value, old[path])
    return paths.replaced(state, new)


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


def _counted(state: Any, step: int | None) -> Any:
    ours = states.find(state)
    counters = {
        path: leaf
        for path, leaf in paths.named(state).items()
        if path[-1] in _COUNTERS and not leaf.shape and paths.ancestor(path, ours) is None
    }
    if counters and step is None:
        raise CheckpointError(
            "tx counts steps, but the file does not say how many were taken. Pass step=."
        )
    return paths.replaced(state, {p: placement.shaped_like(step, x) for p, x in counters.items()})


def _with_average(
    state: Any,
    ckpt: Checkpoint,
    name: str | None,
    step: int | None,
    params: Any,
    convert: Callable[[Tensors], Iterable[tuple[Path, np.ndarray]]],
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
    average = paths.replaced(params, dict(convert(tensors.lazily(ckpt.ema(name)))))
    for ours in names:
        state = readers.set_ema(state, average, count=count or 0, name=ours)
    return state
