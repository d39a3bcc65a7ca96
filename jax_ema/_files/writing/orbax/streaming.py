"""Saves lazy tensors as ordinary Orbax arrays, with a few in memory at a time."""

import asyncio
import inspect
import itertools
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.writing.orbax import interrupts

_BATCH_BYTES = 2**24
_EAGER = (jax.Array, np.ndarray, int, float, str)  # A model's random keys and settings.


class _Handler(ocp.type_handlers.NumpyHandler):
    """It keeps an error for later. Orbax would raise it at once, while its other writes go on."""

    error: Exception | None = None

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        ends = itertools.accumulate(tensor.nbytes for tensor in values)
        rows = zip(ends, values, infos, args, strict=True)
        for _, batch in itertools.groupby(rows, lambda row: row[0] // _BATCH_BYTES):
            _, tensors, their_infos, their_args = zip(*batch, strict=True)
            try:
                interrupts.stop_if_asked()
                arrays = [tensor.load() for tensor in tensors]
            except Exception as error:
                self.error = error
                break
            writes = await super().serialize(arrays, their_infos, their_args)
            await asyncio.gather(*(asyncio.to_thread(write.result) for write in writes))
            del arrays, writes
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
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=items)) as saver:
            state = ocp.args.Composite(state=ocp.args.PyTreeSave(tree))
            saver.save(path, args=state, custom_metadata=custom_metadata)
    finally:
        if handler.error is not None:
            raise handler.error from handler.error.__cause__
