"""Pairs every Flax leaf with its PyTorch tensors, or lists all that does not pair."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, listing, nearest, unpaired
from jax_ema._layers import derived, rules
from jax_ema._layers.kinds import Spelled
from jax_ema._layers.models import Model
from jax_ema._layers.naming import Finder, Name, Namer
from jax_ema._layers.units import Divider, Unit, several
from jax_ema._weights.names import shared_start
from jax_ema._weights.tensors import Tensor


@dataclasses.dataclass
class Slot:
    """A PyTorch tensor, or the stretch from `start` along `axis` of a packed one."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    part: int | None
    axis: int
    start: int = 0

    @property
    def index(self) -> Any:
        if self.part is None:
            return ...
        return (slice(None),) * self.axis + (slice(self.start, self.start + self.shape[self.axis]),)


class Plan:
    """The conversion between a model and a state dict, which may be unknown on export.

    Attributes:
        steps: Each unit, with its slots for each block of its stack.
        shapes: The whole shape of each PyTorch tensor that the slots name.
        ties: Pairs of tied names, in both directions.
        norms: The weights that PyTorch stores as a length and a direction.
    """

    def __init__(
        self, model: Model, given: Iterable[Any], torch: Mapping[str, Tensor] | None
    ) -> None:
        given = rules.of_type(given, rules.Rule)
        traced = {rule.path: rule.module for rule in rules.of_type(given, rules.Traced)}
        model = dataclasses.replace(model, modules=model.modules | traced)
        self._prefix = ".".join(rule.prefix for rule in rules.of_type(given, rules.Within))
        renames, ties = rules.of_type(given, rules.Rename), rules.of_type(given, rules.Tie)
        self._namer = Namer(renames, self._prefix, model.torch_spellings())
        self._torch = torch or {}
        self.norms = derived.weight_norms(self._torch)
        self.ties = derived.tied_pairs(ties, self._torch, self._prefix)
        self._known = derived.completed(self._torch, self.ties, self.norms)
        self._finder = Finder(self._known)

        units = Divider(model, rules.of_type(given, rules.KindOf), self._namer, self._known).units()
        self.steps = [(unit, [self._slots(unit, i) for i in range(unit.depth)]) for unit in units]
        self._ignored = self._drop_ignored(rules.of_type(given, rules.Ignore))
        if torch is not None:
            self._drop_optional()
        self.shapes = self._pack()
        if torch is None:
            self.ties = derived.tied_pairs(ties, self.shapes, self._prefix)

    def slots(self) -> list[tuple[Unit, Slot]]:
        return [(unit, slot) for unit, blocks in self.steps for block in blocks for slot in block]

    def unused(self) -> dict[str, Tensor]:
        used = set(self.shapes)
        for _ in range(2):
            used |= {b for a, b in self.ties if a in used}
        used |= {name for weight, pair in self.norms.items() if weight in used for name in pair}
        prefix = self._prefix + "." if self._prefix else ""
        return {
            name: tensor
            for name, tensor in self._torch.items()
            if name.startswith(prefix) and name not in used and name not in self._ignored
        }

    def problems(self, unused_allowed: bool) -> str:
        """Lists what does not pair; empty if everything does."""
        missing = {
            slot.name: (unit, np.broadcast_to(np.zeros((), slot.dtype), self.shapes[slot.name]))
            for unit, slot in self.slots()
            if slot.name not in self._known
        }
        reshaped = [
            f"{name}: {list(self._known[name].shape)} in the state dict, "
            f"{list(shape)} for the model"
            for name, shape in self.shapes.items()
            if name in self._known and self._known[name].shape != shape
        ]
        unused = self.unused()
        if not missing and not reshaped and (unused_allowed or not unused):
            return ""
        wanted = {name: tensor for name, (_, tensor) in missing.items()}
        hints = (_hint(name, *found, unused) for name, found in list(missing.items())[:200])
        return (
            unpaired("missing from the state dict", wanted, unused)
            + unpaired("unused by the model", unused, {})
            + listing("different shapes, in PyTorch's axis order", reshaped)
            + listing("likely rules", filter(None, dict.fromkeys(hints)))
        )

    def _slots(self, unit: Unit, index: int) -> list[Slot]:
        link, dtype = unit.link, unit.leaves[0].value.dtype if unit.leaves else None
        spellings = link.spellings if isinstance(link, Spelled) else Spelled.spellings
        axis = link.packed_axis if isinstance(link, Spelled) else 0
        slots = []
        for name, shape in zip(several(link.torch), unit.torch_shapes, strict=True):
            names = []
            for anywhere in (True, False):
                for template, part in spellings:
                    place = (*unit.layer, *template.format(name).split("."))
                    found = self._namer.name(place, index, anywhere)
                    names.append(found if part is None else dataclasses.replace(found, part=part))
            names += self._by_leaf_name(unit, index)
            # A rule that reaches inside the layer knows better than the usual spellings.
            names.sort(key=lambda found: found.reach <= len(unit.layer))
            chosen = self._finder.first(names) or names[0]
            slots.append(Slot(chosen.text, shape, dtype, chosen.part, axis))
        return slots

    def _by_leaf_name(self, unit: Unit, index: int) -> list[Name]:
        """A rule may name the Flax leaf itself, as in `rename("norm.gamma", "norm.scale")`."""
        if not isinstance(unit.link.flax, str) or not isinstance(unit.link.torch, str):
            return []
        place = (*unit.layer, *unit.link.flax.split("."))
        found = self._namer.name(place, index)
        return [found] if found.reach == len(place) else []

    def _drop_ignored(self, ignores: list[rules.Ignore]) -> set[str]:
        def names(unit: Unit, blocks: list[list[Slot]]) -> set[str]:
            return {*unit.places, *(slot.name for block in blocks for slot in block)}

        everything = set(self._torch).union(*(names(*step) for step in self.steps))
        ignored = set().union(*(rules.selected(rule.pattern, everything) for rule in ignores))
        dropped = [names(*step) for step in self.steps if names(*step) & ignored]
        self.steps = [step for step in self.steps if not names(*step) & ignored]
        return ignored.union(*dropped)

    def _drop_optional(self) -> None:
        """A shared Variable needs only one of its names, and a link without leaves needs none."""

        def present(blocks: list[list[Slot]]) -> bool:
            return all(slot.name in self._known for block in blocks for slot in block)

        given = {leaf.key for unit, blocks in self.steps if present(blocks) for leaf in unit.leaves}
        self.steps = [
            (unit, blocks)
            for unit, blocks in self.steps
            if present(blocks) or any(leaf.key not in given for leaf in unit.leaves)
        ]

    def _pack(self) -> dict[str, tuple[int, ...]]:
        groups = collections.defaultdict(list)
        for unit, slot in self.slots():
            groups[slot.name].append((unit, slot))
        shapes = {}
        for name, group in groups.items():
            slots = sorted((slot for _, slot in group), key=lambda slot: slot.part or 0)
            shape, axis, parts = slots[0].shape, slots[0].axis, [slot.part for slot in slots]
            if parts != [None]:
                rests = {(*s.shape[:axis], *s.shape[axis + 1 :]) for s in slots}
                if parts != list(range(len(parts))) or len(rests) > 1:
                    raise CheckpointError(
                        f"Several Flax leaves map to {name!r}, and are not the parts of one packed "
                        "tensor. Correct the rules; split(...) packs several layers into one."
                        + listing("leaves", (place for unit, _ in group for place in unit.places))
                    )
                end = 0
                for slot in slots:
                    slot.start, end = end, end + slot.shape[axis]
                shape = (*shape[:axis], end, *shape[axis + 1 :])
            shapes[name] = shape
        return shapes


def _hint(name: str, unit: Unit, wanted: np.ndarray, unused: Mapping[str, Tensor]) -> str | None:
    near = nearest(name, wanted, unused)
    if near is None or unused[near].shape != wanted.shape:
        return None
    torch, flax = near.split(".")[::-1], [*unit.layer, name.rpartition(".")[2]][::-1]
    shared = min(shared_start(torch, flax), len(flax) - 1)
    return f"rename({'.'.join(torch[shared:][::-1])!r}, {'.'.join(flax[shared:][::-1])!r})"
