"""The state dict of an EMA class that no layout knows: weights, perhaps beside some counters."""

import dataclasses
from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last, parent, relative
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Copies, Naming

_EXTRA_STATE = "_extra_state"  # Where a module keeps what is no tensor.


def list_levels(index: Index, key: str) -> list[Claim]:
    """Where the weights might begin: at the key, or inside each only child below it.

    Each level has the counter and the settings that were met on the way to it.
    """
    return list(_descend(index, key, key, _read_holder_above(index, key)))


def _read_holder_above(index: Index, key: str) -> Bookkeeping:
    """A module that holds nothing but the average counts its updates, and not a run's steps."""
    holder = parent(key)
    others = set(index.children(holder)) - {key, join(holder, _EXTRA_STATE)}
    if others or not index.has(holder, _EXTRA_STATE):
        return Bookkeeping()
    return _read_bookkeeping(index, holder, Bookkeeping())


def choose_level(levels: list[Claim]) -> Claim:
    """The level that is most likely the model's own dict."""
    chosen = levels[0]
    for level in levels[1:]:
        inner = level.copies.average
        if inner.location not in inner.index.containers:
            break
        # A JAX tree has a dict at every level, so only a counter or a word shows a holder there.
        is_marked = chosen.copies.average.without or keywords.meaning(last(inner.location))
        if inner.index.is_jax and not is_marked:
            break
        chosen = level
    return chosen


def keep_model_scalars(claim: Claim) -> Claim:
    """Gives back to the average a scalar called `beta` or `step` that the model has too."""
    average, trained = claim.copies.average, claim.copies.trained
    shared = set(average.without) & trained.tensors.keys() if trained else set()
    if not shared:
        return claim
    without = tuple(key for key in average.without if key not in shared)
    copies = dataclasses.replace(
        claim.copies, average=dataclasses.replace(average, without=without)
    )
    count = claim.bookkeeping.count if shared.isdisjoint(keywords.COUNTERS) else None
    settings = {k: v for k, v in claim.bookkeeping.settings.items() if k not in shared}
    return dataclasses.replace(claim, copies=copies, bookkeeping=Bookkeeping(count, settings))


def is_list(candidate: Candidate) -> bool:
    """Whether it is tensors under their positions, without names."""
    index, location = candidate.index, candidate.location
    return _find_naming(index, location, index.children(location)) == "position"


def _descend(index: Index, key: str, location: str, outer: Bookkeeping) -> Iterator[Claim]:
    bookkeeping = _read_bookkeeping(index, location, outer)
    own = _list_own_keys(index, location)
    children = [child for child in index.children(location) if relative(child, location) not in own]
    naming = _find_naming(index, location, children)
    yield Claim(Copies(Candidate(index, location, own), naming=naming), key, bookkeeping)

    if all(child in index.groups for child in children):
        inner = [child for child in children if keywords.says_average(last(child))] or children
        if len(inner) == 1:
            yield from _descend(index, key, inner[0], bookkeeping)


def _list_own_keys(index: Index, location: str) -> tuple[str, ...]:
    """The keys under which a holder keeps its counters and settings."""
    own = tuple(name for name in keywords.BOOKKEEPING if index.value(location, name) is not None)
    extra = join(location, _EXTRA_STATE)
    is_plain = extra not in index.groups or _list_own_keys(index, extra)
    return (*own, _EXTRA_STATE) if index.has(extra) and is_plain else own


def _find_naming(index: Index, location: str, children: list[str]) -> Naming:
    is_list = all(last(child).isdigit() and child in index.entries for child in children)
    return "position" if is_list and location in index.containers else "model"


def _read_bookkeeping(index: Index, location: str, outer: Bookkeeping) -> Bookkeeping:
    counts, settings = [], dict(outer.settings)
    for at in (location, join(location, _EXTRA_STATE)):
        settings |= index.settings(at, *keywords.DECAYS)
        for name in keywords.COUNTERS:
            # A Python float under such a name is a sum of decays, and no number of updates.
            if type(index.entries.get(join(at, name))) is not float:
                counts.append(index.count(at, name))
    return Bookkeeping(next((n for n in counts if n is not None), outer.count), settings)
