"""Which weights a mask selects."""

import sys
from typing import Any

import jax

from jax_ema._core import paths
from jax_ema._core.paths import Path
from jax_ema._errors import listing


def is_filter(mask: Any) -> bool:
    """Whether it is one of NNX's filters, such as a type of Variable, or a tuple of those."""
    if type(mask) in (tuple, list):
        return bool(mask) and all(map(is_filter, mask))
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    is_type = isinstance(mask, type) and issubclass(mask, variable)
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
    return {path: leaf for path, leaf in leaves.items() if flags[path]}


def _apply_filter(mask: Any, tree: Any) -> dict[Path, bool]:
    accepts = sys.modules["flax.nnx.filterlib"].to_predicate(mask)
    nodes = jax.tree.leaves_with_path(tree, lambda node: paths.is_nnx(node, "Variable"))
    return {
        paths.key_of(path): accepts(
            tuple(int(k) if k.isdecimal() else k for k in paths.spell(path)), node
        )
        for path, node in nodes
    }
