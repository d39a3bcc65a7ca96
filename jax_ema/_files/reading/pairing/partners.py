"""Finds the trained weights that belong to a supposed average, however the two are named."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_ema._base import keywords
from jax_ema._base.weights import order, wrappers
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import (
    holds_any,
    is_within,
    is_within_any,
    join,
    last,
    parent,
    relative,
)
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts import holders
from jax_ema._files.layouts.claims import Claim, Ground
from jax_ema._files.optimizers import direction, optimizer_states
from jax_ema._files.reading.naming import dot_free, nameless_lists
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.pairing.measurements import Measurement
from jax_ema._files.saved_run import networks

_MOST_NEIGHBOURS = 50  # A dict with more entries than this lists layers, and no models.
_MOST_FITS = 8
_LAYER_TENSORS = 2  # In a flat dict, any two layers with a weight and a bias mirror one another.


class _Hint(enum.IntEnum):
    """What its key says for a possible partner."""

    NONE = 0
    INSIDE_USUAL = 1  # As `state_dict/model.*`.
    USUAL = 2  # As `model`.
    NAMESAKE = 3  # As `G`, for `G_ema`.


class _Pairing(NamedTuple):
    claim: Claim  # With the partner as its trained weights.
    partner: Candidate
    hint: _Hint

    def rank(self) -> tuple[bool, int, _Hint]:
        """A namesake comes first, then the closest in the tree, then the best named."""
        shared = order.shared_start(self.partner.location.split("."), self.claim.key.split("."))
        return self.hint is _Hint.NAMESAKE, shared, self.hint

    def is_near(self) -> bool:
        return Measurement.of(self.claim.copies).likeness is Likeness.NEAR

    def is_stranger(self) -> bool:
        """Whether it is as far from the average as another initialisation, and no namesake."""
        average = self.claim.copies.average
        if self.hint is _Hint.NAMESAKE:
            return False
        if average.index.is_remote and self.partner.skeletons <= average.skeletons:
            return False  # Each sample is a request, and the average would take nothing from it.
        return Measurement.of(self.claim.copies).likeness is Likeness.UNRELATED


def pair(levels: list[Claim]) -> Claim:
    """The level of an average that has trained weights, with them; or else the likeliest level."""
    likeliest = holders.choose_level(levels)
    from_table = next(filter(None, map(dot_free.name_from_table, reversed(levels))), None)
    for pairings in _list_pairings(levels, likeliest, from_table):
        if best := _choose(list(pairings)):
            return holders.keep_model_scalars(best.claim)
    return from_table or likeliest


def pair_with(levels: list[Claim], trained: Candidate) -> Claim:
    """The level of an average that fits trained weights which the caller has named."""
    likeliest = _with_trained(holders.choose_level(levels), trained)
    if likeliest.copies.naming != "model":
        return likeliest
    named = (_with_trained(c, trained) for c in levels if _share_names(c.copies.average, trained))
    renamed = (_fit_without_names(level, trained) for level in reversed(levels))
    found = next(named, None) or next(filter(None, renamed), likeliest)
    return holders.keep_model_scalars(found)


def pair_without_names(claim: Claim) -> Claim | None:
    """The claim with the trained weights that its tensors fit by position or without dots."""
    best = _choose(_match_without_names(claim))
    return best.claim if best else None


def pair_field(levels: list[Claim], field: str) -> Claim | None:
    """The level of a field of each weight's entry that has trained weights, with them."""
    groups = itertools.chain(
        map(_match_mirrors, levels),
        map(_match_without_names, levels[-1:]),
        (_match_other_fields(level, field) for level in levels[-1:]),
    )
    best = next(filter(None, (_choose(list(pairings)) for pairings in groups)), None)
    return best.claim if best else None


def _list_pairings(
    levels: list[Claim], likeliest: Claim, from_table: Claim | None
) -> Iterator[Iterable[_Pairing]]:
    """Groups of pairings: by name beside the average, by name anywhere, and then without names."""
    if from_table:
        yield _match_neighbours(from_table)
        yield _match_mirrors(from_table)
    yield _match_neighbours(likeliest)
    if likeliest.key:
        yield from map(_match_mirrors, levels)
        yield from map(_match_without_names, reversed(levels))


def _choose(pairings: list[_Pairing]) -> _Pairing | None:
    """The best by rank, unless it is a stranger. Among equals the values decide, or the key."""
    best = _keep_top(pairings)
    if len(best) < len(pairings) and all(map(_Pairing.is_stranger, best)):
        best = _keep_top(list(filter(_Pairing.is_near, pairings))) or best
    if len(best) > 1:
        best = list(filter(_Pairing.is_near, best)) or best
    if len(best) > 1 and best[0].hint is _Hint.USUAL:
        return _choose_usual(best)
    return _find_leader(best)


def _keep_top(pairings: list[_Pairing]) -> list[_Pairing]:
    top = max((pairing.rank() for pairing in pairings), default=None)
    return [pairing for pairing in pairings if pairing.rank() == top]


def _choose_usual(pairings: list[_Pairing]) -> _Pairing:
    """The one with the likeliest key. Each of two Linen networks has its `params`."""
    key = min((last(pairing.partner.location) for pairing in pairings), key=keywords.TRAINED.index)
    first, *_ = same = [pairing for pairing in pairings if last(pairing.partner.location) == key]
    if len(same) == 1 or not first.partner.index.is_jax:
        return first
    partners = [pairing.partner for pairing in same]
    nearest = networks.list_nearest(first.claim.copies.average, partners)
    return next(pairing for pairing in same if pairing.partner in nearest)


def _find_leader(pairings: list[_Pairing]) -> _Pairing | None:
    """The one that trails no other, or the first of several such if they are the same."""
    leaders = [pairing for pairing in pairings if not _trails_another(pairing, pairings)]
    pairs = itertools.pairwise(leader.partner.bare for leader in leaders)
    return leaders[0] if leaders and all(values.samples_agree(*pair) for pair in pairs) else None


def _trails_another(pairing: _Pairing, pairings: list[_Pairing]) -> bool:
    ours = pairing.partner
    others = (other.partner for other in pairings if other is not pairing)
    return any(direction.measure_lead(ours.index, ours.bare, o.bare).is_behind() for o in others)


def _with_trained(claim: Claim, trained: Candidate, **changes: str) -> Claim:
    copies = dataclasses.replace(claim.copies, trained=trained, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(claim, copies=copies)


def _share_names(a: Candidate, b: Candidate) -> bool:
    return not a.skeletons.isdisjoint(b.skeletons.union(b.bare_as_in(a)))


def _read_hint(location: str, key: str) -> _Hint:
    """What a location's own keys say for it, as the partner of an average at `key`."""
    segments = location.split(".")
    if keywords.name_partner(last(key)) in segments[order.shared_start(segments, key.split(".")) :]:
        return _Hint.NAMESAKE
    return _Hint.USUAL if segments[-1] in keywords.TRAINED else _Hint.NONE


def _is_fellow_average(location: str, key: str) -> bool:
    """Whether it stands beside the average in a list or a dict of averages, and is no model."""
    segments = location.split(".")
    shared = order.shared_start(segments, key.split("."))
    if is_within(location, key) or not any(map(keywords.says_average, segments[:shared])):
        return False
    return _read_hint(join(*segments[: shared + 1]), key) is _Hint.NONE


def _walk_outward(location: str) -> Iterator[str]:
    """The location and each one above it, less the top."""
    yield location
    while location := parent(location):
        yield location


# By name, beside the average. A PyTorch script's keys are its own choice, so they need no values.


def _match_neighbours(claim: Claim) -> Iterator[_Pairing]:
    average = claim.copies.average
    if average.index.is_jax:
        return
    for location in _walk_outward(claim.key):
        pairings = [
            _Pairing(_with_trained(claim, neighbour), neighbour, hint)
            for neighbour, hint in _list_neighbours(average, location)
            if _fits_neighbour(claim, neighbour, hint)
            and not _is_fellow_average(neighbour.location, claim.key)
        ]
        if pairings:
            yield from pairings
            return


def _list_neighbours(average: Candidate, location: str) -> Iterator[tuple[Candidate, _Hint]]:
    index = average.index
    apart = (location, average.location, *optimizer_states.locate(index))
    for position, sibling in enumerate(index.subgroups(parent(location))):
        if sibling in apart or keywords.says_ema(last(sibling)):
            continue
        if (hint := _read_hint(sibling, location)) is not _Hint.NONE:
            yield Candidate(index, sibling), hint
            for child in _list_unmarked(index.subgroups(sibling)[:_MOST_NEIGHBOURS]):
                yield Candidate(index, child), _Hint.INSIDE_USUAL
        elif location and position < _MOST_NEIGHBOURS and _list_unmarked([sibling]):
            yield Candidate(index, sibling), hint


def _list_unmarked(locations: list[str]) -> list[str]:
    return [location for location in locations if not keywords.meaning(last(location))]


def _fits_neighbour(claim: Claim, neighbour: Candidate, hint: _Hint) -> bool:
    average, containers = claim.copies.average, neighbour.index.containers
    if claim.copies.naming != "model":
        return hint >= _Hint.USUAL
    # In a flat dict, `ema.weight` may be a layer's. It is an average if it mirrors a whole model.
    is_flat_word = claim.ground is not Ground.LAYOUT and claim.key not in containers
    if is_flat_word and not _mirrors_whole(average, neighbour):
        return False
    if hint >= _Hint.USUAL:
        return _share_names(average, neighbour)
    is_layer = neighbour.location not in containers and len(average.skeletons) <= _LAYER_TENSORS
    if is_layer and hint is _Hint.NONE:
        return False
    return neighbour.has_all_names(average)


def _mirrors_whole(average: Candidate, model: Candidate) -> bool:
    shared = average.skeletons & model.skeletons.union(model.bare_as_in(average))
    return len(shared) > mirrors.MIRROR_SHARE * len(average.skeletons) and mirrors.covers(
        average, model
    )


# By name, anywhere and under any prefix.


def _match_mirrors(claim: Claim) -> Iterator[_Pairing]:
    """One layer mirrors the next, but they are not named as a pair, and their values differ."""
    average = claim.copies.average
    is_container = claim.key in average.index.containers
    for mirror in mirrors.find(average):
        if _is_marked(mirror, claim.key) or _is_fellow_average(mirror.location, claim.key):
            continue
        pairing = _Pairing(
            _with_model_around(claim, mirror), mirror, _read_hint(mirror.location, claim.key)
        )
        if pairing.claim.copies.scope and claim.ground is Ground.LAYOUT:
            continue  # An EMA class holds a whole model, whose names it keeps.
        is_named_pair = is_container and pairing.hint is not _Hint.NONE
        is_whole = is_container or mirrors.covers(average, mirror)
        if is_named_pair or (is_whole and pairing.is_near()):
            yield pairing


def _is_marked(mirror: Candidate, key: str) -> bool:
    """Whether its own keys call it another copy."""
    if optimizer_states.is_beside_flax_optim(mirror.index, mirror.location):
        return False
    segments = mirror.location.split(".")
    own = segments[order.shared_start(segments, key.split(".")) :]
    return any(map(keywords.meaning, own))


def _with_model_around(claim: Claim, mirror: Candidate) -> Claim:
    """A mirror that is only a prefix in some other state dict stands for all of that."""
    container = mirror.index.find_container(mirror.location)
    if container == mirror.location or is_within(claim.key, container):
        return _with_trained(claim, mirror)
    scope = wrappers.skeleton(relative(mirror.location, container) + ".")
    return _with_trained(claim, Candidate(mirror.index, container), scope=scope)


# Without names: by position, or with the dots put back.


def _match_without_names(claim: Claim) -> list[_Pairing]:
    fits = (_fit_without_names(claim, model) for model in _list_nearby_models(claim))
    pairings = [
        _Pairing(fit, fit.copies.model, _read_hint(fit.copies.model.location, claim.key))
        for fit in itertools.islice(filter(None, fits), _MOST_FITS)
    ]
    average = claim.copies.average
    if len(pairings) == 1 and not average.index.is_jax and not mirrors.find(average):
        return pairings
    near = list(filter(_Pairing.is_near, pairings))
    return near or [pairing for pairing in pairings if pairing.hint is not _Hint.NONE]


def _fit_without_names(claim: Claim, model: Candidate) -> Claim | None:
    stored = claim.copies.average.tensors
    if not stored or _count_shapes(claim.copies.average) - _count_shapes(model):
        return None
    if claim.copies.naming == "position" or nameless_lists.is_numbered(stored):
        return _with_trained(claim, model, naming="position")
    if dot_free.can_restore_dots(stored, list(model.tensors)):
        return _with_trained(claim, model, naming="dot-free")
    return None


def _count_shapes(candidate: Candidate) -> collections.Counter[object]:
    return collections.Counter(tensor.shape for tensor in candidate.tensors.values())


def _list_nearby_models(claim: Claim) -> Iterator[Candidate]:
    """The rest of the module that holds the average; then state dicts, from the nearest."""
    average, key = claim.copies.average, claim.key
    index = average.index
    if average.only is not None and not average.is_renamed:
        rest = (name for name in index.under(average.location) if name not in average.only)
        yield Candidate.of_names(index, average.location, rest)
    elif key not in index.containers and parent(key) in index.containers:
        yield Candidate(index, parent(key), (last(key),))
    for location in filter(None, _walk_outward(key)):
        yield from _list_state_dicts(index, parent(location), key)


def _list_state_dicts(index: Index, location: str, key: str) -> Iterator[Candidate]:
    states = optimizer_states.locate(index)
    children = _list_unmarked(index.subgroups(location)[:_MOST_NEIGHBOURS])
    for child in sorted(children, key=lambda at: last(at) not in keywords.TRAINED):
        is_apart = not holds_any(child, (key, *states)) and not is_within_any(child, states)
        if is_apart and child in index.containers and not _is_fellow_average(child, key):
            yield Candidate(index, child)


# Beside the average, in each weight's entry.


def _match_other_fields(claim: Claim, field: str) -> Iterator[_Pairing]:
    average = claim.copies.average
    first_entry = join(average.location, next(iter(average.entries)))
    for key in average.index.groups[first_entry]:
        if key != field and not keywords.meaning(key):
            other = Candidate.of_field(average.index, average.location, key)
            pairing = _Pairing(_with_trained(claim, other), other, _Hint.NONE)
            if other.tensors and pairing.is_near():
                yield pairing
