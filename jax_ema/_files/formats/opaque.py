"""Stands in for bytes that no reader understands, so that they do not vanish."""

import math
import re
from collections.abc import Iterable

import numpy as np

from jax_ema._base.weights.tensors import Opaque
from jax_ema._files.storage.spans import Span

_FEWEST_BYTES = 64  # Less is a date, an identifier or a seed.
_SAMPLE_BYTES = 2**12
# A zip, a pickle, a NumPy array, a msgpack map and a safetensors header.
_CHECKPOINT = re.compile(
    rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|[\x81-\x8f][\xa1-\xbf\xd9][\w.]|....\x00{4}\{",
    re.DOTALL,
)
# Weights are zero or lie between these. Random bytes mostly do not.
_SMALLEST, _LARGEST, _MOSTLY = 1e-12, 1e4, 0.95


def describe(kind: str, data: Span, shapes: Iterable[tuple[int, ...]] = ()) -> Opaque | None:
    """`shapes` are the tuples of integers that the same object holds."""
    if data.size < _FEWEST_BYTES:
        return None
    head = data.read(0, min(data.size, _SAMPLE_BYTES) // 8 * 8)
    has_shape = any(math.prod(shape) * n == data.size for shape in shapes for n in (2, 4, 8))
    may_be_weights = (
        has_shape or bool(_CHECKPOINT.match(head.tobytes())) or _looks_like_floats(head)
    )
    return Opaque(kind, data.size, may_be_weights)


def _looks_like_floats(data: np.ndarray) -> bool:
    """Two bfloat16 values read as about one float32, and so do most pairs of float16."""
    if data.max() < 0x80 and data.min() > 0:
        return False
    for dtype in ("<f4", "<f8"):
        with np.errstate(invalid="ignore"):
            sizes = np.abs(data.view(dtype))
            usual = (sizes > _SMALLEST) & (sizes < _LARGEST)
        if usual.any() and (usual | (sizes == 0)).mean() > _MOSTLY:
            return True
    return False
