"""`to_flax`, `from_flax` and `convert`."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from jax_ema._base.errors import ArgumentError, CheckpointError, listing, warn
from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights import folds, notes
from jax_ema._base.weights.tensors import Tensor, as_tensor, cast, cast_lazily
from jax_ema._base.weights.weights import Framework, Origin, Weights, as_weights
from jax_ema._trees import paths, placement
from jax_ema.checkpoint._filling import models
from jax_ema.checkpoint._filling.loading import fill, load_leaf
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._converting import fitting, transfer
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting.plan import Plan
from jax_ema.pytorch._converting.rules import Rule
from jax_ema.pytorch._converting.torch_state import keep_mark, open_module

Like = TypeVar("Like")


@placement.transfers
def to_flax(state_dict: Mapping[str, Any], like: Like, *, rules: Iterable[Rule] = ()) -> Like:
    """A new model with PyTorch's weights, and the type, dtypes and sharding of `like`.

    Every name on either side must pair up or be ruled out; `CheckpointError` lists the rest.
    Tensors go one by one to their devices.

    >>> import numpy as np
    >>> from flax import nnx
    >>> from jax_ema import pytorch
    >>> like = nnx.eval_shape(lambda: nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    >>> state_dict = {"weight": np.array([[1.0, 2.0]]), "bias": np.array([3.0])}
    >>> pytorch.to_flax(state_dict, like)(np.array([1.0, 1.0])).tolist()
    [6.0]

    Args:
        state_dict: From `read`, or any mapping of NumPy arrays or PyTorch tensors.
        like: An NNX model, Linen variables or an Equinox model (alone, or paired with its `State`),
            concrete or abstract.
        rules: See `rename`, `ignore`, `tie`, `kind` and `linen_rules`.

    Returns:
        The new model. `like` is unchanged.

    Raises:
        CheckpointError: A name or a shape does not pair up.
    """
    model = models.survey(like)
    result: Like = load_model(model, *fitting.fit(model, rules, as_weights(state_dict)))
    return result


@placement.transfers
def from_flax(tree: Any, *, like: Any = None, rules: Iterable[Rule] = ()) -> dict[str, np.ndarray]:
    """A PyTorch state dict of NumPy arrays, from an NNX model, Linen variables or an Equinox model.

    The names are in the order in which the model defines its layers, where it still shows that.

    Args:
        tree: The model.
        like: The PyTorch module, or its state dict. It lends its names, order and dtypes. Of its
            values, it lends only the buffers that Flax has no place for, a LoRA's base, and what
            the rules leave out with `ignore` or `within`. A module knows all its buffers. A state
            dict shows only integers, batch statistics and a few names, such as `inv_freq`.
        rules: The same list as for `to_flax`.

    Returns:
        The arrays, by PyTorch's names.

    Raises:
        CheckpointError: A layer's kind is unclear, or the model does not fit `like`.
    """
    model = models.survey(tree)
    if like is None:
        plan = _plan_export(model, rules)
        arrays = _load_all(transfer.to_state_dict(plan))
        return {k: arrays[k] for k in (*_block_by_block(plan), *arrays) if k in arrays}
    like, own = open_module(like) if is_torch(like, "Module") else (like, as_weights(like))
    plan, torch = fitting.fit(model, rules, own, is_export=True)
    plan = dataclasses.replace(plan, steps=[step for step in plan.steps if step.unit.leaves])
    arrays = _as_in(torch, _load_all(transfer.to_state_dict(plan)), plan)
    return keep_mark(like, own, dict(zip(own, arrays.values(), strict=True)))


def _plan_export(model: Model, rules: Iterable[Rule]) -> Plan:
    plan = plans.make(model, rules, None)
    fitting.warn_of_idle_rules(plan)
    return plan


def _load_all(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    arrays = {tensor: tensor.load() for tensor in dict.fromkeys(tensors.values())}
    return {name: arrays[tensor] for name, tensor in tensors.items()}


def _block_by_block(plan: Plan) -> list[str]:
    """A plan goes through a stack leaf by leaf, and PyTorch block by block."""
    names = []
    for _, run in itertools.groupby(plan.steps, lambda step: step.unit.stack):
        blocks = zip(*(step.blocks for step in run), strict=True)
        names += [slot.name for block in blocks for slots in block for slot in slots]
    return names


def _as_in(
    like: Mapping[str, Tensor], out: dict[str, np.ndarray], plan: Plan
) -> dict[str, np.ndarray]:
    """The exported arrays, with the names, types and ties of PyTorch's own state dict."""
    for weight, (length, direction) in plan.norms.items():
        if weight in out:
            parts = folds.unfold_weight_norm(
                as_tensor(weight, out[weight]), like[length], like[direction]
            )
            out[length], out[direction] = (part.load() for part in parts)
    found = {name: cast(name, out[name], like[name].dtype) for name in like if name in out}
    twins = {like[name].identity: array for name, array in reversed(found.items())}
    return {k: _choose_value(t, found.get(k), twins.get(t.identity)) for k, t in like.items()}


def _choose_value(old: Tensor, exported: np.ndarray | None, twin: np.ndarray | None) -> np.ndarray:
    """A name that PyTorch ties to an exported one must not keep its old value."""
    if exported is None:
        return np.array(old.load()) if twin is None else twin
    if twin is None or twin is exported:
        return exported
    return twin if np.array_equal(twin, exported, equal_nan=True) else exported


def load_model(model: Model, plan: Plan, torch: Mapping[str, Tensor]) -> Any:
    tensors, old = transfer.to_leaves(plan, torch), model.weights
    empty = [".".join(k) for k, x in old.items() if k not in tensors and placement.is_abstract(x)]
    if empty:
        warn(f"These ignored leaves stay abstract; give them values.{listing('leaves', empty)}")
    return model.rebuild(model.tree_with({k: load_leaf(k, t, old[k]) for k, t in tensors.items()}))


def convert(
    weights: Mapping[str, Any], model: Any, *, to: Framework, rules: Iterable[Rule] = ()
) -> Weights:
    """The weights under the other framework's names and axes, converted as each is read.

    Args:
        weights: From `read`, or any state dict.
        model: The Flax model, as `like` in `pytorch.to_flax`. An abstract one takes no memory.
        to: "jax" or "pytorch".
        rules: As in `pytorch.to_flax`.

    Returns:
        Weights for `write`, or to read by name.

    Raises:
        CheckpointError: The names or shapes do not fit the model.
    """
    weights = as_weights(weights)
    if to not in ("jax", "pytorch"):
        raise ArgumentError(f'to must be "jax" or "pytorch", not {to!r}.')
    if weights.framework == to:
        raise ArgumentError(
            f"These weights have {to}'s names and axes already. On the command line, --model "
            "converts PyTorch weights to an Orbax folder, or Flax weights to a PyTorch file."
        )
    facts: dict[str, Any] = {"count": weights.count, "settings": weights.settings, "ordered": False}
    noted = notes.after_renaming(weights._origin.notes)
    origin = Origin(find_step=weights._origin.find_step, notes=noted)
    if to == "pytorch":
        plan = _plan_export(fill(models.survey(model), weights), rules)
        return Weights(transfer.to_state_dict(plan), weights.role, to, **facts, _origin=origin)
    converted = _convert_to_jax(weights, models.survey(model), rules, origin)
    return dataclasses.replace(converted, **facts)


def _convert_to_jax(
    weights: Weights, flax: Model, rules: Iterable[Rule], origin: Origin
) -> Weights:
    found = transfer.to_leaves(*fitting.fit(flax, rules, weights))
    # A Variable that holds several arrays has one label, so each of those goes by its key.
    labels, tensors = {key: ".".join(key) for key in flax.weights} | paths.labels(flax.tree), {}
    for key, value in flax.values().items():
        name = labels[key]
        if key not in found and placement.is_abstract(value):
            raise CheckpointError(f"{name} is ignored and abstract. Pass a model with values.")
        tensors[name] = (
            cast_lazily(name, found[key], value.dtype) if key in found else as_tensor(name, value)
        )

    def nest(values: Mapping[str, Any]) -> Any:
        functions = [key for key, leaf in paths.named(flax.tree).items() if callable(leaf)]
        return flax.tree_with(
            dict.fromkeys(functions) | {k: values[labels[k]] for k in flax.values()}
        )

    return Weights(tensors, weights.role, "jax", _origin=dataclasses.replace(origin, nest=nest))
