"""Pairs every Flax leaf with its PyTorch tensors. One plan serves both directions."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._layers import patterns, rules, slots
from jax_ema._layers.models import Model
from jax_ema._layers.naming import Index, Namer
from jax_ema._layers.slots import Slot, Step
from jax_ema._layers.units import Divider, Unit
from jax_ema._weights import folds
from jax_ema._weights.tensors import Shape, Tensor, Tensors

Ties = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The conversion between a model and a state dict, which may be unknown on export.

    Attributes:
        steps: Every leaf is in one, or in several if it is shared.
        shapes: The whole shape of each PyTorch tensor that the slots name, but for `zeros`.
        ties: Pairs of tied names, in both directions.
        norms: The weights that PyTorch stores as a length and a direction.
        unused: The state dict's tensors that no step reads and no rule leaves out.
        zeros: The names that PyTorch lacks, and whether an export may drop a value there.
        orders: The rules that reorder each tensor.
        idle: The rules that match nothing, as they were written.
    """

    steps: list[Step]
    shapes: dict[str, Shape]
    ties: Ties
    norms: dict[str, tuple[str, str]]
    unused: Tensors
    zeros: dict[str, bool]
    orders: dict[str, list[rules.Reorder]]
    idle: list[str]

    def slots(self) -> list[tuple[Unit, Slot]]:
        return [(step.unit, slot) for step in self.steps for slot in step.slots]


def divide(
    model: Model, given: list[rules.Rule], names: Collection[str] = ()
) -> tuple[list[Unit], Namer]:
    traced = {rule.path: rule.module for rule in rules.of_type(given, rules.Traced)}
    model = dataclasses.replace(model, modules=model.modules | traced)
    namer = Namer(rules.of_type(given, rules.Rename), _prefix(given), model.torch_spellings())
    return Divider(model, given, namer, names).units(), namer


def _prefix(given: list[rules.Rule]) -> str:
    return ".".join(rule.prefix for rule in rules.of_type(given, rules.Within))


def make(model: Model, given: Iterable[Any], torch: Mapping[str, Tensor] | None) -> Plan:
    given = [r for r in rules.of_type(given, rules.Rule) if not isinstance(r, rules.Several)]
    stored, prefix = torch or {}, _prefix(given)
    known = complete(stored, _tied_pairs(given, stored, prefix))
    (units, namer), index = divide(model, given, known), Index(known)
    steps = [
        Step(u, [slots.find(u, i, namer, index, known) for i in range(u.depth)]) for u in units
    ]
    idle = _find_idle_renames(namer, steps, model)
    if torch is None:
        _refuse_doubts(steps)
    steps, ignored, unmatched = _drop_ignored(steps, rules.of_type(given, rules.Ignore), stored)
    idle += [] if torch is None else unmatched  # An export cannot see PyTorch's own names.
    steps = slots.pack(steps if torch is None else _drop_optional(steps, known))

    shapes = {slot.name: slot.whole for step in steps for slot in step.slots}
    zeros: dict[str, bool] = {}
    orders: dict[str, list[Any]] = collections.defaultdict(list)
    for rule in given:
        if isinstance(rule, rules.Zeros | rules.Reorder):
            names = patterns.select(rule.pattern, shapes)
            idle += [] if names else [f"{type(rule).__name__.lower()}({rule.pattern!r})"]
            if isinstance(rule, rules.Zeros):
                zeros |= dict.fromkeys(names - known.keys(), rule.drop)
            for name in names if isinstance(rule, rules.Reorder) else ():
                orders[name].append(rule)
    shapes = {k: _as_stored(shape, known.get(k)) for k, shape in shapes.items() if k not in zeros}
    ties, norms = _tied_pairs(given, torch or shapes, prefix), folds.weight_norms(stored)

    used = set(shapes)
    for _ in range(2):  # Twice, for a chain of ties.
        used |= {b for a, b in ties if a in used}
    used |= ignored | {name for weight, pair in norms.items() if weight in used for name in pair}
    inside = (name for name in stored if not prefix or name.startswith(prefix + "."))
    unused = {name: stored[name] for name in inside if name not in used}
    return Plan(steps, shapes, ties, norms, unused, zeros, dict(orders), idle)


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _as_stored(shape: Shape, stored: Tensor | None) -> Shape:
    """Axes of size 1 cannot change the order of the elements."""
    return stored.shape if stored and squeeze(stored.shape) == squeeze(shape) else shape


def _find_idle_renames(namer: Namer, steps: list[Step], model: Model) -> list[str]:
    """A rule that another overrules is not idle: it is spelled rightly."""
    used = {rule for step in steps for slot in step.slots for rule in slot.origin.rules}
    places = [".".join(place) for place in model.leaves]
    idle = (r for r in namer.renames if r.flax and r not in used)
    return [f"{r.torch!r} as {r.flax!r}" for r in idle if not patterns.select(r.flax, places)]


def _refuse_doubts(steps: list[Step]) -> None:
    for step in steps:
        if rule := next((slot.origin.doubt for slot in step.slots if slot.origin.doubt), None):
            raise CheckpointError(
                f"rename({rule.torch!r}, {rule.flax!r}) fits several segments of "
                f"{step.unit.places[0]}. Put the parent's name before {rule.flax}, or `^` for the "
                "first segment, or pass like=."
            )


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


def _drop_ignored(
    steps: list[Step], ignores: list[rules.Ignore], stored: Collection[str]
) -> tuple[list[Step], set[str], list[str]]:
    """The steps that stay, the names that go, and the rules that match nothing."""
    names = [{*step.unit.places, *(slot.name for slot in step.slots)} for step in steps]
    everything = set(stored).union(*names)
    hits = {rule.pattern: patterns.select(rule.pattern, everything) for rule in ignores}
    ignored = set().union(*hits.values())
    kept = [step for step, own in zip(steps, names, strict=True) if not own & ignored]
    idle = [f"ignore({pattern!r})" for pattern, found in hits.items() if not found]
    return kept, ignored.union(*(own for own in names if own & ignored)), idle


def _drop_optional(steps: list[Step], known: Collection[str]) -> list[Step]:
    """A shared Variable needs only one of its names, and a link without leaves needs none."""

    def is_present(step: Step) -> bool:
        return all(slot.name in known for slot in step.slots)

    given = {leaf.key for step in filter(is_present, steps) for leaf in step.unit.leaves}
    return [s for s in steps if is_present(s) or any(x.key not in given for x in s.unit.leaves)]
