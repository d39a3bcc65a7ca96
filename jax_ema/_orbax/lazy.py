"""A checkpoint's leaves as tensors that are read on demand."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_ema._core import paths, placement
from jax_ema._core.paths import Path
from jax_ema._orbax.reading import Stored
from jax_ema._weights.tensors import Tensor

_BATCH_BYTES = 2**25


def tensors(stored: Stored, wanted: Mapping[str, Path]) -> dict[str, Tensor]:
    """The leaf at each stored path. Each read walks the whole tree, so neighbours share one."""
    held = paths.named(stored.tree)
    batches: list[list[Path]] = [[]]
    current: dict[Path, Any] = {}

    def load(batch: int, path: Path) -> np.ndarray:
        if path not in current:
            current.clear()
            current.update(stored.read(dict.fromkeys(batches[batch])))
        value = current.pop(path)
        return np.asarray(jax.random.key_data(value) if placement.is_key(value) else value)

    found, size = {}, 0
    for name, path in wanted.items():
        leaf = held[path]
        if size >= _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(path)
        size += math.prod(leaf.shape) * leaf.dtype.itemsize
        load_leaf = functools.partial(load, len(batches) - 1, path)
        found[name] = Tensor(leaf.dtype, tuple(leaf.shape), load_leaf)
    return found
