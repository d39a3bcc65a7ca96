"""Reads one average out of a checkpoint, and nothing else."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_ema._core import paths, placement, readers
from jax_ema._core import state as states
from jax_ema._core.decay import DEFAULT_NAME
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._orbax.reading import Stored, adopt
from jax_ema._storage import folders, locations


def is_ours(location: locations.Location, step: int | None) -> bool:
    """Whether it is an Orbax checkpoint with this package's state, or one that it converted."""
    if locations.scheme(locations.resolve(location)) not in ("", "gs") or not folders.is_orbax(
        location
    ):
        return False
    chosen = folders.choose_step(location, step)[1]
    if not chosen[0].is_dir():
        return False
    items = folders.items(chosen[0])
    indexes = (items.folder(name) / folders.TREE_FILE for name in items.trees)
    has_state = any(f.exists() and states.AVERAGES.encode() in f.read_bytes() for f in indexes)
    return has_state or folders.our_record(items.root).get("weights") == "ema"


def _locate(stored: Stored, name: str | None, at: Path = ()) -> dict[Path, Any]:
    """The metadata of each part of an average, by the part's path in the checkpoint."""
    tree = stored.subtree(at)
    if stored.record.get("weights") == "ema" and name in (None, DEFAULT_NAME):
        return {at: tree}  # A converted file, which holds the average alone.
    with _name_errors(stored):
        name, parts = states.choose(tree, name)
    return {(*at, *state, states.AVERAGES, name): part for state, part in parts.items()}


def _homes(parts: Mapping[Path, Any]) -> dict[Path, Path]:
    """Where in the checkpoint each leaf of the average is."""
    return {path: (*at, *path) for at, part in parts.items() for path in paths.named(part)}


def load(
    stored: Stored, like: Any, name: str | None, at: Path, find_trained: Callable[[], Path | None]
) -> Any:
    """The average, shaped by `like` or else as nested dicts of NumPy arrays."""
    parts = _locate(stored, name, at)
    wanted = _homes(parts)
    like, join = paths.split_nnx(like)
    with _name_errors(stored):
        targets = {} if like is None else readers.pair_leaves(like, parts.values(), "like")
    # An abstract leaf that is not averaged has no value to keep, so it takes the trained one.
    empty = {p: x for p, x in targets.items() if p not in wanted and placement.is_abstract(x)}
    rest = _trained_homes(stored, find_trained() if empty else None, empty)
    values = stored.read({home: targets.get(path) for path, home in (wanted | rest).items()})
    loaded = [paths.replace(part, paths.below(values, prefix)) for prefix, part in parts.items()]
    if like is None:
        with _name_errors(stored):
            return unwrap_nnx(readers.merge_parts(loaded))
    like = paths.replace(like, {p: adopt(values[home], targets[p]) for p, home in rest.items()})
    with _name_errors(stored):
        return join(readers.fill(like, loaded, adopt))


def _trained_homes(stored: Stored, at: Path | None, empty: Mapping[Path, Any]) -> dict[Path, Path]:
    if at is None:
        return {}
    held = paths.below(paths.named(stored.tree), at)
    return {
        path: (*at, *path)
        for path, leaf in empty.items()
        if path in held and (placement.is_key(leaf) or held[path].shape == leaf.shape)
    }


def on_device(tree: Any) -> Any:
    """Moves a tree that nobody else holds, leaf by leaf, so that no second copy builds up."""
    leaves, structure = jax.tree.flatten(tree)
    del tree
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype:
            leaves[index] = jax.device_put(leaf).block_until_ready()
    return jax.tree.unflatten(structure, leaves)


def unwrap_nnx(tree: Any) -> Any:
    """Undoes what storage does to an NNX state: `value` levels, and indices that became strings."""
    leaves = [paths.spell(path) for path, _ in jax.tree.leaves_with_path(tree)]
    if not all(path[-1:] == ("value",) and len(path) > 1 for path in leaves):
        return tree

    def unwrap(node: Any) -> Any:
        if not isinstance(node, Mapping):
            return node
        if list(node) == ["value"] and not isinstance(node["value"], Mapping):
            return node["value"]
        return {int(key) if key.isdecimal() else key: unwrap(child) for key, child in node.items()}

    return unwrap(tree)


@contextlib.contextmanager
def _name_errors(stored: Stored) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{stored.path}: {error}") from None
