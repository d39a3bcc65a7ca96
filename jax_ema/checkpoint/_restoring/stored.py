"""One stored checkpoint: its structure, and reads of chosen leaves."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from jax_ema._base import collector
from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.formats import zarr_arrays
from jax_ema._files.formats.orbax import (
    empty_arrays,
    folders,
    orbax_reader,
    plain_paths,
    steps,
)
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import with_dots
from jax_ema._files.reading.checks import replicas
from jax_ema._files.saved_run.description import SavedRun
from jax_ema._files.saved_run.links import SavedLink
from jax_ema._files.storage import addresses, failures
from jax_ema._files.writing.orbax.saving import clashes, require_reachable
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._restoring import structure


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
        with self._opening() as root, collector.paused():
            self._trees = {
                name: structure.read(folder, epath.Path(root, name or ""), self.path)
                for name, folder in self._folders.items()
            }
        self._empty = empty_arrays.read(self._root)
        self._items = {name: _add_empty(tree, self._empty) for name, tree in self._trees.items()}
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
        for name, item in self._trees.items():
            prefix = (str(name),) if self.by_item else ()
            chosen, stored = paths.below(wanted, prefix), paths.named(item)
            for path, like in chosen.items():
                _require_divisible((*prefix, *path), like)
            targets = {p: _target(stored[p], like) for p, like in chosen.items() if p in stored}
            if lacking := chosen.keys() - stored.keys():
                empty = paths.named(self._items[name])
                found |= {(*prefix, *p): np.zeros(empty[p].shape, empty[p].dtype) for p in lacking}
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
            found |= {
                p: self._empty[k] for p, k in keys.items() if p in wanted and k in self._empty
            }
            chosen = {p: key for p, key in keys.items() if p in wanted and p not in found}
            if chosen:
                arrays = orbax_reader.open_arrays(self._folders[name], self.path, chosen.values())
                found |= dict(zip(chosen, arrays, strict=True))
        return found

    @functools.cached_property
    def run(self) -> SavedRun:
        """Making it opens every array a second time, which a plain resume does not need."""
        return SavedRun(replicas.mark(Index.of(orbax_reader.read(self.path))))

    def locate(self, path: Path) -> str:
        """A path in `tree` as a location in `run`, where a lone item's name is no level."""
        is_lone = self.by_item and len(self._items) == 1
        return with_dots(".".join(path[1:] if is_lone else path))

    def find_link(self, path: Path) -> SavedLink | None:
        location = self.locate(path)
        return next((link for link in self.run.links if link.location == location), None)

    def list_paths(self) -> dict[str, Path]:
        """The path in `tree` of each leaf, by its location."""
        return {self.locate(path): path for path in paths.named(self.tree)}

    def read_other(self, name: str) -> Any:
        """An item that is no pytree, such as JSON."""
        with self._opening() as root:
            return ocp.load_checkpointables(root, {name: None})[name]

    @contextlib.contextmanager
    def _opening(self) -> Iterator[str]:
        """The path to give to Orbax. Its errors seldom say whether the bytes are at fault."""
        with zarr_arrays.reading(self.path, self._witness), plain_paths.reach(self._root) as root:
            try:
                yield str(root)
            except Exception as error:
                failures.raise_if_outside(self.path, error)
                for folder in self._folders.values():
                    orbax_reader.require_whole(folder, self.path)
                raise CheckpointError(
                    f"Orbax cannot restore {self.path}, though its arrays are whole: "
                    f"{str(error)[:400]}\nCheck `like` and its shardings. jax_ema.read opens the "
                    "arrays without Orbax."
                ) from error


def _add_empty(tree: Any, empty: Mapping[str, Tensor]) -> Any:
    def fill(key: Any, leaf: Any) -> Any:
        return empty.get(".".join(paths.spell(key)), leaf)

    return jax.tree.map_with_path(fill, tree, is_leaf=lambda leaf: leaf is None) if empty else tree


def _require_divisible(path: Path, like: Any) -> None:
    if sharding := placement.sharding_of(like):
        try:
            sharding.shard_shape(like.shape)
        except Exception as error:  # Its type differs between versions of JAX.
            raise CheckpointError(
                f"{paths.show(path)} in `like` cannot be divided as its sharding says. Give it "
                f"another. {error}"
            ) from None


def _target(stored: Any, like: Any) -> Any:
    if not placement.is_stored_array(stored):
        return stored
    sharding = placement.sharding_of(like)
    if sharding is None or placement.is_key(like):
        return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)
