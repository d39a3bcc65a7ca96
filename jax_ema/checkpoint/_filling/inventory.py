"""The weights that a model has, as its framework lists them and apart from any conversion."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jax_ema._base.frameworks import is_equinox
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path

# State that belongs to a run and not to the weights, so PyTorch has no counterpart for it.
_RUN_VARIABLES = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_RUN_COLLECTIONS = ("cache", "intermediates", "perturbations")


def is_state_index(node: Any) -> bool:
    return is_equinox(node, "StateIndex", "equinox.nn")


def list_weights(tree: Any) -> dict[Path, Any]:
    """Every array of the tree but for state of a known kind, and each float that is a parameter."""
    leaves = _list_leaves(tree)
    has_floats = any(isinstance(leaf, float) for leaf in leaves.values())
    declared = list_declared_parameters(tree) if has_floats else set()
    return {
        key: leaf
        for key, leaf in leaves.items()
        if _is_weight(leaf) or (isinstance(leaf, float) and key in declared)
    }


def _list_leaves(tree: Any) -> dict[Path, Any]:
    """Less a run's Variables and collections, and the initial values that a `State` replaces."""
    has_state = type(tree) is tuple

    def is_known(node: Any) -> bool:
        return isinstance(node, _RUN_VARIABLES) or (has_state and is_state_index(node))

    leaves = {key: node for key, node in paths.named(tree, is_known).items() if not is_known(node)}
    if not covering.has_collections(tree):
        return leaves
    return {key: leaf for key, leaf in leaves.items() if not key or key[0] not in _RUN_COLLECTIONS}


def _is_weight(leaf: Any) -> bool:
    if isinstance(leaf, nnx.Pytree):  # It has `pytree=False`, and no NNX model holds it.
        return bool(list_weights(nnx.state(leaf)))
    return placement.is_array(leaf) and not placement.is_key(leaf)


def list_declared_parameters(tree: Any) -> set[Path]:
    """The leaves that the framework itself calls parameters. Equinox calls none so."""
    if isinstance(tree, Mapping) and not isinstance(tree, nnx.State):
        parameters = covering.list_parameters(tree)
    else:
        nodes = paths.named(tree, lambda node: isinstance(node, nnx.Variable))
        parameters = {key for key, node in nodes.items() if isinstance(node, nnx.Param)}
    return {key for key in paths.named(tree) if paths.ancestor(key, parameters) is not None}
