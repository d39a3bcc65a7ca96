"""Carries out a plan, one tensor at a time."""

from collections.abc import Container, Iterator, Mapping

import numpy as np

from jax_ema._core import placement
from jax_ema._errors import CheckpointError
from jax_ema._layers import derived
from jax_ema._layers.models import Leaf
from jax_ema._layers.plan import Plan
from jax_ema._layers.units import at_layer, several
from jax_ema._weights import tensors
from jax_ema._weights.tensors import Tensor


def imported(
    plan: Plan, torch: Mapping[str, Tensor], keys: Container[tuple[str, ...]] | None = None
) -> Iterator[tuple[Leaf, np.ndarray]]:
    """Each leaf (or each of `keys`) with its value, in Flax's axis order."""
    source = derived.completed(torch, plan.ties, plan.norms)
    first: dict[object, str] = {}
    for unit, blocks in plan.steps:
        if not any(keys is None or leaf.key in keys for leaf in unit.leaves):
            continue
        for slot in blocks[0]:
            shared = first.setdefault((unit.leaves[0].key, blocks[0].index(slot)), slot.name)
            for twin in (
                shared,
                *(b for a, b in plan.ties if a == slot.name and b not in plan.shapes),
            ):
                _require_equal(source, slot.name, twin)
        with at_layer(unit.layer):
            results = [
                several(unit.link.to_flax(*(source[s.name].load()[s.index] for s in block)))
                for block in blocks
            ]
            for leaf, values in zip(unit.leaves, zip(*results, strict=True), strict=True):
                value = np.asarray(values[0]) if unit.axis is None else np.stack(values, unit.axis)
                if value.shape != leaf.value.shape:
                    raise CheckpointError(
                        f"its link's to_flax gave the shape {list(value.shape)} for a leaf of "
                        f"{list(leaf.value.shape)}. It must be the reverse of to_torch."
                    )
                yield leaf, value


def _require_equal(source: Mapping[str, Tensor], a: str, b: str) -> None:
    if source[a].identity != source[b].identity and not np.array_equal(
        source[a].load(), source[b].load()
    ):
        raise CheckpointError(
            f"{a!r} and {b!r} are one weight in the model, but differ in the state dict. "
            "Untie them, or ignore(...) one."
        )


def exported(plan: Plan, like: Mapping[str, Tensor] | None) -> dict[str, np.ndarray]:
    """The state dict. The names of a tied weight get the same array."""
    out: dict[str, np.ndarray] = {}
    made: dict[object, np.ndarray] = {}
    for unit, blocks in plan.steps:
        if like is not None and not unit.leaves:
            continue
        arrays = [np.asarray(_real(leaf)) for leaf in unit.leaves]
        for index, block in enumerate(blocks):
            pieces = arrays if unit.axis is None else [a.take(index, unit.axis) for a in arrays]
            values = map(np.asarray, several(unit.link.to_torch(*pieces)))
            for position, (slot, value) in enumerate(zip(block, values, strict=True)):
                if slot.name not in out:
                    out[slot.name] = np.empty(plan.shapes[slot.name], value.dtype)
                out[slot.name][slot.index] = value
                if unit.leaves and slot.part is None:
                    twin = made.setdefault((unit.leaves[0].key, index, position), out[slot.name])
                    if twin is not out[slot.name] and np.array_equal(twin, value):
                        out[slot.name] = twin
    for a, b in plan.ties * 2:
        if a in out:
            out.setdefault(b, out[a])
    return out if like is None else _as_in(like, out, plan)


def _real(leaf: Leaf) -> object:
    if placement.is_abstract(leaf.value):
        raise TypeError(f"{'.'.join(leaf.key)} is abstract. from_flax needs a model with values.")
    if getattr(leaf.value, "is_fully_addressable", True):
        return leaf.value
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(leaf.value, tiled=True)


def _as_in(
    like: Mapping[str, Tensor], out: dict[str, np.ndarray], plan: Plan
) -> dict[str, np.ndarray]:
    for weight, (length, direction) in plan.norms.items():
        if weight in out:
            out[length], out[direction] = (
                derived.length_of(out[weight], like[length].shape),
                out[weight],
            )
    # A name that PyTorch ties to an exported one must not keep its old value.
    twins: dict[object, np.ndarray] = {}
    for name in filter(out.__contains__, like):
        value = tensors.cast(name, out[name], like[name].dtype)
        twin = twins.setdefault(like[name].identity, value)
        if twin is not value and not np.array_equal(twin, value, equal_nan=True):
            twins[name] = value
    return {
        name: twins[key]
        if (key := name if name in twins else t.identity) in twins
        else np.array(t.load())
        for name, t in like.items()
    }
