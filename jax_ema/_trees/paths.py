"""Names for the leaves of a pytree. Trees are always matched by these, never by position."""

import itertools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import optax

from jax_ema._base.errors import differences
from jax_ema._base.frameworks import get_class

Path = tuple[str, ...]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_KEY_FIELDS = {
    jax.tree_util.DictKey: "key",
    jax.tree_util.GetAttrKey: "name",
    jax.tree_util.SequenceKey: "idx",
}


def spell(key_path: Sequence[Any]) -> Path:
    """A JAX key path as strings, the way Orbax stores it."""
    return tuple(map(_spell_key, key_path))


def _spell_key(key: Any) -> str:
    """As `keystr(simple=True)`, which is too slow for the usual keys of a large tree."""
    field = _KEY_FIELDS.get(type(key))
    return str(getattr(key, field)) if field else jax.tree_util.keystr((key,), simple=True)


def key_of(key_path: Sequence[Any]) -> Path:
    return trim(spell(key_path))


def trim(path: Path) -> Path:
    """A leaf's key: its path without trailing `value` levels.

    NNX Variables and Linen boxes add that level in some places and not in others. Dropping it
    cannot merge two leaves of one tree, since a leaf has no children. The level may also be the
    user's own, so a key only tells leaves apart: `covered` finds subtrees, and `labels` names.
    """
    while path[-1:] == ("value",):
        path = path[:-1]
    return path


def resolve(location: str, leaves: Iterable[Path]) -> Path:
    """The path that a caller wrote as `a/b/c` or as `a.b.c`. Its keys may hold either sign.

    If it leads to none of the leaves, it is taken to have slashes.
    """
    text = location.rstrip("*")  # As `inspect` prints it.
    slashed, dotted = tuple(filter(None, text.split("/"))), with_dots(text).strip(".")
    starts = {path[:n] for path in leaves for n in range(len(path) + 1)}
    found = [start for start in starts if with_dots(".".join(start)) == dotted]
    return found[0] if len(found) == 1 and slashed not in starts else slashed


def show(path: Path) -> str:
    return "/".join(path) or "(root)"


def is_hole(node: Any) -> bool:
    """Whether the node stands for weights that a mask or a filter left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_nnx(node: Any, class_name: str) -> bool:
    """`isinstance` for an NNX class, without importing Flax."""
    return isinstance(node, get_class("flax.nnx", class_name))


def unbox(variable: Any) -> Any:
    """What an NNX Variable holds. Flax has renamed the way to ask."""
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


def split_nnx(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The tree with each NNX object as its `State`, and a function that builds the objects anew.

    As plain pytrees, the objects list a shared Variable twice, and Orbax cannot read back their
    lists.
    """
    structure: Any
    nodes, structure = jax.tree.flatten(tree, lambda node: is_nnx(node, "Pytree"))
    graphs = {
        i: sys.modules["flax.nnx"].split(n) for i, n in enumerate(nodes) if is_nnx(n, "Pytree")
    }
    if not graphs:
        return tree, lambda same: same

    def join(states: Any) -> Any:
        merge, parts = sys.modules["flax.nnx"].merge, structure.flatten_up_to(states)
        built = (merge(graphs[i][0], p) if i in graphs else p for i, p in enumerate(parts))
        return jax.tree.unflatten(structure, built)

    return jax.tree.unflatten(
        structure, (graphs[i][1] if i in graphs else n for i, n in enumerate(nodes))
    ), join


def named(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    return {key_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def list_children(node: Any) -> dict[str, Any]:
    """A node's children by their keys. A leaf has none."""
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {spell(key_path)[0]: child for key_path, child in children if key_path}


def walk(tree: Any, path: Path) -> list[Any]:
    """The nodes on the way from the root to a path, with both ends."""
    nodes = [tree]
    for key in path:
        nodes.append(list_children(nodes[-1])[key])
    return nodes


def labels(tree: Any) -> dict[Path, str]:
    """Each leaf's dotted name, which keeps a `value` unless a Variable or a box added it."""

    def is_wrapper(node: Any) -> bool:
        return is_nnx(node, "Variable") or hasattr(node, "unbox")

    return {key_of(p): ".".join(spell(p)) for p, _ in jax.tree.leaves_with_path(tree, is_wrapper)}


def covered(tree: Any, marks: Any) -> dict[Path, Any]:
    """For each leaf of the tree, the leaf or hole that `marks` has at its place or above it."""
    places = {spell(path): mark for path, mark in jax.tree.leaves_with_path(marks, is_hole)}
    keys = {trim(place): mark for place, mark in places.items()}
    found = {}
    for key_path, _ in jax.tree.leaves_with_path(tree):
        path = spell(key_path)
        if (above := ancestor(path, places)) is not None:
            found[trim(path)] = places[above]
        elif trim(path) in keys:
            found[trim(path)] = keys[trim(path)]
    return found


def left_out(tree: Any, partial: Any) -> set[Path]:
    """The tree's leaves for which `partial` has a hole."""
    return {key for key, mark in covered(tree, partial).items() if is_hole(mark)}


def replace(tree: Any, leaves: Mapping[Path, Any]) -> Any:
    """A copy of the tree with the named leaves exchanged."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(key_of(path), leaf), tree)


def ancestor(path: Path, among: Container[Path]) -> Path | None:
    """The shortest of `among` that the path starts with."""
    return next((path[:n] for n in range(len(path) + 1) if path[:n] in among), None)


def below(leaves: Mapping[Path, Any], prefix: Path) -> dict[Path, Any]:
    """The leaves under a prefix, named from there."""
    n = len(prefix)
    return {path[n:]: leaf for path, leaf in leaves.items() if path[:n] == prefix}


def without(leaves: Mapping[_Key, _Value], dropped: Container[_Key]) -> dict[_Key, _Value]:
    return {key: leaf for key, leaf in leaves.items() if key not in dropped}


def with_dots(name: str) -> str:
    """Messages and Haiku's names have slashes between the levels."""
    return name.replace("/", ".")


def list_starts(name: str) -> Iterator[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return itertools.accumulate(with_dots(name).split("."), "{}.{}".format)


def mismatch(left: Mapping[Path, Any], right: Mapping[Path, Any], sides: tuple[str, str]) -> str:
    """Lists the names and shapes in which two trees differ; empty if they agree."""
    texts = {path: show(path) for path in (*left, *right)}
    if len(set(texts.values())) < len(texts):  # Some key holds a slash.
        texts = {path: str(list(path)) for path in texts}
    return differences(
        {texts[path]: leaf for path, leaf in left.items()},
        {texts[path]: leaf for path, leaf in right.items()},
        sides,
    )
