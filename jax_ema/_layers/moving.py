"""Carries out a plan in either direction. Each result is worked out when it is read."""

import collections
import functools
from collections.abc import Mapping

import numpy as np

from jax_ema._core import placement
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._layers.models import Leaf
from jax_ema._layers.plan import Plan, Step, complete
from jax_ema._layers.units import at_layer, several
from jax_ema._weights.tensors import Tensor, Tensors


def to_leaves(plan: Plan, torch: Mapping[str, Tensor]) -> dict[Path, Tensor]:
    """Each leaf's value in Flax's axis order. It is yet to be cast to the leaf's type."""
    source, uses = complete(torch, plan.ties), collections.defaultdict(list)
    for step in plan.steps:
        for position, leaf in enumerate(step.unit.leaves):
            uses[leaf.key].append((step, position))

    def load(key: Path) -> np.ndarray:
        (step, position), *others = uses[key]
        for other, _ in others:
            for slot, twin in zip(step.slots, other.slots, strict=False):
                _require_equal(source, slot.name, twin.name)
        names = {slot.name for slot in step.slots}
        for a, b in plan.ties:
            if a in names and b not in plan.shapes:
                _require_equal(source, a, b)
        with at_layer(step.unit.layer):
            return _import(step, position, source)

    leaves = {key: step.unit.leaves[position].value for key, ((step, position), *_) in uses.items()}
    return {
        key: Tensor(x.dtype, tuple(x.shape), functools.partial(load, key))
        for key, x in leaves.items()
    }


def _import(step: Step, position: int, source: Tensors) -> np.ndarray:
    unit, leaf = step.unit, step.unit.leaves[position]
    inputs = ([source[slot.name].load()[slot.index] for slot in block] for block in step.blocks)
    values = [several(unit.link.to_flax(*arrays))[position] for arrays in inputs]
    value = np.asarray(values[0]) if unit.axis is None else np.stack(values, unit.axis)
    if value.shape != leaf.value.shape:
        raise CheckpointError(
            f"its link's to_flax gave the shape {list(value.shape)} for a leaf of "
            f"{list(leaf.value.shape)}. It must be the reverse of to_torch."
        )
    return value


def _require_equal(source: Tensors, a: str, b: str) -> None:
    if not source[a].equals(source[b]):
        raise CheckpointError(
            f"{a!r} and {b!r} are one weight in the model, but differ in the state dict. "
            "Untie them, or ignore(...) one."
        )


def to_state_dict(plan: Plan) -> Tensors:
    """The state dict, step by step. The names of a tied weight get the same tensor."""
    parts = collections.defaultdict(list)
    for number, step in enumerate(plan.steps):
        for block, slots in enumerate(step.blocks):
            for position, slot in enumerate(slots):
                parts[slot.name].append((slot, number, block, position))

    @functools.lru_cache(1)  # A stack serves one name for each of its blocks.
    def arrays_of(number: int) -> list[np.ndarray]:
        return [_fetch(leaf) for leaf in plan.steps[number].unit.leaves]

    def load(name: str) -> np.ndarray:
        whole = np.empty(plan.shapes[name], parts[name][0][0].dtype)
        for slot, number, block, position in parts[name]:
            unit, arrays = plan.steps[number].unit, arrays_of(number)
            arrays = arrays if unit.axis is None else [a.take(block, unit.axis) for a in arrays]
            whole[slot.index] = several(unit.link.to_torch(*arrays))[position]
        return whole

    found: Tensors = {}
    firsts: dict[object, Tensor] = {}
    for name, ((slot, number, *place), *_) in parts.items():
        found[name] = Tensor(slot.dtype, plan.shapes[name], functools.partial(load, name))
        if keys := [leaf.key for leaf in plan.steps[number].unit.leaves]:
            first = firsts.setdefault((*keys, *place), found[name])
            found[name] = first if first.equals(found[name]) else found[name]
    for a, b in plan.ties * 2:
        if a in found:
            found.setdefault(b, found[a])
    return found


def _fetch(leaf: Leaf) -> np.ndarray:
    if isinstance(leaf.value, Tensor):
        return leaf.value.load()
    if placement.is_abstract(leaf.value):
        raise TypeError(f"{'.'.join(leaf.key)} is abstract. from_flax needs a model with values.")
    if getattr(leaf.value, "is_fully_addressable", True):
        return np.asarray(leaf.value)
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(leaf.value, tiled=True))
