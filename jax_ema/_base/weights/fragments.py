"""Tells one rank's flat pieces of the weights, as FSDP and ZeRO leave them, from whole weights."""

from collections.abc import Iterable, Mapping

from jax_ema._base.errors import CheckpointError, describe, listing
from jax_ema._base.weights.tensors import Tensor


def require_none(tensors: Mapping[str, Tensor], whole: Mapping[str, Tensor] | None = None) -> None:
    """`whole` has the same weights with their true shapes, if anything does."""
    if names := _list_fragments(tensors, whole or {}):
        raise refuse(f"{name} {describe(tensors[name])}" for name in names)


def refuse(lines: Iterable[str]) -> CheckpointError:
    return CheckpointError(
        "it holds one rank's flat pieces of the weights, as FSDP and ZeRO keep them, and the rest "
        "is not in it. Save the model's full state dict, and gather the average likewise."
        + listing("pieces", lines)
    )


def list_flat_weights(tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers' weights, if not one of them has two axes."""
    if any(len(t.shape) != 1 and name.endswith(".weight") for name, t in tensors.items()):
        return []
    return [name for name in tensors if name.endswith(".weight")]


def _list_fragments(tensors: Mapping[str, Tensor], whole: Mapping[str, Tensor]) -> list[str]:
    flat = list_flat_weights(tensors)
    empty = [name for name, t in tensors.items() if t.shape == (0,) and name.endswith(".weight")]
    flattened = [name for name in flat if name in whole and len(whole[name].shape) > 1]
    return empty or flattened or _list_misfits(flat, tensors)


def _list_misfits(flat: Iterable[str], tensors: Mapping[str, Tensor]) -> list[str]:
    """A misfit is a sign only in PyTorch's layers, and none of their names has an empty part."""
    misfits = [name for name in flat if _misfits_bias(name, tensors)]
    if misfits and any("" in name.split(".") for name in tensors):
        return []
    return misfits


def _misfits_bias(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """A norm's weight has one axis too, but as many values as its bias."""
    bias = tensors.get(name.removesuffix("weight") + "bias")
    return (
        bias is not None
        and 1 not in (bias.size, tensors[name].size)
        and bias.size != tensors[name].size
    )
