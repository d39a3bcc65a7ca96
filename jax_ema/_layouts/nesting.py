"""JAX trees as storage leaves them: nested dicts and lists, with NNX's `value` levels."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

LONE = "value"  # The name of weights that are one bare array.
# Linen may box these for sharding, and leave their neighbours bare.
_BOXED_ALONE = ("kernel", "embedding", "bias", "scale")


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, dict) else enumerate(node)


def _map(function: Callable[[Any, Any], Any], node: Any) -> Any:
    new = {key: function(key, child) for key, child in _children(node)}
    return new if isinstance(node, dict) else list(new.values())


def _is_box(node: Any) -> bool:
    return isinstance(node, dict) and list(node) == ["value"] and not _is_branch(node["value"])


def _is_branch(node: Any) -> bool:
    return isinstance(node, dict | list)


def _tally(node: Any) -> tuple[int, int]:
    """How many leaves are boxed, and how many are bare."""
    if _is_box(node) or not _is_branch(node):
        return int(_is_box(node)), int(not _is_box(node) and node is not None)
    tallies = [_tally(child) for _, child in _children(node)]
    return sum(boxed for boxed, _ in tallies), sum(bare for _, bare in tallies)


def unbox(node: Any, is_nnx: bool = False, fewest: int = 1) -> Any:
    """Drops a lone `value` level where most leaves have one. Elsewhere it is the user's own key."""
    if not _is_branch(node):
        return node
    if not is_nnx:
        boxed, bare = _tally(node)
        is_nnx = boxed > bare and boxed >= fewest

    def visit(key: Any, child: Any) -> Any:
        is_wrapper = _is_box(child) and (is_nnx or key in _BOXED_ALONE)
        return child["value"] if is_wrapper else unbox(child, is_nnx, 2)

    return _map(visit, node)


def nester(root: Any, locations: Sequence[str]) -> Callable[[Mapping[str, Any]], Any]:
    """A function that puts values, by name, into the joint structure of some subtrees."""

    def nest(values: Mapping[str, Any]) -> Any:
        subtrees = (find(root, location) for location in locations)
        return functools.reduce(_join, (_fill(tree, "", values) for tree in subtrees))

    return nest


def find(node: Any, location: str) -> Any:
    if not location:
        return node
    for key, child in _children(node):
        if location == str(key) or (_is_branch(child) and location.startswith(f"{key}.")):
            return find(child, location[len(str(key)) + 1 :])
    prefix = location + "."  # The location is the start of some flat names.
    return {k.removeprefix(prefix): v for k, v in _children(node) if str(k).startswith(prefix)}


def _fill(node: Any, name: str, values: Mapping[str, Any]) -> Any:
    if _is_box(node) and name in values:
        return {"value": values[name]}
    if not _is_branch(node):
        return values.get(name or LONE)
    return _map(
        lambda key, child: _fill(child, f"{name}.{key}" if name else str(key), values), node
    )


def _join(left: Any, right: Any) -> Any:
    if not _is_branch(left) or not _is_branch(right):
        return right if left is None else left
    others = dict(_children(right))
    joined = _map(lambda key, child: _join(child, others.get(key)), left)
    return others | joined if isinstance(joined, dict) else joined
