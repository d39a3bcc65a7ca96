"""Between nested dicts and lists, as storage leaves them, and flat dotted names."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._files.index.locations import PSEUDO_DOT, join, with_dots, without_empty_parts
from jax_ema._files.storage import limits

# NNX's Variables and Linen's sharding boxes are stored as a level with this one key.
BOX = "value"
LONE = BOX  # The name of weights that are one bare array.
# Linen may box these for sharding, and leave their neighbours bare.
_BOXED_ALONE = ("kernel", "embedding", "bias", "scale")
_BRANCH = (dict, list)


def flatten(root: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The leaves by dotted name, and how to display each dict or list on the way to them."""
    if not _is_branch(root):
        return {"": root}, {}
    walk = _Flattening()
    walk.visit("", "", root)
    return walk.entries, walk.containers


class _Flattening:
    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}
        self.containers: dict[str, str] = {}
        self._name_bytes = 0

    def visit(self, location: str, shown: str, node: Any) -> None:
        self.containers[location] = shown
        prefix = location + "." if location else ""
        for key, child in _list_children(node):
            name = location if key == "" else prefix + str(key)
            self._name_bytes += len(name)
            if self._name_bytes > limits.NAME_BYTES:
                limits.within(self._name_bytes, limits.NAME_BYTES, "bytes of names")
            if isinstance(child, _BRANCH):
                self.visit(name, f"{shown}{key}/", child)
            elif not isinstance(self.entries.get(name), Tensor):
                self.entries[name] = child
            elif isinstance(child, Tensor) and child.identity != self.entries[name].identity:
                raise limits.Unsupported(f"it has two different tensors at {name!r}")


def mend_keys(node: Any) -> Any:
    """The tree with keys that have no empty part. A tensor without a name cannot be given."""
    if not isinstance(node, dict):
        return list(map(mend_keys, node)) if isinstance(node, list) else node
    mended = {without_empty_parts(str(key)): mend_keys(child) for key, child in node.items()}
    if len(mended) < len(node):
        raise limits.Unsupported("it has two keys that differ only in their kind of dot")
    if len(mended) > 1 and isinstance(mended.get(""), Tensor):
        mended[f"{PSEUDO_DOT}unnamed"] = Unreadable("its key is empty")
        del mended[""]
    return mended


def unbox(node: Any, is_boxed: bool = False, fewest: int = 1) -> Any:
    """The tree without its `value` levels, wherever most leaves have one.

    Elsewhere, `value` is the user's own key.
    """
    if not _is_branch(node):
        return node
    if not is_boxed:
        boxed, bare = _count_leaves(node)
        is_boxed = boxed > bare and boxed >= fewest

    def visit(key: Any, child: Any) -> Any:
        if _is_box(child) and (is_boxed or key in _BOXED_ALONE):
            return child[BOX]
        return unbox(child, is_boxed, fewest=2)

    return _map_children(visit, node)


def is_nnx_state(tree: Any) -> bool:
    boxed, bare = _count_leaves(tree)
    return bool(boxed) and not bare and not _is_box(tree)


def unbox_nnx_state(tree: Any, is_known: bool = False) -> Any:
    """A stored NNX state as `nnx.update` takes it. Any other tree comes back as it is.

    One that `is_known` to be NNX's may also have bare arrays.
    """
    return _number_keys(unbox(tree, is_boxed=True)) if is_known or is_nnx_state(tree) else tree


def _number_keys(node: Any) -> Any:
    """Storage turns the positions in an NNX list into strings."""
    if not isinstance(node, dict):
        return node
    return {int(k) if str(k).isdecimal() else k: _number_keys(v) for k, v in node.items()}


def make_nester(root: Any, locations: Sequence[str]) -> Callable[[Mapping[str, Any]], Any]:
    """A function that puts values, by name, into the joint structure of some subtrees."""

    def nest(values: Mapping[str, Any]) -> Any:
        subtrees = (find_subtree(root, location) for location in locations)
        return functools.reduce(_merge, (_fill(tree, "", values) for tree in subtrees))

    return nest


def nest_by_dots(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts, with a level for each segment of a name."""
    root: dict[str, Any] = {}
    for name, value in values.items():
        *above, key = name.split(".")
        node = root
        for segment in above:
            node = node.setdefault(segment, {})
        node[key] = value
    return root


def find_subtree(node: Any, location: str) -> Any:
    if not location:
        return node
    for key, child in _list_children(node):
        name = with_dots(str(key))
        if location == name or (_is_branch(child) and location.startswith(name + ".")):
            return find_subtree(child, location[len(name) + 1 :])
    # The location is the start of some flat names.
    return {
        str(key)[len(location) + 1 :]: child
        for key, child in _list_children(node)
        if with_dots(str(key)).startswith(location + ".")
    }


def _fill(node: Any, name: str, values: Mapping[str, Any]) -> Any:
    if _is_box(node) and name in values:
        return {BOX: values[name]}
    if not _is_branch(node):
        return values.get(name or LONE)
    return _map_children(lambda key, child: _fill(child, join(name, str(key)), values), node)


def _merge(left: Any, right: Any) -> Any:
    if not _is_branch(left) or not _is_branch(right):
        return right if left is None else left
    others = dict(_list_children(right))
    merged = _map_children(lambda key, child: _merge(child, others.get(key)), left)
    return others | merged if isinstance(merged, dict) else merged


def _list_children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _map_children(function: Callable[[Any, Any], Any], node: Any) -> Any:
    new = {key: function(key, child) for key, child in _list_children(node)}
    return new if isinstance(node, dict) else list(new.values())


def _is_branch(node: Any) -> bool:
    return isinstance(node, _BRANCH)


def _is_box(node: Any) -> bool:
    return isinstance(node, dict) and list(node) == [BOX] and not _is_branch(node[BOX])


def _count_leaves(node: Any) -> tuple[int, int]:
    """How many leaves are boxed, and how many are bare."""
    if _is_box(node):
        return 1, 0
    if not _is_branch(node):
        return 0, int(node is not None)
    counts = [_count_leaves(child) for _, child in _list_children(node)]
    return sum(boxed for boxed, _ in counts), sum(bare for _, bare in counts)
