"""Saves in which the average stands in the trained weights' place.

Only the caller or a layout may say so. The values can refuse a file, and never turn it round.
"""

import dataclasses

from jax_ema._files.index import values
from jax_ema._files.layouts.claims import Aside, Copies
from jax_ema._files.reading.checks import overwriting
from jax_ema._files.reading.decision import merging
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.result import Average


def settle(average: Average, exchanged: bool | None) -> Average:
    """`exchanged` is the caller's word on whether the average is under the model's names."""
    copies = average.copies
    if copies.trained is None or copies.derive:
        return average
    if exchanged is None:
        return _drop_overwritten(average)
    return average if exchanged == copies.is_exchanged else _exchange(average)


def _exchange(average: Average) -> Average:
    """Where the average was copied over the model, a third copy has the trained weights."""
    old = average.copies
    assert old.trained is not None
    third = [] if old.is_exchanged else overwriting.list_third_copies(average)
    if len(third) != 1:
        swapped = dataclasses.replace(
            old, average=old.trained, trained=old.average, is_exchanged=not old.is_exchanged
        )
        return average.restate(copies=swapped)
    if mirrors.has_most_of(third[0], old.average):
        new = dataclasses.replace(old, average=old.trained, trained=third[0], is_exchanged=True)
    else:
        new = Copies(old.trained, third[0], is_exchanged=True)
    asides = (aside for aside in average.claim.asides if not aside.candidate.is_same(third[0]))
    return average.restate(copies=new, asides=(*asides, Aside(old.average, "ema", merging.REPEAT)))


def _drop_overwritten(average: Average) -> Average:
    """Some layouts copy the average over the trained weights, which are then lost."""
    copies, has_averaged = average.copies, (average.claim.bookkeeping.count or 0) > 1
    if not (average.layout.overwrites_trained and has_averaged and overwriting.are_equal(average)):
        return average
    ours, theirs = average.measured.average, average.measured.trained
    if merging.can_prove(average) and not values.are_equal(
        ours, {k: theirs[k] for k in ours if k in theirs}
    ):
        return average
    is_whole = copies.naming == "model" and len(ours) == len(theirs)
    kept, repeat = (copies.average, copies.model) if is_whole else (copies.model, copies.average)
    return average.restate(copies=Copies(kept), asides=(Aside(repeat, "ema", merging.REPEAT),))
