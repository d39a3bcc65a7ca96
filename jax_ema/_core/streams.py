"""Random streams of its own for an NNX model that is a copy of another."""

from typing import Any, TypeVar

import jax
import numpy as np

from jax_ema._trees import paths, placement

Model = TypeVar("Model")
_FORK = np.uint32(2**32 - 1)  # A stream folds its count into its key, and never counts this far.


def fork(model: Model, step: Any) -> Model:
    """The model with new keys in its `nnx.Rngs`, which depend on the old ones and on the step."""
    tree, join = paths.split_nnx(model)
    nodes = paths.named(tree, lambda node: paths.is_nnx(node, "Variable"))
    streams = [path for path, node in nodes.items() if paths.is_nnx(node, "RngKey")]
    if not streams:
        return model
    leaves = paths.named(tree)
    new = {
        path: placement.place_like(_fork_key(placement.read_ref(leaves[path]), step), leaves[path])
        for path in streams
    }
    forked: Model = join(paths.replace(tree, new))
    return forked


def _fork_key(key: jax.Array, step: Any) -> jax.Array:
    """`nnx.split_rngs` and `nnx.vmap` give a stream an array of keys."""
    if key.ndim > (0 if placement.is_key(key) else 1):
        return jax.vmap(_fork_key, (0, None))(key, step)
    return jax.random.fold_in(jax.random.fold_in(key, _FORK), step)
