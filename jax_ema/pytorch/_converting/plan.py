"""Pairs every Flax leaf with its PyTorch tensors. One plan serves both directions."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import folds
from jax_ema._base.weights.tensors import Shape, Tensor, Tensors
from jax_ema._trees import paths
from jax_ema.checkpoint._filling.models import Leaf, Model
from jax_ema.pytorch._converting import patterns, rules, slots
from jax_ema.pytorch._converting.slots import Slot, Step
from jax_ema.pytorch._converting.torch_names import NameLookup, Namer
from jax_ema.pytorch._converting.units import Divider, Unit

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
        idle: The renames and ignores that match nothing, as they were written.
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
    namer = make_namer(model, given)
    return Divider(model, given, namer, names).units(), namer


def make_namer(model: Model, given: list[rules.Rule]) -> Namer:
    return Namer(rules.of_type(given, rules.Rename), _prefix(given), model.torch_spellings())


def _prefix(given: list[rules.Rule]) -> str:
    return ".".join(rule.prefix for rule in rules.of_type(given, rules.Within))


def make(model: Model, given: Iterable[Any], torch: Mapping[str, Tensor] | None) -> Plan:
    given = [r for r in rules.of_type(given, rules.Rule) if not isinstance(r, rules.Several)]
    stored, prefix = torch or {}, _prefix(given)
    known = complete(stored, _tied_pairs(given, stored, prefix))
    steps, idle = _list_steps(model, given, known)
    if torch is None:
        _refuse_ambiguous_rules(steps)
    ignores, others = rules.of_type(given, rules.Ignore), [*stored, *model.list_unplaced()]
    steps, ignored, unmatched = _drop_ignored(steps, ignores, others)
    if torch is not None:  # An export cannot see PyTorch's own names.
        idle += unmatched
        steps = _drop_optional(steps, known)
    steps = slots.pack(steps)
    require_whole_model(model, (leaf for step in steps for leaf in step.unit.leaves), ignored)

    wanted = {slot.name: slot.whole for step in steps for slot in step.slots}
    zeros, orders = _apply_tensor_rules(given, wanted, known)
    _require_known_order(steps, known, orders)
    shapes = _list_stored_shapes(steps, known, zeros)
    ties, norms = _tied_pairs(given, stored or shapes, prefix), folds.weight_norms(stored)
    unused = _list_unused(stored, _list_used(shapes, ties, norms) | ignored, prefix)
    return Plan(steps, shapes, ties, norms, unused, zeros, orders, idle)


def require_whole_model(model: Model, converted: Iterable[Leaf], ignored: Collection[str]) -> None:
    """Each weight that the framework lists must be converted, or be named by an `ignore` rule."""
    named = (leaf for place, leaf in model.leaves.items() if ".".join(place) in ignored)
    rest = paths.without(model.weights, {leaf.key for leaf in (*converted, *named)})
    if lost := [name for name in map(".".join, rest) if name not in ignored]:
        raise CheckpointError(
            "The model has weights that cannot be converted. A parameter must be an array, and not "
            "a Python number. An NNX layer with pytree=False must be part of an NNX model. An "
            "Equinox model may be paired only with its own State. To leave a weight out, pass "
            "rules=[pytorch.ignore(name)]." + listing("weights", lost)
        )


def _list_steps(
    model: Model, given: list[rules.Rule], known: Tensors
) -> tuple[list[Step], list[str]]:
    """A step for each unit, and the renames that match nothing."""
    (units, namer), lookup = divide(model, given, known), NameLookup(known)
    steps = [
        Step(u, [slots.find(u, i, namer, lookup, known) for i in range(u.depth)]) for u in units
    ]
    return steps, _find_idle_renames(namer, steps, model)


def _apply_tensor_rules(
    given: list[rules.Rule], wanted: Collection[str], known: Tensors
) -> tuple[dict[str, bool], dict[str, list[rules.Reorder]]]:
    """The plan's `zeros` and `orders`."""
    zeros: dict[str, bool] = {}
    orders = collections.defaultdict(list)
    for rule in given:
        if not isinstance(rule, rules.Zeros | rules.Reorder):
            continue
        names = patterns.select(rule.pattern, wanted)
        if not names:
            raise _refuse_idle(f"{type(rule).__name__.lower()}({rule.pattern!r})", wanted)
        if isinstance(rule, rules.Zeros):
            zeros |= dict.fromkeys(names - known.keys(), rule.drop)
        else:
            for name in names:
                orders[name].append(rule)
    return zeros, dict(orders)


def _refuse_idle(rule: str, names: Iterable[str]) -> CheckpointError:
    """Without a rule that moves values, every name and shape may fit and the weights be wrong."""
    return CheckpointError(
        f"The rule {rule} matches nothing. Correct or remove it."
        + listing("the names", dict.fromkeys(map(patterns.without_numbers, names)))
    )


def _list_used(read: Iterable[str], ties: Ties, norms: dict[str, tuple[str, str]]) -> set[str]:
    used = set(read)
    for _ in range(2):  # Twice, for a chain of ties.
        used |= {b for a, b in ties if a in used}
    return used.union(*(pair for weight, pair in norms.items() if weight in used))


def _list_unused(stored: Mapping[str, Tensor], used: set[str], prefix: str) -> Tensors:
    inside = (name for name in stored if not prefix or name.startswith(prefix + "."))
    return {name: stored[name] for name in inside if name not in used}


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _list_stored_shapes(
    steps: list[Step], known: Tensors, zeros: Collection[str]
) -> dict[str, Shape]:
    return {
        slot.name: _as_stored(slot.whole, known.get(slot.name), step.unit.has_fixed_axes)
        for step in steps
        for slot in step.slots
        if slot.name not in zeros
    }


def _as_stored(shape: Shape, stored: Tensor | None, has_fixed_axes: bool) -> Shape:
    """The stored shape, if it differs only in axes of size 1. Those cannot reorder the elements.

    A kernel may have more or fewer of them, as a 1 by 1 convolution has beside a linear layer. But
    it may not have them elsewhere: that is another layer.
    """
    if stored is None or squeeze(stored.shape) != squeeze(shape):
        return shape
    short, long = sorted((stored.shape, shape), key=len)
    remaining = iter(long)
    return stored.shape if not has_fixed_axes or all(n in remaining for n in short) else shape


def _require_known_order(steps: list[Step], known: Tensors, reordered: Collection[str]) -> None:
    """Only timm's linear `qkv` is known to hold all of q, then k, then v. Others need a rule."""
    for step in steps:
        for slot in step.slots:
            layer, _, leaf = slot.name.rpartition(".")
            own = layer.rpartition(".")[2]
            is_ruled = slot.name in reordered or any(rule.packing for rule in slot.origin.rules)
            if is_ruled or not slot.origin.packing or leaf != "weight" or slot.name not in known:
                continue
            if own == "qkv_proj" or (own == "qkv" and len(known[slot.name].shape) > 2):
                is_equinox = step.unit.places[0].endswith("_proj.weight")
                raise _explain_order(slot.name, own, "_proj" if is_equinox else "")


def _explain_order(name: str, layer: str, suffix: str) -> CheckpointError:
    q, k, v = (part + suffix for part in ("query", "key", "value"))
    return CheckpointError(
        f"{name} holds q, k and v in an order that its name does not tell. "
        "pytorch.find_rules(torch_model, flax_model, *inputs) finds it. Or add its rule:"
        f"\n  one after another, as in Phi-3: pytorch.split({layer!r}, {[q, k, v]})"
        f"\n  in four shards, as in CodeGen: pytorch.split({layer!r}, {[q, v, k]}, heads=4)"
        "\n  head by head, as in guided-diffusion: the first, with heads= the number of heads"
        "\n  row by row, as in EDM: the first, with heads= the number of channels"
    )


def _find_idle_renames(namer: Namer, steps: list[Step], model: Model) -> list[str]:
    """A rule that another overrules is not idle: it is spelled rightly."""
    used = {rule for step in steps for slot in step.slots for rule in slot.origin.rules}
    places = [".".join(place) for place in model.leaves]
    unused = (r for r in namer.renames if r.flax and r not in used)
    idle = {f"{r.torch!r} as {r.flax!r}": r for r in unused if not patterns.select(r.flax, places)}
    for text, rule in idle.items():
        if rule.packing is not None or rule.axis is not None:
            raise _refuse_idle(f"for {text}", places)
    return list(idle)


def _refuse_ambiguous_rules(steps: list[Step]) -> None:
    for step in steps:
        if rule := next(
            (slot.origin.ambiguous for slot in step.slots if slot.origin.ambiguous), None
        ):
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
    steps: list[Step], ignores: list[rules.Ignore], others: Collection[str]
) -> tuple[list[Step], set[str], list[str]]:
    """The steps that stay, the names that go, and the rules that match nothing."""
    names = [{*step.unit.places, *(slot.name for slot in step.slots)} for step in steps]
    everything = set(others).union(*names)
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
