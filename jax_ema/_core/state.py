"""The state, and how to find it in any pytree. Its field names are a stored format."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ema._core import paths
from jax_ema._core.paths import Path
from jax_ema._errors import listing, warn

AVERAGES = "weight_ema"
RESIDUALS = "residual"
SETTINGS = ("every", "start", "debias")


class WeightEmaState(NamedTuple):
    """The state of `ema` and `averager`: a plain pytree of arrays.

    Attributes:
        count: The calls so far.
        weight_ema: Each average by name, shaped like the weights.
        residual: Each average's carried rounding error. Empty unless `compensated`.
        last_decay: Each average's decay on the last call that changed it; 1 before the first.
        last_rate: `1 - last_decay`, at full relative precision.
        filled: Each average's share that came from updates, which `debias` divides by.
        filled_residual: The rounding error of `filled`.
        every: The setting of the last call, as are `start`, `debias` and `offload`.
    """

    count: jax.Array  # type: ignore[assignment]
    weight_ema: dict[str, Any]
    residual: dict[str, Any]
    last_decay: dict[str, jax.Array]
    last_rate: dict[str, jax.Array]
    filled: dict[str, jax.Array]
    filled_residual: dict[str, jax.Array]
    every: jax.Array
    start: jax.Array
    debias: jax.Array
    offload: jax.Array


# The float32 scalars that a new average has under its name.
FRESH = {"last_decay": 1.0, "last_rate": 0.0, "filled": 0.0, "filled_residual": 0.0}

# The `offload` field has this dtype when it is on, and bool when it is off. `jax.eval_shape` drops
# values and memory kinds but keeps dtypes, so an abstract state still says where it belongs.
OFFLOADED = np.uint8


def find(tree: Any) -> dict[Path, Mapping[str, Any]]:
    """The fields of every state in the tree, by path. Orbax and NNX keep fields, not classes."""

    def is_state(node: Any) -> bool:
        return isinstance(node, WeightEmaState) or (isinstance(node, Mapping) and AVERAGES in node)

    return {
        paths.spell(path): node._asdict() if isinstance(node, WeightEmaState) else node
        for path, node in jax.tree.leaves_with_path(tree, is_state)
        if is_state(node)
    }


def scalar(field: Any) -> Any:
    """The Python value of a field, which NNX may have wrapped."""
    (leaf,) = jax.tree.leaves(field)
    return np.asarray(leaf).item()


def names_in(states: Mapping[Path, Mapping[str, Any]]) -> list[str]:
    return sorted({name for fields in states.values() for name in fields[AVERAGES]})


def choose(tree: Any, name: str | None) -> tuple[str, dict[Path, Any]]:
    """Settles the name, and returns that average's disjoint parts by their states' paths."""
    states = find(tree)
    if not states:
        raise ValueError(
            "There is no weight average here. The first argument must hold the state of an "
            "optimizer whose chain ends in jax_ema.ema(...), or of a jax_ema.averager(...). "
            "optax.ema averages updates, not weights."
        )
    names = names_in(states)
    if name is None and len(names) > 1:
        raise ValueError(f"There are several averages. Pass name= with one of {names}.")
    name = names[0] if name is None else name
    if name not in names:
        raise ValueError(f"There is no average named {name!r}. Pass one of {names}.")
    parts = {
        at: fields[AVERAGES][name] for at, fields in states.items() if name in fields[AVERAGES]
    }
    leaves = [path for part in parts.values() for path in paths.named(part)]
    if len(set(leaves)) < len(leaves):
        raise ValueError(
            f"Several states hold an average named {name!r} of the same weights. Pass only the "
            "one that you want (for a checkpoint, with at= or --at)."
            + listing("states", map(paths.show, parts))
        )
    return name, parts


def warn_unless_last(tree: Any) -> None:
    """Warns about a chain in which another transformation follows the average."""

    def look(node: Any) -> bool:
        links = list(node.values()) if type(node) is collections.OrderedDict else node
        is_chain = type(node) in (tuple, collections.OrderedDict)
        for ours, following in itertools.pairwise(links if is_chain else ()):
            # A caller's pair of two optimizers looks the same as a chain of two chains.
            is_pair = node is tree and type(ours) is type(following) is tuple
            if (
                not is_pair
                and _is_optax(ours)
                and _is_optax(following)
                and find(ours)
                and not find(following)
            ):
                warn(
                    "Another transformation follows jax_ema.ema in its chain, so the average "
                    "does not see the final updates. Make ema the last link."
                )
        return isinstance(node, WeightEmaState)

    jax.tree.leaves(tree, look)


def _is_optax(node: Any) -> bool:
    if type(node) in (tuple, collections.OrderedDict):
        return any(map(_is_optax, node.values() if isinstance(node, dict) else node))
    return isinstance(node, tuple) and type(node).__name__.endswith("State")
