"""The device axis that `pmap` leaves on every leaf of a state."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.formats.contents import Contents
from jax_ema._files.index import values
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import last, parent

_LOOKS, _LOOK_BYTES = 16, 2**22  # How many leaves are sampled, and how large one may be.
_CONSIDERED = 1024
# Each device may keep batch statistics of its own.
_PER_DEVICE = {"mean", "var", "average", "hidden"}


def mark(index: Index) -> Index:
    """The index, with the length of its device axis if it has one."""
    length = _find_device_count(index)
    if length is None:
        return index
    return dataclasses.replace(index, contents=dataclasses.replace(index.contents, replicas=length))


def drop_axis(index: Index) -> Index:
    """The index of one device's copy. What this package exported stays as it was written."""
    if not index.contents.metadata.keys().isdisjoint({"weights", "snapshot"}):
        return mark(index)
    if _find_device_count(index) is None:
        return index
    single = {t: _take_first(name, t, index) for name, t in _list_shaped(index).items()}
    contents = _replace_in_contents(index.contents, single)
    return Index.of(dataclasses.replace(contents, dropped_replicas=True))


def _find_device_count(index: Index) -> int | None:
    tensors = _list_shaped(index)
    length = _find_common_length(tensors)
    if length is None or _has_single_optimizer(index):
        return None
    return length if _are_replicas(tensors, length) else None


def _has_single_optimizer(index: Index) -> bool:
    """Under `pmap`, even an optimizer's count has the axis. One without it trains an ensemble."""
    counts = (name for name in index.by_leaf.get("count", ()) if not index.entries[name].shape)
    return any(index.has(parent(name), moment) for name in counts for moment in ("mu", "nu"))


def _list_shaped(index: Index) -> Tensors:
    """The leaves that have axes. A PyTorch file has none that count."""
    if index.contents.framework == "pytorch":
        return {}
    return {k: t for k, t in index.entries.items() if isinstance(t, Tensor) and t.shape}


def _find_common_length(tensors: Tensors) -> int | None:
    lengths = {tensor.shape[0] for tensor in tensors.values()}
    return lengths.pop() if len(lengths) == 1 and len(tensors) > 1 and 0 not in lengths else None


def _are_replicas(tensors: Tensors, length: int) -> bool:
    """Equal slices show it only where they are not constant, and one slice only by its counter."""
    has_counter = any(
        len(t.shape) == 1 and last(k) in keywords.COUNTERS for k, t in tensors.items()
    )
    if length == 1:
        return has_counter
    is_telling = has_counter
    for first, final in map(_sample_ends, _choose_weights(tensors)):
        if not np.array_equal(first, final, equal_nan=True):
            return False
        is_telling = is_telling or bool(first.std())
    return is_telling


def _choose_weights(tensors: Tensors) -> list[Tensor]:
    """Some of every size that are cheap to sample, and the smallest.

    Biases may start alike, and an ensemble may share its largest layers.
    """
    spread = list(tensors)[:: len(tensors) // _CONSIDERED + 1]
    shared = (tensors[name] for name in spread if _is_shared(name, tensors[name]))
    weights = sorted(shared, key=lambda tensor: tensor.nbytes)
    cheap = [tensor for tensor in weights if tensor.stretch or tensor.nbytes <= _LOOK_BYTES]
    stride = len(cheap) // _LOOKS + 1
    return [*reversed(cheap)][::stride] + weights[:1]


def _is_shared(name: str, tensor: Tensor) -> bool:
    """Whether every device must have the same value. Random keys and statistics need not."""
    keys, is_vector = name.split("."), sum(size > 1 for size in tensor.shape[1:]) < 2
    is_statistic = "batch_stats" in keys or (
        keys[-1] in _PER_DEVICE and is_vector and "params" not in keys
    )
    return dtypes.is_float(tensor.dtype) and bool(tensor.size) and not is_statistic


def _sample_ends(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The same stretch of the first slice and of the last."""
    size = tensor.size // tensor.shape[0]
    count = min(size, values.GLANCE)
    first, final = (tensor.elements(start, count) for start in (0, tensor.size - size))
    return first.astype(float), final.astype(float)


def _take_first(name: str, tensor: Tensor, index: Index) -> Tensor:
    def load() -> np.ndarray:
        array = tensor.load()
        is_equal = functools.partial(np.array_equal, array[0], equal_nan=True)
        if _is_shared(name, tensor) and not all(map(is_equal, array[1:])):
            raise CheckpointError(
                f"{name} differs between the devices of {index.path}, so its first axis may be an "
                "ensemble's, and not pmap's. To keep that, pass unreplicate=False "
                "(--no-unreplicate)."
            )
        return np.array(array[0])

    return Tensor(tensor.dtype, tensor.shape[1:], load, (tensor.identity, "first"), tensor.stretch)


def _replace_in_contents(contents: Contents, new: dict[Tensor, Tensor]) -> Contents:
    members = {key: _replace_in_contents(member, new) for key, member in contents.members.items()}
    return dataclasses.replace(contents, root=_replace(contents.root, new), members=members)


def _replace(node: Any, new: dict[Tensor, Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _replace(child, new) for key, child in node.items()}
    if isinstance(node, list):
        return [_replace(child, new) for child in node]
    return new.get(node, node) if isinstance(node, Tensor) else node
