"""Reads a few tensors ahead of their use, so that waiting and decompressing overlap."""

import collections
import concurrent.futures
from collections.abc import Iterable, Iterator

import numpy as np

from jax_ema._base.weights.tensors import Tensor

_THREADS = 4
_MOST_TENSORS, _MOST_BYTES = 32, 2**26  # A larger tensor is read by itself.


def load_each(tensors: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """Their values, in order."""
    pending: collections.deque[tuple[int, concurrent.futures.Future[np.ndarray]]]
    pending, held = collections.deque(), 0
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        for tensor in tensors:
            while pending and (held + tensor.nbytes > _MOST_BYTES or len(pending) == _MOST_TENSORS):
                held -= pending[0][0]
                yield pending.popleft()[1].result()
            pending.append((tensor.nbytes, pool.submit(tensor.load)))
            held += tensor.nbytes
        while pending:
            yield pending.popleft()[1].result()
