"""One view of an NNX model, Linen variables or an Equinox model: its leaves and its modules."""

import collections
import dataclasses
import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import meta

from jax_ema._convert import kind_detection
from jax_ema._core import covering, paths, placement
from jax_ema._core.paths import Path

# State that belongs to a run and not to the weights, so PyTorch has no counterpart for it.
_RUN_VARIABLES = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_RUN_COLLECTIONS = ("cache", "intermediates", "perturbations")
_SEQUENTIALS = ("flax.Sequential", "equinox.Sequential")
# The attributes of Flax's and Equinox's classes that are no level in PyTorch's names.
_UNNAMED_LEVELS = {("flax.RNN", "cell"), *((name, "layers") for name in _SEQUENTIALS)}


@dataclasses.dataclass(frozen=True)
class Leaf:
    key: Path  # Its name in `Model.tree`. A shared Variable has several places and one key.
    value: Any


@dataclasses.dataclass(frozen=True)
class Model:
    """`leaves` and `modules` are by place: the attributes that lead there, without collections."""

    tree: Any
    rebuild: Callable[[Any], Any]
    leaves: dict[Path, Leaf]
    modules: dict[Path, Any]

    def values(self) -> dict[Path, Any]:
        return {leaf.key: leaf.value for leaf in self.leaves.values()}

    def tree_with(self, values: Mapping[Path, Any]) -> Any:
        """A new tree. An abstract weight that has no new value stays abstract."""
        abstract = {key: x for key, x in self.values().items() if placement.is_abstract(x)}
        return replace_leaves(self.tree, abstract | dict(values))

    def torch_spellings(self) -> dict[Path, str]:
        """PyTorch's likely spelling for the last segment of each place that it spells otherwise."""
        places = {place[:n] for place in self.leaves for n in range(1, len(place) + 1)}
        sizes = collections.Counter((place[:-1], place[-1].rpartition("_")[0]) for place in places)
        spellings = {place: self._spell(place, places, sizes) for place in places}
        return {place: text for place, text in spellings.items() if text is not None}

    def _spell(self, place: Path, places: set[Path], sizes: Mapping[Any, int]) -> str | None:
        above, segment = place[:-1], place[-1]
        classes = set(kind_detection.class_names(self.modules.get(above)))
        if any((name, segment) in _UNNAMED_LEVELS for name in classes):
            return ""
        numbered = re.fullmatch(r"([a-z_]\w*)_(\d+)", segment)
        if not numbered or isinstance(self.modules.get(above), nnx.Module):
            return None
        stem, index = numbered.groups()
        if stem != "layers":  # A lone `linear_1` is a name, not an index.
            return f"{stem}.{index}" if (*above, f"{stem}_0") in places else None
        if above in self.modules:
            is_sequential = not classes.isdisjoint(_SEQUENTIALS)
        else:  # Activations leave gaps in a Sequential.
            is_sequential = any(
                (*above, f"{stem}_{i}") not in places for i in range(sizes[above, stem])
            )
        return index if is_sequential else f"{stem}.{index}"


def replace_leaves(tree: Any, values: Mapping[Path, Any]) -> Any:
    """A new tree. The leaves that have no new value are copied or, if abstract, start blank."""
    new = dict(values)
    for index, (key, leaf) in enumerate(paths.named(tree).items()):
        if key not in new:
            old = _blank(leaf, index) if placement.is_abstract(leaf) else leaf
            new[key] = placement.place_like(old, leaf)
    return paths.replace(tree, new)


def _blank(leaf: Any, seed: int) -> jax.Array:
    if not placement.is_key(leaf):
        return jnp.zeros(leaf.shape, leaf.dtype)
    return jax.random.split(jax.random.key(seed, impl=placement.key_impl(leaf)), leaf.shape)


def survey(like: Any) -> Model:
    if isinstance(like, nnx.Module):
        model = _nnx(like)
    elif _is_equinox(like, "Module") or (type(like) is tuple and _is_equinox(like[0], "Module")):
        model = _equinox(like)
    elif isinstance(like, Mapping):
        model = _variables(like)
    else:
        raise TypeError(
            f"Expected an NNX or Equinox model, or Linen variables, not {type(like).__name__}. "
            "For a Linen module, pass module.init(...) or jax.eval_shape(module.init, ...)."
        )
    weights = {place: leaf for place, leaf in model.leaves.items() if _is_weight(leaf.value)}
    return dataclasses.replace(model, leaves=weights)


def _is_weight(value: Any) -> bool:
    return placement.is_array(value) and not placement.is_key(value)


def _is_equinox(node: Any, name: str, module: str = "equinox") -> bool:
    return isinstance(node, getattr(sys.modules.get(module), name, ()))


def _is_leaf(node: Any) -> bool:
    return isinstance(node, nnx.Variable | meta.AxisMetadata) or placement.is_array(node)


def _walk(
    node: Any, place: Path, swap: Callable[[Any], Any], holders: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Every node of a model. `swap` may exchange one before it is entered."""
    if id(node) in holders:
        return  # A module that is no pytree may refer to its parent.
    node = swap(node)
    yield place, node
    if not _is_leaf(node):
        ranks = {str(key): rank for rank, key in enumerate(_definition_order(node))}
        children = sorted(_list_children(node), key=lambda item: ranks.get(item[0][0], len(ranks)))
        for key, child in children:
            yield from _walk(child, (*place, *key), swap, (*holders, id(node)))


def _list_children(node: Any) -> list[tuple[Path, Any]]:
    """To JAX, an NNX object with `pytree=False` is a leaf."""
    children = jax.tree.leaves_with_path(node, lambda other: other is not node)
    if isinstance(node, nnx.Pytree) and any(child is node for _, child in children):
        return [
            ((str(name),), child)
            for name, child in sorted(vars(node).items(), key=lambda item: str(item[0]))
        ]
    return [(paths.spell(key), child) for key, child in children if key]


def _definition_order(node: Any) -> Sequence[Any]:
    """JAX sorts a node's keys. So does an NNX copy, and then only `__init__` has their order."""
    if not isinstance(node, nnx.Module):
        return list(node) if isinstance(node, Mapping) else []
    names = [name for name in vars(node) if not str(name).startswith("_")]
    return names if names != sorted(names, key=str) else _list_assigned_attributes(type(node))


@functools.lru_cache
def _list_assigned_attributes(cls: type) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for base in reversed(cls.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            code = dis.get_instructions(inspect.unwrap(init))
            names |= dict.fromkeys(op.argval for op in code if op.opname == "STORE_ATTR")
    return tuple(names)


def _nnx(model: nnx.Module) -> Model:
    graph, state = nnx.graphdef(model), nnx.state(model)
    keys = {
        id(v): key for key, v in paths.named(state, lambda v: isinstance(v, nnx.Variable)).items()
    }
    values = paths.named(state)
    leaves, modules = {}, {}
    for place, node in _walk(model, (), lambda node: node):
        key = keys.get(id(node)) if isinstance(node, nnx.Variable) else paths.trim(place)
        if isinstance(node, nnx.Module):
            modules[place] = node
        elif key in values and _is_leaf(node) and not isinstance(node, _RUN_VARIABLES):
            leaves[place] = Leaf(key, values[key])
    return Model(state, lambda tree: nnx.merge(graph, tree), leaves, modules)


def _equinox(like: Any) -> Model:
    """`like` is a model, or the pair of a model and its `State`."""
    marked = jax.tree.map_with_path(lambda path, x: Leaf(paths.key_of(path), x), like)
    model, state = marked if type(like) is tuple else (marked, None)

    def swap(node: Any) -> Any:
        if not _is_equinox(node, "StateIndex", "equinox.nn"):
            return node
        return node.init if state is None else state.get(node)

    nodes = dict(_walk(model, (), swap))
    return Model(
        like,
        lambda tree: tree,
        {place: node for place, node in nodes.items() if isinstance(node, Leaf)},
        {place: node for place, node in nodes.items() if _is_equinox(node, "Module")},
    )


def _variables(variables: Mapping[str, Any]) -> Model:
    values, leaves = paths.named(variables), {}
    depth = int(covering.has_collections(variables))
    for place, node in _walk(variables, (), lambda node: node):
        key = paths.trim(place)
        skipped = isinstance(node, _RUN_VARIABLES) or (
            depth and key[:1] and key[0] in _RUN_COLLECTIONS
        )
        if key in values and _is_leaf(node) and not skipped:
            if place[depth:] in leaves:
                raise ValueError(
                    f"Two collections both have {paths.show(place[depth:])}. Rename one."
                )
            leaves[place[depth:]] = Leaf(key, values[key])
    return Model(variables, lambda tree: tree, leaves, {})
