"""Takes an average out of a state, or puts one in. Nothing is changed in place."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._core import blend, decay, paths, placement, streams, taking
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._core.splitting import Axes, Split
from jax_ema._errors import listing, warn

Tree = TypeVar("Tree")


def ema_params(state: Any, like: Any = None, *, name: str | None = None) -> Any:
    """The averaged weights, in new buffers that survive a later donating step.

    Until its first call, a link reads as the trained weights. No gradient flows to those.

    Args:
        state: Any pytree that holds the average: an optimizer state, a `TrainState`, an
            `nnx.Optimizer`. States over disjoint weights are merged.
        like: The trained weights. The result has their structure, dtypes and placement, and takes
            from them the leaves that a mask left out. Without it, those leaves are None.
        name: Which average, where there are several.

    Returns:
        A tree like the weights.

    Raises:
        ValueError: `state` has no such average, or the weights do not match it; or the average is
            wrong, because its link is not last or its schedule gave a decay above 1.
    """
    name, found = taking.choose(state, name)
    links, axes = states.find(state), states.find_split(state)
    if like is not None:
        _warn_of_other_names(state, like, name, found.values())
        weights = paths.named(paths.split_nnx(like)[0])
        parts = [
            taking.start_with(weights, links[at], name, _gather_traced(axes.get(at, ()), part))
            for at, part in found.items()
        ]
        return fill(like, parts)
    return merge_parts(
        jax.tree.map(
            functools.partial(_copy_whole, axes.get(at, ())),
            taking.start_with_params(state, at, links[at], name, part),
        )
        for at, part in found.items()
    )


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


def _warn_of_other_names(state: Any, like: Any, name: str, parts: Collection[Any]) -> None:
    averages = (fields[states.AVERAGES] for fields in states.find(state).values())
    others = [named for named in averages if name not in named]
    if not others:
        return
    wanted = paths.named(paths.split_nnx(like)[0]).keys() - set(leaves_of(parts))
    for other, part in (item for named in others for item in named.items()):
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


def set_ema(state: Tree, tree: Any, *, count: int, name: str | None = None) -> Tree:
    """A copy of `state` in which one average is `tree` and the counter is `count`.

    The tree counts as a full average: debiasing ends, and any carried error is cleared. All the
    averages of a state share its counter.

    Args:
        state: As in `ema_params`.
        tree: The new average, shaped like the weights.
        count: The updates that it stands for. Schedules go on from there.
        name: Which average, where there are several.

    Returns:
        The new state, of the same type.

    Raises:
        ValueError: `state` has no such average, or the weights do not match it.
    """
    if not isinstance(count, jax.core.Tracer):
        count = decay.whole("count", count, 0)
    name, parts = states.choose(state, name)
    values = pair_leaves(tree, parts.values(), "the new average")
    old = paths.named(state)
    new: dict[Path, Any] = {}
    for at, part in parts.items():
        new |= states.list_full_average(at, name, count, {p: values[p] for p in paths.named(part)})
        for path, leaf in paths.below(old, (*at, states.RESIDUALS, name)).items():
            new[*at, states.RESIDUALS, name, *path] = np.zeros(leaf.shape, leaf.dtype)
    new = {paths.trim(path): value for path, value in new.items()}
    return paths.replace(state, {p: placement.place_weight(v, old[p]) for p, v in new.items()})


def fill(
    like: Any, parts: Collection[Any], take: Callable[[Any, Any], Any] = placement.place_weight
) -> Any:
    """A copy of `like`, with `take(averaged leaf, like's leaf)` wherever the average has a leaf."""
    like, join = paths.split_nnx(like)
    leaves = pair_leaves(like, parts, "like")
    averaged = leaves_of(parts)
    empty = [p for p, leaf in leaves.items() if placement.is_abstract(leaf) and p not in averaged]
    if empty:
        raise ValueError(
            "These leaves are not averaged, so `like` must hold their real values."
            + listing("abstract", map(paths.show, empty))
        )
    new = {path: take(averaged[path], leaves[path]) for path in averaged}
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
