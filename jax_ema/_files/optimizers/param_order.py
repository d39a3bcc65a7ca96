"""Finds the name of the parameter at each position of a PyTorch optimizer."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping

from jax_ema._base.errors import CheckpointError, describe, listing
from jax_ema._base.weights import wrappers
from jax_ema._base.weights.order import first_fit, hanging, only_fit, possible_parameters
from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.optimizers.optimizer_states import Optimizer

Shapes = list[Shape | None]  # None for a position that has no state.
_MOST_GROUPS = 64  # Dividing a model among groups is quadratic in their number.
_SPARED_BY_TRAINER = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


@dataclasses.dataclass(frozen=True)
class ModelFacts:
    """What is known of the model that an optimizer trains.

    Attributes:
        weights: Its state dict.
        order: Its names in their order, if anything keeps that.
        trainable: The names that Optax trains.
        is_flax_order: Whether `order` is only the Flax model's.
        is_from_trainer: Whether the transformers `Trainer` saved the checkpoint.
    """

    weights: Mapping[str, Tensor]
    order: list[str] | None
    trainable: Collection[str]
    is_flax_order: bool = False
    is_from_trainer: bool = False


def name_positions(
    found: list[Optimizer], model: ModelFacts, param_names: list[str] | None, warnings: list[str]
) -> list[dict[str, int]]:
    """For each optimizer, each parameter's position. What is assumed is added to `warnings`."""
    if param_names:
        lists = _deal(_clean_given_names(param_names, found, model), found)
    elif all(optimizer.names for optimizer in found):
        lists = [_clean_stored_names(optimizer, model) for optimizer in found]
    elif any(any(optimizer.slots) for optimizer in found):
        lists = _deal(_assume_names(found, model, warnings), found)
    else:
        return [{} for _ in found]
    return [_check(o, names, model.weights) for o, names in zip(found, lists, strict=True)]


def _deal(names: list[str], found: list[Optimizer]) -> list[list[str]]:
    rest = iter(names)
    return [list(itertools.islice(rest, len(optimizer.slots))) for optimizer in found]


def _list_shapes(found: list[Optimizer]) -> Shapes:
    return [shape for optimizer in found for shape in optimizer.shapes()]


def _clean_given_names(given: list[str], found: list[Optimizer], model: ModelFacts) -> list[str]:
    shapes = _list_shapes(found)
    if not len(given) == len(shapes) == len(set(given)):
        raise CheckpointError(
            f"The optimizer has {len(shapes)} parameters, but {len(set(given))} different names "
            "were given. param_names lists each parameter of each group in order, frozen ones too. "
            "With several models, begin each name with its model's key in the file."
        )
    names = list(wrappers.unwrap(given, model.weights).values())
    if model.weights.keys() >= set(names):
        return names
    return _add_scope(names, _list_scopes(names, shapes, model.weights))


def _clean_stored_names(optimizer: Optimizer, model: ModelFacts) -> list[str]:
    names = list(wrappers.unwrap(optimizer.names or [], model.weights).values())
    scopes = _list_scopes(names, optimizer.shapes(), model.weights)
    trained = [scope for scope in scopes if all(scope + name in model.trainable for name in names)]
    return _add_scope(names, trained or scopes)


def _list_scopes(names: list[str], shapes: Shapes, weights: Mapping[str, Tensor]) -> list[str]:
    """An optimizer that was built on a child names its parameters from there."""

    def fits(scope: str) -> bool:
        if any(scope + name not in weights for name in names):
            return False
        pairs = zip(names, shapes, strict=False)
        return all(shape in (None, weights[scope + name].shape) for name, shape in pairs)

    scopes = (key.removesuffix(names[0]) for key in weights if f".{key}".endswith(f".{names[0]}"))
    return list(filter(fits, scopes))


def _add_scope(names: list[str], scopes: list[str]) -> list[str]:
    if len(scopes) > 1:
        raise CheckpointError(
            "The optimizer's names fit several parts of the model. Pass param_names= with the "
            f"whole names.{listing(f'{names[0]} could be', (scope + names[0] for scope in scopes))}"
        )
    return [scopes[0] + name for name in names] if scopes else names


def _check(optimizer: Optimizer, names: list[str], weights: Mapping[str, Tensor]) -> dict[str, int]:
    if len(names) != len(optimizer.slots):
        raise CheckpointError("The optimizer does not name each parameter once. Pass param_names=.")
    wrong = []
    for name, slot in zip(names, optimizer.slots, strict=True):
        ours = f"{describe(weights[name])} in the model" if name in weights else "not in the model"
        for field, tensor in slot.items():
            if tensor.shape and tensor.shape != getattr(weights.get(name), "shape", None):
                wrong.append(f"{name}: {describe(tensor)} in the optimizer's {field}, {ours}")
    if wrong:
        raise CheckpointError(
            f"The optimizer's state does not fit these names.{listing('names', wrong)}\n"
            "Pass param_names=, in the order of the optimizer's groups."
        )
    return {name: position for position, name in enumerate(names) if name in weights}


def _assume_names(found: list[Optimizer], model: ModelFacts, warnings: list[str]) -> list[str]:
    shapes = _list_shapes(found)
    pool = _list_pool(model, len(shapes))
    if (model.order is None or model.is_flax_order) and (names := _match_shapes(shapes, pool)):
        return names
    if model.order is None:
        raise ask_for_names(
            len(shapes), "neither the file nor the Flax model keeps the layers' order"
        )
    names = _choose_order(found, pool, model)
    # A layer's number or kind settles its place. Any other name could be defined in any order.
    if model.is_flax_order and (unsettled := hanging({k: pool[k] for k in names if k})):
        warnings.append(
            "The optimizer's state has no names, and the file does not keep the model's order, so "
            "the Flax model's serves. Pass param_names= to state the order."
            + listing("PyTorch must define these same-shaped weights in this order", unsettled)
        )
    return names


def _match_shapes(shapes: Shapes, pool: dict[str, Shape]) -> list[str] | None:
    """Where no two weights have one shape, no order is needed."""
    by_shape = {shape: name for name, shape in pool.items()}
    held = [shape for shape in shapes if shape is not None]
    if len(by_shape) < len(pool) or len(set(held)) < len(held) or not by_shape.keys() >= set(held):
        return None
    return ["" if shape is None else by_shape[shape] for shape in shapes]


def _choose_order(found: list[Optimizer], pool: dict[str, Shape], model: ModelFacts) -> list[str]:
    shapes, groups = _list_shapes(found), _list_group_shapes(found)
    if model.is_from_trainer and (names := _fit_trainer_groups(groups, pool)):
        return names
    fits, is_open = _fit_usual_orders(shapes, pool)
    if is_open or len(fits) > 1:
        raise ask_for_names(len(shapes), "more than one order fits its shapes")
    for fitting, available in fits.items():
        if _could_change_places(groups, available):
            raise ask_for_names(len(shapes), "one of its groups fits several parts of the model")
        return list(fitting)
    if divided := divide_among_groups(groups, pool):
        return divided
    raise ask_for_names(len(shapes), "no usual order fits its shapes")


def _could_change_places(groups: list[Shapes], available: list[Shape]) -> bool:
    """A script lists its groups in any order, unless it makes one for each parameter in turn."""
    if len(groups) == 1 or all(len(group) <= 1 for group in groups):
        return False
    return any(_fits_twice(group, available) for group in groups if any(group))


def _fits_twice(group: Shapes, available: list[Shape]) -> bool:
    starts = range(len(available) - len(group) + 1)
    fitting = (
        start
        for start in starts
        if all(shape in (None, available[start + at]) for at, shape in enumerate(group))
    )
    return len(list(itertools.islice(fitting, 2))) == 2


def _fit_trainer_groups(groups: list[Shapes], pool: dict[str, Shape]) -> list[str] | None:
    """The Trainer spares biases and norms. It also knows a LayerNorm by its class, unlike us."""
    spared = {name for name in pool if _SPARED_BY_TRAINER.search(name.lower())}
    scales = {name for name in pool if len(pool[name]) == 1 and name.endswith(".weight")}
    for without_decay in (spared, spared | scales):
        first = {name: shape for name, shape in pool.items() if name not in without_decay}
        second = {name: shape for name, shape in pool.items() if name in without_decay}
        if groups == [list(first.values()), list(second.values())]:
            return [*first, *second]
    return None


def _list_pool(model: ModelFacts, count: int) -> dict[str, Shape]:
    """The weights that the optimizer may have, in the model's order."""
    everything = possible_parameters({k: model.weights[k] for k in model.order or model.weights})
    trained = [name for name in everything if name in model.trainable]
    names = trained if len(trained) == count else everything
    return {name: model.weights[name].shape for name in names}


def _fit_usual_orders(
    shapes: Shapes, pool: dict[str, Shape]
) -> tuple[dict[tuple[str, ...], list[Shape]], bool]:
    """The names and the model's shapes in each order that fits in one way; and if one fits in more.

    The usual orders are the model's own, and its matrices before the rest.
    """
    fits: dict[tuple[str, ...], list[Shape]] = {}
    is_open = False
    for names in (list(pool), sorted(pool, key=lambda name: len(pool[name]) < 2)):
        available = {name: pool[name] for name in names}
        if (chosen := _fit(shapes, available)) is not None:
            fits.setdefault(tuple(chosen), list(available.values()))
        elif first_fit(shapes, list(available.values())) is not None:
            is_open = True
    return fits, is_open


def _fit(shapes: Shapes, pool: dict[str, Shape]) -> list[str] | None:
    """The name at each position, if there is only one way. One without state gets ""."""
    positions, names = only_fit(shapes, list(pool.values())), list(pool)
    if positions is None:
        return None
    return ["" if shape is None else names[i] for i, shape in zip(positions, shapes, strict=True)]


def _list_group_shapes(found: list[Optimizer]) -> list[Shapes]:
    groups = []
    for optimizer in found:
        shapes = optimizer.shapes()
        groups += [[shapes[at] for at in group.positions] for group in optimizer.groups]
    return groups


def divide_among_groups(groups: list[Shapes], pool: dict[str, Shape]) -> list[str] | None:
    """Names for groups that each keep the model's order, as timm's do, if they fit in one way."""
    rest, named = dict(pool), dict[int, list[str]]()
    while len(named) < len(groups) <= _MOST_GROUPS:
        fits = ((n, _fit(group, rest)) for n, group in enumerate(groups) if n not in named)
        number, names = next((fit for fit in fits if fit[1] is not None), (0, None))
        if names is None:
            return None
        named[number] = names
        for name in filter(None, names):
            del rest[name]
    return list(itertools.chain.from_iterable(named[number] for number in sorted(named)))


def ask_for_names(count: int, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state goes by position, and {cause}. Pass param_names=, the names of its "
        f"{count} parameters. In the PyTorch script, this line gives them:\n"
        '    [n for g in optimizer.param_groups for p in g["params"] '
        "for n, q in model.named_parameters() if q is p]"
    )
