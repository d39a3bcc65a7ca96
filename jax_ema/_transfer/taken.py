"""One set of weights that was taken from a checkpoint, and a summary of one."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jax_ema._weights.tensors import Tensor

ROLES = {"ema": "the average", "online": "the trained weights", "unlabelled": "the only weights"}


@dataclasses.dataclass
class Taken:
    """Lazy tensors under dotted names.

    Attributes:
        role: A key of `ROLES`.
        tensors: The weights.
        framework: Whose names and axis order they have: "PyTorch" or "Flax".
        count: The average's counter.
        settings: What the source says about the decay.
        nest: Puts values for these names back into the source's own structure.
        rest: Whatever else the checkpoint holds outside its optimizers, such as batch statistics.
        ordered: Whether the names are in the PyTorch model's order.
    """

    role: str
    tensors: dict[str, Tensor]
    framework: str
    count: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    nest: Callable[[Mapping[str, Any]], Any] = dict
    rest: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    ordered: bool = False


def summary(
    role: str, name: str | None, at: str, arrays: Collection[Any], **more: Any
) -> dict[str, Any]:
    """One copy's entry in the report of `inspect`."""
    return {
        "role": role,
        "name": name,
        "at": at,
        "tensors": len(arrays),
        "values": sum(math.prod(array.shape) for array in arrays),
        "bytes": sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays),
        "dtypes": dict(collections.Counter(str(array.dtype) for array in arrays)),
        "count": None,
        "wrappers": [],
        "settings": {},
    } | more
