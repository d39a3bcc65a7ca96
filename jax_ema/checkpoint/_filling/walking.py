"""Visits a model's nodes in the order in which it defines them. JAX says what is a leaf."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.core import meta

from jax_ema._trees import paths
from jax_ema._trees.paths import Path


class Visit(NamedTuple):
    """`place` has the attributes that lead to the node. `path` also has its boxes' levels."""

    place: Path
    path: Path
    node: Any


def walk(model: Any, swap: Callable[[Visit], Visit] = lambda same: same) -> Iterator[Visit]:
    """Every node of a model. `swap` may exchange one, or its path, before it is entered."""

    def enter(visit: Visit, holders: tuple[int, ...]) -> Iterator[Visit]:
        if id(visit.node) in holders:
            return  # A module that is no pytree may refer to its parent.
        visit = swap(visit)
        yield visit
        place, path, node = visit
        children = _list_children(node)
        is_box = isinstance(node, nnx.Variable | meta.AxisMetadata) and len(children) == 1
        for key, child in children:
            inner = Visit(place if is_box else (*place, *key), (*path, *key), child)
            yield from enter(inner, (*holders, id(node)))

    return enter(Visit((), (), model), ())


def _list_children(node: Any) -> list[tuple[Path, Any]]:
    """To JAX, an NNX object with `pytree=False` is a leaf."""
    if isinstance(node, jax.Array):  # It only saves time.
        return []
    found = jax.tree.leaves_with_path(node, lambda other: other is not node)
    children = [(paths.spell(key), child) for key, child in found if key]
    if isinstance(node, nnx.Pytree) and any(child is node for _, child in found):
        children = [((str(name),), vars(node)[name]) for name in sorted(vars(node), key=str)]
    ranks = {str(key): rank for rank, key in enumerate(_definition_order(node))}
    return sorted(children, key=lambda item: ranks.get(item[0][0], len(ranks)))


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
