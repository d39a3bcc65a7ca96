"""Distances and weighted sums between checkpoints, one tensor at a time."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jax_ema._errors import CheckpointError, differences
from jax_ema._transfer.taken import Taken
from jax_ema._weights import tensors
from jax_ema._weights.sums import weighted_sums
from jax_ema._weights.tensors import Tensor

_CHUNK = 2**20


def distance(a: Tensor, b: Tensor) -> tuple[float, float]:
    """The largest difference, and the differences' norm relative to the larger tensor's."""
    left, right = a.load().reshape(-1), b.load().reshape(-1)
    wide = complex if "c" in (a.dtype.kind, b.dtype.kind) else float
    largest, squares = np.float64(0), np.zeros(3)
    for start in range(0, len(left), _CHUNK):
        x, y = (side[start : start + _CHUNK].astype(wide) for side in (left, right))
        with np.errstate(all="ignore"):
            gap = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
            largest = np.maximum(largest, gap.max())
            squares += [gap @ gap, *(np.sum(np.abs(v[np.isfinite(v)]) ** 2) for v in (x, y))]
    return float(largest), float(np.sqrt(squares[0] / (squares[1:].max() or 1)))


def decayed_shares(decay: float, count: int) -> np.ndarray:
    """Those of an average that starts as the first checkpoint and takes in each later one."""
    shares = (1 - decay) * decay ** np.arange(count - 1, -1, -1.0)
    shares[0] = decay ** (count - 1)
    return shares


def merged(sources: list[tuple[str, Taken]], shares: np.ndarray) -> Taken:
    """The weighted sum, in the last source's types. Integer tensors are the last one's."""
    last_label, last = sources[-1]
    for label, taken in sources[:-1]:
        if problems := differences(taken.tensors, last.tensors, (label, last_label)):
            raise CheckpointError(f"Only checkpoints of one model can be merged.{problems}")

    def one(name: str, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[name]}

    def load(name: str) -> np.ndarray:
        parts = [(label, functools.partial(one, name, taken.tensors)) for label, taken in sources]
        (total,) = weighted_sums(parts, shares[None], len(parts) - 1, np.float64)
        return tensors.cast(name, total[name], last.tensors[name].dtype)

    found = {
        name: Tensor(
            t.dtype,
            t.shape,
            functools.partial(load, name),
            tuple(s.tensors[name].identity for _, s in sources),
        )
        for name, t in last.tensors.items()
    }
    return dataclasses.replace(last, role="ema", tensors=found, count=None, settings={})
