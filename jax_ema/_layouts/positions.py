"""Finds the name of the parameter at each position of a PyTorch optimizer."""

import itertools
from collections.abc import Collection, Mapping

from jax_ema._errors import CheckpointError, describe, listing
from jax_ema._layouts.optimizers import Optimizer
from jax_ema._weights import wrappers
from jax_ema._weights.order import first_fit, only_fit, possible_parameters
from jax_ema._weights.tensors import Shape, Tensor


def name_positions(
    found: list[Optimizer],
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
    param_names: list[str] | None,
    doubts: list[str],
) -> list[dict[str, int]]:
    """For each optimizer, each parameter's position. What is assumed is added to `doubts`.

    `order` is the model's order of names, if the file keeps it.
    """
    total = sum(len(optimizer.slots) for optimizer in found)
    if param_names and not len(param_names) == total == len(set(param_names)):
        raise CheckpointError(
            f"The optimizer has {total} parameters, but {len(set(param_names))} different names "
            "were given. param_names lists each parameter of each group in order, frozen ones too."
        )
    given = list(wrappers.unwrap(param_names or [], weights).values())
    if param_names:
        clean = iter(_add_scope(given, found, weights, None))
        lists = [list(itertools.islice(clean, len(optimizer.slots))) for optimizer in found]
    elif all(optimizer.names for optimizer in found):
        cleaned = (list(wrappers.unwrap(o.names or [], weights).values()) for o in found)
        lists = [
            _add_scope(own, [o], weights, trainable) for own, o in zip(cleaned, found, strict=True)
        ]
    elif any(slot for optimizer in found for slot in optimizer.slots):
        clean = iter(_assume_names(found, weights, order, trainable, doubts))
        lists = [list(itertools.islice(clean, len(optimizer.slots))) for optimizer in found]
    else:
        return [{} for _ in found]
    return [
        _check(optimizer, names, weights) for optimizer, names in zip(found, lists, strict=True)
    ]


def _check(optimizer: Optimizer, names: list[str], weights: Mapping[str, Tensor]) -> dict[str, int]:
    if len(names) != len(optimizer.slots):
        raise CheckpointError("The optimizer does not name each parameter once. Pass param_names=.")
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
    return {name: position for position, name in enumerate(names) if name in weights}


def _add_scope(
    names: list[str],
    found: list[Optimizer],
    weights: Mapping[str, Tensor],
    trainable: Collection[str] | None,
) -> list[str]:
    """An optimizer that was built on a child names its parameters from there.

    `trainable` is None for the caller's own names, which mean what they say if they can.
    """
    shapes = [shape for optimizer in found for shape in optimizer.shapes()]
    scopes = [key.removesuffix(names[0]) for key in weights if ("." + key).endswith("." + names[0])]
    scopes = [scope for scope in scopes if all(scope + name in weights for name in names)]
    if trainable is None and "" in scopes:
        return names

    def fits(scope: str) -> bool:
        pairs = zip(names, shapes, strict=False)
        return all(shape in (None, weights[scope + name].shape) for name, shape in pairs)

    scopes = list(filter(fits, scopes))
    scopes = [s for s in scopes if all(s + name in (trainable or ()) for name in names)] or scopes
    if len(scopes) > 1:
        raise CheckpointError(
            "The optimizer's names fit several parts of the model. Pass param_names= with the "
            f"whole names.{listing(f'{names[0]} could be', (scope + names[0] for scope in scopes))}"
        )
    return [scopes[0] + name for name in names] if scopes else names


def _divide(groups: list[list[Shape | None]], pool: Mapping[str, Shape]) -> list[str] | None:
    """Names for groups that each keep the model's order, if they fit in only one way."""
    rest, named = dict(pool), dict[int, list[str]]()
    while len(named) < len(groups):
        fits = (
            (n, only_fit(g, list(rest.values()))) for n, g in enumerate(groups) if n not in named
        )
        number, places = next(((n, p) for n, p in fits if p is not None), (0, None))
        if places is None:
            return None
        names = list(rest)
        named[number] = [
            names[i] if s is not None else "" for i, s in zip(places, groups[number], strict=True)
        ]
        for name in filter(None, named[number]):
            del rest[name]
    return [name for number in sorted(named) for name in named[number]]


def _assume_names(
    found: list[Optimizer],
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
    doubts: list[str],
) -> list[str]:
    every = [optimizer.shapes() for optimizer in found]
    shapes = [shape for own in every for shape in own]
    groups = [
        [own[at] for at in g.positions]
        for o, own in zip(found, every, strict=True)
        for g in o.groups
    ]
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
    if not fits and not unsettled and len(groups) <= 64:  # As timm's, with its vectors first.
        divided = _divide(groups, {name: weights[name].shape for name in pool})
        fits |= {tuple(divided): "the model's order within each group"} if divided else {}
    if order is None:
        cause = "the file does not keep the model's order either"
    elif len(fits) == 1 and not unsettled:
        ((chosen_names, label),) = fits.items()
        doubts.append(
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
            (f"{i}: {'no state' if s is None else list(s)}" for i, s in enumerate(shapes[:200])),
        )
    )
