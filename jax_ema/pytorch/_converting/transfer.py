"""Carries out a plan in either direction. Each result is worked out when it is read."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._trees import placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling.models import Leaf
from jax_ema.pytorch._converting import kinds
from jax_ema.pytorch._converting.plan import Plan, complete
from jax_ema.pytorch._converting.rules import Reorder
from jax_ema.pytorch._converting.slots import Slot, Step
from jax_ema.pytorch._converting.units import Unit, at_layer, several, unstacked

_Read = Callable[[Slot], np.ndarray]


def to_leaves(plan: Plan, torch: Mapping[str, Tensor]) -> dict[Path, Tensor]:
    """Each leaf's value in Flax's axis order. It is yet to be cast to the leaf's type."""
    source, uses = complete(torch, plan.ties), collections.defaultdict(list)
    for step in plan.steps:
        _require_direction(step.unit, "to_flax")
        for position, leaf in enumerate(step.unit.leaves):
            uses[leaf.key].append((step, position))

    # A packed weight and its bias serve several leaves in turn.
    load_packed = functools.lru_cache(2)(lambda name: source[name].load())

    def read(slot: Slot) -> np.ndarray:
        return load_packed(slot.name) if slot.of_tensor else source[slot.name].load()

    def load(key: Path) -> np.ndarray:
        (step, position), *others = uses[key]
        _require_ties(step, [other for other, _ in others], source, plan)
        with at_layer(step.unit.layer):
            return _import(step, position, read, plan)

    found = {}
    for key, ((step, position), *_) in uses.items():
        like = step.unit.leaves[position].value
        found[key] = Tensor(like.dtype, tuple(like.shape), functools.partial(load, key))
    return found


def _require_ties(step: Step, sharers: list[Step], source: Tensors, plan: Plan) -> None:
    """What is one leaf in Flax, because it is shared or tied, must be one value in PyTorch."""
    for other in sharers:
        for slot, twin in zip(step.slots, other.slots, strict=False):
            _require_equal(source, slot.name, twin.name)
    names = {slot.name for slot in step.slots}
    for a, b in plan.ties:
        if a in names and a in source and b not in plan.shapes:
            _require_equal(source, a, b)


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


def _gather(slots: list[Slot], read: _Read, plan: Plan) -> list[np.ndarray]:
    """The arguments for a link's `to_flax`."""
    arguments = collections.defaultdict(list)
    for slot in slots:
        if slot.name in plan.zeros:
            whole = np.zeros(slot.whole, slot.dtype)
        else:
            whole = read(slot).reshape(slot.whole)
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


def _import(step: Step, position: int, read: _Read, plan: Plan) -> np.ndarray:
    unit, leaf = step.unit, step.unit.leaves[position]
    inputs = (_gather(block, read, plan) for block in step.blocks)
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
    export = _Exporter(plan)
    export.require_zeros()
    found: Tensors = {}
    firsts: dict[object, Tensor] = {}
    for name, (piece, *_) in export.pieces.items():
        if name in plan.zeros:
            continue
        tensor = Tensor(piece.slot.dtype, plan.shapes[name], functools.partial(export.load, name))
        keys = [leaf.key for leaf in plan.steps[piece.step].unit.leaves]
        first = firsts.setdefault((*keys, piece.block, piece.position), tensor) if keys else tensor
        found[name] = first if first.equals(tensor) else tensor
    for a, b in (*plan.ties, *plan.ties):  # Twice, for a chain of ties.
        if a in found:
            found.setdefault(b, found[a])
    return found


class _ExportPiece(NamedTuple):
    """A slot, with the numbers of its step, its block and its position in that block."""

    slot: Slot
    step: int
    block: int
    position: int


class _Exporter:
    """Works out each PyTorch tensor from its `pieces`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.pieces: dict[str, list[_ExportPiece]] = collections.defaultdict(list)
        for number, step in enumerate(plan.steps):
            _require_direction(step.unit, "to_torch")
            for block, slots in enumerate(step.blocks):
                for position, slot in enumerate(slots):
                    self.pieces[slot.name].append(_ExportPiece(slot, number, block, position))

        @functools.lru_cache(1)  # A stack serves one name for each of its blocks.
        def fetch_leaves(number: int) -> list[np.ndarray]:
            return [_fetch(leaf) for leaf in plan.steps[number].unit.leaves]

        self._fetch_leaves = fetch_leaves

    def load(self, name: str) -> np.ndarray:
        pieces = self.pieces[name]
        whole = np.empty(pieces[0].slot.whole, pieces[0].slot.dtype)
        for piece in pieces:
            stretch = piece.slot.of_tensor
            whole[stretch.index if stretch else ...] = self._convert(piece)
        whole = reorder(whole, self._plan.orders.get(name, ()), back=True)
        return whole.reshape(self._plan.shapes.get(name, whole.shape))

    def _convert(self, piece: _ExportPiece) -> np.ndarray:
        unit, arrays = self._plan.steps[piece.step].unit, self._fetch_leaves(piece.step)
        if unit.axis is not None:
            arrays = [array.take(piece.block, unit.axis) for array in arrays]
        value = np.asarray(several(unit.link.to_torch(*arrays))[piece.slot.argument])
        return value[piece.slot.of_argument.index] if piece.slot.of_argument else value

    def require_zeros(self) -> None:
        for name, may_drop in self._plan.zeros.items():
            if not may_drop and self.load(name).any():
                raise CheckpointError(
                    f"PyTorch has no {name}, and Flax's is not zero. Add it to the PyTorch model, "
                    "or pass zeros(..., drop=True) if it has no effect, as with the bias of "
                    "attention's keys."
                )


def _fetch(leaf: Leaf) -> np.ndarray:
    if isinstance(leaf.value, Tensor):
        return leaf.value.load()
    if placement.is_abstract(leaf.value):
        raise TypeError(f"{'.'.join(leaf.key)} is abstract. from_flax needs a model with values.")
    if getattr(leaf.value, "is_fully_addressable", True) or leaf.value.is_fully_replicated:
        return np.asarray(placement.read_ref(leaf.value))
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(leaf.value, tiled=True))
