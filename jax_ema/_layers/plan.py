"""Pairs every Flax leaf with its PyTorch tensors. One plan serves both directions."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._layers import rules
from jax_ema._layers.kinds import Spelled
from jax_ema._layers.models import Model
from jax_ema._layers.naming import Index, Name, Namer
from jax_ema._layers.units import Divider, Unit, several
from jax_ema._weights import folds
from jax_ema._weights.tensors import Shape, Tensor, Tensors

Ties = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A PyTorch tensor, or the stretch from `start` along `axis` of a packed one."""

    name: str
    shape: Shape
    dtype: Any
    part: int | None
    axis: int
    start: int = 0

    @property
    def index(self) -> Any:
        if self.part is None:
            return ...
        return (slice(None),) * self.axis + (slice(self.start, self.start + self.shape[self.axis]),)


@dataclasses.dataclass(frozen=True)
class Step:
    """A unit, with its slots for each block of its stack."""

    unit: Unit
    blocks: list[list[Slot]]

    @property
    def slots(self) -> list[Slot]:
        return [slot for block in self.blocks for slot in block]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The conversion between a model and a state dict, which may be unknown on export.

    Attributes:
        steps: Every leaf is in one, or in several if it is shared.
        shapes: The whole shape of each PyTorch tensor that the slots name.
        ties: Pairs of tied names, in both directions.
        norms: The weights that PyTorch stores as a length and a direction.
        unused: The state dict's tensors that no step reads and no rule leaves out.
    """

    steps: list[Step]
    shapes: dict[str, Shape]
    ties: Ties
    norms: dict[str, tuple[str, str]]
    unused: Tensors

    def slots(self) -> list[tuple[Unit, Slot]]:
        return [(step.unit, slot) for step in self.steps for slot in step.slots]


def make(model: Model, given: Iterable[Any], torch: Mapping[str, Tensor] | None) -> Plan:
    given, stored = rules.of_type(given, rules.Rule), torch or {}
    traced = {rule.path: rule.module for rule in rules.of_type(given, rules.Traced)}
    model = dataclasses.replace(model, modules=model.modules | traced)
    prefix = ".".join(rule.prefix for rule in rules.of_type(given, rules.Within))
    namer = Namer(rules.of_type(given, rules.Rename), prefix, model.torch_spellings())
    known = complete(stored, _tied_pairs(given, stored, prefix))
    index = Index(known)

    units = Divider(model, rules.of_type(given, rules.KindOf), namer, known).units()
    steps = [Step(u, [_slots(u, i, namer, index) for i in range(u.depth)]) for u in units]
    steps, ignored = _drop_ignored(steps, rules.of_type(given, rules.Ignore), stored)
    steps, shapes = _pack(steps if torch is None else _drop_optional(steps, known))
    ties, norms = _tied_pairs(given, torch or shapes, prefix), folds.weight_norms(stored)

    used = set(shapes)
    for _ in range(2):  # Twice, for a chain of ties.
        used |= {b for a, b in ties if a in used}
    used |= ignored | {name for weight, pair in norms.items() if weight in used for name in pair}
    inside = (name for name in stored if not prefix or name.startswith(prefix + "."))
    return Plan(steps, shapes, ties, norms, {k: stored[k] for k in inside if k not in used})


def complete(torch: Mapping[str, Tensor], ties: Ties) -> Tensors:
    """The tensors, with each weight-norm pair folded and each absent twin filled in."""
    found = {**torch, **folds.fold_weight_norms(torch)}
    for _ in range(2):
        found |= {b: found[a] for a, b in ties if a in found and b not in found}
    return found


def _tied_pairs(given: list[rules.Rule], names: Collection[str], prefix: str) -> Ties:
    """The ties as whole names, in both directions. A tie may name layers, or omit the prefix."""
    pairs = []
    for tie in rules.of_type(given, rules.Tie):
        forms = (f"{p}{{}}{s}" for p in ("", prefix + ".") for s in ("", ".weight"))
        spelled = ((form.format(tie.a), form.format(tie.b)) for form in forms)
        for a, b in [pair for pair in spelled if pair[0] in names or pair[1] in names][:1]:
            pairs += [(a, b), (b, a)]
    return pairs


def _slots(unit: Unit, block: int, namer: Namer, index: Index) -> list[Slot]:
    link = unit.link
    spellings = link.spellings if isinstance(link, Spelled) else Spelled.spellings
    axis = link.packed_axis if isinstance(link, Spelled) else 0
    slots = []
    for name, blank in zip(several(link.torch), unit.torch_blanks, strict=True):
        names = []
        for anywhere in (True, False):
            for template, part in spellings:
                found = namer.name(
                    (*unit.layer, *template.format(name).split(".")), block, anywhere
                )
                names.append(found if part is None else dataclasses.replace(found, part=part))
        names += _by_leaf_name(unit, block, namer)
        # A rule that reaches inside the layer knows better than the usual spellings.
        names.sort(key=lambda found: found.reach <= len(unit.layer))
        chosen = index.first(names) or names[0]
        slots.append(Slot(chosen.text, blank.shape, blank.dtype, chosen.part, axis))
    return slots


def _by_leaf_name(unit: Unit, block: int, namer: Namer) -> list[Name]:
    """A rule may name the Flax leaf itself, as in `rename("norm.gamma", "norm.scale")`."""
    if not isinstance(unit.link.flax, str) or not isinstance(unit.link.torch, str):
        return []
    place = (*unit.layer, *unit.link.flax.split("."))
    found = namer.name(place, block)
    return [found] if found.reach == len(place) else []


def _drop_ignored(
    steps: list[Step], ignores: list[rules.Ignore], stored: Collection[str]
) -> tuple[list[Step], set[str]]:
    names = [{*step.unit.places, *(slot.name for slot in step.slots)} for step in steps]
    everything = set(stored).union(*names)
    ignored = set().union(*(rules.select(rule.pattern, everything) for rule in ignores))
    kept = [step for step, own in zip(steps, names, strict=True) if not own & ignored]
    return kept, ignored.union(*(own for own in names if own & ignored))


def _drop_optional(steps: list[Step], known: Collection[str]) -> list[Step]:
    """A shared Variable needs only one of its names, and a link without leaves needs none."""

    def is_present(step: Step) -> bool:
        return all(slot.name in known for slot in step.slots)

    given = {leaf.key for step in filter(is_present, steps) for leaf in step.unit.leaves}
    return [s for s in steps if is_present(s) or any(x.key not in given for x in s.unit.leaves)]


def _pack(steps: list[Step]) -> tuple[list[Step], dict[str, Shape]]:
    """Sets the slots that share a name end to end. Returns each name's whole shape too."""
    groups = collections.defaultdict(list)
    for step in steps:
        for slot in step.slots:
            groups[slot.name].append((step.unit, slot))
    shapes, packed = {}, {}
    for name, group in groups.items():
        slots = sorted((slot for _, slot in group), key=lambda slot: slot.part or 0)
        shapes[name], axis, parts = slots[0].shape, slots[0].axis, [slot.part for slot in slots]
        if parts == [None]:
            continue
        rests = {(s.shape[:axis], s.shape[axis + 1 :]) for s in slots}
        if parts != list(range(len(parts))) or len(rests) > 1:
            raise CheckpointError(
                f"Several Flax leaves map to {name!r}, and are not the parts of one packed "
                "tensor. Correct the rules; split(...) packs several layers into one."
                + listing("leaves", (place for unit, _ in group for place in unit.places))
            )
        ((before, after),), end = rests, 0
        for slot in slots:
            packed[slot], end = dataclasses.replace(slot, start=end), end + slot.shape[axis]
        shapes[name] = (*before, end, *after)
    blocks = ([[packed.get(slot, slot) for slot in block] for block in s.blocks] for s in steps)
    return list(map(Step, (step.unit for step in steps), blocks)), shapes
