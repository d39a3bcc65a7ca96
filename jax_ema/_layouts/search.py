"""Finds averages wherever their owner put them: by an EMA class's own keys, or by their name."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts import matching, mirrors, optimizers, values, words
from jax_ema._layouts.copies import Copies, Found, Place
from jax_ema._layouts.matching import add_trained
from jax_ema._layouts.tree import Tree, is_within, join, last, parent
from jax_ema._layouts.words import COUNTERS, TRAINED
from jax_ema._weights import order

_SETTINGS = ("decay", "beta", "momentum", "ema_decay", "decay_rate", "ema_rate")
_BOOKKEEPING = (*COUNTERS, *_SETTINGS, "initted")
_MOMENT = re.compile(r"exp_avg|square|grad|sq")
_MOST_USES = 32  # A key that a file uses more often than this is a layer's.
_UNBIASED = (
    "it is the state of optax.ema, which starts at zero and is stored before debiasing. Divide it "
    "by 1 - decay ** count if the run was short."
)
_FOLLOWER = "is named as a network that follows another, so it may be a plain, older copy."


def holders(marker: str, build: Callable[[Tree, str], Copies | None]) -> Callable[[Tree], Found]:
    """A finder for the state dict of an EMA class, which is known by a key of its own."""

    def complete(at: str, copies: Copies) -> Copies:
        copies = add_trained(at, copies)
        if copies.online or not at:
            return copies
        pair_up = matching.by_mirror if copies.naming == "model" else matching.by_other_names
        paired = pair_up(at, copies)
        return paired if paired and not paired.scope else copies

    def find(tree: Tree) -> Found:
        built = {at: build(tree, at) for at in tree.holders(marker)}
        return by_name({at: complete(at, copies) for at, copies in built.items() if copies})

    return find


def by_name(found: Found) -> Found:
    """Names several averages by the part in which their locations differ."""
    common = order.shared_start(*(at.split(".")[:-1] for at in found))
    return {".".join(at.split(".")[common:]): copies for at, copies in found.items()}


def levels(tree: Tree, location: str) -> Iterator[Copies]:
    """The average at a location, and then inside each only child, with the counters on the way."""
    count, settings = None, dict[str, Any]()
    while True:
        homes = (location, join(location, "_extra_state"))
        # A Python float under such a name is a sum of decays, and no number of updates.
        keys = (join(home, name) for home in homes for name in COUNTERS)
        counts = (tree.count(key) for key in keys if type(tree.entries.get(key)) is not float)
        count = next((found for found in counts if found is not None), count)
        settings = settings | {
            k: v for at in homes for k, v in tree.settings(at, *_SETTINGS).items()
        }
        own = tuple(name for name in _BOOKKEEPING if tree.value(location, name) is not None)
        children = [c for c in tree.children(location) if c[len(location) :].lstrip(".") not in own]
        own += ("_extra_state",) * (tree.has(homes[1]) and homes[1] not in tree.groups)
        is_list = location in tree.containers and all(
            last(child).isdigit() and child in tree.entries for child in children
        )
        naming: Any = "position" if is_list else "model"
        yield Copies(Place(tree, location, own), naming=naming, count=count, settings=settings)
        marked = [child for child in children if words.meaning(last(child)) in ("ema", "averaged")]
        inner = marked if all(child in tree.groups for child in children) and marked else children
        if len(inner) != 1 or inner[0] not in tree.groups:
            return
        location = inner[0]


def average_at(tree: Tree, location: str) -> Copies:
    """An average of no known class: a state dict or a list, perhaps beside some counters.

    A JAX tree has a container at every level, so only a counter or a name shows a holder there.
    """
    found, *inner = levels(tree, location)
    for copies in inner:
        assert copies.ema and found.ema
        at = copies.ema.location
        if at not in tree.containers or (
            tree.is_jax and not found.ema.less and not words.meaning(last(at))
        ):
            break
        found = copies
    return found


def pair_up(tree: Tree, location: str) -> Copies:
    """The average at a location, with its trained weights if they can be found."""
    usual = add_trained(location, average_at(tree, location))
    is_flat = location not in tree.containers
    if usual.online and (not is_flat or _mirrors(usual)):
        return keep_real_parameters(usual)
    inside = list(levels(tree, location))
    named = (matching.by_mirror(location, copies) for copies in inside)
    renamed = (matching.by_other_names(location, copies) for copies in reversed(inside))
    found = next(filter(None, named), None) or next(filter(None, renamed), None)
    return keep_real_parameters(found or usual.but(online=None))


def by_word(tree: Tree) -> Found:
    """Averages under any name with the word "ema" in it."""
    if "by word" not in tree.memory:
        found = {at: c for at in _named(tree, "ema") for at, c in _averages_at(tree, at)}
        tree.memory["by word"] = by_name(found or _among_the_weights(tree))
    return dict(tree.memory["by word"])


def _named(tree: Tree, meaning: words.Meaning) -> list[str]:
    """The outermost locations outside the optimizers whose last key has this meaning."""
    uses = collections.Counter(map(last, tree.groups))
    keys = {key for key, n in uses.items() if n <= _MOST_USES and words.meaning(key) == meaning}
    found = [at for at in tree.groups if last(at) in keys] if keys else []
    apart = optimizers.locations(tree)
    return [at for at in found if not any(is_within(parent(at), o) for o in (*found, *apart))]


def _averages_at(tree: Tree, at: str) -> Iterator[tuple[str, Copies]]:
    parts = tree.children(at)
    parts = [part for part in parts if part in tree.groups or not tree.is_jax]
    several = len(parts) > 1 and all(part in tree.containers for part in parts)
    marked = [part for part in parts if words.meaning(last(part)) in ("ema", "averaged")]
    if several and len(marked) != 1 and not (tree.is_jax and pair_up(tree, at).online):
        kept = marked or [part for part in parts if not words.is_other(last(part))] or parts
        found = {part: pair_up(tree, part) for part in kept[:_MOST_USES]}
        if not tree.is_jax or all(copies.online for copies in found.values()):
            yield from found.items()
            return
    copies = pair_up(tree, at)
    assert copies.ema
    reason = f"Its key, {last(at)}, has the word ema in it."
    if copies.online and tree.is_jax and tree.groups[at].keys() == {"count", "ema"}:
        yield from _optax_average(at, copies)
    elif copies.online or _stands_alone(at, copies):
        yield at, copies.but(reason=reason)


def _stands_alone(at: str, copies: Copies) -> bool:
    """With no trained weights, it may be a layer called `ema`, or the statistics of one."""
    assert copies.ema
    tree = copies.ema.tree
    if at in tree.containers and not tree.is_jax:
        models = [s for s in tree.subgroups(parent(at)) if last(s) in TRAINED and s != at]
        if models and copies.naming == "model":
            raise undecided(tree, f"{tree.show(at)} shares no name with {tree.show(models[0])}")
        return True
    if not tree.is_jax or tree.groups[at].keys() == {"count", "ema"}:
        return list(tree.groups[""]) == [at] and not tree.is_jax
    return 2 * count_values(copies.ema) > count_values(Place(tree, "")) or (
        not parent(at) and len(copies.ema.tensors) > 2 and not tree.groups[""].keys() & set(TRAINED)
    )


def count_values(place: Place) -> int:
    """Of those that lie outside the optimizers."""
    states = optimizers.locations(place.tree)
    inside = tuple(
        state[len(place.location) :].lstrip(".") + "."
        for state in states
        if is_within(state, place.location)
    )
    return sum(t.size for name, t in place.tensors.items() if not name.startswith(inside))


def _optax_average(at: str, copies: Copies) -> Iterator[tuple[str, Copies]]:
    """`optax.ema` mostly averages updates, and those are nothing like the weights."""
    assert copies.ema and copies.online
    if values.are_alike(mirrors.bare(copies.ema), mirrors.bare(copies.online)):
        reason = "It is the state of optax.ema, and its values follow the trained weights."
        yield at, copies.but(reason=reason, tentative=True, doubts=(_UNBIASED,))


def _among_the_weights(tree: Tree) -> Found:
    """One tensor for each parameter in the model's own dict, as `ema_fc_weight` or `weight_ema`."""
    homes = collections.defaultdict(list)
    for leaf in (
        leaf for leaf in tree.by_leaf if words.says_ema(leaf) and leaf not in _BOOKKEEPING
    ):
        for name in tree.by_leaf[leaf]:
            home = parent(name)
            while home and home not in tree.containers:
                home = parent(home)
            homes[home].append(name[len(home) :].lstrip("."))
    found = {}
    for home, names in homes.items():
        if len(names) > 1 and 2 * len(names) >= len(
            order.possible_parameters(Place(tree, home).tensors)
        ) - len(names):
            average = Place(tree, home, keep=tuple(names))
            reason = "Each of its names is a weight's, with the word ema added."
            if copies := matching.by_other_names(home, Copies(average, reason=reason)):
                found[home] = copies
    return found


def by_weak_word(tree: Tree) -> Found:
    """Averages under names that other things have too. The values must agree."""
    for meaning in ("averaged", "follower", "ema"):
        is_inside = meaning == "ema"  # The others of that name were found before.
        found: Found = {}
        for at in _in_optimizers(tree) if is_inside else _named(tree, meaning):
            copies = pair_up(tree, at)
            if not (copies.ema and copies.online) or tree.has(parent(at), "state.param_states"):
                continue
            if is_inside and tree.has(parent(at), "count", "ema"):
                found |= _optax_average(at, copies.but(count=tree.count(parent(at), "count")))
            elif matching.follows(copies):
                reason = f"Its key, {last(at)}, suggests it, and its values are near the trained."
                doubts = (f"{copies.ema} {_FOLLOWER}",) * (meaning == "follower")
                found[at] = copies.but(reason=reason, tentative=bool(doubts), doubts=doubts)
        if found:
            return by_name(found)
    return {}


def in_slots(tree: Tree, trained: Place) -> Found:
    """An average that a PyTorch optimizer keeps with each parameter's moments."""
    found: Found = {}
    for at in (join(state, "state") for state in optimizers.locations(tree)):
        names = list(Place(tree, at).tensors)
        for field in set(map(last, names)):
            if words.meaning(field) in ("ema", "averaged") and not _MOMENT.search(field):
                average = Place(tree, at, keep=tuple(k for k in names if last(k) == field))
                reason = f"The optimizer keeps it as {field}, and its values are near the trained."
                copies = matching.with_model([Copies(average, reason=reason)], trained)
                found |= {join(at, field): copies} if copies and matching.follows(copies) else {}
    return by_name(found)


def _in_optimizers(tree: Tree) -> list[str]:
    """The averages that a transformation keeps for the whole tree."""
    states = optimizers.locations(tree) if tree.is_jax else []
    inside = [at for at in tree.groups if any(is_within(parent(at), state) for state in states)]
    inside = [at for at in inside if optimizers.OPTAX_FIELDS.isdisjoint(at.split("."))]
    found = [at for at in inside if words.meaning(last(at)) in ("ema", "averaged")]
    return [at for at in found[:_MOST_USES] if not any(is_within(parent(at), o) for o in found)]


def _mirrors(copies: Copies) -> bool:
    """In a flat dict, `ema.weight` may be a layer's. It is an average if a model mirrors it."""
    assert copies.ema and copies.online
    ours, theirs = copies.ema.skeletons, copies.online.skeletons
    return 2 * len(ours & theirs) > len(ours) and 2 * len(ours) >= len(theirs)


def keep_real_parameters(copies: Copies) -> Copies:
    """A model may have its own scalar called `beta` or `step`. That is not the EMA's."""
    if not (copies.ema and copies.online):
        return copies
    real = {name for name in copies.ema.less if name in copies.online.tensors}
    less = tuple(name for name in copies.ema.less if name not in real)
    return copies.but(
        ema=dataclasses.replace(copies.ema, less=less) if real else copies.ema,
        count=None if real & set(COUNTERS) else copies.count,
        settings={name: value for name, value in copies.settings.items() if name not in real},
    )


def undecided(tree: Tree, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot tell which weights in {tree.path} are which: {cause}. Name their locations with "
        'layout={"ema": ..., "online": ...} (--ema-at, --online-at), or take one with at= (--at).'
        + listing("tensors are at", map(tree.show, tree.choices()))
    )
