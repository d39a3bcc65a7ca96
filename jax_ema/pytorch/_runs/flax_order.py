"""The order that PyTorch would give its parameters, if its layers were defined as Flax's are."""

from collections.abc import Iterable, Iterator, Mapping

from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Tensor
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._converting.plan import Plan

_Level = dict[str, "_Level"]


def list_names(model: Model, plan: Plan, weights: Mapping[str, Tensor]) -> list[str] | None:
    """None if the Flax model has lost its order, and same-shaped layers could be exchanged."""
    planned = (slot.name for _, slot in plan.slots())
    names = _arrange(own for name in planned for own in plan.norms.get(name, (name,)))
    tensors = {name: weights[name] for name in names if name in weights}
    # Only a module remembers in which order its layers were defined. JAX sorts a dict.
    is_kept = model.modules or order.judge({".".join(place): None for place in model.leaves})
    if is_kept or not order.hanging({name: tensor.shape for name, tensor in tensors.items()}):
        return list(tensors)
    return None


def _arrange(names: Iterable[str]) -> list[str]:
    top: _Level = {}
    for name in names:
        level = top
        for segment in name.split("."):
            level = level.setdefault(segment, {})
    return list(_walk(top, ""))


def _walk(level: _Level, prefix: str) -> Iterator[str]:
    """A layer's own tensors come before its children's, and a list counts upward."""
    keys = sorted(level, key=int) if all(map(str.isdecimal, level)) else list(level)
    yield from (prefix + key for key in keys if not level[key])
    for key in keys:
        yield from _walk(level[key], f"{prefix}{key}.")
