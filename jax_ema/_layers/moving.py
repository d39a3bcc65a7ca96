"""Carries out a plan in either direction. Each result is worked out when it is read."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_ema._core import placement
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._layers import kinds
from jax_ema._layers.models import Leaf
from jax_ema._layers.plan import Plan, complete
from jax_ema._layers.rules import Reorder
from jax_ema._layers.slots import Slot, Step
from jax_ema._layers.units import Unit, at_layer, several, unstacked
from jax_ema._weights.tensors import Tensor, Tensors


def to_leaves(plan: Plan, torch: Mapping[str, Tensor]) -> dict[Path, Tensor]:
    """Each leaf's value in Flax's axis order. It is yet to be cast to the leaf's type."""
    source, uses = complete(torch, plan.ties), collections.defaultdict(list)
    for step in plan.steps:
        _require_direction(step.unit, "to_flax")
        for position, leaf in enumerate(step.unit.leaves):
            uses[leaf.key].append((step, position))

    def load(key: Path) -> np.ndarray:
        (step, position), *others = uses[key]
        for other, _ in others:
            for slot, twin in zip(step.slots, other.slots, strict=False):
                _require_equal(source, slot.name, twin.name)
        names = {slot.name for slot in step.slots}
        for a, b in plan.ties:
            if a in names and a in source and b not in plan.shapes:
                _require_equal(source, a, b)
        with at_layer(step.unit.layer):
            return _import(step, position, source, plan)

    leaves = {key: step.unit.leaves[position].value for key, ((step, position), *_) in uses.items()}
    return {
        key: Tensor(x.dtype, tuple(x.shape), functools.partial(load, key))
        for key, x in leaves.items()
    }


def _require_direction(unit: Unit, direction: str) -> None:
    """A link's missing function leaves the tensor alone, which is right only if the other does."""
    if kinds.missing_direction(unit.link) != direction:
        return
    function = unit.link.to_torch if direction == "to_flax" else unit.link.to_flax
    leaf, sides = unit.leaves[0].value, map(several, (unit.link.torch, unit.link.flax))
    shape = unstacked(leaf.shape, unit.axis)
    probe = np.random.default_rng(0).integers(-100, 100, shape).astype(leaf.dtype)
    try:
        is_inverse = set(map(len, sides)) == {1} and np.array_equal(function(probe), probe)
    except (ValueError, IndexError):  # It needs another shape than the leaf's.
        is_inverse = False
    if not is_inverse:
        raise CheckpointError(
            f"The link for {unit.places[0]} converts in one direction only. Give it {direction}=."
        )


def reorder(array: np.ndarray, orders: Iterable[Reorder], back: bool = False) -> np.ndarray:
    for rule in reversed(list(orders)) if back else orders:
        if rule.axis < array.ndim:  # A bias has no axis of inputs.
            order = rule.formula.permutation(array.shape[rule.axis])
            array = array.take(np.argsort(order) if back else order, rule.axis)
    return array


def _gather(slots: list[Slot], source: Tensors, plan: Plan) -> list[np.ndarray]:
    """The arguments for a link's `to_flax`."""
    arguments = collections.defaultdict(list)
    for slot in slots:
        if slot.name in plan.zeros:
            whole = np.zeros(slot.whole, slot.dtype)
        else:
            whole = source[slot.name].load().reshape(slot.whole)
        whole = reorder(whole, plan.orders.get(slot.name, ()))
        part = whole[slot.of_tensor.index] if slot.of_tensor else whole
        arguments[slot.argument].append((slot.of_argument, part))
    return [join(parts) for parts in arguments.values()]


def join(parts: list[tuple[Any, np.ndarray]]) -> np.ndarray:
    """One array from each stretch's share of it."""
    first, array = parts[0]
    if first is None:
        return array
    turns = [a.reshape(*a.shape[: first.axis], first.heads, -1) for _, a in parts]
    shape = (*array.shape[: first.axis], -1, *array.shape[first.axis + 1 :])
    return np.concatenate(turns, -1).reshape(shape)


def _import(step: Step, position: int, source: Tensors, plan: Plan) -> np.ndarray:
    unit, leaf = step.unit, step.unit.leaves[position]
    inputs = (_gather(block, source, plan) for block in step.blocks)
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
        _require_direction(step.unit, "to_torch")
        for block, slots in enumerate(step.blocks):
            for position, slot in enumerate(slots):
                parts[slot.name].append((slot, number, block, position))

    @functools.lru_cache(1)  # A stack serves one name for each of its blocks.
    def arrays_of(number: int) -> list[np.ndarray]:
        return [_fetch(leaf) for leaf in plan.steps[number].unit.leaves]

    def load(name: str) -> np.ndarray:
        whole = np.empty(parts[name][0][0].whole, parts[name][0][0].dtype)
        for slot, number, block, _ in parts[name]:
            unit, arrays = plan.steps[number].unit, arrays_of(number)
            arrays = arrays if unit.axis is None else [a.take(block, unit.axis) for a in arrays]
            value = np.asarray(several(unit.link.to_torch(*arrays))[slot.argument])
            value = value[slot.of_argument.index] if slot.of_argument else value
            whole[slot.of_tensor.index if slot.of_tensor else ...] = value
        whole = reorder(whole, plan.orders.get(name, ()), back=True)
        return whole.reshape(plan.shapes.get(name, whole.shape))

    if lost := [name for name, drop in plan.zeros.items() if not drop and load(name).any()]:
        raise CheckpointError(
            f"PyTorch has no {lost[0]}, and Flax's is not zero. Add it to the PyTorch model, or "
            "pass zeros(..., drop=True) if it has no effect, as with the bias of attention's keys."
        )
    parts = {name: slots for name, slots in parts.items() if name not in plan.zeros}  # type: ignore[assignment]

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
