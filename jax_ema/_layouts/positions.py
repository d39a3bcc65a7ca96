"""Finds the name of the parameter at each position of a PyTorch optimizer."""

from collections.abc import Collection, Mapping

from jax_ema._errors import CheckpointError, describe, listing, warn
from jax_ema._layouts.optimizers import Optimizer
from jax_ema._weights import wrappers
from jax_ema._weights.order import first_fit, only_fit, possible_parameters
from jax_ema._weights.tensors import Tensor, Tensors


def by_name(
    optimizer: Optimizer,
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
    param_names: list[str] | None,
) -> dict[str, Tensors]:
    """Each parameter's state. `order` is the model's order of names, if the file keeps it."""
    if not any(optimizer.slots):
        return {}
    given = param_names or optimizer.names
    if given is None:
        names = _assume_names(optimizer, weights, order, trainable)
    elif len(given) == len(optimizer.slots) == len(set(given)):
        names = _add_scope(list(wrappers.unwrap(given, weights).values()), weights)
    else:
        raise CheckpointError(
            f"The optimizer has {len(optimizer.slots)} parameters, "
            f"but {len(set(given))} different names were "
            "given. param_names lists every parameter of every group in order, frozen ones too."
        )
    found = {name: slot for name, slot in zip(names, optimizer.slots, strict=True) if slot}
    wrong = [
        f"{name}: {describe(tensor)} in the optimizer's {field}, "
        + (f"{describe(weights[name])} in the model" if name in weights else "not in the model")
        for name, slot in found.items()
        for field, tensor in slot.items()
        if tensor.shape and (name not in weights or weights[name].shape != tensor.shape)
    ]
    if wrong:
        raise CheckpointError(
            f"The optimizer's state does not fit these names.{listing('names', wrong)}\n"
            "Pass param_names=, in the order of the optimizer's groups."
        )
    return found


def _add_scope(names: list[str], weights: Mapping[str, Tensor]) -> list[str]:
    """An optimizer that was built on a child names its parameters from there."""
    scopes = [key.removesuffix(names[0]) for key in weights if ("." + key).endswith("." + names[0])]
    fitting = [scope for scope in scopes if all(scope + name in weights for name in names)]
    return [fitting[0] + name for name in names] if len(fitting) == 1 else names


def _assume_names(
    optimizer: Optimizer,
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
) -> list[str]:
    shapes = optimizer.shapes()
    everything = possible_parameters({name: weights[name] for name in order or weights})
    trained = [name for name in everything if name in trainable]
    pool = trained if len(trained) == len(shapes) < len(everything) else everything
    orders = {
        "the model's order": pool,
        "matrices first, then the rest": sorted(pool, key=lambda n: len(weights[n].shape) < 2),
    }
    fits: dict[tuple[str, ...], str] = {}
    unsettled = False
    for label, names in orders.items():
        available = [weights[name].shape for name in names]
        places = only_fit(shapes, available)
        if places is not None:
            chosen = (
                names[i] if shape is not None else ""
                for i, shape in zip(places, shapes, strict=True)
            )
            fits.setdefault(tuple(chosen), label)
        else:
            unsettled |= first_fit(shapes, available) is not None
    if order is None:
        cause = "the file does not keep the model's order either"
    elif len(fits) == 1 and not unsettled:
        ((chosen_names, label),) = fits.items()
        warn(
            f"The optimizer's state has no names. Assumed {label}, the only order that fits every "
            "shape. Pass param_names= to state the order."
        )
        return list(chosen_names)
    else:
        cause = (
            "more than one order fits its shapes"
            if fits or unsettled
            else "no usual order fits its shapes"
        )
    raise CheckpointError(
        f"The optimizer's state goes by position, and {cause}. Pass param_names=: the name of "
        "every parameter of every group in order, frozen ones too."
        + listing(
            "positions",
            (f"{i}: {'no state' if s is None else list(s)}" for i, s in enumerate(shapes)),
        )
    )
