"""Weights as PyTorch's own tensors, and the state dict of a PyTorch module as weights."""

import collections
import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, differences, listing
from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights import ties, wrappers
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights, as_weights


def to_torch(weights: Mapping[str, Any], like: Any = None) -> dict[str, Any]:
    """A state dict of PyTorch tensors on the CPU, for `load_state_dict`.

    The tensors keep their types, bfloat16 and float8 included, and tied names share one tensor.
    They may share memory with arrays that were given, as after `torch.from_numpy`.

    Args:
        weights: From `read`, `merge`, `from_flax` or `posthoc`, or any mapping of arrays.
        like: The PyTorch module, or its state dict. The result then has exactly its names. It adds
            those that it ties to a weight, which safetensors leaves out, and the prefixes of
            `torch.compile` and DDP.

    Returns:
        The tensors, by name.

    Raises:
        CheckpointError: The names, shapes or ties do not fit `like`.
    """
    weights = as_weights(weights)
    if like is None:
        return keep_mark({}, weights, _load_all(weights.tensors))
    state = like.state_dict(keep_vars=True) if is_torch(like, "Module") else like
    if isinstance(state, Weights) or not isinstance(state, Mapping):
        wanted, others = as_weights(state), {}
    else:  # `get_extra_state` may give any object.
        others = {k: v for k, v in state.items() if _is_extra_state(k) and not hasattr(v, "dtype")}
        wanted = as_weights({k: v for k, v in state.items() if k not in others})
    tensors = _load_all(_name_as(wanted, weights)) | others
    return keep_mark(state, weights, {name: tensors[name] for name in state})


def _name_as(wanted: Weights, weights: Weights) -> dict[str, Tensor]:
    """The weights' tensors, under each of the wanted names."""
    clean = wrappers.unwrap(wanted, weights)
    if wanted.keys() >= weights.keys():
        clean = {name: name for name in wanted}
    found = dict(weights.tensors)
    for group in ties.by_storage(wanted.tensors):
        names = [clean[name] for name in group]
        if stored := [found[name] for name in names if name in found]:
            _require_tied(names, stored)
            found |= dict.fromkeys(names, stored[0])
    shapes = {clean[name]: tensor for name, tensor in wanted.tensors.items()}
    if problems := differences(found, shapes, ("the weights", "like")):
        remedy = "Pass the model that they belong to, or omit like="
        if weights.framework == "jax":
            remedy = "They have Flax's names and axes, so convert them first"
        raise CheckpointError(f"The weights do not fit the PyTorch model. {remedy}.{problems}")
    return {name: found[clean[name]] for name in wanted}


def _require_tied(names: list[str], stored: list[Tensor]) -> None:
    if not all(stored[0].equals(other) for other in stored[1:]):
        raise CheckpointError(
            "The PyTorch model ties weights that differ, so it would keep only one of them. Pass a "
            f"model without that tie.{listing('names', names)}"
        )


def _load_all(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    first = {tensor.identity: tensor for tensor in tensors.values()}
    loaded = {identity: _load(tensor) for identity, tensor in first.items()}
    return {name: loaded[tensor.identity] for name, tensor in tensors.items()}


def _load(tensor: Tensor) -> Any:
    """By way of its bytes, since PyTorch knows none of NumPy's added types."""
    torch = importlib.import_module("torch")
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=dtype, device="cpu")
    data = np.require(tensor.load(), requirements=["C", "ALIGNED", "WRITEABLE"]).reshape(-1)
    return torch.from_numpy(data.view(np.uint8)).view(dtype).reshape(tensor.shape)


def open_module(module: Any) -> tuple[Mapping[str, Any], Weights]:
    """Its state dict, and the same as `Weights` that know the buffers.

    A hook may rename an entry or make a new tensor for it, so either may show a buffer.
    """
    state = module.state_dict(keep_vars=True)
    declared = dict(module.named_buffers(remove_duplicate=False))
    ids = set(map(id, declared.values()))
    buffers = tuple(
        name
        for name, value in state.items()
        if name in declared or id(value) in ids or _is_extra_state(name)
    )
    return state, dataclasses.replace(as_weights(state), buffers=buffers)


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def keep_mark(like: Mapping[str, Any], own: Weights, values: dict[str, Any]) -> dict[str, Any]:
    """`state_dict()` notes its layers' versions on its result, which also vouches for the order."""
    from_file = {name.removesuffix("."): entry for name, entry in own._origin.versions.items()}
    if not hasattr(like, "_metadata") and (not from_file or own.ordered is False):
        return values
    marked = collections.OrderedDict(values)
    vars(marked)["_metadata"] = getattr(like, "_metadata", from_file)
    return marked
