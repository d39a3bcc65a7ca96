"""Turns the search's choices into a list of rules."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping

from jax_ema._convert import plan as plans
from jax_ema._convert import rules
from jax_ema._convert.models import Model
from jax_ema._convert.units import Unit
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError
from jax_ema._find_rules import printed_rules, rename_rules
from jax_ema._find_rules.choices import Chooser
from jax_ema._find_rules.given_rules import Given
from jax_ema._find_rules.packings import Choice
from jax_ema._find_rules.printed_rules import Line, Rules
from jax_ema._find_rules.sites import Site
from jax_ema._weights import dtypes, order, ties
from jax_ema._weights.tensors import Tensor

Made = Mapping[Site, Choice]
_UNREACHED = "The inputs never reach it."
_NO_COUNTERPART = "PyTorch has no counterpart."
_SHARED = "It is shared."


def write_rules(
    given: Given, units: list[Unit], chooser: Chooser, state: Mapping[str, Tensor], base: list[Line]
) -> Rules:
    """The given rules come first. `base` are the others that the search began with."""
    made, places = chooser.made, list(map(".".join, given.model.leaves))
    names = [name for choice in made.values() for name in choice.names]
    renames, unwritten = rename_rules.write_renames(made, given.namer)
    own = [
        *renames,
        *base,
        *_write_rearranges(made, places),
        *_write_reorders(made, names),
        *_write_zeros([name for name in names if not given.is_zero(name)], chooser.tensors),
        *_write_offsets(made, units, names),
        *_write_ties(state, set(names)),
    ]
    found = list(map(printed_rules.quote, given.rules))
    found += [line for line in own if line.rule not in given.rules]
    everything, spare_leaves = [*places, *state], _explain_spare_leaves(made, units)
    unreached = set(spare_leaves.pop(_UNREACHED))
    found += _write_ignores(spare_leaves, everything)
    unreached -= _list_paired_by_name(given.model, found, state, set(names))
    lost = [unit for unit in units if unit.leaves and unit.places[0] in unreached]
    found += _write_ignores({_UNREACHED: [unit.places[0] for unit in lost]}, everything)
    unused = _list_unused(given.model, found, state)
    found += _write_ignores(_explain_spare_tensors(unused, chooser.uses, names), everything)
    return Rules(found, [unit.places[0] for unit in lost if _may_be_weight(unit)], unwritten)


def _explain_spare_tensors(
    unused: list[str], reached: Collection[str], placed: list[str]
) -> dict[str, list[str]]:
    """The tensors that went to no leaf, by the reason."""
    return {
        _UNREACHED: [name for name in unused if name not in reached],
        "The port has no counterpart.": [n for n in unused if n in reached and n not in placed],
    }


def _list_paired_by_name(
    model: Model, found: list[Line], state: Mapping[str, Tensor], taken: set[str]
) -> set[str]:
    """The leaves for which the rules name tensors of the right shape that no other leaf has."""
    try:
        plan = plans.make(model, [line.rule for line in found], state)
    except CheckpointError:
        return set()

    def is_free(name: str) -> bool:
        return name in state and name not in taken and state[name].shape == plan.shapes[name]

    steps = (step for step in plan.steps if step.unit.leaves)
    return {s.unit.places[0] for s in steps if all(is_free(slot.name) for slot in s.slots)}


def _may_be_weight(unit: Unit) -> bool:
    """A cache or a counter is right as the port makes it."""
    is_float = dtypes.is_inexact(unit.leaves[0].value.dtype)
    return is_float and not order.sounds_like_buffer(unit.places[0])


def _list_unused(model: Model, found: list[Line], state: Mapping[str, Tensor]) -> list[str]:
    try:
        return list(plans.make(model, [line.rule for line in found], state).unused)
    except CheckpointError:  # The search was lost. Loading with these rules shows that.
        return []


def _write_rearranges(made: Made, places: list[str]) -> Iterator[Line]:
    by_formula = collections.defaultdict(list)
    for site, choice in made.items():
        if choice.formula:
            by_formula[choice.formula].append(site.place)
    for formula, own in by_formula.items():
        for pattern in printed_rules.cover(own, places, whole=True):
            yield printed_rules.write(rules.rearrange, pattern, formula.text, **formula.arguments)


def _write_reorders(made: Made, names: list[str]) -> Iterator[Line]:
    by_order = collections.defaultdict(list)
    for choice in made.values():
        for name, orders in zip(choice.names, choice.orders, strict=False):
            for rule in orders:
                by_order[rule.formula, rule.axis].append(name)
    for (formula, axis), own in by_order.items():
        for pattern in printed_rules.cover(own, names, whole=False):
            yield printed_rules.write(
                rules.reorder, pattern, formula.text, axis=axis, **formula.arguments
            )


def _write_zeros(names: list[str], tensors: Mapping[str, Tensor]) -> Iterator[Line]:
    absent = [name for name in names if name not in tensors]
    for pattern in printed_rules.cover(absent, names, whole=False):
        yield printed_rules.write(rules.zeros, pattern)


def _write_offsets(made: Made, units: list[Unit], names: list[str]) -> Iterator[Line]:
    layers = {".".join(unit.layer) for unit in units} | {name.rpartition(".")[0] for name in names}
    offsets = [".".join(site.unit.layer) for site, choice in made.items() if choice.is_offset]
    for pattern in printed_rules.cover(offsets, layers, whole=True):
        yield printed_rules.write(rules.kind, pattern, "offset_norm")


def _write_ties(state: Mapping[str, Tensor], used: set[str]) -> Iterator[Line]:
    for group in ties.by_storage(state):
        if first := next(filter(used.__contains__, group), None):
            yield from (printed_rules.write(rules.tie, first, k) for k in group if k not in used)


def _explain_spare_leaves(made: Made, units: list[Unit]) -> dict[str, list[str]]:
    """The leaves that took no tensor, by the reason."""
    reached = {site.place for site in made}
    placed = {site.place for site, choice in made.items() if choice.names}
    keys = {leaf.key for site in made for leaf in site.unit.leaves}
    reasons: dict[str, list[str]] = {_UNREACHED: [], _NO_COUNTERPART: [], _SHARED: []}
    for unit in units:
        if unit.leaves and unit.places[0] not in placed:
            reasons[_find_reason(unit, reached, keys)].append(unit.places[0])
    return reasons


def _find_reason(unit: Unit, reached: Collection[str], keys: set[Path]) -> str:
    if unit.places[0] in reached:
        return _NO_COUNTERPART
    return _UNREACHED if keys.isdisjoint(leaf.key for leaf in unit.leaves) else _SHARED


def _write_ignores(reasons: Mapping[str, list[str]], everything: list[str]) -> list[Line]:
    found = []
    for reason, names in reasons.items():
        for pattern in printed_rules.cover(names, everything, whole=False, exact=True):
            line = printed_rules.write(rules.ignore, pattern)
            found.append(dataclasses.replace(line, text=f"{line.text}  # {reason}"))
    return found
