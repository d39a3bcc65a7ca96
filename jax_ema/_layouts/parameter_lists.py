"""Chooses the tensors for a layout that holds only parameters, and refuses to guess at a list."""

from jax_ema._errors import CheckpointError, listing
from jax_ema._weights import order, ties
from jax_ema._weights.weights import Weights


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
    known = set(average.parameters or ())
    if unsure := [k for k in names if k not in known and not order.sounds_like_parameter(k)]:
        cause = "the source does not tell parameters from buffers"
        raise _refuse(cause, listing("these could be either", unsure))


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
