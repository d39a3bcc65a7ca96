"""Turns the search's choices into a list of rules."""

import collections
from collections.abc import Collection, Iterator, Mapping

from jax_ema._base.weights import ties
from jax_ema._base.weights.tensors import Tensor
from jax_ema.pytorch._converting import rules
from jax_ema.pytorch._converting.units import Unit
from jax_ema.pytorch._find_rules import ignore_rules, printed_rules, rename_rules
from jax_ema.pytorch._find_rules.choices import Chooser
from jax_ema.pytorch._find_rules.given_rules import Given
from jax_ema.pytorch._find_rules.packings import Choice
from jax_ema.pytorch._find_rules.printed_rules import Line, Rules
from jax_ema.pytorch._find_rules.sites import Site

Made = Mapping[Site, Choice]


def write_rules(
    given: Given,
    units: list[Unit],
    chooser: Chooser,
    state: Mapping[str, Tensor],
    learned: Collection[str],
    base: list[Line],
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
    ignores = ignore_rules.write_ignores(given.model, units, chooser, state, learned, found)
    return Rules(found + ignores.lines, ignores.unreached, ignores.unpaired, unwritten)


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
