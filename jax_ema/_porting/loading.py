"""Puts weights that already have JAX's names and axes into a model."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ema._core import paths, placement
from jax_ema._errors import CheckpointError, differences
from jax_ema._layers import models
from jax_ema._layers.models import Leaf, Model
from jax_ema._orbax import averages
from jax_ema._weights.tensors import Tensor, cast
from jax_ema._weights.weights import Weights


def load_average(weights: Weights, like: Any) -> Any:
    """As `checkpoint.load_ema` gives it."""
    if weights.framework == "pytorch":
        raise CheckpointError(
            "These weights have PyTorch's names and axes. "
            "Use pytorch.to_flax(read(path).ema(), like)."
        )
    if like is None:
        return averages.unwrap_nnx(averages.on_device(weights._nest(dict(weights))))
    model = models.survey(like)
    found, old = fill(model, weights, keeps_rest=True).values(), model.values()
    new = {k: load_leaf(k, t, old[k]) for k, t in found.items() if isinstance(t, Tensor)}
    return model.rebuild(model.tree_with(new))


def load_leaf(path: paths.Path, tensor: Tensor, like: Any) -> Any:
    """A tensor's value, with the type and placement of a leaf."""
    dtype = like.dtype if isinstance(like, np.ndarray) else jnp.result_type(like.dtype)
    return placement.place_like(cast(".".join(path), tensor.load(), dtype), like)


def fill(model: Model, weights: Weights, keeps_rest: bool = False) -> Model:
    """Every leaf comes from the checkpoint; with `keeps_rest`, a concrete statistic may stay."""
    wanted = {".".join(key): value for key, value in model.values().items()}
    found, rest = (
        {_trim(k): t for k, t in part.items()} for part in (weights.tensors, weights._rest)
    )
    if models.has_collections(model.tree) and found.keys().isdisjoint(wanted):
        found = {f"params.{name}".rstrip("."): tensor for name, tensor in found.items()}
    for name in wanted.keys() - found.keys():
        others = [tensor for key, tensor in rest.items() if f".{key}".endswith(f".{name}")]
        if len(others) == 1 and not name.startswith("params."):
            found[name] = others[0]
        elif keeps_rest and not placement.is_abstract(wanted[name]) and _is_statistic(name):
            found[name] = wanted[name]
    run_state = {".".join(key) for key in paths.named(model.tree)} - wanted.keys()
    found = {name: tensor for name, tensor in found.items() if name not in run_state}
    if problems := differences(wanted, found, ("the model", "the checkpoint")):
        raise CheckpointError(
            f"The checkpoint does not fit the model.{problems}\nPass the model that was trained, "
            "or the right subtree with at= (--at)."
        )
    leaves = {at: Leaf(leaf.key, found[".".join(leaf.key)]) for at, leaf in model.leaves.items()}
    return dataclasses.replace(model, leaves=leaves)


def _trim(name: str) -> str:
    return ".".join(paths.trim(tuple(name.split("."))))


def _is_statistic(name: str) -> bool:
    return name.startswith("batch_stats.") or name.endswith((".mean", ".var"))
