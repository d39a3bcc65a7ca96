"""Puts stored weights that have JAX's names and axes into a model, or onto the device."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._base.weights import read_ahead
from jax_ema._base.weights.tensors import Tensor, Tensors, cast
from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import neighbours, nesting
from jax_ema._files.index.neighbours import Neighbours
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import matching, models, resizing
from jax_ema.checkpoint._filling.matching import Edits, Source
from jax_ema.checkpoint._filling.models import Leaf, Model

_Value = TypeVar("_Value")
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


def load_into(like: Any, weights: Weights, edits: Edits | None = None) -> Any:
    """A copy of `like` with the weights, which must be all but its batch statistics."""
    source = _describe_whole(weights, paths.split_nnx(like)[0], models.survey(like).values())
    return load_source(like, source, edits)


def load_source(like: Any, source: Source, edits: Edits | None) -> Any:
    """`edits` is None for a caller that has no such arguments."""
    tree, join = paths.split_nnx(like)
    leaves = {path: x for path, x in paths.named(tree).items() if placement.is_array(x)}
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
    new = {path: _place(path, next(loaded), leaves[path]) for path in whole}
    return new | {p: load_leaf(p, t, leaves[p]) for p, t in paths.without(found, whole).items()}


def fill(model: Model, weights: Weights) -> Model:
    """The model with a lazy tensor for each leaf."""
    wanted = model.values()
    source = _describe_whole(weights, model.tree, wanted)
    source = dataclasses.replace(source, list_kept=lambda lacking: ())
    found = matching.match(model.tree, wanted, source, None)
    leaves = {at: Leaf(leaf.key, found[leaf.key]) for at, leaf in model.leaves.items()}
    return dataclasses.replace(model, leaves=leaves)


def _describe_resizing(path: Path, tensor: Tensor, leaf: Any) -> resizing.Job:
    read, like = tensor.region or tensor.load().__getitem__, placement.read_ref(leaf)
    return resizing.Job(lambda at: cast(".".join(path), read(at), like.dtype), tensor.shape, like)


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


def _describe_whole(weights: Weights, tree: Any, wanted: Collection[Path]) -> Source:
    """`wanted` are the model's weights and statistics. Its other leaves are the run's state."""
    found = _name_like_model(weights, tree, {".".join(path) for path in wanted})
    beside = Neighbours(trim_names(weights._origin.rest), weights._origin.home)

    def find_other(path: Path) -> Tensor | None:
        """What is no parameter may lie anywhere in the checkpoint."""
        options = {} if path[:1] == (covering.WEIGHTS,) else beside.find(".".join(path))
        return neighbours.take_same(options) if options else None

    def list_kept(lacking: Mapping[Path, Any]) -> list[Path]:
        """Statistics that the checkpoint has for several networks are not lacking, but unclear."""
        statistics = [path for path in lacking if _is_statistic(".".join(path))]
        return [path for path in statistics if not beside.find(".".join(path))]

    return Source(found, find_other, list_kept, paths.named(tree).keys() - set(wanted))


def _name_like_model(weights: Weights, tree: Any, names: set[str]) -> Tensors:
    """Averaged batch statistics may go unused, as for a `like` that is only the parameters."""
    found = trim_names(weights.tensors)
    if covering.has_collections(tree) and found.keys().isdisjoint(names):
        found = _add_collections(found, names)
    if not weights._origin.has_joined_statistics:
        return found
    return {name: t for name, t in found.items() if name in names or not _is_statistic(name)}


def _is_statistic(name: str) -> bool:
    return name.startswith("batch_stats.") or name.endswith(_STATISTICS)


def trim_names(tensors: Mapping[str, _Value]) -> dict[str, _Value]:
    """Under the names that `paths.named` gives the same leaves in a live tree."""
    return {".".join(paths.trim(tuple(name.split(".")))): t for name, t in tensors.items()}


def _add_collections(found: Tensors, wanted: Collection[str]) -> Tensors:
    """Linen's variables have a level above the weights, mostly `params`."""

    def place(name: str) -> str:
        statistic = f"batch_stats.{name}"
        return statistic if statistic in wanted else f"params.{name}".rstrip(".")

    return {place(name): tensor for name, tensor in found.items()}
