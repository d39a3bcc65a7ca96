"""`to_flax` and `from_flax`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jax_ema._core import placement
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layers import models, moving
from jax_ema._layers.plan import Plan
from jax_ema._layers.rules import Rule, of_type
from jax_ema._weights import names as _names
from jax_ema._weights import tensors
from jax_ema._weights.tensors import Tensor

Like = TypeVar("Like")


def to_flax(state_dict: Mapping[str, Any], like: Like, *, rules: Iterable[Rule] = ()) -> Like:
    """A new model with PyTorch's weights, and the type, dtypes and sharding of `like`.

    Every name on either side must pair up or be ruled out; `CheckpointError` lists the rest.
    Tensors go one by one to their devices.

    >>> import numpy as np
    >>> from flax import nnx
    >>> from jax_ema import pytorch
    >>> like = nnx.eval_shape(lambda: nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    >>> state_dict = {"weight": np.array([[1.0, 2.0]]), "bias": np.array([3.0])}
    >>> pytorch.to_flax(state_dict, like)(np.array([1.0, 1.0])).tolist()
    [6.0]

    Args:
        state_dict: From `read`, or any mapping of NumPy arrays or PyTorch tensors.
        like: An NNX model, Linen variables or an Equinox model (alone, or paired with its
            `State`), concrete or abstract.
        rules: See `rename`, `ignore`, `tie`, `kind` and `linen_rules`.
    """
    model = models.describe(like)
    plan, torch = fitted(model, rules, tensors.lazily(state_dict))
    result: Like = loaded(model, plan, torch)
    return result


def from_flax(
    tree: Any, *, like: Mapping[str, Any] | None = None, rules: Iterable[Rule] = ()
) -> dict[str, np.ndarray]:
    """A PyTorch state dict of NumPy arrays, from an NNX model, Linen variables or an Equinox model.

    Args:
        tree: The model.
        like: The PyTorch model's state dict. It lends its names, order and dtypes, and any entries
            that Flax has no place for.
        rules: The same list as for `to_flax`.
    """
    model = models.describe(tree)
    if like is None:
        return moving.exported(Plan(model, rules, None), None)
    own = tensors.lazily(like)
    plan, torch = fitted(model, rules, own, unused_allowed=True)
    return dict(zip(own, moving.exported(plan, torch).values(), strict=True))


def fitted(
    model: models.Model,
    rules: Iterable[Rule],
    torch: dict[str, Tensor],
    unused_allowed: bool = False,
) -> tuple[Plan, dict[str, Tensor]]:
    """The plan for the names as they are or, failing that, without their wrappers."""
    rules = of_type(rules, Rule)
    plan = Plan(model, rules, torch)
    if not set(plan.shapes) <= set(torch) or plan.unused():
        clean = _names.strip_prefixes(torch, like=plan.shapes)
        if list(clean) != list(torch):
            plan, torch = Plan(model, rules, clean), clean
    if problems := plan.problems(unused_allowed):
        raise CheckpointError(
            f"The state dict and the model do not match.{problems}\n"
            "Pass rules=: rename(torch, flax) "
            "for other names, ignore(pattern) to leave a part out, within(prefix) for a sub-model, "
            "tie(a, b) for tied weights, and kind(...) or linen_rules(...) for other layer kinds."
        )
    return plan, torch


def placed(name: str, value: np.ndarray, like: Any) -> Any:
    dtype = like.dtype if isinstance(like, np.ndarray) else jnp.result_type(like.dtype)
    return placement.shaped_like(tensors.cast(name, value, dtype), like)


def loaded(model: models.Model, plan: Plan, torch: Mapping[str, Tensor]) -> Any:
    values = {
        leaf.key: placed(".".join(leaf.key), value, leaf.value)
        for leaf, value in moving.imported(plan, torch)
    }
    leaves = model.leaves.values()
    empty = [
        ".".join(x.key) for x in leaves if x.key not in values and placement.is_abstract(x.value)
    ]
    if empty:
        warn(f"These ignored leaves stay abstract; give them values.{listing('leaves', empty)}")
    return model.with_values(values)
