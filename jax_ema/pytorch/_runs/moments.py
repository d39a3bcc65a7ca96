"""Pairs what a PyTorch optimizer keeps for each parameter with the leaves of an Optax state."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor, apply
from jax_ema._core import state as states
from jax_ema._files.optimizers.counterparts import COUNTERPARTS, Moment
from jax_ema._files.optimizers.optimizer_states import Group
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.pytorch._converting import kinds
from jax_ema.pytorch._converting.plan import Plan
from jax_ema.pytorch._converting.slots import Step
from jax_ema.pytorch._converting.units import Unit, several
from jax_ema.pytorch._runs.torch_run import Parameter, TorchRun

_FIELDS = {
    field
    for counterpart in COUNTERPARTS.values()
    for moment in counterpart.moments
    for field in moment.fields
}
_STATES = {state for state, _ in _FIELDS}
Fields = dict[tuple[str, str], Path]  # For one parameter: the path of each class's field.


def list_states(state: Any) -> dict[Path, Any]:
    """The parts of an Optax state that keep moments."""
    nodes = paths.named(state, lambda node: type(node).__name__ in _STATES)
    return {path: node for path, node in nodes.items() if type(node).__name__ in _STATES}


def list_fields(state: Any) -> tuple[dict[Path, Fields], list[Path]]:
    """Each parameter's moments by its key, and the arrays that are no known moment."""
    found: dict[Path, Fields] = collections.defaultdict(dict)
    known = list_states(state)
    for at, node in known.items():
        for owner, field in _FIELDS & {(type(node).__name__, field) for field in node._fields}:
            for key in paths.named(getattr(node, field)):
                found[key][owner, field] = (*at, field, *key)
    return found, _list_strays(state, {*known, *states.find(state)})


def _list_strays(state: Any, known: set[Path]) -> list[Path]:
    shaped = (p for p, x in paths.named(state).items() if placement.is_array(x) and x.shape)
    return [p for p in shaped if "acc_grads" not in p and paths.ancestor(p, known) is None]


@dataclasses.dataclass(frozen=True)
class Crossing:
    """The parameters that share a step of the plan, and how their state crosses.

    Attributes:
        places: For each moment, its path in the Optax state for each of the step's leaves.
        scale: The factor that the conversion folds into the weights.
        follows_rate: Optax applies the learning rate before its momentum, as `rmsprop` does.
    """

    step: Step
    kind: str
    parameters: dict[str, Parameter]
    places: dict[Moment, dict[Path, Path]]
    scale: float
    follows_rate: bool

    def find_factor(self, moment: Moment, rate: float) -> float:
        """From PyTorch's value to Optax's."""
        if moment.degree == 0 and self.follows_rate:
            return -rate * self.scale
        return float(self.scale**-moment.degree)


def pair_up(
    run: TorchRun,
    parameters: Mapping[str, Parameter],
    state: Any,
    keys: Mapping[Path, Path],
    remedy: str,
) -> list[Crossing]:
    """Refuses an optimizer that has no counterpart, and a state that is not that counterpart."""
    (fields, strays), found = list_fields(state), []
    for step in run.plan.steps:
        own = {name: parameters[name] for name in _list_names(run, step) if name in parameters}
        held = _find_held(step, fields, keys)
        if (
            own
            and held
            and (kind := _settle_kind(run, own, next(iter(held.values())), strays, remedy))
        ):
            found.append(_cross(step, kind, own, held))
    merged = [
        name for crossing in found if _is_merged(run, crossing) for name in crossing.parameters
    ]
    if merged:
        raise CheckpointError(
            "Flax stores these parameters in another form, so their optimizer state has no "
            f"counterpart. {remedy}{listing('names', merged)}"
        )
    return found


def _list_names(run: TorchRun, step: Step) -> list[str]:
    """The step's PyTorch names, and those of the pairs that weight norm stores in their place."""
    return [name for slot in step.slots for name in (slot.name, *run.plan.norms.get(slot.name, ()))]


def _find_held(
    step: Step, fields: dict[Path, Fields], keys: Mapping[Path, Path]
) -> dict[Path, Fields]:
    """The moments that Optax keeps for each of the step's leaves. Nothing, if it trains none."""
    if any(leaf.key not in keys for leaf in step.unit.leaves):
        return {}
    held = {leaf.key: fields.get(keys[leaf.key], {}) for leaf in step.unit.leaves}
    is_frozen = bool(fields) and not any(held.values())
    return {} if is_frozen else held


def _cross(step: Step, kind: str, own: dict[str, Parameter], held: dict[Path, Fields]) -> Crossing:
    places = {}
    for moment in COUNTERPARTS[kind].moments:
        if where := {key: path for key, fields in held.items() if (path := _find(moment, fields))}:
            places[moment] = where
    link = step.unit.link
    scale = link.scale if isinstance(link, kinds.Spelled) else 1
    return Crossing(step, kind, own, places, scale, _follows_rate(next(iter(held.values()))))


def _is_merged(run: TorchRun, crossing: Crossing) -> bool:
    """Whether the conversion computes with weights that have state, as in summing two biases."""
    if crossing.scale != 1 or not any(own.slot for own in crossing.parameters.values()):
        return False
    is_normed = any(slot.name in run.plan.norms for slot in crossing.step.slots)
    return is_normed or not _only_rearranges(crossing.step.unit)


def _find(moment: Moment, fields: Fields) -> Path | None:
    return next((fields[pair] for pair in moment.fields if pair in fields), None)


def _settle_kind(
    run: TorchRun,
    own: Mapping[str, Parameter],
    held: Collection[Any],
    strays: list[Path],
    remedy: str,
) -> str | None:
    """None for an optimizer that has yet to take a step, and so does not show its kind."""
    name, parameter = max(own.items(), key=lambda item: len(item[1].slot))
    group, kept = parameter.group, set(parameter.slot)
    if group.kind is None and not kept and not strays:
        return None
    _require_counterpart(group, kept, remedy)
    possible = _list_kinds(group)
    kind = next((kind for kind in possible if _keeps_the_same(kind, kept, held)), None)
    if kind is None or strays:
        raise CheckpointError(
            f"The file's optimizer is {group.kind}, and keeps {sorted(kept)} for {name}, but tx "
            f"keeps {_show_fields(held, strays)}. `jax-ema inspect` prints the chain that matches. "
            + remedy
        )
    if len(possible) > 1:
        run.warnings.append(f"The file's optimizer is SGD or Muon. Assumed {kind}, as in tx.")
    return kind


def _require_counterpart(group: Group, kept: set[str], remedy: str) -> None:
    counterpart = COUNTERPARTS.get(group.kind or "")
    if counterpart is None or not kept <= {moment.torch for moment in counterpart.moments}:
        title = group.kind if counterpart is None and group.kind else "of an unknown kind"
        raise CheckpointError(
            f"The file's optimizer is {title}, and keeps {sorted(kept)}. Only these cross: "
            f"{', '.join(COUNTERPARTS)}. {remedy}"
        )


def _keeps_the_same(kind: str, kept: set[str], held: Collection[Any]) -> bool:
    """Whether tx holds each moment that the file has kept, and no other."""
    used = [set(m.fields) for m in COUNTERPARTS[kind].moments if m.torch in kept or not kept]
    is_complete = not kept or all(not fields.isdisjoint(held) for fields in used)
    return is_complete and set(held) <= set().union(*used)


def _show_fields(held: Collection[Any], strays: list[Path]) -> list[str]:
    return sorted(
        {f"{state}.{field}" for state, field in held} | {paths.show(p[:3]) for p in strays}
    )


def _list_kinds(group: Group) -> list[str]:
    """A script's own Muon may have nothing but SGD's momentum, less its dampening."""
    is_bare = group.kind == "SGD" and "dampening" not in group.settings
    return ["SGD", "Muon"] if is_bare else [group.kind or ""]


def _follows_rate(fields: Fields) -> bool:
    """Whether another link stands between RMSprop's division and its momentum."""
    links = {field: path[: path.index(field)][-1:] for (_, field), path in fields.items()}
    numbers = ["".join(links.get(field, ())) for field in ("nu", "trace")]
    return all(map(str.isdecimal, numbers)) and int(numbers[1]) - int(numbers[0]) > 1


def _only_rearranges(unit: Unit) -> bool:
    if unit.torch_blanks is None:
        return False
    size = sum(blank.size for blank in unit.torch_blanks)
    if size * unit.depth != sum(math.prod(leaf.value.shape) for leaf in unit.leaves):
        return False
    probes = (np.broadcast_to(np.float32(3), blank.shape) for blank in unit.torch_blanks)
    values = map(np.asarray, several(unit.link.to_flax(*probes)))
    return all(value.min(initial=3) == value.max(initial=3) for value in values)


def plan_moments(run: TorchRun, crossings: list[Crossing]) -> Plan:
    """The plan for moments, which no scale is folded into and which may be dropped with a bias."""
    steps = []
    for crossing in crossings:
        step, link = crossing.step, crossing.step.unit.link
        if crossing.scale != 1:
            link = dataclasses.replace(link, to_flax=np.transpose, to_torch=np.transpose)
        steps.append(dataclasses.replace(step, unit=dataclasses.replace(step.unit, link=link)))
    return dataclasses.replace(
        run.plan, steps=steps, ties=[], zeros=dict.fromkeys(run.plan.zeros, True)
    )


def list_moments(crossings: list[Crossing]) -> dict[Moment, list[Crossing]]:
    found = collections.defaultdict(list)
    for crossing in crossings:
        for moment in crossing.places:
            found[moment].append(crossing)
    return found


def import_moments(run: TorchRun, crossings: list[Crossing]) -> Iterator[tuple[Path, Tensor]]:
    """Leaves of the Optax state. A parameter that was never updated has zeros."""
    for moment, own in list_moments(crossings).items():
        tensors = {}
        for crossing in own:
            for name in (s.name for s in crossing.step.slots if s.name in run.weights):
                parameter, like = crossing.parameters.get(name), run.weights[name]
                if parameter is None or moment.torch not in parameter.slot:
                    zeros = functools.partial(np.zeros, like.shape, like.dtype)
                    tensors[name] = Tensor(like.dtype, like.shape, zeros)
                else:
                    factor = crossing.find_factor(moment, parameter.group.settings.get("lr", 1))
                    tensors[name] = _multiply(parameter.slot[moment.torch], factor)
        carried = run.carry(tensors, plan_moments(run, own))
        yield from ((path, carried[key]) for c in own for key, path in c.places[moment].items())


def _multiply(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else apply(lambda x: x * x.dtype.type(factor), tensor)


def export_moments(
    run: TorchRun, crossings: list[Crossing], state: Any, rates: Mapping[str, float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The file's tensors, each with its new value. `rates` are the groups', by location."""
    leaves = paths.named(state)
    for moment, own in list_moments(crossings).items():
        values = {key: leaves[path] for c in own for key, path in c.places[moment].items()}
        tensors = run.carry_back(values, plan_moments(run, own))
        for crossing in own:
            for name, parameter in crossing.parameters.items():
                if (old := parameter.slot.get(moment.torch)) is not None:
                    rate = rates.get(
                        parameter.group.location, parameter.group.settings.get("lr", 1)
                    )
                    yield old, _divide(tensors[name], crossing.find_factor(moment, rate), old)
                elif tensors[name].load().any():
                    run.warnings.append(
                        f"like has no optimizer state for {name}, so JAX's is left behind."
                    )


def _divide(tensor: Tensor, factor: float, old: Tensor) -> Tensor:
    """Where nothing has changed, the old value comes back, and not one that was rounded twice."""

    def load() -> np.ndarray:
        value = tensor.load()
        is_old = _multiply(old, factor).load() == value
        return np.where(is_old, old.load(), value / value.dtype.type(factor or math.inf))

    return tensor if factor == 1 else Tensor(old.dtype, old.shape, load)
