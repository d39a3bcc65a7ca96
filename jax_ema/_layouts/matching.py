"""Finds the trained weights that belong to an average, however the two are named."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from jax_ema._errors import CheckpointError
from jax_ema._layouts import dot_free, evidence, mirrors, optimizers, values, words
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.names import NamesNeeded
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import is_within, last, parent
from jax_ema._layouts.words import TRAINED
from jax_ema._weights import order, wrappers

_FEW = 50
_NUMBERED = re.compile(r"(.*?)(?<![0-9])(0|[1-9][0-9]{0,8})([^0-9]*)")


def add_trained(location: str, copies: Copies) -> Copies:
    """Looks outward from the average at a location for its trained weights, if it has none yet."""
    assert copies.ema
    at = location
    while not copies.online and not copies.ema.tree.is_jax:
        copies = copies.but(online=_trained_beside(at, copies.ema, copies.naming == "model"))
        if not (at := parent(at)):
            break
    return copies


def _trained_beside(at: str, average: Place, has_names: bool) -> Place | None:
    """A sibling with a usual name; else the only child of one, or the only other, that fits."""
    tree, own = average.tree, average.skeletons
    siblings = [s for s in tree.subgroups(parent(at)) if _may_be_trained(s, at, average)]
    word = words.without_ema(last(at))
    usual = [Place(tree, s) for name in (word, *TRAINED) for s in siblings if last(s) == name]
    for sibling in usual:
        if not has_names or own & sibling.skeletons:
            return sibling
    inside = [inner for sibling in usual for inner in tree.subgroups(sibling.location)[:_FEW]]
    # In a flat dict, two layers with a weight and a bias each would mirror one another.
    others = [s for s in siblings[:_FEW] if s in tree.containers or len(own) > 2]
    for locations in (inside, others) if has_names else ():
        unmarked = (s for s in locations if not words.meaning(last(s)))
        fitting = [s for s in unmarked if own <= Place(tree, s).skeletons]
        if len(fitting) == 1:
            return Place(tree, fitting[0])
    return None


def _may_be_trained(sibling: str, at: str, average: Place) -> bool:
    if sibling in (at, average.location) or sibling in optimizers.locations(average.tree):
        return False
    return not words.says_ema(last(sibling)) if at else last(sibling) in TRAINED


def by_mirror(location: str, copies: Copies) -> Copies | None:
    """Pairs the average with a place that has its names, under whatever prefix."""
    assert copies.ema
    average, tree = copies.ema, copies.ema.tree
    found = [m for m in mirrors.find(average) if _is_unmarked(m, location)]

    def rank(mirror: Place) -> tuple[bool, int, bool]:
        shared = order.shared_start(mirror.location.split("."), location.split("."))
        named_after = words.without_ema(last(location)) in mirror.location.split(".")[shared:]
        return named_after, shared, last(mirror.location) in TRAINED

    def is_model(mirror: Place) -> bool:
        """One layer mirrors the next, but they are not named as a pair, and their values differ."""
        named_after, _, is_usual = rank(mirror)
        is_pair = location in tree.containers and (named_after or is_usual)
        is_whole = mirrors.covers(average, mirror) or location in tree.containers
        return is_pair or (
            is_whole and values.are_near(mirrors.bare(average), mirrors.bare(mirror))
        )

    found = list(filter(is_model, found))
    best = [mirror for mirror in found if rank(mirror) == max(map(rank, found))]
    if len(best) > 1:
        best = [a for a in best if not any(_is_behind(a, b) for b in best if b is not a)]
        best = best[:1] if all(_same(best[0], other) for other in best[1:]) else []
    if not best:
        return None
    home = best[0].location
    while home not in tree.containers and home:
        home = parent(home)
    if is_within(location, home) or home == best[0].location:
        return copies.but(online=best[0])
    scope = wrappers.skeleton(best[0].location[len(home) + 1 :] + ".")
    return copies.but(online=Place(tree, home), scope=scope)


def _same(a: Place, b: Place) -> bool:
    return values.are_same(mirrors.bare(a), mirrors.bare(b))


def _is_behind(a: Place, b: Place) -> bool:
    return evidence.lead(a.tree, mirrors.bare(a), mirrors.bare(b)) < 0


def _is_unmarked(place: Place, location: str) -> bool:
    """flax.optim calls the trained weights `target`, and keeps them beside its state."""
    segments = place.location.split(".")
    if place.tree.has(parent(place.location), "state.param_states"):
        return True
    own = segments[order.shared_start(segments, location.split(".")) :]
    return not any(map(words.meaning, own))


def by_other_names(location: str, copies: Copies) -> Copies | None:
    """Pairs an average that is numbered, or whose names have lost their dots."""
    assert copies.ema
    tried = (_renamed(copies, model) for model in _models_near(location, copies.ema))
    fits = list(itertools.islice(filter(None, tried), 8))
    if len(fits) == 1 and not copies.ema.tree.is_jax and not mirrors.find(copies.ema):
        return fits[0]
    usual = (words.without_ema(last(location)), *TRAINED)
    named = (fit for fit in fits if last(fit.model.location) in usual)
    return next(filter(follows, fits), None) or next(named, None)


def follows(copies: Copies) -> bool:
    """Whether the average is near the trained weights, and not ahead of them."""
    try:
        average, trained = (pair := Pair(copies)).averaged.tensors, pair.online
    except CheckpointError:
        return False
    tree = copies.model.tree
    return values.are_near(average, trained) and evidence.lead(tree, trained, average) >= 0


def with_model(levels: Iterable[Copies], model: Place) -> Copies | None:
    """The outermost level of an average that fits the trained weights, which the caller gave."""
    levels = list(levels)
    named = (c.but(online=model) for c in levels if c.ema and c.ema.skeletons & model.skeletons)
    renamed = (_renamed(copies, model) for copies in reversed(levels))
    return next(named, None) or next(filter(None, renamed), None)


def _renamed(copies: Copies, model: Place) -> Copies | None:
    assert copies.ema
    stored = copies.ema.tensors
    ours, theirs = (
        collections.Counter(t.shape for t in s.values()) for s in (stored, model.tensors)
    )
    if ours - theirs or not stored:
        return None
    if copies.naming == "position" or is_numbered(stored):
        return copies.but(online=model, naming="position")
    try:
        dot_free.restore_dots(stored, list(model.tensors))
    except NamesNeeded:
        return None
    return copies.but(online=model, naming="dot-free")


def is_numbered(names: Mapping[str, object]) -> bool:
    """Whether the names differ only in a number that counts from 0."""
    matches = [_NUMBERED.fullmatch(name) for name in names]
    forms = {match and (match[1], match[3]) for match in matches}
    if len(forms) != 1 or None in forms or any(name.endswith(".weight") for name in names):
        return False
    return {int(match[2]) for match in matches if match} == set(range(len(names)))


def _models_near(location: str, average: Place) -> Iterator[Place]:
    """The rest of the module that holds the average; then state dicts, from the nearest."""
    tree, at = average.tree, location
    states = optimizers.locations(tree)
    if average.keep is not None:
        others = tree.under(average.location).keys() - set(average.keep)
        yield dataclasses.replace(average, keep=tuple(filter(others.__contains__, tree.under(at))))
    elif at not in tree.containers and parent(at) in tree.containers:
        yield Place(tree, parent(at), (last(at),))
    while at:
        siblings = [s for s in tree.subgroups(parent(at))[:_FEW] if s in tree.containers]
        for sibling in sorted(siblings, key=lambda s: last(s) not in TRAINED):
            is_apart = not any(is_within(other, sibling) for other in (location, *states))
            is_apart = is_apart and not any(is_within(sibling, state) for state in states)
            if is_apart and not words.meaning(last(sibling)):
                yield Place(tree, sibling)
        at = parent(at)
