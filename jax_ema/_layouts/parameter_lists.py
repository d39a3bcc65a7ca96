"""Chooses the tensors for a layout that holds only parameters, and says where that is a guess."""

import itertools
import re

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._weights import order, ties
from jax_ema._weights.weights import Weights

_STATE_THEM = "Pass param_names= (--param-names), as from model.named_parameters()."
_BUFFER = re.compile(
    r"(.*[._])?(mask|freqs?|cache|cached|cos|sin|mean|std|var|betas|cumprod|buffer|buf|table|u)"
)


def choose(average: Weights) -> list[str]:
    """The likeliest parameters."""
    if average.parameters is not None and average.buffers is not None:
        return list(average.parameters)
    return order.possible_parameters(average.tensors)


def in_order(average: Weights, online: Weights | None) -> list[str]:
    """The parameters in the model's order, for a list in which a stray one shifts all the rest."""
    if average.parameters is not None and average.buffers is not None:
        return list(average.parameters)
    if average.ordered is False:
        raise CheckpointError(
            "This layout is a list in the model's order, which the source does not keep. "
            f"{_STATE_THEM} Or choose a layout with names."
        )
    names = _without_twins(average, _without_buffers(average, choose(average)))
    shapes = {name: average.tensors[name].shape for name in names}
    if hanging := [] if average.ordered else order.hanging(shapes):
        warn(
            "This layout is a list, and the source's order may be only alphabetical, not the "
            f"model's. {_STATE_THEM}{listing('these could change places unnoticed', hanging)}"
        )
    return names


def _without_buffers(average: Weights, names: list[str]) -> list[str]:
    known = set(average.parameters or ())
    unsure = [name for name in names if name not in known and not order.sounds_like_parameter(name)]
    if average.framework is None and not known:
        unsure = list(filter(_BUFFER.fullmatch, unsure))  # Whoever holds the model knows the rest.
    if unsure:
        fate = "left out, since nothing trained them" if known else "taken for parameters"
        warn(
            "The source does not say whether these are parameters or buffers, and a mistake shifts "
            f"the list. {_STATE_THEM}{listing(fate, unsure)}"
        )
    return list(itertools.filterfalse(set(unsure).__contains__, names)) if known else names


def _without_twins(average: Weights, names: list[str]) -> list[str]:
    """Numbered blocks can be equal because they were copied from one, so those stay."""
    tensors = {name: average.tensors[name] for name in names}
    twins = ties.by_value(tensors, tensors)
    tied = {a for a, b in twins.items() if re.sub(r"\d+", "", a) != re.sub(r"\d+", "", b)}
    if twins:
        lines = (f"{a} equals {b}: {'left out' if a in tied else 'kept'}" for a, b in twins.items())
        warn(
            f"Some weights may be tied, and a list holds a tie once. {_STATE_THEM}"
            + listing("names", lines)
        )
    return [name for name in names if name not in tied]
