"""Finds where in the state dict each of a link's tensors lies."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema.pytorch._converting.kinds import Spelled
from jax_ema.pytorch._converting.rules import Packing
from jax_ema.pytorch._converting.torch_names import Name, NameLookup, Namer
from jax_ema.pytorch._converting.units import Unit, several


@dataclasses.dataclass(frozen=True)
class Stretch:
    """`size` of the `total` entries along an axis. With `heads`, it is dealt out in turns."""

    axis: int
    start: int
    size: int
    total: int
    heads: int

    @property
    def index(self) -> tuple[Any, ...]:
        entries: Any = slice(self.start, self.start + self.size)
        if self.heads > 1:
            turns = np.arange(self.total).reshape(self.heads, -1)
            entries = turns[:, self.start // self.heads :][:, : self.size // self.heads].ravel()
        return (*[slice(None)] * self.axis, entries)


def deal(axis: int, sizes: list[int], heads: int) -> list[Stretch]:
    if any(size % heads for size in sizes):
        raise CheckpointError(f"heads={heads} does not divide the layers' sizes {sizes}.")
    return [Stretch(axis, sum(sizes[:n]), size, sum(sizes), heads) for n, size in enumerate(sizes)]


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one PyTorch tensor has in common with one `argument` of a link's `to_flax`.

    That is all of both, but for a stretch of a tensor that Flax splits, or of an argument that
    Flax fuses.
    """

    origin: Name
    name: str
    shape: Shape
    dtype: Any
    argument: int
    axis: int
    of_tensor: Stretch | None = None
    of_argument: Stretch | None = None

    @property
    def whole(self) -> Shape:
        """The shape of the PyTorch tensor."""
        return (
            _resize(self.shape, self.axis, self.of_tensor.total) if self.of_tensor else self.shape
        )


@dataclasses.dataclass(frozen=True)
class Step:
    """A unit, with its slots for each block of its stack."""

    unit: Unit
    blocks: list[list[Slot]]

    @property
    def slots(self) -> list[Slot]:
        return [slot for block in self.blocks for slot in block]


def _resize(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def name_tensor(unit: Unit, block: int, tensor: str, namer: Namer, index: NameLookup) -> Name:
    """The first spelling that the state dict has, or else the one to export."""
    spellings = unit.link.spellings if isinstance(unit.link, Spelled) else Spelled.spellings
    names = []
    for anywhere in (True, False):
        for template, part in spellings:
            inner = template.format(tensor).split(".")
            found = namer.name((*unit.layer, *inner), block, anywhere, len(inner))
            names.append(
                found if part is None else dataclasses.replace(found, packing=Packing(part))
            )
    if isinstance(unit.link.flax, str) and isinstance(unit.link.torch, str):
        # A rule may name the Flax leaf itself, as in `rename("norm.gamma", "norm.scale")`.
        inner = unit.link.flax.split(".")
        found = namer.name((*unit.layer, *inner), block, tail=len(inner))
        names += [found] if found.reach == len(unit.layer) + len(inner) else []
    # A rule that reaches inside the layer knows better than the usual spellings.
    names.sort(key=lambda found: found.reach <= len(unit.layer))
    return index.first(names) or names[0]


def find(
    unit: Unit, block: int, namer: Namer, index: NameLookup, known: Mapping[str, Tensor]
) -> list[Slot]:
    slots = []
    for argument, tensor in enumerate(several(unit.link.torch)):
        name = name_tensor(unit, block, tensor, namer, index)
        blank: Any = known.get(name.text, unit.leaves[0].value if unit.leaves else None)
        blank = blank if unit.torch_blanks is None else unit.torch_blanks[argument]
        axis = unit.link.packed_axis if isinstance(unit.link, Spelled) else 0
        if name.packing and name.packing.axis is not None:
            axis = min(name.packing.axis, len(blank.shape) - 1) % len(blank.shape)
        slot = Slot(name, name.text, tuple(blank.shape), blank.dtype, argument, axis)
        slots += _unfuse(slot, name.packing, known) if name.pieces and name.packing else [slot]
    return slots


def _unfuse(slot: Slot, packing: Packing, known: Mapping[str, Tensor]) -> list[Slot]:
    names, total = slot.origin.pieces, slot.shape[slot.axis]
    stored = [known[n].shape[slot.axis :][:1] if n in known else () for n in names]
    share = (total - sum(map(sum, stored))) // max(stored.count(()), 1)
    sizes = list(packing.sizes or (size[0] if size else share for size in stored))
    if sum(sizes) != total:
        raise CheckpointError(
            f"The fused layer has {total} outputs, but {list(names)} would have {sizes}. "
            "Correct the rule; fuse(..., sizes=) gives each layer's share."
        )
    return [
        dataclasses.replace(
            slot, name=name, shape=_resize(slot.shape, slot.axis, part.size), of_argument=part
        )
        for name, part in zip(names, deal(slot.axis, sizes, packing.heads), strict=True)
    ]


def pack(steps: list[Step]) -> list[Step]:
    """Sets the slots that share a name end to end."""
    groups = collections.defaultdict(list)
    for step in steps:
        for slot in step.slots:
            groups[slot.name].append((step.unit, slot))
    packed: dict[Slot, Slot] = {}
    for group in groups.values():
        packed |= _pack_group(group)
    if not packed:
        return steps
    return [Step(s.unit, [[packed.get(x, x) for x in block] for block in s.blocks]) for s in steps]


def _get_packing(slot: Slot) -> Packing:
    return slot.origin.packing or Packing()


def _pack_group(group: list[tuple[Unit, Slot]]) -> dict[Slot, Slot]:
    """Each slot of one name with its stretch of that tensor; nothing for a lone slot."""
    slots = sorted((slot for _, slot in group), key=lambda slot: _get_packing(slot).part or 0)
    parts, axis = [_get_packing(slot).part for slot in slots], slots[0].axis
    if parts == [None]:
        return {}
    if parts != list(range(len(parts))) or len({_resize(s.shape, axis, 0) for s in slots}) > 1:
        raise _explain_clash(group)
    stretches = deal(axis, [slot.shape[axis] for slot in slots], _get_packing(slots[0]).heads)
    pairs = zip(slots, stretches, strict=True)
    return {slot: dataclasses.replace(slot, of_tensor=stretch) for slot, stretch in pairs}


def _explain_clash(group: list[tuple[Unit, Slot]]) -> CheckpointError:
    return CheckpointError(
        f"Several Flax leaves map to {group[0][1].name!r}, and are not the parts of one packed "
        "tensor. Correct the rules; split(...) packs several layers into one."
        + listing("leaves", (place for unit, _ in group for place in unit.places))
    )
