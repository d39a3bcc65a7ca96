"""An average's decay, where a script has saved it among its arguments or the caller gives it."""

import dataclasses
import re

from jax_ema._base import keywords
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last
from jax_ema._files.optimizers import chain_source
from jax_ema._files.reading.result import Average

_DECAY = re.compile(r"(?:.*\.)?(?:model_)?ema[_.](?:decay|rate|beta)_?(?P<number>\d?)")
_AT_THE_TOP = ("ema_decay", "ema_rate", "ema_beta", "model_ema_decay")
_LEAST = 0.5  # Some scripts call `1 - decay` the rate.
# The classes that store no decay, and use the script's as it is.
_PRESETS = (None, "averaged_model")


def add(averages: list[Average], stated: float | None) -> list[Average]:
    """The averages, each with a decay among its settings if one is known to be its own."""
    return [_add_to(average, stated, is_alone=len(averages) == 1) for average in averages]


def _add_to(average: Average, stated: float | None, is_alone: bool) -> Average:
    own = average.claim.bookkeeping
    if average.layout.is_ours or chain_source.has_decay(own.settings):
        return average
    decay = stated or _find_among_arguments(average, is_alone)
    if decay is None:
        return average
    settings = {**own.settings, "ema_decay": decay}
    return average.restate(bookkeeping=dataclasses.replace(own, settings=settings))


def _find_among_arguments(average: Average, is_alone: bool) -> float | None:
    """Of several averages, `model_ema2` has `ema_decay2`."""
    key, index = last(average.claim.key), average.copies.average.index.whole
    is_mean = average.layout.may_be_plain_mean and not keywords.says_ema(key)
    if average.layout.preset not in _PRESETS or is_mean or average.copies.derive:
        return None
    number = key[-1:] if key[-1:].isdecimal() else ""
    decays = _list_decays(index, number) if number or is_alone else set()
    return decays.pop() if len(decays) == 1 else None


def _list_decays(index: Index, number: str) -> set[float]:
    names = list(_AT_THE_TOP)
    for at in filter(index.has, keywords.ARGUMENTS):
        names += [join(at, name) for name in index.under(at)]
    matches = filter(None, map(_DECAY.fullmatch, names))
    found = (index.value(match[0]) for match in matches if match["number"] == number)
    return {value for value in found if isinstance(value, float) and _LEAST <= value < 1}
