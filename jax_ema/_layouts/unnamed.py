"""A file in which no name says which weights are an average."""

import collections
import itertools
from collections.abc import Iterator

from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts import evidence, mirrors, optimizers, search, values, words
from jax_ema._layouts.copies import Copies, Found, Place
from jax_ema._layouts.tree import Tree, is_within, join, last, parent
from jax_ema._layouts.words import TRAINED
from jax_ema._weights import dtypes
from jax_ema._weights.tensors import Tensor

_JAX_KEYS = ("params", "model")
_DEPTH = 5
_BY_VALUES = (
    "{average} is taken for the average because it trails {trained} along the optimizer's last "
    "step. An earlier snapshot would do the same."
)


def by_values(tree: Tree) -> Found:
    """Among near copies, the one that is ahead of the others was trained."""
    found = {}
    for group in _near_copies(tree) if optimizers.locations(tree) else ():
        for trained in group:
            others = [other for other in group if other is not trained]
            ours = mirrors.bare(trained)
            if all(evidence.lead(tree, ours, mirrors.bare(other)) > 0 for other in others):
                reason = "It trails a near copy along the optimizer's last step."
                for other in others:
                    doubt = _BY_VALUES.format(average=other, trained=trained)
                    copies = Copies(other, trained, reason=reason, tentative=True, doubts=(doubt,))
                    found[other.location] = copies
                break
    return search.by_name(found)


def _near_copies(tree: Tree) -> list[list[Place]]:
    """Groups of large parts that mirror one another, less those named as something else."""
    if "near copies" in tree.memory:
        return list(tree.memory["near copies"])
    groups: list[list[Place]] = []
    seen: list[str] = []
    for place in _large_parts(tree):
        if any(is_within(place.location, at) or is_within(at, place.location) for at in seen):
            continue
        group = [place]
        for mirror in mirrors.find(place):
            is_model = mirrors.covers(place, mirror) and not words.is_other(mirror.location)
            is_model = is_model and not mirror.less and not _are_layers(place, mirror)
            if is_model and values.are_near(mirrors.bare(place), mirrors.bare(mirror)):
                seen += [place.location, mirror.location]
                is_new = not any(
                    values.are_same(mirrors.bare(mirror), mirrors.bare(p)) for p in group
                )
                group += [mirror] * is_new
        groups += [group[:4]] if group[1:] else []
    tree.memory["near copies"] = groups
    return groups


def _are_layers(a: Place, b: Place) -> bool:
    """Numbered blocks often start as copies of one."""
    is_nested = a.location in a.tree.containers and not a.tree.is_jax
    return not is_nested and a.location.strip("0123456789") == b.location.strip("0123456789")


def _large_parts(tree: Tree) -> Iterator[Place]:
    """Outermost first."""
    states, sizes = optimizers.locations(tree), collections.Counter[str]()
    apart = tuple(state + "." for state in states)
    for name, value in tree.entries.items():
        if isinstance(value, Tensor) and not name.startswith(apart):
            for at in itertools.accumulate(name.split(".", _DEPTH)[:-1], join, initial=""):
                sizes[at] += value.size
    for at in sorted(sizes, key=lambda at: at.count(".")):
        is_apart = not words.is_other(at) and not any(is_within(state, at) for state in states)
        if at and is_apart and 12 * sizes[at] > sizes[""] and not last(at).isdecimal():
            yield Place(tree, at)


def only_weights(tree: Tree) -> Found:
    """The weights that the names point to, and any near copies that nothing tells apart."""
    try:
        usual = usual_weights(tree)
    except CheckpointError as error:
        # A folder has its parts to show, and near copies their doubt.
        groups = _near_copies(tree) or [[p for p in _members(tree) if is_model(p)]]
        if len(groups[0]) < 2:
            raise
        first, *rivals = groups[0]
        return {"": Copies(weights=first, rivals=tuple(rivals), refusal=str(error))}
    is_all = len(usual.tensors) == sum(map(len, tree.by_leaf.values())) and not tree.is_jax
    groups = [] if is_all else _near_copies(tree)
    own = [group for group in groups if any(p.location == usual.location for p in group)]
    rivals = [place for group in own for place in group if place.location != usual.location]
    copies = Copies(weights=usual, rivals=tuple(rivals))
    title = last(tree.base) or tree.path.name
    if words.says_ema(title) and not rivals and not optimizers.locations(tree):
        doubt = f"only the name {title} says that these weights are an average."
        reason = f"Its name, {title}, has the word ema in it."
        return {"": Copies(usual, usual=usual, tentative=True, doubts=(doubt,), reason=reason)}
    return {"": copies}


def _members(tree: Tree) -> list[Place]:
    return [Place(tree, key) for key in tree.members if key not in optimizers.locations(tree)]


def is_model(place: Place) -> bool:
    """Beside a state dict, a scalar is a counter and an integer tensor is a generator's state."""
    return any(map(_is_weight, place.entries.values()))


def _is_weight(entry: object) -> bool:
    return isinstance(entry, Tensor) and bool(entry.shape) and dtypes.is_inexact(entry.dtype)


def usual_weights(tree: Tree) -> Place:
    """A bare set of weights, or the one with a usual name beside an optimizer and some counters."""
    if tree.is_jax:
        return _jax_weights(tree)
    at, states = "", optimizers.locations(tree)
    while True:
        children = [join(at, child) for child in tree.groups.get(at, ())]
        nested = [c for c in children if c in tree.containers and c not in states]
        if len(nested) > 1:
            nested = [
                c
                for c in nested
                if search.count_values(Place(tree, c)) and is_model(Place(tree, c))
            ] or nested
        named = [child for child in nested if last(child) in TRAINED]
        named = [child for child in named if child == tree.contents.main] or named
        loose = (
            c not in tree.containers and (c in tree.groups or _is_weight(tree.entries[c]))
            for c in children
        )
        if len(named) == 1 or (len(nested) == 1 and not any(loose)):
            at = (named or nested)[0]
        elif not children or at in states or all(child in states for child in children):
            raise CheckpointError(
                f"{tree.path} holds no model weights. Pass the file with the model's state dict."
            )
        elif nested and (len(nested) > 1 or len(children) < 4) and "_extra_state" not in nested[0]:
            cause = "it holds several sets of tensors, and none is called an average"
            raise search.undecided(tree, cause)
        else:
            inside = (state[len(at) :].lstrip(".") for state in states if is_within(state, at))
            return Place(tree, at, tuple(inside))


def _jax_weights(tree: Tree) -> Place:
    states = optimizers.locations(tree)
    if not states and "" in tree.groups:
        return Place(tree, tree.contents.main or "") if not tree.base else Place(tree, "")
    outside = [at for at in tree.groups if not any(is_within(at, state) for state in states)]
    outside = [at for at in outside if not any(is_within(state, at) for state in states)]
    usual = [at for at in outside if last(at) in _JAX_KEYS and at.count(".") < 3]
    usual = [at for at in usual if parent(at) not in usual and not words.is_other(at)]
    if len(usual) != 1:  # What the optimizer's moments mirror is what it trains.
        moments = [at for at in tree.groups if last(at) in ("mu", "trace") and at not in outside]
        trained = [m.location for at in moments[:4] for m in mirrors.find(Place(tree, at))]
        trained += [at for at in outside if tree.has(parent(at), "state.param_states", last(at))]
        usual = [at for at in dict.fromkeys(trained) if at in outside and not words.is_other(at)]
    if len(usual) != 1:
        raise CheckpointError(
            f"{tree.path} holds no average. Pass the location of its weights with at= (--at)."
            + listing("tensors are at", map(tree.show, tree.choices()))
        )
    return Place(tree, usual[0])
