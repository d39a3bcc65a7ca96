"""One stored checkpoint: its structure, and reads of chosen leaves."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from jax_ema._core import paths, placement, taking
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._formats import zarr_arrays
from jax_ema._formats.orbax import folders, orbax_reader, plain_paths, steps, tree_index
from jax_ema._orbax.saving import clashes, require_reachable
from jax_ema._storage import addresses
from jax_ema._weights.tensors import Tensor


class Stored:
    """A checkpoint from either Orbax API. Opening it reads no array.

    `tree` holds each leaf's metadata in nested dicts and lists. Where the checkpoint has several
    pytree items, or `by_item` is set, its top level is the items' names.
    """

    def __init__(self, address: addresses.Address, step: int | None = None) -> None:
        require_reachable(addresses.resolve(address))
        items = folders.items(steps.locate(address, step))
        self.path, self._root, self.other_items = items.path, items.root, items.others
        self._folders = {name: items.folder(name) for name in items.trees}
        self._witness = folders.find_witness(self._folders[items.trees[0]])
        with self._opening() as root:
            self._items = {name: self._metadata(root, name) for name in items.trees}
        problems = "".join(
            clashes(paths.spell(key) for key, _ in jax.tree.leaves_with_path(item))
            for item in self._items.values()
        )
        if problems:
            raise CheckpointError(f"{self.path} lost data when it was saved.{problems}")
        self.by_item = len(items.trees) > 1

    @property
    def item_names(self) -> set[str | None]:
        return {*self._items, *self.other_items}

    @property
    def tree(self) -> Any:
        return self._items if self.by_item else next(iter(self._items.values()))

    def read(self, wanted: Mapping[Path, Any]) -> dict[Path, Any]:
        """Reads the named leaves in their stored types, each to where its target leaf lives.

        A leaf whose target is committed to no device comes as a NumPy array.
        """
        placement.return_free_memory()
        found: dict[Path, Any] = {}
        for name, item in self._items.items():
            prefix = (str(name),) if self.by_item else ()
            chosen = paths.below(wanted, prefix)
            stored = paths.named(item)
            targets = {path: _target(stored[path], like) for path, like in chosen.items()}
            if targets:
                request = paths.replace(item, dict.fromkeys(stored, ...) | targets)
                with self._opening() as root:
                    loaded = paths.named(ocp.load(root, request, checkpointable_name=name))
                found |= {(*prefix, *path): loaded[path] for path in targets}
        return found

    def open_arrays(self, wanted: Collection[Path]) -> dict[Path, Tensor]:
        """The named leaves as lazy tensors, of which a region can be read alone."""
        found: dict[Path, Tensor] = {}
        for name, item in self._items.items():
            prefix = (str(name),) if self.by_item else ()
            spelled = (paths.spell(key) for key, _ in jax.tree.leaves_with_path(item))
            keys = {(*prefix, *paths.trim(path)): ".".join(path) for path in spelled}
            chosen = {path: key for path, key in keys.items() if path in wanted}
            if chosen:
                arrays = orbax_reader.open_arrays(self._folders[name], self.path, chosen.values())
                found |= dict(zip(chosen, arrays, strict=True))
        return found

    def is_misplaced(self, link: Path) -> bool:
        """Whether something changed the updates after the link at a path."""
        marks = folders.read_our_metadata(self._root).get("misplaced")
        is_marked = isinstance(marks, dict) and ".".join(link) in marks
        return is_marked or taking.find_culprit(self.tree, link) is not None

    def explain_misplaced(self, remedy: str) -> CheckpointError:
        return CheckpointError(
            f"The link in {self.path} was not the last thing that changed the updates, so it "
            f"averaged weights that the model never had. {remedy}"
        )

    def read_other(self, name: str) -> Any:
        """An item that is no pytree, such as JSON."""
        with self._opening() as root:
            return ocp.load_checkpointables(root, {name: None})[name]

    @contextlib.contextmanager
    def _opening(self) -> Iterator[str]:
        """The path to give to Orbax."""
        with zarr_arrays.reading(self.path, self._witness), plain_paths.reach(self._root) as root:
            yield str(root)

    def _metadata(self, root: str, name: str | None) -> Any:
        # Orbax reports an array that it cannot open as None, which would pass for a masked leaf.
        expected = sum(leaf.is_stored for leaf in tree_index.read(self._folders[name]).leaves)
        tree = ocp.metadata(root, checkpointable_name=name).metadata
        lost = expected - len(jax.tree.leaves(tree))
        if lost > 0:
            raise ValueError(f"{lost} of its {expected} arrays cannot be opened.")
        return tree


def as_leaf(value: Any, like: Any) -> Any:
    """A leaf as Orbax read it, in the target's dtype and place."""
    if placement.is_key(like):
        return placement.place_key_data(value, like)
    if not placement.is_array(like):
        return jnp.asarray(value) if isinstance(value, np.ndarray) else value
    if isinstance(value, jax.Array) and value.dtype == like.dtype:
        return placement.to_host(value) if placement.on_host(like) else value
    return placement.place_like(value, like, is_ours=True)


def _target(stored: Any, like: Any) -> Any:
    if not placement.is_array(stored):
        return stored
    sharding = placement.sharding_of(like)
    if sharding is None or placement.is_key(like):
        return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)
