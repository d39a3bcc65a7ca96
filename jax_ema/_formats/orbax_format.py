"""Reads an Orbax checkpoint as lazy tensors, straight from its TensorStore.

Orbax's own reader walks the whole tree for every read, and imports JAX.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jax_ema._errors import CheckpointError
from jax_ema._formats import msgpack_format
from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._storage import folders, hub, limits, locations, stores
from jax_ema._storage.spans import Span
from jax_ema._weights.tensors import Tensor

_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE = 1  # Orbax's code for a key that is a position in a list.


def read(path: Path) -> Contents:
    """With several items, the top level is their names."""
    is_hub = locations.scheme(path) == "hf"
    items = folders.items(Path(hub.download(path)) if is_hub else locations.absolute(path))
    trees = {}
    for name in items.trees:
        with _reading(items.path):
            trees[name] = _read_tree(items.folder(name), items.path)
    root = trees if len(trees) > 1 else trees[items.trees[0]]
    return Contents(root, items.path, "Orbax", "jax", NO_ORDER, folders.our_record(items.root))


def _read_tree(folder: Path, path: Path) -> Any:
    has_index = (folder / folders.TREE_FILE).exists()
    index = json.loads((folder / folders.TREE_FILE).read_bytes()) if has_index else {}
    store = stores.open_store(folder)
    spec = {
        "driver": "zarr3" if index.get("use_zarr3") else "zarr",
        "fill_missing_data_reads": not index.get("store_array_data_equal_to_fill_value"),
    }

    def begin(name: str) -> Callable[[], Tensor]:
        """Starts opening an array, so that a bucket gets all the requests at once."""
        opener = functools.partial(tensorstore.open, spec, kvstore=store / f"{name}/", read=True)
        opening = opener()
        return lambda: _tensor(opener, opening.result(), path)

    if (folder / folders.OLD_TREE_FILE).exists():  # It has the structure, and may have the data.
        tree = msgpack_format.read(Span.of(folder / folders.OLD_TREE_FILE))
        return _finish(_begin_placeholders(tree, begin))
    root: dict[Any, Any] = {}
    names = []
    for entry in index["tree_metadata"].values():
        levels, kind = entry["key_metadata"], entry["value_metadata"]
        limits.within(len(levels), limits.NESTING, "levels of nesting")
        keys = [int(k["key"]) if k["key_type"] == _SEQUENCE else str(k["key"]) for k in levels]
        names.append(".".join(map(str, keys)))
        node = functools.reduce(lambda inner, key: inner.setdefault(key, {}), keys[:-1], root)
        is_array = not kind["skip_deserialize"] and kind["value_type"] != "string"
        node[keys[-1]] = begin(names[-1]) if is_array else None
    limits.require(len(set(names)) == len(names), "it lost data: two arrays share a dotted name")
    return _finish(root)


def _begin_placeholders(node: Any, begin: Callable[[str], Any]) -> Any:
    if isinstance(node, dict | list):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return {key: _begin_placeholders(child, begin) for key, child in items}
    is_placeholder = isinstance(node, str) and node.startswith(_PLACEHOLDER)
    return begin(node.removeprefix(_PLACEHOLDER)) if is_placeholder else node


def _finish(node: Any) -> Any:
    """Waits for each array, and turns numbered dicts back into lists."""
    if not isinstance(node, dict):
        return node() if callable(node) else node
    if node and node.keys() == set(range(len(node))):
        return [_finish(node[index]) for index in range(len(node))]
    return {str(key): _finish(child) for key, child in node.items()}


def _tensor(opener: Callable[[], Any], array: Any, path: Path) -> Tensor:
    def load() -> np.ndarray:
        with _reading(path):
            return np.asarray(opener().result().read().result())

    dtype, shape = array.dtype.numpy_dtype, tuple(array.shape)
    limits.within(math.prod(shape), 2**48, "elements in one tensor")
    return Tensor(dtype, shape, load)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # A damaged index or store raises nearly any type.
        raise folders.damaged(path, error) from error
