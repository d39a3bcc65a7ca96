"""Chooses the tensors for a layout that holds only parameters, and refuses to guess at a list."""

import re
from collections.abc import Mapping

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import order, ties
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights

# Of attention, of recurrent layers and of weight norm.
_OTHER_PARAMETERS = re.compile(
    r"(in|q|k|v)_proj_weight|in_proj_bias|bias_[kv]"
    r"|(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?"
    r"|weight_[gv]|original\d*"
)


def choose(average: Weights) -> list[str]:
    """The likeliest parameters."""
    if average.parameters is not None and average.buffers is not None:
        return list(average.parameters)
    return order.possible_parameters(average.tensors)


def in_order(average: Weights, online: Weights | None) -> list[str]:
    """The parameters in the model's order, for a list in which a stray one shifts all the rest."""
    names = choose(average)
    if average.parameters is None or average.buffers is None:
        _require_order(average, names)
        _require_parameters(average, names)
        _require_no_twins(average, names)
    return names


def _require_order(average: Weights, names: list[str]) -> None:
    if average.ordered is False:
        raise _refuse("the source does not keep that order")
    if average.ordered:
        return
    # PyTorch sorts nothing, so its own files are doubted only where a mistake could not be seen.
    if average.framework == "pytorch":
        unsettled = order.hanging({name: average.tensors[name].shape for name in names})
    else:
        unsettled = order.list_unsettled(names)
    if unsettled:
        cause = "the source's order may be only alphabetical"
        raise _refuse(cause, listing("these could change places", unsettled))


def _require_parameters(average: Weights, names: list[str]) -> None:
    """An optimizer that has fewer parameters leaves the others in doubt, whatever their names."""
    known = set(average.parameters or ())
    unsure = [name for name in names if name not in known]
    if average.parameters is None:
        unsure = [name for name in unsure if not _is_part_of_layer(name, average.tensors)]
    if unsure and len(names) > 1:  # A model that was trained has at least one parameter.
        cause = "the source does not tell parameters from buffers"
        raise _refuse(cause, listing("these could be either", unsure))


def _is_part_of_layer(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a tensor has the name, the shape and the neighbours of a parameter in `torch.nn`.

    These have not: a loss's class weights, a fixed filter, a causal mask that is called `bias`, and
    the weights of a frozen batch norm, which has no counter.
    """
    layer, dot, leaf = name.rpartition(".")

    def has(other: str) -> bool:
        return f"{layer}{dot}{other}" in tensors

    if has("running_mean") and not has("num_batches_tracked"):
        return False
    if leaf == "weight":
        shape = tensors[name].shape
        return has("bias") or (len(shape) > 1 and min(shape[:2]) > 1)
    if leaf == "bias":
        return has("weight") or has("weight_v") or has("parametrizations.weight.original0")
    return bool(_OTHER_PARAMETERS.fullmatch(leaf))


def _require_no_twins(average: Weights, names: list[str]) -> None:
    """A list holds a tied weight once, and two weights that are merely equal twice."""
    tensors = {name: average.tensors[name] for name in names}
    if twins := ties.by_value(tensors, tensors):
        lines = (f"{a} equals {b}" for a, b in twins.items())
        raise _refuse("the source does not say which weights are tied", listing("names", lines))


def _refuse(cause: str, details: str = "") -> CheckpointError:
    return CheckpointError(
        f"This layout is a list of the parameters in the model's order, and {cause}. Pass "
        "param_names= (--param-names), as from model.named_parameters(), or choose a layout with "
        f"names.{details}"
    )
