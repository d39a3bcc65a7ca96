"""Puts stored weights that have JAX's names and axes into a model, or onto the device."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._convert import models
from jax_ema._convert.models import Leaf, Model
from jax_ema._core import paths, placement
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, differences
from jax_ema._index import nesting
from jax_ema._weights import read_ahead
from jax_ema._weights.tensors import Tensor, Tensors, cast
from jax_ema._weights.weights import Weights

_STATISTICS = (".mean", ".var")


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


def load_into(like: Any, weights: Weights, trained: Mapping[str, Tensor] | None) -> Any:
    """A copy of `like` with the weights.

    With `trained`, the weights are an average that may leave some out, and so may `like` keep its
    own values for those. An abstract leaf then takes the trained one.
    """
    tree, join = paths.split_nnx(like)
    leaves = {path: x for path, x in paths.named(tree).items() if placement.is_array(x)}
    if trained is None:
        run_state = leaves.keys() - models.survey(like).values().keys()
        wanted = {path: leaf for path, leaf in leaves.items() if path not in run_state}
        found = _match(wanted, weights, tree, _may_keep_statistic, ignored=run_state)
    else:
        found = _match_partial(leaves, weights, tree, trained)
    whole = {path: t for path, t in found.items() if not _is_read_in_shards(t, leaves[path])}
    loaded = _load_all(whole.values())
    new = {path: _place(path, next(loaded), leaves[path]) for path in whole}
    new |= {path: load_leaf(path, t, leaves[path]) for path, t in found.items() if path not in new}
    return join(models.replace_leaves(tree, new))


def fill(model: Model, weights: Weights) -> Model:
    """The model with a lazy tensor for each leaf."""
    wanted = model.values()
    run_state = paths.named(model.tree).keys() - wanted.keys()
    found = _match(wanted, weights, model.tree, lambda path, leaf: False, ignored=run_state)
    leaves = {at: Leaf(leaf.key, found[leaf.key]) for at, leaf in model.leaves.items()}
    return dataclasses.replace(model, leaves=leaves)


def load_leaf(path: Path, tensor: Tensor, like: Any) -> Any:
    """A tensor's value, with the type and placement of a leaf. A process reads only its shards."""
    region, sharding = tensor.region, placement.sharding_of(like)
    if region is None or sharding is None or not _is_read_in_shards(tensor, like):
        return _place(path, tensor.load(), like)
    array = jax.make_array_from_callback(
        tensor.shape, sharding, lambda index: _cast_like(path, region(index or ()), like)
    )
    return placement.keep_ref(array, like)


def _is_read_in_shards(tensor: Tensor, like: Any) -> bool:
    sharding = placement.sharding_of(like)
    is_split = sharding is not None and not sharding.is_fully_replicated
    return is_split and tensor.region is not None and not placement.is_key(like)


def _place(path: Path, array: np.ndarray, like: Any) -> Any:
    if placement.is_key(like):
        return placement.place_key_data(array, like)
    return placement.place_like(_cast_like(path, array, like), like)


def _cast_like(path: Path, array: np.ndarray, like: Any) -> np.ndarray:
    dtype = like.dtype if isinstance(like, np.ndarray) else jnp.result_type(like.dtype)
    return cast(".".join(path), array, dtype)


def _match_partial(
    leaves: dict[Path, Any], weights: Weights, tree: Any, trained: Mapping[str, Tensor]
) -> dict[Path, Tensor]:
    # In NNX, the optimizer's `wrt` filter leaves Variables out and keeps no trace of them.
    is_nnx = paths.is_nnx(tree, "State")
    left_out = (
        leaves.keys() if is_nnx else paths.left_out(tree, weights._origin.nest(weights.tensors))
    )
    stored, spare = trim_names(weights.tensors), trim_names(trained)
    fallback = {}
    for path in left_out & leaves.keys():
        name = ".".join(path)
        if name not in stored and name in spare and placement.is_abstract(leaves[path]):
            fallback[name] = spare[name]

    def may_keep(path: Path, leaf: Any) -> bool:
        return path in left_out and not placement.is_abstract(leaf)

    origin = dataclasses.replace(weights._origin, rest={})
    return _match(leaves, Weights(stored | fallback, _origin=origin), tree, may_keep)


def _may_keep_statistic(path: Path, leaf: Any) -> bool:
    return not placement.is_abstract(leaf) and _is_statistic(".".join(path))


def _is_statistic(name: str) -> bool:
    return name.startswith("batch_stats.") or name.endswith(_STATISTICS)


def _match(
    wanted: Mapping[Path, Any],
    weights: Weights,
    tree: Any,
    may_keep: Callable[[Path, Any], bool],
    ignored: Collection[Path] = (),
) -> dict[Path, Tensor]:
    """The stored tensor for each wanted leaf, but for those that keep their own values."""
    by_name = {".".join(path): path for path in wanted}
    found = trim_names(weights.tensors)
    if models.has_collections(tree) and found.keys().isdisjoint(by_name):
        found = _add_collections(found, by_name)
    rest = trim_names(weights._origin.rest)
    for name in by_name.keys() - found.keys():
        if tensor := _find_elsewhere(name, rest):
            found[name] = tensor
        elif may_keep(by_name[name], wanted[by_name[name]]):
            del by_name[name]
    for name in map(".".join, ignored):
        found.pop(name, None)
    _require_fit({name: wanted[path] for name, path in by_name.items()}, found, weights)
    return {path: found[name] for name, path in by_name.items()}


def _require_fit(wanted: dict[str, Any], found: Tensors, weights: Weights) -> None:
    """Averaged batch statistics may go unused, as for a `like` that is only the parameters."""
    wanted = {name: placement.describe_stored(leaf) for name, leaf in wanted.items()}
    if weights._origin.has_joined_statistics:
        found = {k: tensor for k, tensor in found.items() if k in wanted or not _is_statistic(k)}
    if problems := differences(wanted, found, ("the model", "the checkpoint")):
        raise CheckpointError(
            f"The checkpoint does not fit the model.{problems}\nPass the model that was trained, "
            "or the right subtree with at= (--at). An abstract leaf needs a stored value."
        )


def trim_names(tensors: Mapping[str, Tensor]) -> Tensors:
    """Under the names that `paths.named` gives the same leaves in a live tree."""
    return {".".join(paths.trim(tuple(name.split(".")))): t for name, t in tensors.items()}


def _add_collections(found: Tensors, wanted: Collection[str]) -> Tensors:
    """Linen's variables have a level above the weights, mostly `params`."""

    def place(name: str) -> str:
        statistic = f"batch_stats.{name}"
        return statistic if statistic in wanted else f"params.{name}".rstrip(".")

    return {place(name): tensor for name, tensor in found.items()}


def _find_elsewhere(name: str, rest: Tensors) -> Tensor | None:
    """What is no parameter may lie anywhere in the checkpoint, if only once."""
    others = [tensor for key, tensor in rest.items() if f".{key}".endswith(f".{name}")]
    return others[0] if len(others) == 1 and not name.startswith("params.") else None
