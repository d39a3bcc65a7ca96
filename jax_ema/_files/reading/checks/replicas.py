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
from jax_ema._files.index.locations import last

_LOOKS, _LOOK_BYTES = 8, 2**22  # How many leaves are sampled, and how large one may be.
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
    return length if length is not None and _are_replicas(tensors, length) else None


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
    samples = [_sample_ends(tensor) for tensor in _choose_weights(tensors)]
    is_telling = has_counter or any(first.std() for first, _ in samples)
    return is_telling and all(np.array_equal(*ends, equal_nan=True) for ends in samples)


def _choose_weights(tensors: Tensors) -> list[Tensor]:
    """The largest that are cheap to sample, or else the smallest. Biases may start alike."""
    spread = list(tensors)[:: len(tensors) // _CONSIDERED + 1]
    shared = (tensors[name] for name in spread if _is_shared(name, tensors[name]))
    weights = sorted(shared, key=lambda tensor: tensor.nbytes)
    cheap = [tensor for tensor in weights if tensor.stretch or tensor.nbytes <= _LOOK_BYTES]
    return cheap[-_LOOKS:] or weights[:1]


def _is_shared(name: str, tensor: Tensor) -> bool:
    """Whether every device must have the same value. Random keys and statistics need not."""
    is_statistic = last(name) in _PER_DEVICE or "batch_stats" in name.split(".")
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
                f"{name} differs between the devices of {index.path}. Pass unreplicate=False "
                "(--no-unreplicate), and choose among them yourself."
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
