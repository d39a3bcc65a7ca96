"""Takes an average out of a state. Nothing is changed in place."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_ema._base.errors import listing, warn
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import blend, streams, taking
from jax_ema._core import state as states
from jax_ema._core.splitting import Axes, Split
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path

Tree = TypeVar("Tree")


def ema_params(state: Any, like: Any = None, *, name: str | None = None) -> Any:
    """The averaged weights, in new buffers that survive a later donating step.

    Until its first call, a link reads as the trained weights. No gradient flows to those.

    Args:
        state: Any pytree that holds the average: an optimizer state, a `TrainState`, an
            `nnx.Optimizer`. States over disjoint weights are merged.
        like: The trained weights, or Linen's whole variables. The result has their structure,
            dtypes and placement, and takes from them what is not averaged. Without it, the leaves
            that a mask left out are None.
        name: Which average, where there are several.

    Returns:
        A tree like the weights.

    Raises:
        ValueError: `state` has no such average, or the weights do not match it; or the average is
            wrong, because its link is not last or its schedule gave a decay above 1.
    """
    if like is not None:
        weights = paths.split_nnx(like)[0]
        levels = taking.place_links(state, weights, name)
        name, found = taking.choose(state, name, levels)
        parts = align(state, weights, name, {at: levels[at] for at in found})
        _warn_of_other_names(state, weights, name, levels, parts)
        return _fill(like, parts)
    name, found = taking.choose(state, name)
    links, axes = states.find(state), states.find_split(state)
    return merge_parts(
        jax.tree.map(
            functools.partial(_copy_whole, axes.get(at, ())),
            taking.start_with_params(state, at, links[at], name, part),
        )
        for at, part in found.items()
    )


def align(state: Any, weights: Any, name: str, levels: Mapping[Path, str]) -> list[Any]:
    """Some states' parts of an average, each as it lies in `weights`, with holes for the rest.

    `levels` is from `taking.place_links`.
    """
    links, axes, leaves = states.find(state), states.find_split(state), paths.named(weights)
    parts = []
    for at, level in levels.items():
        part = _gather_traced(axes.get(at, ()), links[at][AVERAGES][name])
        own = paths.below(leaves, (level,)) if level else leaves
        parts.append(_put_into(level, taking.start_with(own, links[at], name, part)))
    averaged = [".".join(path) for part in parts for path in paths.named(part)]
    if any(levels.values()) and len(set(averaged)) < len(averaged):
        raise states.explain_repeat(name, levels)
    is_all = all(at in levels or name not in own[AVERAGES] for at, own in links.items())
    return [*parts, dict.fromkeys(covering.list_other_collections(weights, averaged, is_all))]


def _put_into(level: str, part: Any) -> Any:
    return {level: part} if level else part


def _copy_whole(axes: Axes, leaf: jax.Array) -> jax.Array:
    return jnp.copy(_gather(axes, leaf))


def _gather(axes: Axes, leaf: jax.Array) -> jax.Array:
    """A leaf of the average on the device, without the split of `shard_over`."""
    leaf = placement.to_device(placement.read_ref(leaf))
    split = Split.find(axes, [leaf]) if axes and blend.is_averaged(leaf) else None
    return split.gather(leaf) if split else leaf


def _gather_traced(axes: Axes, part: Any) -> Any:
    """A real array can go to `like`'s sharding, but a tracer does not know that."""
    return jax.tree.map(lambda x: _gather(axes, x) if isinstance(x, jax.core.Tracer) else x, part)


def _warn_of_other_names(
    state: Any, weights: Any, name: str, levels: Mapping[Path, str], parts: Collection[Any]
) -> None:
    links = states.find(state)
    others = [
        (other, _put_into(level, part))
        for at, level in levels.items()
        for other, part in links[at][AVERAGES].items()
        if name not in links[at][AVERAGES]
    ]
    wanted = paths.named(weights).keys() - leaves_of(parts).keys() if others else set()
    for other, part in others:
        if skipped := sorted(wanted & paths.named(part).keys()):
            warn(
                f"These are averaged only under the name {other!r}, so they keep their trained "
                f"values. Pass the result through a second call with name={other!r}."
                + listing("leaves", map(paths.show, skipped))
            )


def ema_model(state: Any, model: Tree, *, name: str | None = None) -> Tree:
    """A new, independent NNX or Equinox model with the averaged weights.

    What the average does not cover, such as batch statistics or frozen weights, is copied from
    `model`, and no gradient flows through it. An NNX model gets random streams of its own, which
    differ from step to step, so a teacher does not draw its student's dropout masks.

    Args:
        state: As in `ema_params`.
        model: The trained model.
        name: Which average, where there are several.

    Returns:
        A model of the same type.

    Raises:
        ValueError: As in `ema_params`.
    """
    result: Tree = ema_params(state, model, name=name)
    return streams.fork(result, sum(map(states.read_count, states.find(state).values())))


def _fill(like: Any, parts: Collection[Any]) -> Any:
    """A copy of `like`, with the averaged leaves wherever the average has one."""
    like, join = paths.split_nnx(like)
    leaves = pair_leaves(like, parts, "like")
    averaged = leaves_of(parts)
    empty = [p for p, leaf in leaves.items() if placement.is_abstract(leaf) and p not in averaged]
    if empty:
        raise ValueError(
            "These leaves are not averaged, so `like` must hold their real values."
            + listing("abstract", map(paths.show, empty))
        )
    new = {path: placement.place_weight(averaged[path], leaves[path]) for path in averaged}
    for path, leaf in leaves.items():
        if path not in averaged:
            new[path] = placement.place_like(placement.hold(leaf), leaf)
    return join(paths.replace(like, new))


def leaves_of(parts: Iterable[Any]) -> dict[Path, Any]:
    return {path: leaf for part in parts for path, leaf in paths.named(part).items()}


def pair_leaves(tree: Any, parts: Collection[Any], side: str) -> dict[Path, Any]:
    """The tree's leaves. Each must be averaged or be known to have been left out."""
    leaves, averaged = paths.named(tree), leaves_of(parts)
    left_out = set().union(*(paths.left_out(tree, part) for part in parts))
    # In NNX, the optimizer's `wrt` filter leaves Variables out and keeps no trace of them.
    if paths.is_nnx(tree, "State") or paths.is_nnx(tree, "Module"):
        left_out = set(leaves)
    relevant = {
        path: leaf
        for path, leaf in leaves.items()
        if path in averaged or (placement.is_array(leaf) and path not in left_out)
    }
    problems = paths.mismatch(relevant, averaged, (side, "the average"))
    if problems:
        raise ValueError(
            f"The tree does not match the average.{problems}\n"
            "Pass a tree with the structure of the one that init was given."
        )
    return leaves


def merge_parts(parts: Iterable[Any]) -> Any:
    """One tree from disjoint parts, with None for what is left out and no optimizer wrappers."""

    def unwrap(node: Any) -> Any:
        node = paths.unbox(node) if paths.is_nnx(node, "OptState") else node
        return None if paths.is_hole(node) else node

    def stop(node: Any) -> bool:
        return paths.is_hole(node) or paths.is_nnx(node, "OptState")

    return functools.reduce(_merge, (jax.tree.map(unwrap, part, is_leaf=stop) for part in parts))


def _merge(left: Any, right: Any) -> Any:
    if not jax.tree.leaves(left) or not jax.tree.leaves(right):
        return right if left is None or jax.tree.leaves(right) else left
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        keys = dict.fromkeys((*left, *right))
        return type(left)({key: _merge(left.get(key), right.get(key)) for key in keys})  # type: ignore[call-arg]
    structure: Any
    ours, structure = jax.tree.flatten(left, lambda node: node is not left)
    theirs, other = jax.tree.flatten(right, lambda node: node is not right)
    if structure != other or jax.tree_util.treedef_is_leaf(structure):
        raise ValueError("The states average unrelated trees. Pass only the one that you want.")
    return jax.tree.unflatten(structure, map(_merge, ours, theirs))
