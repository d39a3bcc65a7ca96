"""What every reader of a live state does: refuse a wrong average, and give a new link its start."""

from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._base import chains, network_keys
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import blend, decay, masks
from jax_ema._core import state as states
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path

Leaves = dict[Path, Any]


def choose(
    tree: Any, name: str | None, among: Container[Path] | None = None
) -> tuple[str, dict[Path, Any]]:
    """As `state.choose`, for an average that is known to be what it was meant to be."""
    name, parts = choose_last(tree, name, among)
    links = states.find(tree)
    if any(states.had_bad_decay(links[at], name) for at in parts):
        raise ValueError(
            f"The average {name!r} was given {decay.BAD_DECAY}. Correct its schedule. To go on "
            f"from what it holds now, pass the link's weight_ema[{name!r}] to set_ema."
        )
    return name, parts


def choose_last(
    tree: Any, name: str | None, among: Container[Path] | None = None
) -> tuple[str, dict[Path, Any]]:
    """As `choose`, but an average that met a bad decay is given too."""
    name, parts = states.choose(tree, name, among)
    for at in parts:
        if find_culprit(tree, at) is not None:
            raise ValueError(
                f"{chains.MISPLACED}\nIf this is no chain, or what follows changes nothing, pass "
                f"the link's own state, which can always be read. It is at {paths.show(at)}."
            )
    if not jax.tree.leaves(parts):
        raise ValueError(masks.NOTHING_SELECTED)
    return name, parts


def place_links(tree: Any, like: Any, name: str | None) -> dict[Path, str]:
    """The states that `like` asks for, each with its collection. See `covering.place`."""
    links = states.find(tree)
    parts = {
        at: covering.Outline.of(next(iter(fields[AVERAGES].values()), None))
        for at, fields in links.items()
    }
    levels = covering.place(parts, like)
    if name is None or name in states.names_in({at: links[at] for at in levels}):
        return levels
    return dict.fromkeys(links, "") | levels


def find_culprit(tree: Any, at: Path) -> Path | None:
    """The chain or wrapper that changes the updates after the link at a path, if one does."""
    depth = chains.find_culprit(paths.walk(tree, at), at)
    return None if depth is None else at[:depth]


def start_with_params(tree: Any, at: Path, fields: Mapping[str, Any], name: str, part: Any) -> Any:
    """As `start_with`, for a caller who passed no weights but those that the tree may hold."""
    is_new = states.is_new(fields, name)
    if not decay.is_traced(is_new) and not is_new.any():
        return part
    return start_with(find_params(tree, at, part), fields, name, part)


def find_params(tree: Any, at: Path, part: Any) -> Leaves:
    """The trained weights beside a link, in its part's types, if their key says that they are."""
    average = paths.named(part)
    beside = _list_beside(tree, at)
    fitting = {key: _list_fitting(paths.named(node), average) for key, node in beside.items()}
    whole = (key for key, weights in fitting.items() if weights.keys() == average.keys())
    chosen = network_keys.choose(".".join(at), whole)
    if len(chosen) != 1 or not network_keys.is_called_trained(chosen[0].rpartition(".")[2]):
        return {}
    return {path: blend.copy(w, average[path].dtype) for path, w in fitting[chosen[0]].items()}


def _list_beside(tree: Any, at: Path) -> dict[str, Any]:
    """By their locations, the nodes beside the way from the root to a link's optimizer."""
    found: dict[str, Any] = {}
    for depth, node in enumerate(paths.walk(tree, at)[:-1]):
        if chains.has_state_class(node):
            break
        children = paths.without(paths.list_children(node), {at[depth]})
        found |= {".".join((*at[:depth], key)): child for key, child in children.items()}
        if at[depth] in chains.OPTIMIZER_KEYS:
            break
    return found


def _list_fitting(weights: Leaves, average: Leaves) -> Leaves:
    """The weights that have values, under the average's names and in its shapes."""
    arrays = {path: placement.read_ref(w) for path, w in weights.items() if path in average}
    return {
        path: jnp.asarray(weight) if isinstance(weight, int | float | complex) else weight
        for path, weight in arrays.items()
        if not placement.is_abstract(weight)
        and (placement.is_array(weight) or isinstance(weight, int | float | complex))
        and jnp.shape(weight) == average[path].shape
    }


@decay.standard_promotion
def start_with(weights: Leaves, fields: Mapping[str, Any], name: str, part: Any) -> Any:
    """A link's part of an average; until the link's first call, that is these weights."""
    is_new = states.is_new(fields, name)
    is_known = not decay.is_traced(is_new)
    if is_known and not is_new.any():
        return part
    average = paths.named(part)
    weights = {path: placement.hold(w) for path, w in _list_fitting(weights, average).items()}
    if not (is_known and is_new.all()):
        weights = {path: _select(is_new, w, average[path]) for path, w in weights.items()}
    return paths.replace(part, weights)


def _select(is_new: Any, weight: Any, average: Any) -> jax.Array:
    average = placement.to_device(placement.read_ref(average))
    sharding = jax.typeof(average).sharding
    if sharding.mesh.explicit_axes and jax.typeof(weight).sharding != sharding:
        weight = jax.sharding.reshard(weight, sharding)
    flags = is_new.reshape(is_new.shape + (1,) * (average.ndim - is_new.ndim))
    return jnp.where(flags, weight, average)
