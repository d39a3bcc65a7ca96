"""Which leaves of a run are weights, what their model calls them, and which leaves follow each.

A moment or an average is a tree inside an optimizer's state that has the names of one outside.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from jax_ema._base import network_keys
from jax_ema._base.state_fields import AVERAGES
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling.selecting import Spelling

Leaves = Mapping[Path, Any]
_DEPTHS = (0, 1)  # An optimizer may keep several leaves for a weight, a level down, as SM3 does.


@dataclasses.dataclass(frozen=True)
class Owners:
    """The weights of a run.

    Attributes:
        spellings: How each leaf can be named. Only weights have a model's own names.
        weights: For each leaf of a moment or an average, its weight. There are several if the
            names and shapes fit several networks alike.
        trees: For each such leaf, the path of its moment or average.
    """

    spellings: dict[Path, Spelling]
    weights: dict[Path, tuple[Path, ...]]
    trees: dict[Path, Path]

    def __or__(self, other: "Owners") -> "Owners":
        return Owners(
            self.spellings | other.spellings, self.weights | other.weights, self.trees | other.trees
        )


def find(leaves: Leaves, optimizers: Collection[Path], like: Any) -> Owners:
    """The leaves are those of `like`, or of a checkpoint whose paths have been matched to it."""
    outer = {path: x for path, x in leaves.items() if paths.ancestor(path, optimizers) is None}
    holders = _list_above(optimizers)
    search = _NetworkSearch(outer, holders)
    # An average whose weights are not in the run stands in for them.
    orphans = {at: own for at, own in _list_averages(leaves).items() if not search.rank(at, own)}
    outer |= {(*at, *name): leaf for at, own in orphans.items() for name, leaf in own.items()}

    inner = paths.without(leaves, outer)
    followers, roots = _find_followers(inner, optimizers, _NetworkSearch(outer, holders))
    roots |= _list_nnx_models(like).difference(holders, optimizers)
    holders |= _list_above(roots - orphans.keys())
    labels = {path: ".".join(path) for path in leaves} | paths.labels(like)
    spellings = {path: Spelling((), (), labels[path]) for path in inner}
    roots.update(orphans)
    spellings |= {path: _spell(path, labels[path], roots, holders) for path in outer}
    return dataclasses.replace(followers, spellings=spellings)


def _list_above(leaves: Collection[Path]) -> set[Path]:
    return {path[:n] for path in leaves for n in range(len(path))}


def _find_followers(
    inner: Leaves, optimizers: Collection[Path], search: "_NetworkSearch"
) -> tuple[Owners, set[Path]]:
    """The leaves of moments and averages, and the paths of the networks that they follow."""
    found, roots = Owners({}, {}, {}), set[Path]()
    for depth in _DEPTHS:
        trees = (one for at in optimizers for one in search.walk(at, paths.below(inner, at), depth))
        for tree, own, networks in trees:
            roots.update(networks)
            for name in own:
                weight = name[: len(name) - depth]
                found.weights[*tree, *name] = tuple((*root, *weight) for root in networks)
                found.trees[*tree, *name] = tree
        inner = {
            path: leaf for path, leaf in inner.items() if path not in found.trees and _shape(leaf)
        }
    return found, roots


def _list_nnx_models(like: Any) -> set[Path]:
    nodes = jax.tree.leaves_with_path(like, lambda node: paths.is_nnx(node, "State"))
    return {paths.spell(path) for path, node in nodes if paths.is_nnx(node, "State")}


def _list_averages(leaves: Leaves) -> dict[Path, dict[Path, Any]]:
    found: dict[Path, dict[Path, Any]] = collections.defaultdict(dict)
    for path, leaf in leaves.items():
        if AVERAGES in path:
            depth = path.index(AVERAGES) + 2
            found[path[:depth]][path[depth:]] = leaf
    return found


def _spell(path: Path, full: str, roots: Collection[Path], holders: Collection[Path]) -> Spelling:
    """What no optimizer follows, such as batch statistics, begins beside a tree that one does."""
    root = paths.ancestor(path, roots)
    if root is None:
        root = next((path[:n] for n in range(len(path)) if path[:n] not in holders), path)
    spelling = Spelling.of(root, full)
    if not holders and path[:1] == ("model",):  # It may be the run's key, or the model's own.
        return spelling._replace(names=(*Spelling.of(path[:1], full).names, *spelling.names))
    return spelling


class _NetworkSearch:
    """Finds the networks that have a tree's names. `holders` are the paths above an optimizer."""

    def __init__(self, outer: Leaves, holders: Collection[Path]) -> None:
        self._outer, self._holders = outer, holders
        self._by_last_key = collections.defaultdict(list)
        for path in outer:
            self._by_last_key[path[-1:]].append(path)

    def walk(
        self, at: Path, leaves: Leaves, depth: int
    ) -> Iterator[tuple[Path, Leaves, list[Path]]]:
        """The outermost trees that follow some network, each with its leaves and the networks.

        `depth` is how many levels a leaf lies below its weight's name.
        """
        names = {path[: len(path) - depth]: leaf for path, leaf in leaves.items()}
        is_tree = not depth or () not in names
        if is_tree and (found := self.rank(at, names)):
            yield at, leaves, found
            return
        children: dict[str, dict[Path, Any]] = collections.defaultdict(dict)
        for path, leaf in leaves.items():
            if path:
                children[path[0]][path[1:]] = leaf
        for key, own in children.items():
            yield from self.walk((*at, key), own, depth)

    def rank(self, at: Path, leaves: Leaves) -> list[Path]:
        """The networks that a tree most likely follows."""
        found = {".".join(root): root for root in self._list_fitting(leaves)}
        chosen = [found[location] for location in network_keys.choose(".".join(at), found)]
        # A plan reads no values, so the outermost stands, and `model` beside another key.
        return sorted(network_keys.keep_best(chosen, lambda root: (-len(root), "model" in root)))

    def _list_fitting(self, leaves: Leaves) -> list[Path]:
        """The networks with a tree's names and shapes, or else those with its names."""

        def has_names(root: Path) -> bool:
            return all((*root, *name) in self._outer for name in leaves)

        def has_shapes(root: Path) -> bool:
            return all(_shape(self._outer[*root, *name]) == _shape(x) for name, x in leaves.items())

        named = list(filter(has_names, self._list_roots(leaves)))
        return list(filter(has_shapes, named)) or named

    def _list_roots(self, leaves: Leaves) -> set[Path]:
        name = max(leaves, key=len, default=None)
        if name is None:
            return set()
        if not name:  # The weights are one bare array.
            shape = _shape(leaves[name])
            beside = (path for path in self._outer if path[:-1] in self._holders)
            return {path for path in beside if shape and _shape(self._outer[path]) == shape}
        ends = self._by_last_key[name[-1:]]
        roots = {path[: -len(name)] for path in ends if path[-len(name) :] == name}
        # A counter in the optimizer does not follow one of the same name in the run.
        return roots if any(map(_shape, leaves.values())) else roots.difference(self._holders)


def _shape(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))
