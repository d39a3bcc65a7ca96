"""Finds optimizers' states in a file, and tells their kind."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts.tree import Tree, is_within, join, last, parent, parse
from jax_ema._weights.tensors import Shape, Tensor, Tensors

AVERAGES = "weight_ema"  # The field by which this package's own state is known.
_HOLDERS = (
    *("opt_state", "opt_states", "inner_state", "inner_states", "inner_opt_state", "acc_grads"),
    "param_states",
)
OPTAX_FIELDS = {"count", "mu", "nu", "nu_max", "trace", "sum_of_squares", "v", "v_row", "v_col"}
_OPTAX_MOMENT = re.compile(r"(?:.*?\.)??(mu|nu|nu_max|trace|sum_of_squares|v_row)\.(.+)")
STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps", "num_steps", "train_steps", "iteration"),
    *(
        "iter",
        "iter_num",
        "current_iter",
        "meta.iter",
        "timestamp.Timestamp.batch",
        "timestamp.batch",
    ),
)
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

    `keys` are what the file calls each position.
    """

    location: str
    slots: list[Tensors]
    keys: list[str]
    names: list[str] | None
    steps: set[int]
    groups: list[Group]

    def shapes(self) -> list[Shape | None]:
        return [max((t.shape for t in slot.values()), key=len, default=None) for slot in self.slots]


def locations(tree: Tree) -> list[str]:
    """Where the optimizers' states are."""
    if "optimizers" not in tree.memory:
        found = tree.holders("param_groups")
        is_torch = tree.contents.framework == "pytorch"
        for at in () if is_torch else (at for at in tree.groups if _is_optax(tree, at)):
            while last(at).isdecimal() and parent(at):  # The whole chain.
                at = parent(at)
            found.append(at)
        tree.memory["optimizers"] = [
            at
            for at in dict.fromkeys(found)
            if not any(at != outer and is_within(at, outer) for outer in found)
        ]
    return list(tree.memory["optimizers"])


def _is_optax(tree: Tree, at: str) -> bool:
    """A model may have a layer called `mu`, but that has no count and stands in no chain."""
    key, fields = last(at), tree.groups[at]
    if key in _HOLDERS or AVERAGES in fields:
        return tree.is_jax or key == "opt_state"
    if key in ("opt", "optimizer", "optimizer_state") and tree.is_jax:
        return all(field.isdecimal() for field in fields)
    if not fields.keys() <= OPTAX_FIELDS:
        return False
    following = join(parent(at), str(int(key) + 1)) if key.isdecimal() and len(key) < 9 else at
    if following not in tree.groups and tree.has(following):
        return not isinstance(tree.entries.get(following), Tensor)
    return len(fields) > 1 and getattr(tree.entries.get(join(at, "count")), "shape", 0) == ()


def read(tree: Tree, location: str) -> Optimizer:
    groups = _read_groups(tree, join(location, "param_groups"))
    if not groups:
        return _read_optax(tree, location)
    state: dict[str, Tensors] = collections.defaultdict(dict)
    steps = []
    for key, value in tree.under(join(location, "state")).items():
        if last(key) == "step":
            steps.append(key)
        elif isinstance(value, Tensor):
            state[parent(key)][last(key)] = value
    keys: list[str] = []
    names: list[str] = []
    described = []
    for at, group in groups.items():
        own = list(map(str, group.pop("params", ())))
        names += map(str, group.pop("param_names", ()))
        marks = {field for key in own for field in state[key]}
        span = range(len(keys), len(keys) + len(own))
        described.append(
            Group(_kind(marks, group), group, span, join(location, "param_groups", at))
        )
        keys += own
    if not state.keys() <= set(keys):
        raise CheckpointError(
            f"{tree.path}: the optimizer has state for parameters that it does not list."
        )
    if not all(key.isdecimal() for key in keys):
        names = keys  # torch.distributed.checkpoint lists names in place of numbers.
    # Each is a read of its own, and they nearly always agree.
    counts = {
        tree.count(location, "state", key) or 0
        for key in steps[:: len(steps) // (2 if tree.is_remote else 64) + 1]
    }
    return Optimizer(location, [state[k] for k in keys], keys, names or None, counts, described)


def _read_groups(tree: Tree, location: str) -> dict[str, dict[str, Any]]:
    """A flattened optimizer has a group under each parameter's name."""
    entries = tree.under(location)
    owners = {
        parent(key): None for key in entries if last(key) == "lr" or key.endswith(".params.0")
    }
    groups: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        index = last(key) if last(key).isdecimal() and len(last(key)) < 9 else None
        field = parent(key) if index else key
        owner = parent(field)
        if owner in owners or owner.isdecimal():
            group = groups.setdefault(owner, {})
            value = tree.value(location, key) if isinstance(value, Tensor) else value
            if index is None:
                group[last(field)] = value
            elif isinstance(items := group.setdefault(last(field), {}), dict):
                items[int(index)] = value
    return {
        owner: {"params": () if owner.isdecimal() else (owner,)}
        | {
            k: tuple(v[i] for i in sorted(v)) if isinstance(v, dict) else v
            for k, v in group.items()
            if v is not None
        }
        for owner, group in sorted(groups.items(), key=lambda g: g[0].zfill(9) * g[0].isdecimal())
    }


def _read_optax(tree: Tree, location: str) -> Optimizer:
    slots: dict[str, Tensors] = collections.defaultdict(dict)
    counts, marks = [], set()
    for key, value in tree.under(location).items():
        if not isinstance(value, Tensor) or AVERAGES in key:
            continue
        if match := _OPTAX_MOMENT.fullmatch(key):
            slots[match[2]][match[1]] = value
        elif last(location) == "param_states":  # flax.optim has the fields under each name.
            slots[parent(key)][last(key)] = value
        elif last(key) == "count" and not tree.has(join(location, parent(key)), AVERAGES):
            counts.append(key)
        marks.add(last(key))
    marks = {field for slot in slots.values() for field in slot} | marks & {"ns_coeffs"}
    found = [join(location, key) for key in tree.under(location) if "hyperparams." in key]
    group = Group(_kind(marks, {}), {last(at): tree.value(at) for at in found}, range(len(slots)))
    steps = {tree.count(location, key) or 0 for key in counts[:1]}
    return Optimizer(location, list(slots.values()), list(slots), list(slots), steps, [group])


def _kind(fields: set[str], settings: Mapping[str, Any]) -> str | None:
    marks = fields | {key for key, value in settings.items() if key != "use_muon" or value}
    kind = next((kind for kind, needed in _KINDS if marks.issuperset(needed.split())), None)
    if kind == "Muon" and "exp_avg_sq" in fields:  # One optimizer, with a group for the rest.
        return "AdamW"
    is_decoupled = settings.get("decoupled_weight_decay") or "use_muon" in settings
    return "AdamW" if kind == "Adam" and is_decoupled else kind


def includes_muon(found: list[Optimizer]) -> bool:
    """Muon trains only matrices, so an optimizer beside it is the same model's."""
    return any(group.kind == "Muon" for optimizer in found for group in optimizer.groups)


def choose(
    tree: Tree, wanted: str | Sequence[str] | None, weights: Mapping[str, Tensor], remedy: str
) -> list[Optimizer]:
    """The optimizers at some locations, or else the only one that fits the weights."""
    present = locations(tree)
    if not present:
        raise CheckpointError(f"{tree.path} holds no optimizer. {remedy}")
    given = [parse(at) for at in ([wanted] if isinstance(wanted, str) else wanted or ())]
    found = [read(tree, at) for at in dict.fromkeys(given) or present if at in present]
    if len(found) > 1 and not given:
        shapes = {None, *(tensor.shape for tensor in weights.values())}
        found = [optimizer for optimizer in found if set(optimizer.shapes()) <= shapes]
    if len(found) != (len(given) or (2 if len(found) == 2 and includes_muon(found) else 1)):
        raise CheckpointError(
            f"{tree.path} has no single optimizer for this model. {remedy}"
            + listing("optimizers", present)
        )
    return found


def list_step_names(states: Iterable[str]) -> list[str]:
    """Where a script may save its step, given the location of each optimizer's state."""
    above = [at for state in states for at in (parent(parent(state)), parent(state))]
    return [join(at, key) for at in ("", "state", *above) for key in STEP_KEYS]


def run_step(tree: Tree) -> int | None:
    """The step that the training script saved: at the top, or else beside an optimizer."""
    counts = map(tree.count, list_step_names(locations(tree)))
    return next((count for count in counts if count is not None), None)
