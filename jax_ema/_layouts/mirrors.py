"""Finds where else in a file the tensors of a place recur, with the same names and shapes."""

from jax_ema._layouts import optimizers
from jax_ema._layouts.copies import Place
from jax_ema._layouts.tree import Tree, is_within, join, last, parent
from jax_ema._weights import dtypes, wrappers
from jax_ema._weights.tensors import Tensors

_MOST = 64  # A place that recurs more often than this is a layer.
_WRAPPERS = wrappers.CERTAIN + wrappers.DOUBTFUL


def bare(place: Place) -> Tensors:
    """The tensors, less anything in their names that might be a wrapper."""
    return {wrappers.skeleton(name): tensor for name, tensor in place.tensors.items()}


def find(place: Place) -> list[Place]:
    """The places outside the optimizers that have most of this one's tensors."""
    tree = place.tree
    own = {name: t.shape for name, t in bare(place).items() if dtypes.is_inexact(t.dtype)}
    names = list(own)
    roots: dict[str, None] = {}
    for probe in {names[i * (len(names) - 1) // 2]: None for i in range(3) if names}:
        for name in tree.by_leaf.get(last(probe), ()):
            if f".{wrappers.skeleton(name)}".endswith(f".{probe}"):
                roots[_root(tree, name, probe.count(".") + 1)] = None
    states, found = optimizers.locations(tree), []
    for root in roots if len(roots) <= _MOST else ():
        is_own = is_within(root, place.location) and not any(
            is_within(root, join(place.location, name)) for name in place.less
        )
        if not is_own and not any(is_within(root, state) for state in states):
            mirror = _without_strangers(root, place, states)
            theirs = bare(mirror) if mirror else {}
            same = sum(name in theirs and theirs[name].shape == own[name] for name in own)
            found += [mirror] if mirror and 2 * same > len(own) else []
    return found


def _root(tree: Tree, name: str, segments: int) -> str:
    while segments:
        segments -= last(name) not in _WRAPPERS or name in tree.entries
        name = parent(name)
    while last(name) in _WRAPPERS and name not in tree.containers:
        name = parent(name)
    return name


def _without_strangers(root: str, place: Place, states: list[str]) -> Place | None:
    """A root that also holds the place or an optimizer is more than a model."""
    tree = place.tree
    inside = [at for at in (place.location, *states) if is_within(at, root)]
    if not inside:
        return Place(tree, root)
    if inside == [place.location] and place.location not in tree.containers:
        return Place(tree, root, (place.location[len(root) :].lstrip("."),))
    tops = {name.partition(".")[0] for name in place.tensors}
    if len(tops) == 1:
        return None  # That child is the model, and a search one level down finds it.
    return Place(tree, root, keep=tuple(k for k in tree.under(root) if k.split(".")[0] in tops))


def covers(place: Place, mirror: Place) -> bool:
    """Whether the place has at least half as many tensors as its mirror."""
    return 2 * len(place.tensors) >= len(mirror.tensors)
