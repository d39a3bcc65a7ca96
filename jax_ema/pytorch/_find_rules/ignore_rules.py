"""The `ignore` rules for what the search did not pair, and the weights that may not get one."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes, folds, order
from jax_ema._base.weights.tensors import Tensor
from jax_ema._trees import covering, paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import inventory
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting import rules
from jax_ema.pytorch._converting.units import Unit
from jax_ema.pytorch._find_rules import printed_rules
from jax_ema.pytorch._find_rules.choices import Chooser
from jax_ema.pytorch._find_rules.printed_rules import Line

_UNREACHED = "The inputs never reach it"
_SHARED = "It is shared"
_ONLY_IN_PORT = "PyTorch has no counterpart"
_ONLY_IN_TORCH = "The port has no counterpart"
_REACHED = (_ONLY_IN_PORT, _ONLY_IN_TORCH)


class Ignores(NamedTuple):
    """`unreached` and `unpaired` are as in `Rules`."""

    lines: list[Line]
    unreached: list[str]
    unpaired: list[str]


def write_ignores(
    model: Model,
    units: list[Unit],
    chooser: Chooser,
    state: Mapping[str, Tensor],
    learned: Collection[str],
    others: list[Line],
) -> Ignores:
    """`learned` are the PyTorch weights that no port can compute. `others` are the rules so far."""
    everything = [*map(".".join, model.leaves), *state]
    taken = {name for choice in chooser.made.values() for name in choice.names}
    spare = _sort_spare_units(units, chooser)
    lines = _write(spare[_ONLY_IN_PORT], _ONLY_IN_PORT, everything)
    lines += _write(spare[_SHARED], _SHARED, everything)
    named = _list_paired_by_name(model, others + lines, state, taken)
    lost = paths.without(spare[_UNREACHED], named)
    lines += _write(lost, _UNREACHED, everything)

    unused = _list_unused(model, others + lines, state)
    reached, placed = _widen(chooser.uses, state), _widen(taken, state)
    only_in_torch = [name for name in unused if name in reached and name not in placed]
    lines += _write([name for name in unused if name not in reached], _UNREACHED, everything)
    lines += _write(only_in_torch, _ONLY_IN_TORCH, everything)
    unpaired = [
        *(f"{name} (PyTorch's)" for name in _keep_torch_parameters(only_in_torch, learned, taken)),
        *(f"{place} (the port's)" for place in _keep_port_parameters(spare[_ONLY_IN_PORT], model)),
    ]
    return Ignores(lines, _keep_possible_parameters(lost, model), unpaired)


def _sort_spare_units(units: list[Unit], chooser: Chooser) -> dict[str, dict[str, Unit]]:
    """Those that took no tensor, by the reason and then by their places."""
    reached = {site.place for site in chooser.made}
    placed = {site.place for site, choice in chooser.made.items() if choice.names}
    keys = {leaf.key for site in chooser.made for leaf in site.unit.leaves}
    spare: dict[str, dict[str, Unit]] = {_ONLY_IN_PORT: {}, _SHARED: {}, _UNREACHED: {}}
    for unit in units:
        if unit.leaves and unit.places[0] not in placed:
            spare[_find_reason(unit, reached, keys)][unit.places[0]] = unit
    return spare


def _find_reason(unit: Unit, reached: Collection[str], keys: set[Path]) -> str:
    if unit.places[0] in reached:
        return _ONLY_IN_PORT
    return _UNREACHED if keys.isdisjoint(leaf.key for leaf in unit.leaves) else _SHARED


def _widen(names: Collection[str], state: Mapping[str, Tensor]) -> set[str]:
    """The names with their ties, their weight norms' parts and their layers' batch counters."""
    norms, layers = folds.weight_norms(state), {name.rpartition(".")[0] for name in names}
    parts = {part for name in names for part in norms.get(name, (name,))}
    stored = {state[name].identity for name in parts if name in state}
    counters = (k for k in state if order.is_statistic(k) and k.rpartition(".")[0] in layers)
    return {*counters, *(name for name, tensor in state.items() if tensor.identity in stored)}


def _keep_torch_parameters(
    names: list[str], learned: Collection[str], taken: set[str]
) -> list[str]:
    """A port may compute a table, and may omit a bias that has no effect, as that of keys."""
    paired = {name.rpartition(".")[0] for name in taken}

    def is_spare_bias(name: str) -> bool:
        layer, _, leaf = name.rpartition(".")
        return leaf == "bias" and layer in paired

    return [name for name in names if name in learned and not is_spare_bias(name)]


def _keep_port_parameters(units: Mapping[str, Unit], model: Model) -> list[str]:
    """A port may keep a table that PyTorch computes, if it does not call it a parameter."""
    declared = inventory.list_declared_parameters(model.tree)
    return [
        place
        for place, unit in units.items()
        if unit.leaves[0].key in declared or _is_equinox_layer(model.modules.get(unit.layer))
    ]


def _is_equinox_layer(node: Any) -> bool:
    """Whether it is one of Equinox's own layers, whose arrays are learned."""
    return type(node).__module__.startswith("equinox.nn")


def _keep_possible_parameters(units: Mapping[str, Unit], model: Model) -> list[str]:
    """A cache, a counter or a batch statistic is right as the port makes it."""
    possible = covering.list_parameters(model.tree)
    firsts = {place: unit.leaves[0] for place, unit in units.items()}
    return [
        place
        for place, leaf in firsts.items()
        if dtypes.is_inexact(leaf.value.dtype)
        and paths.ancestor(leaf.key, possible) is not None
        and not order.is_known_buffer(place, leaf.value.shape)
    ]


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


def _list_unused(model: Model, found: list[Line], state: Mapping[str, Tensor]) -> list[str]:
    try:
        return list(plans.make(model, [line.rule for line in found], state).unused)
    except CheckpointError:  # The search was lost. Loading with these rules shows that.
        return []


def _write(names: Collection[str], reason: str, everything: list[str]) -> list[Line]:
    """Only a comparison that passes shows that what the inputs reach may be left out."""
    lines = []
    for pattern in printed_rules.cover(names, everything, whole=False, exact=True):
        plain = printed_rules.write(rules.ignore, pattern)
        draft = f"# {reason} for {pattern!r}." if reason in _REACHED else None
        lines.append(Line(plain.rule, f"{plain.text}  # {reason}.", draft))
    return lines
