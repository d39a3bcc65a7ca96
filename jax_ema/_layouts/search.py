"""Finds averages wherever their owner put them: by an EMA class's own keys, or by their name."""

import dataclasses
import re
from collections.abc import Callable

from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts.copies import Copies, Found, Place
from jax_ema._layouts.tree import Tree, join, last, parent
from jax_ema._weights import dtypes, order
from jax_ema._weights.tensors import Tensor

TRAINED = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "net",
    "network",
    "params",
    "module",
    "weights",
    "online",
    "online_model",
)
COUNTERS = ("num_updates", "updates", "n_averaged", "step", "steps", "optimization_step", "count")
_BOOKKEEPING = (*COUNTERS, "decay", "beta", "momentum", "initted")
_EMA_WORD = re.compile(r"(?:(?<![A-Za-z])(?i:ema)s?|Ema|(?<=[a-z])EMA|(?<=[A-Z])ema)(?![a-z])")
_NOT_TRAINED = re.compile(r"(?i)swa(?![a-z])|avg|averag|shadow|teacher|target|best|backup")
_NEGATED = re.compile(r"(?i)(non?|without)[_-]?ema")
_DEPTH = 4


def says_ema(name: str) -> bool:
    return bool(_EMA_WORD.search(name)) and not _NEGATED.search(name)


def is_optimizer(tree: Tree, location: str) -> bool:
    return tree.has(location, "param_groups")


def holders(marker: str, build: Callable[[Tree, str], Copies | None]) -> Callable[[Tree], Found]:
    """A finder for the state dict of an EMA class, which is known by a key of its own."""

    def find(tree: Tree) -> Found:
        built = {at: build(tree, at) for at in tree.holders(marker)}
        return by_name({at: add_trained(at, copies) for at, copies in built.items() if copies})

    return find


def by_name(found: Found) -> Found:
    """Names several averages by the part in which their locations differ."""
    common = order.shared_start(*(at.split(".")[:-1] for at in found))
    return {".".join(at.split(".")[common:]): copies for at, copies in found.items()}


def add_trained(location: str, copies: Copies) -> Copies:
    """Looks outward from the average at a location for its trained weights, if it has none yet."""
    assert copies.ema
    while not copies.online:
        copies = copies.but(online=_trained_beside(location, copies.ema, copies.naming == "model"))
        if not (location := parent(location)):
            break
    return copies


def _trained_beside(at: str, average: Place, has_names: bool) -> Place | None:
    """A sibling with a usual name; else the only child of one, or the only other, that fits."""
    tree, own = average.tree, average.skeletons
    siblings = [s for s in tree.subgroups(parent(at)) if _may_be_trained(s, at, average)]
    word = _EMA_WORD.sub("", last(at)).strip("_-").replace("__", "_")
    usual = [Place(tree, s) for name in (word, *TRAINED) for s in siblings if last(s) == name]
    for sibling in usual:
        if not has_names or own & sibling.skeletons:
            return sibling
    inside = [inner for sibling in usual for inner in tree.subgroups(sibling.location)[:50]]
    # In a flat dict, two layers with a weight and a bias each would mirror one another.
    apart = [s for s in siblings[:50] if s in tree.containers or len(own) > 2]
    others = [s for s in apart if not _NOT_TRAINED.search(s)]
    for locations in (inside, others) if has_names else ():
        fitting = [s for s in locations if own <= Place(tree, s).skeletons]
        if len(fitting) == 1:
            return Place(tree, fitting[0])
    return None


def _may_be_trained(sibling: str, at: str, average: Place) -> bool:
    if sibling in (at, average.location) or is_optimizer(average.tree, sibling):
        return False
    return not says_ema(last(sibling)) if at else last(sibling) in TRAINED


def average_at(tree: Tree, location: str) -> Copies:
    """An average of no known class: a state dict or a list, perhaps beside some counters."""
    counts = (tree.count(location, name) for name in COUNTERS)
    copies = Copies(
        count=next((count for count in counts if count is not None), None),
        settings=tree.settings(location, "decay", "beta", "momentum"),
    )
    own = tuple(name for name in _BOOKKEEPING if tree.value(location, name) is not None)
    children = [join(location, child) for child in tree.groups[location] if child not in own]
    if len(children) == 1 and children[0] in tree.containers:
        inner = average_at(tree, children[0])
        count = copies.count if inner.count is None else inner.count
        return inner.but(count=count, settings=copies.settings | inner.settings)
    if location in tree.containers and all(
        last(c).isdigit() and c in tree.entries for c in children
    ):
        copies = copies.but(naming="position")
    return copies.but(ema=Place(tree, location, own))


def by_word(tree: Tree) -> Found:
    """Averages under any name with the word "ema" in it."""
    found = {}
    for at in _candidates(tree):
        copies = add_trained(at, average_at(tree, at))
        # In a flat dict, `ema.weight` may be a layer's. It is an average if a model mirrors it.
        alone = list(tree.groups[""]) == [at]
        if at in tree.containers or alone or _mirrors(copies):
            found[at] = keep_real_parameters(copies)
        if at in tree.containers and not copies.online:
            _refuse_stranger(tree, at, copies)
    return by_name(found)


def _candidates(tree: Tree) -> list[str]:
    found, level = [], [""]
    for _ in range(_DEPTH):
        children = [c for at in level for c in tree.subgroups(at) if not is_optimizer(tree, c)]
        for at in filter(lambda child: says_ema(last(child)), children):
            parts = [join(at, child) for child in tree.groups[at]]
            several = len(parts) > 1 and all(part in tree.containers for part in parts)
            found += parts if several else [at]
        level = [at for at in children if at in tree.containers and not says_ema(last(at))]
    return found


def _mirrors(copies: Copies) -> bool:
    if not (copies.ema and copies.online):
        return False
    ours, theirs = copies.ema.skeletons, copies.online.skeletons
    return 2 * len(ours & theirs) > len(ours) and 2 * len(ours) >= len(theirs)


def keep_real_parameters(copies: Copies) -> Copies:
    """A model may have its own scalar called `beta` or `step`. That is not the EMA's."""
    if not (copies.ema and copies.online):
        return copies
    real = {name for name in copies.ema.less if name in copies.online.entries}
    less = tuple(name for name in copies.ema.less if name not in real)
    return copies.but(
        ema=dataclasses.replace(copies.ema, less=less) if real else copies.ema,
        count=None if real & set(COUNTERS) else copies.count,
        settings={name: value for name, value in copies.settings.items() if name not in real},
    )


def _refuse_stranger(tree: Tree, location: str, copies: Copies) -> None:
    models = [s for s in tree.subgroups(parent(location)) if last(s) in TRAINED and s != location]
    if models and copies.naming == "model":
        raise undecided(tree, f"{tree.show(location)} shares no name with {tree.show(models[0])}")


def only_weights(tree: Tree) -> Found:
    """A file with no average: a bare state dict, or one beside an optimizer and some counters."""
    at = ""
    while True:
        children = [join(at, child) for child in tree.groups.get(at, ())]
        nested = [c for c in children if c in tree.containers and not is_optimizer(tree, c)]
        named = [child for child in nested if last(child) in TRAINED]
        if len(named) == 1 or (len(nested) == 1 and not any(_is_weight(tree, c) for c in children)):
            at = (named or nested)[0]
        elif not children or is_optimizer(tree, at):
            raise CheckpointError(
                f"{tree.path} holds no model weights. Pass the file with the model's state dict."
            )
        elif nested and (len(nested) > 1 or len(children) < 4) and "_extra_state" not in nested[0]:
            raise undecided(tree, "it holds several sets of tensors, and none is called an average")
        else:
            break
    inside = tuple(last(c) for c in children if is_optimizer(tree, c))
    return {"": Copies(weights=Place(tree, at, inside))}


def _is_weight(tree: Tree, location: str) -> bool:
    """Beside a state dict, a scalar is a counter and an integer tensor is a generator's state."""
    entry = tree.entries.get(location)
    if isinstance(entry, Tensor):
        return bool(entry.shape) and dtypes.is_inexact(entry.dtype)
    return location not in tree.containers


def undecided(tree: Tree, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot tell which weights in {tree.path} are which: {cause}. Name their locations with "
        'layout={"ema": ..., "online": ...} (--ema-at, --online-at), or take one with at= (--at).'
        + listing("tensors are at", map(tree.show, tree.choices()))
    )
