"""Which weights a mask selects."""

import numbers
import sys
from typing import Any

import jax
import numpy as np
import optax

from jax_ema._base.errors import describe, listing
from jax_ema._base.frameworks import get_class
from jax_ema._trees import paths
from jax_ema._trees.paths import Path

NOTHING_SELECTED = "The mask selects no weight, so there is no average. Make it True for some."


def is_filter(mask: Any) -> bool:
    """Whether it is one of NNX's filters, such as a type of Variable, or a tuple of those."""
    if type(mask) in (tuple, list):
        return bool(mask) and all(map(is_filter, mask))
    is_type = isinstance(mask, type) and issubclass(mask, get_class("flax.nnx", "Variable"))
    return is_type or type(mask).__module__ == "flax.nnx.filterlib"


def select(mask: Any, tree: Any, leaves: dict[Path, Any]) -> dict[Path, Any]:
    if is_filter(mask):
        flags = _apply_filter(mask, tree)
    else:
        # An Equinox model filled with booleans is callable, yet it is a mask already.
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        flags = paths.covered(tree, mask(tree) if is_function else mask)
    uncovered = [paths.show(path) for path in leaves if paths.is_hole(flags.get(path))]
    if uncovered:
        raise ValueError(
            "The mask must give True or False for every weight, or for a subtree above it."
            + listing("not covered", uncovered)
        )
    unclear = [f"{paths.show(p)}: {_show(flags[p])}" for p in leaves if not _is_flag(flags[p])]
    if unclear:
        raise TypeError(
            "The mask must give True or False for each weight, as in optax.masked, and not names, "
            "labels or arrays. Compare labels with the one that you want, as in "
            'jax.tree.map(lambda label: label == "ema", labels).' + listing("it gives", unclear)
        )
    return {path: leaf for path, leaf in leaves.items() if flags[path]}


def _is_flag(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real | np.bool_ | np.ndarray | jax.Array)
    return is_number and np.ndim(value) == 0 and value in (False, True)


def _show(value: Any) -> str:
    return describe(value) if getattr(value, "shape", ()) else repr(value)


def require_excuse_for_none(mask: Any, tree: Any) -> None:
    """Raises for a mask that selects no weight, since the trained ones would pass for an average.

    The tree may be only a part of the weights, as under `optax.partition`.
    """
    if is_filter(mask):
        raise ValueError(
            f"The mask {mask} matches no weight. A filter by type needs the Variables, as "
            "nnx.Optimizer and nnx.state give them, and `wrt` must include that type."
        )
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, optax.MaskedNode))
    if nodes and not any(map(paths.is_hole, nodes)):
        raise ValueError(NOTHING_SELECTED)


def _apply_filter(mask: Any, tree: Any) -> dict[Path, bool]:
    accepts = sys.modules["flax.nnx.filterlib"].to_predicate(mask)
    nodes = jax.tree.leaves_with_path(tree, lambda node: paths.is_nnx(node, "Variable"))
    return {
        paths.key_of(path): accepts(
            tuple(int(k) if k.isdecimal() else k for k in paths.spell(path)), node
        )
        for path, node in nodes
    }
