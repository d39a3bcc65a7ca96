"""Tells one rank's flat pieces of the weights, as FSDP and ZeRO leave them, from whole weights."""

from collections.abc import Mapping

from jax_ema._base.errors import CheckpointError, describe, listing
from jax_ema._base.weights.tensors import Tensor

REMEDY = "Save the model's full state dict, and gather the average likewise."


def require_none(tensors: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> None:
    """`whole` has the same weights with their true shapes, where anything does."""
    flat = [name for name in list_flat_weights(tensors) if name in whole]
    if names := [name for name in flat if len(whole[name].shape) > 1]:
        raise CheckpointError(
            "it holds one rank's flat pieces of the weights, as FSDP and ZeRO keep them, and the "
            f"rest is not in it. {REMEDY}"
            + listing("pieces", (f"{name} {describe(tensors[name])}" for name in names))
        )


def list_flat_weights(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers' weights, if not one of them has two axes."""
    if any(len(t.shape) != 1 and name.endswith(".weight") for name, t in tensors.items()):
        return []
    return [name for name in tensors if name.endswith(".weight")]


def list_empty_weights(tensors: Mapping[str, Tensor]) -> list[str]:
    """A rank has nothing of most weights. An e3nn layer, known by its mask, may need none."""
    empty = (name for name, t in tensors.items() if t.shape == (0,) and name.endswith(".weight"))
    return [name for name in empty if name.removesuffix("weight") + "output_mask" not in tensors]
