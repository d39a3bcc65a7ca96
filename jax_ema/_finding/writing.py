"""Turns the search's choices into a list of rules."""

import collections
import dataclasses
from collections.abc import Mapping

from jax_ema._finding import lines, renaming
from jax_ema._finding.choices import Chooser
from jax_ema._finding.lines import Line, Rules
from jax_ema._layers import plan as plans
from jax_ema._layers import rules
from jax_ema._layers.models import Model
from jax_ema._layers.units import Unit
from jax_ema._weights import ties
from jax_ema._weights.tensors import Tensor

_UNREACHED = "The inputs never reach it."


def write_rules(
    model: Model, units: list[Unit], chooser: Chooser, state: Mapping[str, Tensor], base: list[Line]
) -> Rules:
    """`base` are the rules that the search began with."""
    made, places = chooser.made, [".".join(place) for place in model.leaves]
    found = renaming.write_renames(renaming.list_targets(made), model.torch_spellings()) + base
    by_formula, by_order = collections.defaultdict(list), collections.defaultdict(list)
    for site, choice in made.items():
        if choice.formula:
            by_formula[choice.formula].append(site.place)
        for name, orders in zip(choice.names, choice.orders, strict=False):
            for order in orders:
                by_order[order.formula, order.axis].append(name)
    for formula, own in by_formula.items():
        for pattern in lines.cover(own, places, whole=True):
            found.append(lines.write(rules.rearrange, pattern, formula.text, **dict(formula.sizes)))
    names = [name for choice in made.values() for name in choice.names]
    for (formula, axis), own in by_order.items():
        for pattern in lines.cover(own, names, whole=False):
            found.append(
                lines.write(rules.reorder, pattern, formula.text, axis=axis, **dict(formula.sizes))
            )
    absent = [name for name in names if name not in chooser.tensors]
    found += [lines.write(rules.zeros, p) for p in lines.cover(absent, names, whole=False)]
    layers = {".".join(unit.layer) for unit in units} | {n.rpartition(".")[0] for n in names}
    offsets = [".".join(site.unit.layer) for site, choice in made.items() if choice.is_offset]
    found += [lines.write(rules.kind, p, "offset_norm") for p in lines.cover(offsets, layers, True)]

    used, placed = set(names), {site.unit.places[0] for site, c in made.items() if c.names}
    for group in ties.by_storage(state):
        home = next((name for name in group if name in used), None)
        twins = [name for name in group if home and name not in used]
        found += [lines.write(rules.tie, home, twin) for twin in twins]
        used.update(twins)
    reached = {site.unit.places[0] for site in made}
    keys = {leaf.key for site in made for leaf in site.unit.leaves}
    spare = [unit for unit in units if unit.leaves and unit.places[0] not in placed]
    unreached = [u.places[0] for u in spare if keys.isdisjoint(leaf.key for leaf in u.leaves)]
    reasons = {
        _UNREACHED: unreached,
        "PyTorch has no counterpart.": [u.places[0] for u in spare if u.places[0] in reached],
        "It is shared.": [u.places[0] for u in spare if u.places[0] not in (*reached, *unreached)],
    }
    everything = [*places, *state]
    found += _write_ignores(reasons, everything)
    unused = plans.make(model, [line.rule for line in found], state).unused
    idle = [name for name in unused if name not in chooser.uses]
    reasons = {
        _UNREACHED: idle,
        "The port has no counterpart.": [n for n in unused if n not in idle],
    }
    return Rules(found + _write_ignores(reasons, everything), unreached + idle)


def _write_ignores(reasons: Mapping[str, list[str]], everything: list[str]) -> list[Line]:
    found = []
    for reason, names in reasons.items():
        for pattern in lines.cover(names, everything, whole=False, exact=True):
            line = lines.write(rules.ignore, pattern)
            found.append(dataclasses.replace(line, text=f"{line.text}  # {reason}"))
    return found
