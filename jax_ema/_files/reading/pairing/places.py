"""Where the trained weights of a supposed average may be, and what the keys say for each place."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from jax_ema._base import keywords, network_keys
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import holds_any, is_within, is_within_any, join, last, parent
from jax_ema._files.layouts.claims import Claim
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.pairing import mirrors

_MOST_NEIGHBOURS = 50  # A dict with more entries than this lists layers, and no models.


class Hint(enum.IntEnum):
    """What its key says for a place."""

    NONE = 0
    INSIDE_USUAL = 1  # As `state_dict/model.*`.
    USUAL = 2  # As `model`.
    NAMESAKE = 3  # As `G`, for `G_ema`.


class Place(NamedTuple):
    """`is_beside` is for what a PyTorch script has put next to the average, by its own choice."""

    model: Candidate
    hint: Hint
    is_beside: bool = False


def list_for_names(claim: Claim) -> Iterator[list[Place]]:
    """The places beside the average, from the nearest outward; then all that have its names."""
    if not claim.copies.average.index.is_jax:
        yield from list_beside(claim)
    if claim.key or claim.field:
        yield list(_list_mirrors(claim))


def list_without_names(claim: Claim) -> Iterator[list[Place]]:
    """Shapes alone prove little, so only a whole model will do, or what is named as one."""
    if claim.copies.naming != "model" and not claim.copies.average.index.is_jax:
        for places in list_beside(claim):
            yield [place for place in places if place.hint >= Hint.USUAL]
    is_beside = not claim.copies.average.index.is_jax and not mirrors.find(claim.copies.average)
    models = (*_list_rest_of_module(claim), *_list_state_dicts(claim))
    yield [Place(model, _read_hint(model.location, claim.key), is_beside) for model in models]


def list_beside(claim: Claim) -> Iterator[list[Place]]:
    """The neighbours of the average, and then those of each dict that it lies in."""
    for location in _walk_outward(claim.key):
        places = _list_neighbours(claim.copies.average, location)
        yield [place for place in places if not _is_fellow_average(place.model.location, claim.key)]


def list_other_fields(claim: Claim) -> Iterator[list[Place]]:
    """For an average that is one field of each weight's entry, each other field of those."""
    average = claim.copies.average
    if not claim.field or not average.entries:
        return
    fields = average.index.groups.get(join(average.location, next(iter(average.entries))), ())
    yield [
        Place(Candidate.of_field(average.index, average.location, key), Hint.NONE)
        for key in fields
        if not keywords.meaning(key)
    ]


def _read_hint(location: str, key: str) -> Hint:
    """What a location's own keys say for it, as the partner of an average at `key`."""
    _, own, _ = network_keys.split_shared(location, key)
    if (namesake := keywords.name_partner(last(key))) and namesake in own:
        return Hint.NAMESAKE
    return Hint.USUAL if last(location) in keywords.TRAINED else Hint.NONE


def _is_fellow_average(location: str, key: str) -> bool:
    """Whether it stands beside the average in a list or a dict of averages, and is no model."""
    segments = location.split(".")
    shared, _, _ = network_keys.split_shared(location, key)
    if is_within(location, key) or not any(map(keywords.says_average, segments[:shared])):
        return False
    return _read_hint(join(*segments[: shared + 1]), key) is Hint.NONE


def _walk_outward(location: str) -> Iterator[str]:
    """The location and each one above it, less the top."""
    yield location
    while location := parent(location):
        yield location


def _list_neighbours(average: Candidate, location: str) -> Iterator[Place]:
    index = average.index
    apart = (location, average.location, *optimizer_states.locate(index))
    for position, sibling in enumerate(index.subgroups(parent(location))):
        if sibling in apart or keywords.says_ema(last(sibling)):
            continue
        if (hint := _read_hint(sibling, location)) is not Hint.NONE:
            yield Place(Candidate(index, sibling), hint, True)
            for child in _list_unmarked(index.subgroups(sibling)[:_MOST_NEIGHBOURS]):
                yield Place(Candidate(index, child), Hint.INSIDE_USUAL, True)
        elif location and position < _MOST_NEIGHBOURS and _list_unmarked([sibling]):
            yield Place(Candidate(index, sibling), hint, True)


def _list_unmarked(locations: list[str]) -> list[str]:
    return [location for location in locations if not keywords.meaning(last(location))]


def _list_mirrors(claim: Claim) -> Iterator[Place]:
    for mirror in mirrors.find(claim.copies.average):
        if not _is_marked(mirror, claim.key) and not _is_fellow_average(mirror.location, claim.key):
            yield Place(mirror, _read_hint(mirror.location, claim.key))


def _is_marked(mirror: Candidate, key: str) -> bool:
    """Whether its own keys call it another copy."""
    if optimizer_states.is_beside_flax_optim(mirror.index, mirror.location):
        return False
    _, own, _ = network_keys.split_shared(mirror.location, key)
    return any(map(keywords.meaning, own))


def _list_rest_of_module(claim: Claim) -> Iterator[Candidate]:
    """The module that holds the average, if one does, less the average."""
    average, key = claim.copies.average, claim.key
    index = average.index
    if average.only is not None and not average.is_renamed:
        rest = (name for name in index.under(average.location) if name not in average.only)
        yield Candidate.of_names(index, average.location, rest)
    elif key not in index.containers and parent(key) in index.containers:
        yield Candidate(index, parent(key), (last(key),))


def _list_state_dicts(claim: Claim) -> Iterator[Candidate]:
    """Those that are neither the average nor an optimizer's, from the nearest outward."""
    index, key = claim.copies.average.index, claim.key
    states = optimizer_states.locate(index)
    for location in filter(None, _walk_outward(key)):
        for child in _list_unmarked(index.subgroups(parent(location))[:_MOST_NEIGHBOURS]):
            is_apart = not holds_any(child, (key, *states)) and not is_within_any(child, states)
            if is_apart and child in index.containers and not _is_fellow_average(child, key):
                yield Candidate(index, child)
