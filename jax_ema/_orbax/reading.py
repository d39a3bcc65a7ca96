"""One stored checkpoint: its structure, and reads of chosen leaves."""

import contextlib
import ctypes
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from jax_ema._core import paths, placement
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing, nearest
from jax_ema._orbax.writing import clashes, require_reachable
from jax_ema._storage import folders, locations


class Stored:
    """A checkpoint from either Orbax API. Opening it reads no array.

    `tree` holds each leaf's metadata in nested dicts and lists. Where the checkpoint has several
    pytree items, or `by_item` is set, its top level is the items' names.
    """

    def __init__(self, location: locations.Location, step: int | None = None) -> None:
        require_reachable(locations.resolve(location))
        items = folders.items(folders.locate(location, step))
        self.path, self._root, self.other_items = items.path, items.root, items.others
        self.record = folders.our_record(self._root)
        with self._explain_errors():
            self._items = {name: self._metadata(name) for name in items.trees}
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

    def subtree(self, at: Path) -> Any:
        node = self.tree
        for depth, key in enumerate(at):
            items = enumerate(node) if isinstance(node, list | tuple) else ()
            children = {str(k): v for k, v in (node.items() if isinstance(node, dict) else items)}
            if key not in children:
                near = nearest(key, None, dict.fromkeys(children))
                raise CheckpointError(
                    f"{self.path} has nothing at {paths.show(at[: depth + 1])}"
                    + (f" (nearest: {near})." if near else ".")
                    + listing("choose among", (paths.show((*at[:depth], k)) for k in children))
                )
            node = children[key]
        return node

    def read(self, wanted: Mapping[Path, Any]) -> dict[Path, Any]:
        """Reads the named leaves in their stored types, each to where its target leaf lives.

        A leaf whose target is committed to no device comes as a NumPy array.
        """
        _release_freed_memory()
        found: dict[Path, Any] = {}
        for name, item in self._items.items():
            prefix = (str(name),) if self.by_item else ()
            chosen = paths.below(wanted, prefix)
            stored = paths.named(item)
            targets = {path: _target(stored[path], like) for path, like in chosen.items()}
            if targets:
                request = paths.replace(item, dict.fromkeys(stored, ...) | targets)
                with self._explain_errors():
                    loaded = paths.named(
                        ocp.load(str(self._root), request, checkpointable_name=name)
                    )
                found |= {(*prefix, *path): loaded[path] for path in targets}
        return found

    def read_other(self, name: str) -> Any:
        """An item that is no pytree, such as JSON."""
        with self._explain_errors():
            return ocp.load_checkpointables(str(self._root), {name: None})[name]

    def _metadata(self, name: str | None) -> Any:
        # Orbax reports an array that it cannot open as None, which would pass for a masked leaf.
        index = json.loads(
            self._root.joinpath(*filter(None, [name]), folders.TREE_FILE).read_bytes()
        )
        entries = index["tree_metadata"].values()
        expected = sum(not entry["value_metadata"]["skip_deserialize"] for entry in entries)
        tree = ocp.metadata(str(self._root), checkpointable_name=name).metadata
        lost = expected - len(jax.tree.leaves(tree))
        if lost > 0:
            raise ValueError(f"{lost} of its {expected} arrays cannot be opened.")
        return tree

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, some of them bare.
            raise folders.damaged(self.path, error) from error


def adopt(value: Any, like: Any) -> Any:
    """A leaf as Orbax read it, in the target's dtype and place."""
    if placement.is_key(like):
        data = jax.random.key_data(value) if placement.is_key(value) else value
        return placement.place_like(
            jax.random.wrap_key_data(data, impl=placement.key_impl(like)), like
        )
    if not placement.is_array(like):
        return jnp.asarray(value) if isinstance(value, np.ndarray) else value
    if isinstance(value, jax.Array) and value.dtype == like.dtype:
        return placement.to_host(value) if placement.on_host(like) else value
    return placement.place_like(value, like)


def _release_freed_memory() -> None:
    """glibc keeps freed arrays in each reader thread's heap, so repeated reads would pile up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _target(stored: Any, like: Any) -> Any:
    if not placement.is_array(stored):
        return stored
    sharding = placement.sharding_of(like)
    if sharding is None or placement.is_key(like):
        return np.broadcast_to(np.zeros((), stored.dtype), stored.shape)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)
