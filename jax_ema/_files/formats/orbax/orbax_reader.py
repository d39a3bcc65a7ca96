"""Reads an Orbax checkpoint as lazy tensors, straight from its TensorStore.

Orbax's own reader walks the whole tree for every read, and imports JAX.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.formats import msgpack_format, zarr_arrays
from jax_ema._files.formats.contents import NO_ORDER, Contents
from jax_ema._files.formats.orbax import empty_arrays, folders, tree_index
from jax_ema._files.storage import addresses, hub, limits
from jax_ema._files.storage.spans import Span

_PLACEHOLDER = "PLACEHOLDER://"
_Begin = Callable[[str], Callable[[], Tensor]]


def read(path: Path) -> Contents:
    """With several items, the top level is their names."""
    is_hub = addresses.scheme(path) == "hf"
    items = folders.items(Path(hub.download(path)) if is_hub else addresses.absolute(path))
    empty = empty_arrays.read(items.root)
    trees = {name: _read_tree(items.folder(name), items.path, empty) for name in items.trees}
    root = trees if len(trees) > 1 else trees[items.trees[0]]
    return Contents(
        root, items.path, "Orbax", "jax", NO_ORDER, folders.read_our_metadata(items.root)
    )


def require_whole(folder: Path, checkpoint: Path) -> None:
    """Reads each array of one item, and so raises if any is damaged."""
    with zarr_arrays.reading(checkpoint, folders.find_witness(folder)):
        names = [leaf.name for leaf in tree_index.read(folder).leaves if leaf.is_array]
    for array in open_arrays(folder, checkpoint, names):
        array.load()


def open_arrays(folder: Path, checkpoint: Path, names: Iterable[str]) -> list[Tensor]:
    """Some arrays of one item, by their dotted names."""
    with _opening(folder, checkpoint) as (_, begin):
        return [finish() for finish in list(map(begin, names))]


@contextlib.contextmanager
def _opening(folder: Path, checkpoint: Path) -> Iterator[tuple[tree_index.TreeIndex, _Begin]]:
    """An item's index, and the function that begins to open one of its arrays."""
    witness = folders.find_witness(folder)
    with zarr_arrays.reading(checkpoint, witness):
        index, store = tree_index.read(folder), zarr_arrays.open_store(folder)
        spec = {"driver": index.driver, "fill_missing_data_reads": not index.stores_every_chunk}
        yield (
            index,
            lambda name: zarr_arrays.begin_open(
                store / (name.removesuffix("/") + "/"), spec, checkpoint, witness
            ),
        )


def _read_tree(folder: Path, checkpoint: Path, empty: Tensors) -> Any:
    with _opening(folder, checkpoint) as (index, begin):
        if (folder / folders.OLD_TREE_FILE).is_file():  # It has the structure, and may have data.
            tree = msgpack_format.read(Span.of(folder / folders.OLD_TREE_FILE))
            return _finish(_begin_placeholders(tree, begin))
        return _finish(_begin_leaves(index, begin, empty))


def _begin_leaves(index: tree_index.TreeIndex, begin: _Begin, empty: Tensors) -> dict[Any, Any]:
    is_distinct = len({leaf.name for leaf in index.leaves}) == len(index.leaves)
    limits.require(is_distinct, "it lost data: two arrays share a dotted name")
    root: dict[Any, Any] = {}
    for leaf in index.leaves:
        node = root
        for key in leaf.keys[:-1]:
            node = node.setdefault(key, {})
        node[leaf.keys[-1]] = begin(leaf.name) if leaf.is_array else empty.get(leaf.name)
    return root


def _begin_placeholders(node: Any, begin: _Begin) -> Any:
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
