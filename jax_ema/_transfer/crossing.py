"""Changes names and axes between the frameworks, by way of the caller's Flax model."""

import dataclasses
import importlib
import os
import sys
from typing import Any

from jax_ema import pytorch
from jax_ema._core import paths
from jax_ema._errors import CheckpointError, differences
from jax_ema._layers import models
from jax_ema._transfer.taken import Taken
from jax_ema._weights import tensors


def build(factory: str) -> tuple[Any, Any]:
    """Calls `package.module:function`, which returns a model or the pair of a model and rules."""
    module, _, function = factory.partition(":")
    sys.path.append(os.getcwd())
    try:
        make = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"Cannot load --model {factory}: {error}. Pass package.module:function, importable "
            "from the current folder."
        ) from error
    made = make()
    model, rules = (
        made if isinstance(made, tuple) and isinstance(made[-1], list | tuple) else (made, ())
    )
    try:
        models.describe(model)
    except TypeError as error:
        raise CheckpointError(f"--model {factory} did not return a model. {error}") from error
    return model, rules


def to_flax(taken: Taken, like: Any, rules: Any) -> Taken:
    model = models.describe(pytorch.to_flax(tensors.Weights(taken.tensors), like, rules=rules))
    keys = {".".join(leaf.key): leaf for leaf in model.leaves.values()}

    def nest(values: Any) -> Any:
        return paths.replaced(model.tree, {leaf.key: values[name] for name, leaf in keys.items()})

    found = tensors.lazily({name: leaf.value for name, leaf in keys.items()})
    return dataclasses.replace(taken, tensors=found, framework="Flax", nest=nest)


def to_pytorch(taken: Taken, like: Any, rules: Any) -> Taken:
    """Every weight comes from the checkpoint. None may keep the factory's initial value."""
    model = models.describe(like)
    wanted = {".".join(leaf.key): leaf for leaf in model.leaves.values()}
    found = dict(taken.tensors)
    if models.has_collections(like) and found.keys().isdisjoint(wanted):
        found = {f"params.{name}": tensor for name, tensor in found.items()}
    for name in wanted.keys() - found.keys():
        others = [t for key, t in taken.rest.items() if f".{key}".endswith(f".{name}")]
        if len(others) == 1 and not name.startswith("params."):
            found[name] = others[0]
    run_state = {".".join(key) for key in paths.named(model.tree)} - wanted.keys()
    found = {name: tensor for name, tensor in found.items() if name not in run_state}
    shapes = {name: leaf.value for name, leaf in wanted.items()}
    if problems := differences(shapes, found, ("the model", "the checkpoint")):
        raise CheckpointError(
            f"The checkpoint does not fit --model.{problems}\nPass the model that was trained, or "
            "the right subtree with --at."
        )
    filled = model.with_values({leaf.key: found[name].load() for name, leaf in wanted.items()})
    state_dict = tensors.lazily(pytorch.from_flax(filled, rules=rules))
    return dataclasses.replace(taken, tensors=state_dict, framework="PyTorch", nest=dict)
