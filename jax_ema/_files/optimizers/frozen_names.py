"""The weights of a model that a PyTorch optimizer has not trained."""

import re
from collections.abc import Mapping

from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Tensors
from jax_ema._files.index import locations
from jax_ema._files.optimizers import param_order
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer

_FLAX_WEIGHTS = ("weight", "kernel", "scale", "embedding")  # What a `weight` may be called there.


def list_trained(parameters: Mapping[str, tuple[Group, Tensors]]) -> list[str]:
    """Of the optimizer's parameters, each with its group and its state.

    One without state never had a gradient, unless no step was taken or its group keeps none.
    """
    if not any(slot for _, slot in parameters.values()):
        return list(parameters)
    return [
        name
        for name, (group, slot) in parameters.items()
        if slot or (group.kind == "SGD" and not group.settings.get("momentum"))
    ]


def list_prefixes(found: list[Optimizer], weights: Tensors, is_ordered: bool) -> list[str]:
    """How the dotted paths of the untrained leaves begin, in a model that keeps PyTorch's names."""
    model = param_order.ModelFacts(weights, list(weights) if is_ordered else None, weights)
    trained = {weights[name].identity for name in _name_trained(found, model)}
    moving = [name for name, tensor in weights.items() if tensor.identity in trained]
    mixed = {prefix for name in moving for prefix in locations.list_prefixes(name)}
    outermost = dict.fromkeys(
        next(prefix for prefix in locations.list_prefixes(name) if prefix not in mixed)
        for name in order.possible_parameters(weights)
        if name not in mixed and mixed
    )
    return [f"{path}." for name in outermost for path in _spell_as_flax(name)]


def _name_trained(found: list[Optimizer], model: param_order.ModelFacts) -> list[str]:
    tables = param_order.name_positions(found, model, None, [])
    parameters: dict[str, tuple[Group, Tensors]] = {}
    for optimizer, table in zip(found, tables, strict=True):
        groups = {at: group for group in optimizer.groups for at in group.positions}
        parameters |= {name: (groups[at], optimizer.slots[at]) for name, at in table.items()}
    return list_trained(parameters)


def _spell_as_flax(name: str) -> list[str]:
    """NNX calls a list's first layer `blocks.0`, and Linen `blocks_0`."""
    names = [name]
    if locations.last(name) == "weight":
        names = [locations.join(locations.parent(name), leaf) for leaf in _FLAX_WEIGHTS]
    return list(dict.fromkeys([*names, *(re.sub(r"\.(?=\d+\b)", "_", own) for own in names)]))
