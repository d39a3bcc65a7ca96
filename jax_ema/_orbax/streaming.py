"""Saves lazy tensors as ordinary Orbax arrays, with a few in memory at a time."""

import asyncio
import inspect
import itertools
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jax_ema._weights.tensors import Tensor

_BATCH_BYTES = 2**24
_EAGER = (jax.Array, np.ndarray, int, float, str)  # A model's random keys and settings.


class _Handler(ocp.type_handlers.NumpyHandler):
    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        ends = itertools.accumulate(tensor.nbytes for tensor in values)
        rows = zip(ends, values, infos, args, strict=True)
        for _, batch in itertools.groupby(rows, lambda row: row[0] // _BATCH_BYTES):
            _, tensors, their_infos, their_args = zip(*batch, strict=True)
            writes = await super().serialize([t.load() for t in tensors], their_infos, their_args)
            await asyncio.gather(*(asyncio.to_thread(write.result) for write in writes))
            del writes
        return []


def save(path: str, tree: Any, custom_metadata: Any) -> None:
    usual = [(kind, ocp.type_handlers.get_type_handler(kind)) for kind in _EAGER]
    known = inspect.signature(_Handler).parameters  # Older versions of Orbax always copy.
    handler = _Handler(**dict.fromkeys(known.keys() & {"deepcopy_host_arrays"}, False))
    types = ocp.type_handlers.create_type_handler_registry((Tensor, handler), *usual)
    items = ocp.handlers.DefaultCheckpointHandlerRegistry()
    items.add(
        "state",
        ocp.args.PyTreeSave,
        ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=types),
    )
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=items)) as checkpointer:
        state = ocp.args.Composite(state=ocp.args.PyTreeSave(tree))
        checkpointer.save(path, args=state, custom_metadata=custom_metadata)
