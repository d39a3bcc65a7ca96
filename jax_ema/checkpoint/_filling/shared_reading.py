"""Lets the processes that share an array read a slab of its bytes each, and exchange the slabs.

It works on a file's bytes, below any format or rule. So checksums are still verified, and it does
not matter which axis is split. A process holds one whole tensor at a time, as it does alone.
"""

import contextlib
import functools
import operator
from typing import Any

import jax
import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import spans
from jax_ema._files.storage.spans import Read

_LEAST_BYTES = 2**14  # For less, an exchange takes longer than a read.
_MOST_BYTES = 2**26  # In one exchange, and so on each device.
_FAILED = -1


def among(sharding: jax.sharding.Sharding | None) -> contextlib.AbstractContextManager[None]:
    """Inside it, each process that has a part of the sharding must make the same reads."""
    if sharding is None or sharding.is_fully_addressable or not sharding.addressable_devices:
        return contextlib.nullcontext()
    devices = sorted(sharding.device_set, key=operator.attrgetter("process_index", "id"))
    return spans.reading_through(functools.partial(_read, jax.sharding.Mesh(devices, "slabs")))


def _read(mesh: jax.sharding.Mesh, read: Read, start: int, size: int) -> np.ndarray:
    if size < _LEAST_BYTES:
        return read(start, size)
    whole = np.empty(size, np.uint8)
    for at in range(0, size, _MOST_BYTES):
        count = min(_MOST_BYTES, size - at)
        whole[at : at + count] = _exchange(mesh, read, start + at, count)
    return whole


def _exchange(mesh: jax.sharding.Mesh, read: Read, start: int, size: int) -> np.ndarray:
    """A slab goes with a mark of its place in the file, or of a failure, so that all notice one."""
    own = [n for n, device in enumerate(mesh.devices) if device in mesh.local_devices]
    width = -(-size // mesh.size)
    slabs, mark, failure = np.zeros(len(own) * width, np.uint8), start % 2**31, None
    first = min(own[0] * width, size)
    count = min(len(slabs), size - first)
    try:
        slabs[:count] = read(start + first, count)
    except Exception as error:
        mark, failure = _FAILED, error
    with jax.set_mesh(mesh):
        place = functools.partial(
            jax.make_array_from_process_local_data, jax.NamedSharding(mesh, jax.P("slabs"))
        )
        shared = _gather(place(slabs), place(np.full(len(own), mark, np.int32)))
    data, marks = (np.asarray(array.addressable_data(0)) for array in shared)
    if failure is not None:
        raise failure
    if (marks != mark).any():
        raise CheckpointError(
            "Another process could not read its share of the file, and has the cause."
            if _FAILED in marks
            else "The processes are reading different tensors. Give all the same file and rules."
        )
    return data[:size]


@functools.partial(jax.jit, out_shardings=jax.P())
def _gather(*arrays: jax.Array) -> Any:
    return arrays
