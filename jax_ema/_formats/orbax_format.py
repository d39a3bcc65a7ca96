"""Reads an Orbax checkpoint as lazy tensors, straight from its TensorStore.

Orbax's own reader walks the whole tree for every read, and imports JAX.
"""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from etils import epath

from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._storage import folders, limits
from jax_ema._weights.tensors import Tensor

_SEQUENCE = 1  # Orbax's code for a key that is a position in a list.


def read(location: folders.Location, step: int | None) -> Contents:
    """With several items, the top level is their names."""
    items = folders.items(folders.locate(location, step))
    trees = {}
    for name in items.trees:
        with _reading(items.path):
            trees[name] = _read_tree(items.root / (name or ""), items.path)
    root = trees if len(trees) > 1 else trees[items.trees[0]]
    note = folders.our_record(items.root)
    return Contents(root, Path(os.fspath(items.path)), "Orbax", "jax", NO_ORDER, note)


def _read_tree(folder: epath.Path, path: epath.Path) -> Any:
    index = json.loads((folder / folders.TREE_FILE).read_bytes())
    keys = [entry["key_metadata"] for entry in index["tree_metadata"].values()]
    kinds = [entry["value_metadata"] for entry in index["tree_metadata"].values()]
    names = [".".join(str(key["key"]) for key in levels) for levels in keys]
    limits.require(len(set(names)) == len(names), "it lost data: two arrays share a dotted name")
    store = _open_store(folder)
    spec = {
        "driver": "zarr3" if index.get("use_zarr3") else "zarr",
        "fill_missing_data_reads": not index.get("store_array_data_equal_to_fill_value"),
    }
    openers = {
        name: functools.partial(tensorstore.open, spec, kvstore=store / f"{name}/", read=True)
        for name, kind in zip(names, kinds, strict=True)
        if not kind["skip_deserialize"] and kind["value_type"] != "string"
    }
    opening = {name: opener() for name, opener in openers.items()}  # All at once, for buckets.
    root: dict[Any, Any] = {}
    for name, levels in zip(names, keys, strict=True):
        limits.within(len(levels), limits.NESTING, "levels of nesting")
        *above, last = (
            int(k["key"]) if k["key_type"] == _SEQUENCE else str(k["key"]) for k in levels
        )
        node = root
        for key in above:
            node = node.setdefault(key, {})
        node[last] = (
            _tensor(openers[name], opening[name].result(), path) if name in opening else None
        )
    return _with_lists(root)


def _open_store(folder: epath.Path) -> Any:
    text = f"{os.fspath(folder)}/"
    base: Any = text if "://" in text else {"driver": "file", "path": text}
    packed = (folder / "manifest.ocdbt").exists()
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 2**23}})
    spec = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"} if packed else base
    return tensorstore.KvStore.open(spec, context=context).result()


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node.keys() == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {str(key): _with_lists(child) for key, child in node.items()}


def _tensor(opener: Callable[[], Any], array: Any, path: epath.Path) -> Tensor:
    def load() -> np.ndarray:
        with _reading(path):
            return np.asarray(opener().result().read().result())

    dtype, shape = array.dtype.numpy_dtype, tuple(array.shape)
    limits.within(math.prod(shape), 2**48, "elements in one tensor")
    return Tensor(dtype, shape, load)


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged index or store raises nearly any type.
        raise folders.damaged(path, error) from error
