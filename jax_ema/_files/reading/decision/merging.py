"""Accepted claims that are one average between them."""

import dataclasses
import itertools

from jax_ema._base import keywords
from jax_ema._base.weights import order
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import last, parent
from jax_ema._files.index.values import Copy
from jax_ema._files.layouts.claims import Aside
from jax_ema._files.reading.result import Average

# So much is compared while a file is opened, in a fraction of a second. The rest waits for `ema()`.
_PROOF_BYTES, _REMOTE_PROOF_BYTES = 2**27, 2**16
_STATISTICS = {
    "mean",
    "var",
    "moving_mean",
    "moving_variance",
    "average",
    "hidden",
    "counter",
    *order.STATISTICS,
}
_STATISTICS_WORDS = {"stats", "statistics", "buffers"}
REPEAT = "It is the same average, stored again."


def merge_repeats(averages: list[Average]) -> list[Average]:
    """The same average stored twice is one, even if only one of the two is debiased."""
    kept: list[Average] = []
    for average in averages:
        for position, other in enumerate(kept):
            if merged := _merge(other, average):
                kept[position] = merged
                break
        else:
            kept.append(average)
    return kept


def can_prove(average: Average) -> bool:
    stored = average.copies.average
    budget = _REMOTE_PROOF_BYTES if stored.index.is_remote else _PROOF_BYTES
    return sum(tensor.nbytes for tensor in stored.tensors.values()) <= budget


def _merge(first: Average, second: Average) -> Average | None:
    if not _may_be_one(first, second):
        return None
    ours, theirs = align(first, second)
    factor = values.find_factor(ours, theirs) if ours and ours.keys() == theirs.keys() else None
    is_proven = can_prove(first)
    if factor is None or (is_proven and not values.are_equal(ours, theirs, factor)):
        return None
    # The debiased one is the larger. Of two that are equal, one with names is the safer.
    prefers_second = factor < 1 or (factor == 1 and _has_names(second) > _has_names(first))
    if prefers_second:
        return _absorb(second, first, first, None if is_proven else 1 / factor)
    return _absorb(first, second, first, None if is_proven else factor)


def _absorb(kept: Average, repeat: Average, stronger: Average, unproven: float | None) -> Average:
    """`unproven` is the factor between the two, if only a sample has shown it."""
    own, other = kept.claim.bookkeeping, repeat.claim.bookkeeping
    count = other.count if own.count is None else own.count
    merged = kept.restate(
        bookkeeping=dataclasses.replace(
            own, count=count, settings={**other.settings, **own.settings}
        ),
        asides=(
            *kept.claim.asides,
            *repeat.claim.asides,
            Aside(repeat.copies.average, "ema", REPEAT),
        ),
        ground=stronger.claim.ground,
        layout=stronger.claim.layout,
    )
    aliases = repeat.aliases | kept.aliases | {kept.name: None}
    aliases[repeat.name] = None if unproven is None else repeat
    return dataclasses.replace(
        merged,
        is_sure=kept.is_sure or repeat.is_sure,
        name=stronger.name,
        aliases=aliases,
        unproven=kept.unproven if unproven is None else (*kept.unproven, (repeat, unproven)),
    )


def _may_be_one(a: Average, b: Average) -> bool:
    """Averages of two models, or with settings of their own, are equal only until they part."""
    if a.layout.is_ours or b.layout.is_ours:
        return False
    ours, theirs = a.claim.bookkeeping.settings, b.claim.bookkeeping.settings
    if ours and theirs and ours != theirs:
        return False
    if a.copies.trained is None or b.copies.trained is None:
        return True
    return values.samples_agree(a.copies.trained.bare, b.copies.trained.bare)


def _has_names(average: Average) -> bool:
    return average.copies.naming == "model"


def align(a: Average, b: Average) -> tuple[Copy, Copy]:
    """The two averages' tensors, under the same names if they may be one."""
    ours, theirs = a.measured.average, b.measured.average
    if ours.keys() == theirs.keys() or _has_names(a) == _has_names(b):
        return ours, theirs
    if _has_names(a):
        return ours, values.name_by_sample(theirs, ours)
    return values.name_by_sample(ours, theirs), theirs


def join_statistics(averages: list[Average]) -> list[Average]:
    """Averaged batch statistics belong to the averaged weights beside them, and are no rival."""
    weights = list(itertools.filterfalse(_is_statistics, averages))
    statistics = [average for average in averages if average not in weights and average.is_sure]
    if not weights:
        return [average for average in statistics if average.copies.trained is None]
    unjoined = []
    for part in statistics:
        owners = [average for average in weights if _can_join(average, part)]
        if len(owners) == 1:
            weights[weights.index(owners[0])] = _join(owners[0], part)
        else:
            unjoined.append(part)
    return weights + unjoined


def _is_statistics(average: Average) -> bool:
    if average.claim.layout:
        return False
    is_called_so = not _STATISTICS_WORDS.isdisjoint(keywords.split_words(last(average.claim.key)))
    leaves = set(map(last, average.copies.average.tensors))
    return (is_called_so and leaves.isdisjoint({"weight", "kernel"})) or leaves <= _STATISTICS


def _can_join(weights: Average, statistics: Average) -> bool:
    ours, theirs = weights.copies, statistics.copies
    if not (_has_names(weights) and _has_names(statistics)) or ours.scope != theirs.scope:
        return False
    is_beside = parent(weights.claim.key) == parent(statistics.claim.key)
    return is_beside and ours.average.skeletons.isdisjoint(theirs.average.skeletons)


def _join(weights: Average, statistics: Average) -> Average:
    ours, theirs = weights.copies, statistics.copies
    trained = ours.trained and _add_part(ours.trained, theirs.trained or theirs.average)
    copies = dataclasses.replace(
        ours, average=_add_part(ours.average, theirs.average), trained=trained
    )
    aliases = weights.aliases | {weights.name: weights, statistics.name: statistics}
    return dataclasses.replace(weights.restate(copies=copies), aliases=aliases)


def _add_part(candidate: Candidate, part: Candidate) -> Candidate:
    if part.skeletons <= candidate.skeletons:
        return candidate
    return dataclasses.replace(candidate, more=(*candidate.more, part))
