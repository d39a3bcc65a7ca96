"""`shard_over`: each data-parallel replica keeps its own slice of the average.

A slice is cut from what a device already has of the weight, so no device needs another's data.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ema._base.errors import warn
from jax_ema._core import annotations, blend
from jax_ema._trees import paths
from jax_ema._trees.paths import Path

Axes = tuple[str, ...]
Leaves = dict[Path, Any]


def parse_axes(shard_over: Any) -> Axes:
    axes = (shard_over,) if isinstance(shard_over, str) else shard_over
    if not isinstance(axes, tuple | list) or not all(isinstance(axis, str) for axis in axes):
        raise TypeError(f"shard_over must name a mesh axis or a tuple of them, not {shard_over!r}.")
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"shard_over must name at least one axis, each once, not {shard_over!r}.")
    return tuple(axes)


@dataclasses.dataclass(frozen=True)
class Split:
    """Axes that have been checked against a mesh, which is abstract while JAX traces."""

    axes: Axes
    mesh: Any

    @classmethod
    def find(cls, axes: Axes, leaves: list[Any]) -> "Split | None":
        """On the mesh of the leaves, or else the context's. None if there is no mesh."""
        mesh = _find_mesh(leaves)
        if not axes or mesh.empty:
            return None
        if lacking := [axis for axis in axes if axis not in mesh.axis_names]:
            raise ValueError(
                f"shard_over names {lacking[0]!r}, but the mesh has the axes {mesh.axis_names}. "
                "Pass the one that splits the batch."
            )
        if not (set(axes) <= set(mesh.auto_axes) or set(axes) <= set(mesh.explicit_axes)):
            raise ValueError(
                f"The axes of shard_over={axes} must be all Auto or all Explicit. Inside "
                "shard_map or pmap they are Manual: update the average outside it."
            )
        return cls(axes, mesh)

    @property
    def is_auto(self) -> bool:
        return set(self.axes) <= set(self.mesh.auto_axes)

    def choose_spec(self, path: Path, weight: Any, spec: PartitionSpec) -> PartitionSpec | None:
        """The weight's spec, with the axes added to its longest dimension that they divide."""
        dimensions = _list_dimensions(spec, weight.ndim)
        if taken := [axis for names in dimensions for axis in names if axis in self.axes]:
            raise ValueError(
                f"The axis {taken[0]!r} already splits the weight {paths.show(path)}, and so its "
                "average. Leave it out of shard_over, which is for axes that replicate the weights."
            )
        lengths = [
            n // self._size(names) for n, names in zip(weight.shape, dimensions, strict=True)
        ]
        fitting = [i for i, length in enumerate(lengths) if length % self._size(self.axes) == 0]
        if not fitting or not weight.size or not blend.is_averaged(weight):
            return None
        dimensions[max(fitting, key=lengths.__getitem__)] += self.axes
        return _make_spec(dimensions)

    def _size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def start(self, tree: Any, weights: Leaves) -> tuple[Any, Leaves]:
        """The tree and its weights, annotated and placed as a new average will be."""
        annotated = annotations.read_specs(tree, self.mesh.axis_names)
        specs, slices = {}, {}
        for path, weight in weights.items():
            # A tracer hides how Auto axes split it, so Flax's annotation stands in.
            is_hidden = isinstance(weight, jax.core.Tracer) and bool(self.mesh.auto_axes)
            own = annotated[path] if is_hidden and path in annotated else _get_spec(weight)
            if (spec := self.choose_spec(path, weight, own)) is None:
                continue
            if is_hidden and path not in annotated:
                self._check_when_compiled(path, weight, spec)
            if is_hidden and self.is_auto:
                weight = self.keep_whole({path: weight})[path]
            specs[path], slices[path] = spec, self.place(weight, spec)
        return annotations.write_specs(tree, specs), weights | slices

    def _check_when_compiled(self, path: Path, weight: jax.Array, spec: PartitionSpec) -> None:
        """Holds the spec against the weight's true sharding, which only the compiler knows."""
        shape = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        unused = tuple(axis for axis, size in self.mesh.shape.items() if size == 1)

        def check(sharding: Any) -> None:
            right = self.choose_spec(path, shape, getattr(sharding, "spec", PartitionSpec()))
            if right is None or _drop_axes(right, unused) != _drop_axes(spec, unused):
                warn(
                    "Under jit, init cannot see how other Auto axes split the weights, so "
                    "shard_over will add communication to each step. Call init outside jit."
                )

        jax.debug.inspect_array_sharding(weight, callback=check)

    def place(self, weight: jax.Array, spec: PartitionSpec) -> jax.Array:
        if not isinstance(weight, jax.core.Tracer):
            return jax.device_put(weight, NamedSharding(self.mesh, spec))
        mesh = self.mesh.abstract_mesh
        if mesh.explicit_axes:
            typed = NamedSharding(mesh, _drop_axes(spec, mesh.auto_axes))
            weight = jax.sharding.reshard(weight, typed)
        if self.is_auto:
            auto = NamedSharding(mesh, _drop_axes(spec, mesh.explicit_axes))
            weight = jax.lax.with_sharding_constraint(weight, auto)
        return weight

    def slice_weights(self, weights: Leaves, average: Leaves) -> Leaves:
        """Inside a step: the weights, ready to meet an average that is split."""
        floats = {path: weight for path, weight in weights.items() if blend.is_averaged(weight)}
        if not self.is_auto:
            return weights | {p: self.place(w, _get_spec(average[p])) for p, w in floats.items()}
        return weights | self.keep_whole(floats)

    def keep_whole(self, leaves: Leaves) -> Leaves:
        """The same leaves, which the compiler may not split over the Auto axes.

        It would otherwise carry the average's split back into the weights and their gradients.
        `shard_map` says this of our axes alone, whatever splits the leaves on others.
        """
        same = jax.shard_map(
            lambda same: same,
            mesh=self.mesh.abstract_mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            axis_names=set(self.axes),
        )
        whole: Leaves = same(leaves)
        return whole

    def gather(self, leaf: jax.Array) -> jax.Array:
        """A leaf of the average, with the sharding of its weight."""
        spec = _drop_axes(_get_spec(leaf), self.axes)
        if isinstance(leaf, jax.core.Tracer) and self.is_auto:
            return self.keep_whole({(): leaf})[()]
        return self.place(leaf, spec)


def require_mesh(axes: Axes, weights: Leaves) -> None:
    """A tracer may lack a mesh because only shapes are wanted. Real weights may not."""
    if any(not isinstance(weight, jax.core.Tracer) for weight in weights.values()):
        raise ValueError(
            f"shard_over={axes} needs a mesh, and the weights are on none. Place them with "
            "jax.device_put(params, jax.NamedSharding(mesh, jax.P())) before init."
        )


def split_target(axes: Axes, path: Path, leaf: Any, sharding: NamedSharding) -> Any:
    """An abstract leaf of an average, split further than its weight, which has this sharding."""
    split = Split.find(axes, [leaf.update(sharding=sharding)])
    is_split = _drop_axes(sharding.spec, axes) != _drop_axes(sharding.spec, ())
    spec = None if split is None or is_split else split.choose_spec(path, leaf, sharding.spec)
    return leaf.update(sharding=sharding if spec is None else sharding.update(spec=spec))


def _find_mesh(leaves: list[Any]) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        return context
    for sharding in map(_get_sharding, leaves):
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            return sharding.mesh
    return context if is_traced or context.empty else jax.sharding.get_mesh()


def _get_sharding(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf).sharding
    return getattr(leaf, "sharding", None)


def _get_spec(leaf: Any) -> PartitionSpec:
    return getattr(_get_sharding(leaf), "spec", PartitionSpec())


def _list_dimensions(spec: PartitionSpec, rank: int = 0) -> list[Axes]:
    """The mesh axes that split each dimension, the slowest first."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def _make_spec(dimensions: list[Axes]) -> PartitionSpec:
    return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in dimensions))


def _drop_axes(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    return _make_spec(
        [tuple(n for n in names if n not in axes) for names in _list_dimensions(spec)]
    )
