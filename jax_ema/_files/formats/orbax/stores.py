"""Checks that the TensorStore inside an Orbax folder is whole."""

from pathlib import Path

from jax_ema._files.formats import zarr_arrays
from jax_ema._files.formats.orbax import tree_index
from jax_ema._files.storage import failures, limits

_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, limits.Malformed)


def lists_every_array(tree: Path) -> bool:
    """Whether the store of one tree has each array that its index names. No values are read."""
    try:
        leaves, keys = tree_index.read(tree).leaves, zarr_arrays.open_store(tree).list().result()
        stored = {key.decode().partition("/")[0] for key in keys}
        wanted = {leaf.name.partition("/")[0] for leaf in leaves if leaf.is_array}
    except _DAMAGE as error:
        failures.raise_if_outside(tree, error)
        return False
    return bool(leaves) and wanted <= stored


def is_whole(tree: Path) -> bool:
    """Whether every array of one tree is there. It reads them all."""
    if not lists_every_array(tree):
        return False
    try:
        store = zarr_arrays.open_store(tree)
        return all(store.read(key).result().state == "value" for key in store.list().result())
    except _DAMAGE as error:
        failures.raise_if_outside(tree, error)
        return False
