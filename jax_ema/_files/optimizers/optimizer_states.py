"""Finds optimizers' states in a file, and tells their kind."""

import collections
import contextlib
import dataclasses
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.state_fields import AVERAGES
from jax_ema._base.weights.tensors import Shape, Tensor, Tensors
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, join, keep_outermost, last, parent, parse
from jax_ema._files.optimizers import slot_words

_CHAIN_KEYS = ("opt", "optimizer", "optimizer_state")
_HOLDERS = (
    *("opt_state", "opt_states", "inner_state", "inner_states", "inner_opt_state", "acc_grads"),
    *("param_states", "optimizer_variables"),
)
OPTAX_FIELDS = {"count", "mu", "nu", "nu_max", "trace", "sum_of_squares", "v", "v_row", "v_col"}
_OPTAX_MOMENT = re.compile(r"(?:.*?\.)??(mu|nu|nu_max|trace|sum_of_squares|v_row)\.(.+)")
# Each parameter's step is a read of its own, and they nearly always agree.
_STEPS_READ, _REMOTE_STEPS_READ = 64, 2
_PLAIN_MARKS = ("exp_avg_lr_1",)  # Fields of a state that are numbers, and no tensors.
# Each kind, with the fields of its state and the settings that give it away. The first fit counts.
_KINDS = (
    ("Muon", "ns_steps"),
    ("Muon", "use_muon"),
    ("Muon", "ns_coeffs"),
    ("AMSGrad", "max_exp_avg_sq"),
    ("AMSGrad", "nu_max"),
    ("Adamax", "exp_inf"),
    ("NAdam", "mu_product"),
    ("Adafactor", "exp_avg_sq_row"),
    ("Adafactor", "row_var"),
    ("Adafactor", "v_row"),
    ("schedule-free", "weight_lr_power"),
    ("8-bit Adam", "state1 state2"),
    ("LAMB", "exp_avg trust_clip"),
    ("AdaBelief", "exp_avg_var"),
    ("Adan", "exp_avg_diff"),
    ("Adam", "exp_avg exp_avg_sq amsgrad"),
    # timm's own, which keep the same moments as another and follow a different rule.
    ("ADOPT", "exp_avg_sq decoupled"),
    ("AdamP", "exp_avg_sq wd_ratio"),
    ("SGDP", "wd_ratio"),
    ("NAdam", "schedule_decay"),
    ("MARS", "mars_type"),
    ("LaProp", "exp_avg_lr_1"),
    ("NAdamW", "exp_avg_sq caution"),
    ("RMSpropTF", "lr_in_momentum"),
    ("SGDW", "dampening caution"),
    ("RAdam", "exp_avg exp_avg_sq decoupled_weight_decay"),
    ("Adam", "exp_avg exp_avg_sq"),
    ("Adam", "mu nu"),
    ("Adam", "grad_ema grad_sq_ema"),
    ("Adadelta", "acc_delta"),
    ("RMSprop", "square_avg"),
    ("RMSprop", "nu"),
    ("Adagrad", "sum"),
    ("Adagrad", "sum_of_squares"),
    ("Lion", "exp_avg betas"),
    ("Lion", "mu"),
    ("ASGD", "ax"),
    ("Rprop", "step_size"),
    ("LARS", "trust_coeff"),
    ("SGD", "dampening"),
    ("SGD", "momentum_buffer"),
    ("SGD", "trace"),
)


@dataclasses.dataclass(frozen=True)
class Group:
    """Parameters that share their settings. `kind` is None if it is none that we know."""

    kind: str | None
    settings: dict[str, Any]
    positions: range
    location: str = ""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """`slots` has each position's tensors, such as `exp_avg`; none for a frozen parameter.

    `keys` are what the file calls each position. `has_schedule` is for Optax, which does not store
    its learning rate, but keeps a count for a schedule of it.
    """

    location: str
    slots: list[Tensors]
    keys: list[str]
    names: list[str] | None
    steps: set[int]
    groups: list[Group]
    has_schedule: bool = False

    def shapes(self) -> list[Shape | None]:
        return [max((t.shape for t in slot.values()), key=len, default=None) for slot in self.slots]

    def list_field(self, field: str) -> tuple[dict[str, str], tuple[int, ...]]:
        """Where one field of each parameter's state is, and how many in each group have it.

        The first is below the optimizer's `state`, by name or else by a number that counts from 0.
        """
        stored: dict[str, str] = {}
        sizes = []
        for group in self.groups:
            positions = [position for position in group.positions if field in self.slots[position]]
            sizes.append(len(positions))
            for position in positions:
                name = self.names[position] if self.names else str(len(stored))
                stored[name] = join(self.keys[position], field)
        return stored, tuple(sizes)


class _Located(NamedTuple):
    """Where a file's optimizers are, and which of those are nothing but slots."""

    every: list[str]
    bare: list[str]


_LOCATED: weakref.WeakKeyDictionary[Index, _Located] = weakref.WeakKeyDictionary()


def locate(index: Index) -> list[str]:
    """Where the optimizers' states are."""
    return list(_search(index).every)


def _search(index: Index) -> _Located:
    if index not in _LOCATED:
        found = index.holders("param_groups")
        if index.contents.framework != "pytorch":
            found += [_find_chain(at) for at in _list_suspects(index) if _is_optax(index, at)]
        bare = slot_words.locate(index, found)
        _LOCATED[index] = _Located(keep_outermost([*found, *bare]), bare)
    return _LOCATED[index]


def _list_suspects(index: Index) -> list[str]:
    """The few locations whose key, or a field of which, an Optax state could have."""
    named = {at for key in (*_HOLDERS, *_CHAIN_KEYS) for at in index.groups_by_key.get(key, ())}
    marks = {*OPTAX_FIELDS, AVERAGES, "z"}
    return [
        at for at, fields in index.groups.items() if at in named or not marks.isdisjoint(fields)
    ]


def _find_chain(location: str) -> str:
    while last(location).isdecimal() and parent(location):
        location = parent(location)
    return location


def _is_optax(index: Index, location: str) -> bool:
    """A model may have a layer called `mu`, but that has no count and stands in no chain."""
    key, fields = last(location), index.groups[location]
    if key in _HOLDERS or AVERAGES in fields or fields.keys() >= {"z", "weight_sum"}:
        return index.is_jax or key == "opt_state"
    if key in _CHAIN_KEYS and index.is_jax:
        return all(map(str.isdecimal, fields))
    if not fields.keys() <= OPTAX_FIELDS:
        return False
    count = index.entries.get(join(location, "count"))
    has_count = len(fields) > 1 and getattr(count, "shape", None) in (
        (),
        (index.whole.contents.replicas,),
    )
    return has_count or _precedes_empty_state(index, location)


def _precedes_empty_state(index: Index, location: str) -> bool:
    key = last(location)
    if not key.isdecimal() or len(key) > 8:
        return False
    following = join(parent(location), str(int(key) + 1))
    has_tensors = following in index.groups or isinstance(index.entries.get(following), Tensor)
    return index.has(following) and not has_tensors


def is_beside_flax_optim(index: Index, location: str) -> bool:
    """flax.optim keeps the trained weights beside its state, and calls them `target`."""
    return index.has(parent(location), "state.param_states")


def read_all(index: Index) -> list[Optimizer]:
    """The optimizers that can be read."""
    found = []
    for location in locate(index):
        with contextlib.suppress(CheckpointError):
            found.append(read(index, location))
    return found


def read(index: Index, location: str) -> Optimizer:
    if location in _search(index).bare:
        raise CheckpointError(
            f"{index.path}: the optimizer at {index.show(location)} has its moments without the "
            "groups and settings of a state dict, so it cannot be carried over. To resume with a "
            "new one, pass optimizer=False."
        )
    stored_groups = _read_groups(index, join(location, "param_groups"))
    if not stored_groups:
        return _read_optax(index, location)
    state, steps = _read_state(index, join(location, "state"))
    keys: list[str] = []
    names: list[str] = []
    groups = []
    for group_key, settings in stored_groups.items():
        own = list(map(str, settings.pop("params", ())))
        names += map(str, settings.pop("param_names", ()))
        fields = {field for key in own for field in state[key]}
        fields |= {
            mark for mark in _PLAIN_MARKS if index.has(join(location, "state", *own[:1], mark))
        }
        kind = _identify(fields, settings)
        positions = range(len(keys), len(keys) + len(own))
        groups.append(Group(kind, settings, positions, join(location, "param_groups", group_key)))
        keys += own
    if not state.keys() <= set(keys):
        raise CheckpointError(
            f"{index.path}: the optimizer has state for parameters that it does not list."
        )
    if not all(map(str.isdecimal, keys)):
        names = keys  # torch.distributed.checkpoint lists names in place of numbers.
    return Optimizer(location, [state[key] for key in keys], keys, names or None, steps, groups)


def _read_state(index: Index, location: str) -> tuple[dict[str, Tensors], set[int]]:
    """Each parameter's tensors, and the steps that the parameters have taken."""
    state: dict[str, Tensors] = collections.defaultdict(dict)
    counters = []
    for name, value in index.under(location).items():
        if last(name) == "step":
            counters.append(name)
        elif isinstance(value, Tensor):
            state[parent(name)][last(name)] = value
    stride = len(counters) // (_REMOTE_STEPS_READ if index.is_remote else _STEPS_READ) + 1
    return state, {index.count(location, name) or 0 for name in counters[::stride]}


def _read_groups(index: Index, location: str) -> dict[str, dict[str, Any]]:
    """Each group's settings. A flattened optimizer has a group under each parameter's name."""
    entries = index.under(location)
    owners = {parent(name) for name in entries if last(name) == "lr" or name.endswith(".params.0")}
    groups: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, value in entries.items():
        field, position = _split_position(name)
        owner = parent(field)
        if owner not in owners and not owner.isdecimal():
            continue
        if isinstance(value, Tensor):
            value = index.value(location, name)
        if position is None:
            groups[owner][last(field)] = value
        elif isinstance(items := groups[owner].setdefault(last(field), {}), dict):
            items[position] = value
    return {owner: _finish_group(owner, groups[owner]) for owner in sorted(groups, key=_by_number)}


def _split_position(name: str) -> tuple[str, int | None]:
    """`betas.1` is position 1 of `betas`."""
    if last(name).isdecimal() and len(last(name)) < 9:
        return parent(name), int(last(name))
    return name, None


def _by_number(owner: str) -> tuple[int, str]:
    """Numbered groups count upward, and named ones keep their order."""
    return (len(owner), owner) if owner.isdecimal() else (0, "")


def _finish_group(owner: str, stored: dict[str, Any]) -> dict[str, Any]:
    group: dict[str, Any] = {"params": () if owner.isdecimal() else (owner,)}
    for key, value in stored.items():
        if isinstance(value, dict):
            group[key] = tuple(value[position] for position in sorted(value))
        elif value is not None:
            group[key] = value
    return group


def _read_optax(index: Index, location: str) -> Optimizer:
    entries = index.under(location)
    tensors = {k: v for k, v in entries.items() if isinstance(v, Tensor) and AVERAGES not in k}
    slots = _read_optax_slots(tensors, is_flax_optim=last(location) == "param_states")
    fields = {field for slot in slots.values() for field in slot}
    fields |= {"ns_coeffs"} & set(map(last, tensors))
    injected = {last(k): index.value(location, k) for k in entries if "hyperparams." in k}
    group = Group(_identify(fields, {}), injected, range(len(slots)))

    counted = _list_counted_states(index, location, tensors)
    steps = _read_optax_steps(index, location, counted)
    has_schedule = any(list(index.groups.get(state, ())) == ["count"] for state in counted)
    names = list(slots)
    return Optimizer(location, list(slots.values()), names, names, steps, [group], has_schedule)


def _read_optax_steps(index: Index, location: str, counted: list[str]) -> set[int]:
    """The first counter's value, if there is one. `MultiSteps` knows best what was an update."""
    counters = [join(at, "gradient_step") for at in list_accumulators(index, location)]
    counters += [join(state, "count") for state in counted]
    return {index.count(counters[0]) or 0} if counters else set()


def list_accumulators(index: Index, location: str) -> list[str]:
    """The states of `optax.MultiSteps` in the optimizer at a location."""
    counters = index.by_leaf.get("gradient_step", ())
    states = (parent(name) for name in counters if is_within(name, location))
    return [state for state in states if index.has(state, "mini_step")]


def _read_optax_slots(tensors: Tensors, is_flax_optim: bool) -> dict[str, Tensors]:
    slots: dict[str, Tensors] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _OPTAX_MOMENT.fullmatch(name):
            slots[match[2]][match[1]] = tensor
        elif is_flax_optim:  # It has the fields under each name.
            slots[parent(name)][last(name)] = tensor
    return slots


def _list_counted_states(index: Index, location: str, tensors: Tensors) -> list[str]:
    """The states in an Optax chain that count its steps. The average's count is its own."""
    counters = (name for name in tensors if last(name) == "count")
    states = (join(location, parent(name)) for name in counters if not _OPTAX_MOMENT.match(name))
    return [state for state in states if not index.has(state, AVERAGES)]


def _identify(fields: set[str], settings: Mapping[str, Any]) -> str | None:
    """The kind of optimizer that keeps these fields and has these settings."""
    marks = fields | settings.keys()
    if not settings.get("use_muon"):
        marks.discard("use_muon")
    kind = next((kind for kind, needed in _KINDS if marks.issuperset(needed.split())), None)
    if kind == "Muon" and "exp_avg_sq" in fields:  # One optimizer, with a group for the rest.
        return "AdamW"
    is_decoupled = settings.get("decoupled_weight_decay") or "use_muon" in settings
    return "AdamW" if kind == "Adam" and is_decoupled else kind


def includes_muon(found: list[Optimizer]) -> bool:
    """Muon trains only matrices, so an optimizer beside it is the same model's."""
    return any(group.kind == "Muon" for optimizer in found for group in optimizer.groups)


def choose(
    index: Index, wanted: str | Sequence[str] | None, weights: Mapping[str, Tensor], remedy: str
) -> list[Optimizer]:
    """The optimizers at some locations, or else the only one that fits the weights."""
    present = locate(index)
    if not present:
        raise CheckpointError(f"{index.path} holds no optimizer. {remedy}")
    if wanted:
        given = list(map(parse, [wanted] if isinstance(wanted, str) else wanted))
        found = [read(index, at) for at in dict.fromkeys(given) if at in present]
        is_settled = len(found) == len(given)
    else:
        whole = [at for at in present if at not in _search(index).bare]
        found = _keep_fitting([read(index, at) for at in whole or present], weights)
        is_settled = len(found) == 1 or (len(found) == 2 and includes_muon(found))
    if not is_settled:
        raise CheckpointError(
            f"{index.path} has no single optimizer for this model. {remedy}"
            + listing("optimizers", present)
        )
    return found


def _keep_fitting(found: list[Optimizer], weights: Mapping[str, Tensor]) -> list[Optimizer]:
    if len(found) == 1:
        return found
    shapes = {None, *(tensor.shape for tensor in weights.values())}
    return [optimizer for optimizer in found if set(optimizer.shapes()) <= shapes]
