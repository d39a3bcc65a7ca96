"""The one search for the trained weights that belong to a supposed average.

It fits the average to each place by names and shapes, then by position, then by names without their
dots. Keys choose among the places that fit. Values only confirm a place or rule it out.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax_ema._base import keywords, network_keys
from jax_ema._base.weights import wrappers
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import is_within, last, relative
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts import holders
from jax_ema._files.layouts.claims import Claim, Ground
from jax_ema._files.reading.naming import dot_free, nameless_lists
from jax_ema._files.reading.pairing import mirrors, places
from jax_ema._files.reading.pairing.measurements import Measurement
from jax_ema._files.reading.pairing.places import Hint, Place

_MOST_FITS = 64
_LAYER_TENSORS = 2  # In a flat dict, any two layers with a weight and a bias mirror one another.


class _Pairing(NamedTuple):
    claim: Claim  # With the place as its trained weights.
    place: Place

    @property
    def likeness(self) -> Likeness:
        return Measurement.of(self.claim.copies).likeness

    def rank(self) -> tuple[bool, int, Hint, int]:
        """A namesake comes first, then the closest in the tree, then the best named."""
        location, hint = self.place.model.location, self.place.hint
        shared, _, _ = network_keys.split_shared(location, self.claim.key)
        usual = keywords.TRAINED.index(last(location)) if hint is Hint.USUAL else 0
        return hint is Hint.NAMESAKE, shared, hint, -usual


_Fit = Callable[[Claim, Place], Claim | None]
_Finder = Callable[[Claim], Iterable[list[Place]]]


def pair(levels: list[Claim]) -> Claim:
    """The level of an average that has trained weights, with them; or else the likeliest level."""
    likeliest = holders.choose_level(levels)
    tabled = _name_from_table(levels)
    named = [*tabled, likeliest, *(level for level in levels if level is not likeliest)]
    search: list[tuple[list[Claim], _Finder, _Fit]] = [
        (named, places.list_for_names, _fit_by_names),
        (levels[::-1], places.list_without_names, _fit_without_names),
        (levels[-1:], places.list_other_fields, _fit_by_names),
        ([likeliest], places.list_beside, _fit_in_name_only),
    ]
    for tried, find, fit in search:
        for level in tried:
            if found := _search(level, find(level), fit):
                return holders.keep_model_scalars(found)
    return tabled[0] if tabled else likeliest


def pair_with(levels: list[Claim], trained: Candidate) -> Claim:
    """The level of an average that fits trained weights which the caller has named."""
    likeliest = _with_trained(holders.choose_level(levels), trained)
    if likeliest.copies.naming != "model":
        return likeliest
    tabled = _name_from_table(levels)
    named = (c for c in (*levels, *tabled) if _count_shared_names(c.copies.average, trained))
    nameless = (_fit_without_names(level, Place(trained, Hint.NAMESAKE)) for level in levels[::-1])
    found = next(named, None) or next(filter(None, nameless), likeliest)
    return holders.keep_model_scalars(_with_trained(found, trained))


def _name_from_table(levels: list[Claim]) -> list[Claim]:
    """The innermost level that has a table of its real names, under those."""
    return next(filter(None, map(dot_free.name_from_table, reversed(levels))), [])


def _search(level: Claim, groups: Iterable[list[Place]], fit: _Fit) -> Claim | None:
    """The best place in the first group that has one."""
    for group in groups:
        fitting = (_Pairing(found, place) for place in group if (found := fit(level, place)))
        if best := _choose(list(itertools.islice(fitting, _MOST_FITS))):
            return dataclasses.replace(best.claim, is_named_pair=_is_named_pair(best.place))
    return None


def _is_named_pair(place: Place) -> bool:
    return place.hint >= Hint.USUAL or network_keys.is_called_trained(last(place.model.location))


def _choose(pairings: list[_Pairing]) -> _Pairing | None:
    """The best by its keys. Places that the keys cannot tell apart must hold the same values."""
    if len(pairings) < 2:
        return next(iter(pairings), None)
    ranked = sorted(pairings, key=_Pairing.rank, reverse=True)
    tiers = [list(tier) for _, tier in itertools.groupby(ranked, _Pairing.rank)]
    left = (list(itertools.filterfalse(_is_ruled_out, tier)) for tier in tiers)
    best = next(filter(None, left), tiers[0])
    models = itertools.pairwise(pairing.place.model.bare for pairing in best)
    return best[0] if all(values.samples_agree(*two) for two in models) else None


def _is_ruled_out(pairing: _Pairing) -> bool:
    """Whether it is another model of the same shapes, as a second critic is."""
    average = pairing.claim.copies.average
    if pairing.place.hint is Hint.NAMESAKE:
        return False
    is_whole = pairing.place.model.skeletons <= average.skeletons
    if average.index.is_remote and is_whole and pairing.place.hint is Hint.USUAL:
        return False  # Each sample is a request, and the average would take nothing from it.
    return pairing.likeness in (*values.STRANGERS, Likeness.UNKNOWN)


def _with_trained(claim: Claim, trained: Candidate, **changes: str) -> Claim:
    copies = dataclasses.replace(claim.copies, trained=trained, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(claim, copies=copies)


def _if_near(claim: Claim) -> Claim | None:
    return claim if Measurement.of(claim.copies).likeness is Likeness.NEAR else None


def _fit_by_names(claim: Claim, place: Place) -> Claim | None:
    average, model = claim.copies.average, place.model
    if not mirrors.has_most_of(model, average):
        return None
    if not _stands_apart(claim) and not mirrors.covers(average, model):
        return None  # In a flat dict, `ema.weight` may be a layer's.
    if not place.is_beside:
        return _fit_mirror(claim, place)
    is_fit = claim.copies.naming == "model" and _is_vouched_for(average, place)
    return _with_trained(claim, model) if is_fit else None


def _stands_apart(claim: Claim) -> bool:
    """Whether the average is a dict of its own or a known class's, and so is no layer."""
    is_own_dict = claim.key in claim.copies.average.index.containers and not claim.field
    return is_own_dict or claim.ground is Ground.LAYOUT


def _fit_mirror(claim: Claim, place: Place) -> Claim | None:
    """One layer mirrors the next. But they are not named as a pair, and their values differ."""
    found = _with_model_around(claim, place.model)
    if found.copies.scope and claim.ground is Ground.LAYOUT:
        return None  # An EMA class holds a whole model, whose names it keeps.
    return found if _stands_apart(claim) and place.hint >= Hint.USUAL else _if_near(found)


def _is_vouched_for(average: Candidate, place: Place) -> bool:
    """A PyTorch script's keys are its own choice, so a neighbour needs no values."""
    if place.hint >= Hint.USUAL:
        return True
    model = place.model
    is_layer = (
        model.location not in model.index.containers and len(average.skeletons) <= _LAYER_TENSORS
    )
    return model.has_all_names(average) and not (is_layer and place.hint is Hint.NONE)


def _with_model_around(claim: Claim, mirror: Candidate) -> Claim:
    """A mirror that is only a prefix in some other state dict stands for all of that."""
    container = mirror.index.find_container(mirror.location)
    if container == mirror.location or is_within(claim.key, container):
        return _with_trained(claim, mirror)
    scope = wrappers.skeleton(relative(mirror.location, container) + ".")
    return _with_trained(claim, Candidate(mirror.index, container), scope=scope)


def _fit_without_names(claim: Claim, place: Place) -> Claim | None:
    """By position, or with the dots put back. Each shape must have a weight of its own."""
    stored, model = claim.copies.average.tensors, place.model
    if not stored or _count_shapes(claim.copies.average) - _count_shapes(model):
        return None
    if claim.copies.naming == "position" or nameless_lists.is_numbered(stored):
        found = _with_trained(claim, model, naming="position")
    elif _is_known_dot_free(claim) or dot_free.can_restore_dots(stored, list(model.tensors)):
        found = _with_trained(claim, model, naming="dot-free")
    else:
        return None
    return found if place.is_beside or place.hint is not Hint.NONE else _if_near(found)


def _is_known_dot_free(claim: Claim) -> bool:
    """Under a layout, names that fit no weight are a fault, which taking the average reports."""
    return claim.copies.naming == "dot-free" and claim.ground is Ground.LAYOUT


def _count_shapes(candidate: Candidate) -> collections.Counter[object]:
    return collections.Counter(tensor.shape for tensor in candidate.tensors.values())


def _fit_in_name_only(claim: Claim, place: Place) -> Claim | None:
    """Keys may name a pair whose shapes differ. Taking the average then reports that."""
    average, model = claim.copies.average, place.model
    if claim.copies.naming != "model" or place.hint < Hint.USUAL or average.index.is_jax:
        return None
    shared = _count_shared_names(average, model)
    if _stands_apart(claim):
        return _with_trained(claim, model) if shared else None
    is_most = shared > mirrors.MIRROR_SHARE * len(average.skeletons)
    return _with_trained(claim, model) if is_most and mirrors.covers(average, model) else None


def _count_shared_names(a: Candidate, b: Candidate) -> int:
    return len(a.skeletons & b.skeletons.union(b.bare_as_in(a)))
