"""A stored tree's structure, with each leaf as Orbax takes it for a target."""

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint
from etils import epath
from orbax.checkpoint import metadata, type_handlers

from jax_ema._files.formats.orbax import orbax_reader, tree_index


def read(folder: pathlib.Path, for_orbax: epath.Path, checkpoint: pathlib.Path) -> Any:
    """One item's tree of shapes, numbers and strings. `for_orbax` is another path to `folder`.

    Orbax gives the structure, but is kept from opening the arrays. It would look up each one's
    sharding too, which takes seven times as long.
    """
    names = [leaf.name for leaf in tree_index.read(folder).leaves if leaf.is_array]
    arrays = dict(zip(names, orbax_reader.open_arrays(folder, checkpoint, names), strict=True))

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, metadata.StringMetadata):
            return ""
        if isinstance(leaf, metadata.ScalarMetadata):
            return np.zeros((), leaf.dtype).item()
        return jax.ShapeDtypeStruct(arrays[leaf.name].shape, arrays[leaf.name].dtype)

    registry = type_handlers.create_type_handler_registry(
        (jax.Array, _UnopenedJaxArrays()),
        (np.ndarray, _UnopenedNumpyArrays()),
        (float, type_handlers.ScalarHandler()),
        (str, type_handlers.StringHandler()),
    )
    # Orbax's newer interface cannot describe a tree that has a Python bool in it.
    handler = orbax.checkpoint.PyTreeCheckpointHandler(type_handler_registry=registry)
    return jax.tree.map(describe, handler.metadata(for_orbax).tree)


class _Unopened:
    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        return [metadata.Metadata(name=info.name, directory=None) for info in infos]


class _UnopenedJaxArrays(_Unopened, type_handlers.ArrayHandler):
    pass


class _UnopenedNumpyArrays(_Unopened, type_handlers.NumpyHandler):
    pass
