"""The shardings that Flax writes on NNX Variables and Linen's `Partitioned` boxes.

`nnx.Optimizer` places its state by them, and users make `out_shardings` of them. So an average that
is sharded unlike its weight needs an annotation of its own.
"""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_ema._base.frameworks import get_class
from jax_ema._trees import paths
from jax_ema._trees.paths import Path

_NNX_KEYS = ("out_sharding", "optimizer_sharding")


def read_specs(tree: Any, axes: Collection[str]) -> dict[Path, PartitionSpec]:
    """The annotations that name only these mesh axes."""
    boxes = paths.named(tree, _is_box).items()
    specs = {path: _read_spec(box) for path, box in boxes if _is_box(box)}
    return {
        path: spec
        for path, spec in specs.items()
        if spec is not None and set(jax.tree.leaves(tuple(spec))) <= set(axes)
    }


def write_specs(tree: Any, specs: Mapping[Path, PartitionSpec]) -> Any:
    """A copy of the tree, in which those of these leaves that had an annotation have a new one."""

    def write(key_path: Any, node: Any) -> Any:
        spec = specs.get(paths.key_of(key_path))
        if spec is None or not _is_box(node):
            return node
        if paths.is_nnx(node, "Variable"):
            return node.replace(paths.unbox(node), **dict.fromkeys(_list_keys(node), tuple(spec)))
        return node.replace(names=tuple(spec))

    return jax.tree.map_with_path(write, tree, is_leaf=_is_box)


def _is_box(node: Any) -> bool:
    """Linen's logical boxes are none: only rules that we are not given say what they mean."""
    partitioned = get_class("flax.core.meta", "Partitioned")
    return paths.is_nnx(node, "Variable") or type(node) is partitioned


def _list_keys(variable: Any) -> list[str]:
    return [key for key in _NNX_KEYS if variable.get_metadata().get(key)]


def _read_spec(box: Any) -> PartitionSpec | None:
    if not paths.is_nnx(box, "Variable"):
        return PartitionSpec(*box.names)
    if not _list_keys(box):
        return None
    spec: PartitionSpec = paths.unbox(sys.modules["flax.nnx"].get_partition_spec(box))
    return spec
