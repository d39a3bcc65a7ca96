"""Where the optimizers' states are in a run, and how their stored leaves move to a new chain."""

import collections
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any

import jax

from jax_ema._base import chains
from jax_ema._base.state_fields import AVERAGES, TREES
from jax_ema._core import state as states
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._restoring.sources import Sources

Trie = dict[str, "Trie"]
Links = Mapping[Path, Mapping[Path, Any]]  # The leaves of each link, named from there.
# A named tuple with one of these fields is the caller's own training state.
_RUN_FIELDS = frozenset({"params", "model", "variables", *chains.OPTIMIZER_KEYS})


def find_optimizers(like: Any, leaves: Iterable[Path]) -> set[Path]:
    """The outermost states of gradient transformations, and those of averagers."""
    nodes = jax.tree.leaves_with_path(like, _is_optimizer)
    found = {paths.spell(path) for path, node in nodes if _is_optimizer(node)}
    for path in leaves:
        depth = next((n for n, key in enumerate(path, 1) if key in chains.OPTIMIZER_KEYS), None)
        if depth:
            found.add(path[:depth])
    found |= states.find(like).keys()
    return {at for at in found if paths.ancestor(at, found) == at}


def _is_optimizer(node: Any) -> bool:
    """A chain may have states from other libraries, if it has one that is Optax's or ours."""
    if type(node) in (tuple, collections.OrderedDict):
        members = list(node.values() if isinstance(node, dict) else node)
        return any(map(_is_optimizer, members)) and all(map(_may_be_state, members))
    return chains.has_state_class(node)


def _may_be_state(node: Any) -> bool:
    if _is_optimizer(node):
        return True
    if type(node) is tuple:
        return all(map(_may_be_state, node))
    is_named = isinstance(node, tuple) and type(node).__name__.endswith("State")
    return is_named and _RUN_FIELDS.isdisjoint(getattr(node, "_fields", ()))


def _find_links(leaves: Collection[Path]) -> list[Path]:
    """The states of `ema` and `averager` that have these leaves, in their chains' order."""
    found = {path[: path.index(AVERAGES)] for path in leaves if AVERAGES in path}
    found |= {path[:-2] for path in leaves if path[-2:-1] == ("filled_residual",)}  # All masked.
    return sorted(found, key=lambda at: [(len(key), key) for key in at])


def _make_trie(leaves: Iterable[Path]) -> Trie:
    root: Trie = {}
    for path in leaves:
        node = root
        for key in path:
            node = node.setdefault(key, {})
    return root


def move(
    sources: Sources, wanted: Collection[Path], optimizers: Collection[Path], stops: Container[Path]
) -> Sources:
    """The stored leaves, where `like` has them, if its chains have gained or lost links.

    `stops` are the trees in `like` that are shaped like the weights. In those, a number is a
    layer's, and no position in a chain.
    """
    olds, news = _group(sources, optimizers), _group(wanted, optimizers)
    moved = {path: sources[path] for path in olds[None, False]}
    for at in optimizers:
        moved |= _move_states(
            {path: sources[path] for path in olds[at, False]}, news[at, False], at, stops
        )
        moved |= _move_links({path: sources[path] for path in olds[at, True]}, news[at, True])
    return moved


def list_moments(leaves: Collection[Path], optimizers: Collection[Path]) -> set[Path]:
    """The optimizers' own leaves: all of theirs but those of our links."""
    groups = _group(leaves, optimizers)
    return {path for at in optimizers for path in groups[at, False]}


def _group(
    leaves: Collection[Path], optimizers: Container[Path]
) -> dict[tuple[Path | None, bool], list[Path]]:
    """The leaves by their optimizer, if any, and by whether they are a link's."""
    links, groups = set(_find_links(leaves)), collections.defaultdict(list)
    for path in leaves:
        at = paths.ancestor(path, optimizers)
        groups[at, at is not None and paths.ancestor(path, links) is not None].append(path)
    return groups


def _move_states(
    sources: Sources, wanted: Collection[Path], at: Path, stops: Container[Path]
) -> Sources:
    """Each stored leaf moves with the innermost state around it that has a place in `like`."""
    n = len(at)
    old, new = _make_trie(path[n:] for path in sources), _make_trie(path[n:] for path in wanted)
    moves = dict(_pair_states(at, old, at, new, stops))
    moved = {}
    for path, stored in sources.items():
        depth = next(depth for depth in range(len(path), -1, -1) if path[:depth] in moves)
        moved[*moves[path[:depth]], *path[depth:]] = stored
    return moved


def _pair_states(
    old_at: Path, old: Trie, new_at: Path, new: Trie, stops: Container[Path]
) -> Iterator[tuple[Path, Path]]:
    """Stored paths, each with its path in `like`. States that have leaves keep their order."""
    yield old_at, new_at
    olds, news = _list_members(old_at, old), _list_members(new_at, new)
    if new_at in stops or len(olds) != len(news):
        return
    for (old_member, old_fields), (new_member, new_fields) in zip(olds, news, strict=True):
        shared = old_fields.keys() & new_fields.keys()
        if shared or old_fields == new_fields:
            yield old_member, new_member
        for key in shared:
            yield from _pair_states(
                (*old_member, key), old_fields[key], (*new_member, key), new_fields[key], stops
            )


def _list_members(at: Path, node: Trie) -> list[tuple[Path, Trie]]:
    """The states in a chain that have leaves, in order, however the chains are nested."""
    if not node or not all(key.isdecimal() for key in node):
        return [(at, node)]
    keys = sorted(node, key=lambda key: (len(key), key))
    return [member for key in keys for member in _list_members((*at, key), node[key])]


def _move_links(sources: Sources, wanted: Collection[Path]) -> Sources:
    """The stored leaves of one optimizer's links, where `like`'s links have them."""
    olds = {at: paths.below(sources, at) for at in _find_links(sources)}
    news = {at: paths.below(dict.fromkeys(wanted), at) for at in _find_links(wanted)}
    moved, used = Sources(), set[Path]()
    for at, donors in _pair_links(olds, news).items():
        used.update(donors)
        for old in reversed(donors):
            moved |= {(*at, *path): olds[old][path] for path in news[at].keys() & olds[old].keys()}
    return moved | paths.without(_list_left_over(olds, news, used, set(moved.values())), moved)


def _list_left_over(olds: Links, news: Links, used: set[Path], taken: set[Path]) -> Sources:
    """The stored leaves that no link took. They stay, and are reported as ones that `like` lacks.

    Where links were joined, the counters of all but the chief one are not missed.
    """
    scalars = {path for leaves in news.values() for path in leaves if path[0] not in TREES}
    left = Sources()
    for old, leaves in olds.items():
        own = paths.without(leaves, scalars) if old in used else leaves
        left |= {(*old, *path): stored for path, stored in own.items() if stored not in taken}
    return left


def _pair_links(olds: Links, news: Links) -> dict[Path, list[Path]]:
    """For each link of `like`, the stored ones that it takes from, the chief one first.

    They are paired by the weights that they average, so a `partition` may split or join them. Where
    two have the same names, as two networks may, only their order can say.
    """
    pairs = _pair_by_order(olds, news)
    theirs, ours = _list_averaged(olds), _list_averaged(news)
    if not _are_disjoint(theirs.values()) or not _are_disjoint(ours.values()):
        return pairs
    for at, own in ours.items():
        if shared := {old: len(own & other) for old, other in theirs.items() if own & other}:
            pairs[at] = sorted(shared, key=shared.__getitem__, reverse=True)
    return pairs


def _pair_by_order(olds: Links, news: Links) -> dict[Path, list[Path]]:
    if len(olds) == len(news):
        return {at: [old] for at, old in zip(news, olds, strict=True)}
    return {at: [at] for at in news if at in olds}


def _list_averaged(links: Links) -> dict[Path, set[Path]]:
    return {at: {path for path in own if path[0] == AVERAGES} for at, own in links.items()}


def _are_disjoint(sets: Collection[set[Path]]) -> bool:
    return sum(map(len, sets)) == len(set().union(*sets))
