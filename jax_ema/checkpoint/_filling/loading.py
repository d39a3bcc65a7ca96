"""Puts stored weights that have JAX's names and axes into a model, or onto the device."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._base.weights import read_ahead
from jax_ema._base.weights.tensors import Tensor, cast
from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import nesting
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import completing, matching, models, resizing, shared_reading
from jax_ema.checkpoint._filling.matching import Edits, Source
from jax_ema.checkpoint._filling.models import Leaf, Model


def load_tree(weights: Weights) -> Any:
    """The weights in their stored structure, less NNX's `value` levels."""
    loaded = _load_all(weights.tensors.values())
    arrays = {name: put_on_device(next(loaded)) for name in weights.tensors}
    return nesting.unbox_nnx_state(weights._origin.nest(arrays))


def _load_all(tensors: Collection[Tensor]) -> Iterator[np.ndarray]:
    """Only arrays that can be read by region, as Orbax's can, are safe to read in threads."""
    if all(tensor.region for tensor in tensors):
        return read_ahead.load_each(tensors)
    return (tensor.load() for tensor in tensors)


def put_on_device(array: np.ndarray) -> Any:
    """An array that nobody else holds. A type that JAX would narrow stays with NumPy."""
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return jax.device_put(array).block_until_ready()


def load_into(like: Any, describe: Callable[[Any], Source], edits: Edits | None) -> Any:
    """A copy of `like` with stored values.

    Args:
        like: A model, or any tree of weights.
        describe: Given its tree, says where the leaves come from.
        edits: None for a caller that has no such arguments.
    """
    tree, join = paths.split_nnx(like)
    source = describe(tree)
    leaves = {
        path: leaf
        for path, leaf in paths.named(tree).items()
        if placement.is_array(leaf) or ".".join(path) in source.tensors
    }
    found = matching.match(tree, leaves, source, edits)
    new = _load_resized(found, leaves)
    new |= _load_fitting(paths.without(found, new), leaves)
    return join(models.replace_leaves(tree, new))


def _load_resized(found: Mapping[Path, Tensor], leaves: Mapping[Path, Any]) -> dict[Path, Any]:
    resized = [path for path, t in found.items() if resizing.can_resize(t, leaves[path])]
    arrays = resizing.overlay(_describe_resizing(p, found[p], leaves[p]) for p in resized)
    return {p: placement.keep_ref(x, leaves[p]) for p, x in zip(resized, arrays, strict=True)}


def _load_fitting(found: Mapping[Path, Tensor], leaves: Mapping[Path, Any]) -> dict[Path, Any]:
    whole = {path: t for path, t in found.items() if not _is_read_in_shards(t, leaves[path])}
    loaded = _load_all(whole.values())
    new = {path: place(path, next(loaded), leaves[path], is_ours=True) for path in whole}
    return new | {p: load_leaf(p, t, leaves[p]) for p, t in paths.without(found, whole).items()}


def fill(model: Model, weights: Weights) -> Model:
    """The model with a lazy tensor for each leaf."""
    wanted = model.values()
    source = completing.from_weights(weights, model.tree)
    source = dataclasses.replace(source, list_kept=lambda lacking: ())
    found = matching.match(model.tree, wanted, source, None)
    leaves = {at: Leaf(leaf.key, found[leaf.key]) for at, leaf in model.leaves.items()}
    return dataclasses.replace(model, leaves=leaves)


def _describe_resizing(path: Path, tensor: Tensor, leaf: Any) -> resizing.Job:
    read, like = tensor.region or tensor.load().__getitem__, placement.read_ref(leaf)
    return resizing.Job(lambda at: cast(".".join(path), read(at), like.dtype), tensor.shape, like)


def load_leaf(path: Path, tensor: Tensor, like: Any) -> Any:
    """A tensor's value, with the type and placement of a leaf. A process reads only its share."""
    region, sharding = tensor.region, placement.sharding_of(like)
    if region is None or sharding is None or not _is_read_in_shards(tensor, like):
        with shared_reading.among(sharding):
            value = tensor.load()
        return place(path, value, like)
    array = jax.make_array_from_callback(
        tensor.shape, sharding, lambda index: _cast_like(path, region(index or ()), like)
    )
    return placement.keep_ref(array, like)


def _is_read_in_shards(tensor: Tensor, like: Any) -> bool:
    sharding = placement.sharding_of(like)
    is_split = sharding is not None and not sharding.is_fully_replicated
    return is_split and tensor.region is not None and not placement.is_key(like)


def place(path: Path, value: Any, like: Any, is_ours: bool = False) -> Any:
    """A value that was read, in the type and place of a leaf. `is_ours` is as in `place_like`."""
    if placement.is_key(like):
        return placement.place_key_data(value, like)
    if not placement.is_array(like) or isinstance(like, str):
        return _as_number(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, jax.Array):
        return placement.place_like(_cast_like(path, np.asarray(value), like), like, is_ours)
    if value.dtype != like.dtype:
        return placement.place_like(value, like)
    return placement.to_host(value) if placement.on_host(like) else value


def _as_number(scalar: np.ndarray) -> Any:
    """For a Python number in `like`, as a `TrainState`'s step is until its first update."""
    placed = put_on_device(scalar)
    return placed.item() if isinstance(placed, np.ndarray) else placed


def _cast_like(path: Path, array: np.ndarray, like: Any) -> np.ndarray:
    is_numpy = isinstance(like, np.ndarray | np.generic)
    return cast(".".join(path), array, like.dtype if is_numpy else jnp.result_type(like.dtype))
