"""A weight of a new shape: stored values where the shapes overlap, and others elsewhere."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._trees import placement

Region = tuple[slice, ...]
_THREADS = 4
_ALIGNMENT = 64  # Bytes.


def can_resize(stored: Any, like: Any) -> bool:
    are_arrays = placement.is_stored_array(stored) and placement.is_array(like)
    if not are_arrays or placement.is_key(like):
        return False
    return len(stored.shape) == len(like.shape) and tuple(stored.shape) != tuple(like.shape)


def grows(stored: Any, like: Any) -> bool:
    """Whether some of `like`'s own values are needed."""
    return any(new > old for old, new in zip(stored.shape, like.shape, strict=True))


def require_values(leaves: Mapping[str, Any]) -> None:
    """These leaves of `like`, by name, are to keep some of their own values."""
    if abstract := sorted(name for name, leaf in leaves.items() if placement.is_abstract(leaf)):
        raise CheckpointError(
            "These leaves keep values of `like`, so it must hold real ones there. Its other leaves "
            "may stay abstract." + listing("abstract", abstract)
        )


class Job(NamedTuple):
    """`read` gives a region of the stored values, in any thread. `like` has the other values.

    It may be abstract unless it `grows`.
    """

    read: Callable[[Region], np.ndarray]
    stored_shape: tuple[int, ...]
    like: Any


def overlay(jobs: Iterable[Job]) -> Iterator[Any]:
    """For each job, a copy of its `like` with the stored values.

    A process reads only what its own shards keep, and holds a few leaves in host memory at a time.
    """
    pending: collections.deque[Callable[[], Any]] = collections.deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for job in jobs:
            pending.append(_begin(pool, job))
            if len(pending) == _THREADS:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


def _begin(pool: ThreadPoolExecutor, job: Job) -> Callable[[], Any]:
    """Starts to fill the shards, and gives the function that places them in the caller's thread."""
    like, sharding = job.like, placement.sharding_of(job.like)
    if sharding is None:
        whole = pool.submit(_fill, job, (slice(None),) * like.ndim, like)
        return lambda: placement.place_like(whole.result(), like, is_ours=True)
    shards = [] if placement.is_abstract(like) else like.addressable_shards
    own = {str(shard.index): shard.data for shard in shards}
    indices = {str(i): i for i in sharding.addressable_devices_indices_map(like.shape).values()}
    blocks = {key: pool.submit(_fill, job, i or (), own.get(key)) for key, i in indices.items()}

    return lambda: jax.block_until_ready(
        jax.make_array_from_callback(like.shape, sharding, lambda i: blocks[str(i)].result())
    )


def _fill(job: Job, index: Region, own: Any) -> np.ndarray:
    """One shard of the result. `own` is the same shard of `like`."""
    read, stored_shape, like = job
    spans = [range(size)[part] for part, size in zip(index, like.shape, strict=True)]
    kept = [range(s.start, min(s.stop, size)) for s, size in zip(spans, stored_shape, strict=True)]
    region = tuple(slice(span.start, span.stop) for span in kept)
    if kept == spans:
        return np.asarray(read(region), like.dtype)
    block, own = _allocate(tuple(map(len, spans)), like.dtype), np.asarray(own)
    for axis, span in enumerate(kept):
        beyond = (*[slice(None)] * axis, slice(len(span), None))
        block[beyond] = own[beyond]
    if all(kept):
        block[tuple(slice(len(span)) for span in kept)] = read(region)
    return block


def _allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX on a CPU can adopt, where it would copy one of NumPy's alignment."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
