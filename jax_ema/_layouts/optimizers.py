"""Finds optimizers' states in a file, and the name of PyTorch's parameter at each position."""

import collections
import dataclasses
from collections.abc import Collection, Mapping

from jax_ema._errors import CheckpointError, describe, listing, warn
from jax_ema._layouts.tree import Tree, is_within, join, last, parent, parse
from jax_ema._weights import wrappers
from jax_ema._weights.order import first_fit, only_fit, possible_parameters
from jax_ema._weights.tensors import Tensor, Tensors

AVERAGES = "weight_ema"  # The field by which this package's own state is known.
_HOLDERS = ("opt_state", "inner_state", "inner_states", "inner_opt_state", "acc_grads")
_OPTAX_FIELDS = {"count", "mu", "nu", "nu_max", "trace", "sum_of_squares", "v", "v_row", "v_col"}
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "meta.iter")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """`slots` has each position's tensors, such as `exp_avg`; none for a frozen parameter."""

    location: str
    slots: list[Tensors]
    names: list[str] | None
    steps: set[int]

    def shapes(self) -> list[tuple[int, ...] | None]:
        return [next((tensor.shape for tensor in slot.values()), None) for slot in self.slots]


def locations(tree: Tree) -> list[str]:
    """Where the optimizers' states are."""
    if not tree.is_jax:
        return [parent(at) for at in tree.containers if last(at) == "param_groups"]
    found: list[str] = []
    for at in (at for at in tree.containers if at in tree.groups and _is_optax(tree, at)):
        while last(at).isdecimal() and parent(at):  # The whole chain.
            at = parent(at)
        if not any(is_within(at, outer) for outer in found):
            found.append(at)
    return found


def _is_optax(tree: Tree, at: str) -> bool:
    """A model may have a layer called `mu`, but that has no count and stands in no chain."""
    if last(at) in _HOLDERS or tree.has(at, AVERAGES):
        return True
    if not tree.groups[at].keys() <= _OPTAX_FIELDS:
        return False
    if (
        last(at).isdecimal()
        and tree.entries.get(join(parent(at), str(int(last(at)) + 1)), 0) is None
    ):
        return True
    return (
        len(tree.groups[at]) > 1 and getattr(tree.entries.get(join(at, "count")), "shape", 0) == ()
    )


def read(tree: Tree, location: str) -> Optimizer:
    lists: dict[str, dict[tuple[int, int], object]] = {"params": {}, "param_names": {}}
    for key, value in tree.under(join(location, "param_groups")).items():
        match key.split("."):
            case [group, field, index] if field in lists and (group + index).isdecimal():
                lists[field][int(group), int(index)] = value
    ids, names = ([str(found[at]) for at in sorted(found)] for found in lists.values())
    state: dict[str, Tensors] = collections.defaultdict(dict)
    steps = set()
    for key, value in tree.under(join(location, "state")).items():
        if last(key) == "step":
            steps.add(tree.count(location, "state", key) or 0)
        elif isinstance(value, Tensor):
            state[parent(key)][last(key)] = value
    if not state.keys() <= set(ids):
        raise CheckpointError(
            f"{tree.path}: the optimizer has state for parameters that it does not list."
        )
    if not all(index.isdecimal() for index in ids):
        names = ids  # torch.distributed.checkpoint lists names in place of numbers.
    return Optimizer(location, [state[index] for index in ids], names or None, steps)


def choose(tree: Tree, location: str | None, weights: Mapping[str, Tensor]) -> Optimizer:
    """The optimizer at a location, or else the only one that fits the weights."""
    present = locations(tree)
    found = [read(tree, at) for at in present if location is None or parse(location) == at]
    if len(found) > 1:
        shapes = {None, *(tensor.shape for tensor in weights.values())}
        found = [optimizer for optimizer in found if set(optimizer.shapes()) <= shapes]
    if not present:
        raise CheckpointError(
            f"{tree.path} holds no optimizer. Pass optimizer=False to start a new one."
        )
    if len(found) != 1:
        raise CheckpointError(
            f"{tree.path} has no single optimizer for this model. Pass optimizer= its location, or "
            f"optimizer=False to start a new one.{listing('optimizers', present)}"
        )
    return found[0]


def run_step(tree: Tree) -> int | None:
    """The step that the training script saved, for optimizers that do not count."""
    return next((n for key in _STEP_KEYS if (n := tree.count(key)) is not None), None)


def scheduler_step(tree: Tree) -> int | None:
    counts = {tree.count(key) for key in tree.entries if last(key) == "last_epoch"}
    return counts.pop() if len(counts) == 1 else None


def by_name(
    optimizer: Optimizer,
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
    param_names: list[str] | None,
) -> dict[str, Tensors]:
    """Each parameter's state. `order` is the model's order of names, if the file keeps it."""
    if not any(optimizer.slots):
        return {}
    given = param_names or optimizer.names
    if given is None:
        names = _assume_names(optimizer, weights, order, trainable)
    elif len(given) == len(optimizer.slots) == len(set(given)):
        names = _add_scope(list(wrappers.unwrap(given, weights).values()), weights)
    else:
        raise CheckpointError(
            f"The optimizer has {len(optimizer.slots)} parameters, "
            f"but {len(set(given))} different names were "
            "given. param_names lists every parameter of every group in order, frozen ones too."
        )
    found = {name: slot for name, slot in zip(names, optimizer.slots, strict=True) if slot}
    wrong = [
        f"{name}: {describe(tensor)} in the optimizer's {field}, "
        + (f"{describe(weights[name])} in the model" if name in weights else "not in the model")
        for name, slot in found.items()
        for field, tensor in slot.items()
        if tensor.shape and (name not in weights or weights[name].shape != tensor.shape)
    ]
    if wrong:
        raise CheckpointError(
            f"The optimizer's state does not fit these names.{listing('names', wrong)}\n"
            "Pass param_names=, in the order of the optimizer's groups."
        )
    return found


def _add_scope(names: list[str], weights: Mapping[str, Tensor]) -> list[str]:
    """An optimizer that was built on a child names its parameters from there."""
    scopes = [key.removesuffix(names[0]) for key in weights if ("." + key).endswith("." + names[0])]
    fitting = [scope for scope in scopes if all(scope + name in weights for name in names)]
    return [fitting[0] + name for name in names] if len(fitting) == 1 else names


def _assume_names(
    optimizer: Optimizer,
    weights: Mapping[str, Tensor],
    order: list[str] | None,
    trainable: Collection[str],
) -> list[str]:
    shapes = optimizer.shapes()
    everything = possible_parameters({name: weights[name] for name in order or weights})
    trained = [name for name in everything if name in trainable]
    pool = trained if len(trained) == len(shapes) < len(everything) else everything
    orders = {
        "the model's order": pool,
        "matrices first, then the rest": sorted(pool, key=lambda n: len(weights[n].shape) < 2),
    }
    fits: dict[tuple[str, ...], str] = {}
    unsettled = False
    for label, names in orders.items():
        available = [weights[name].shape for name in names]
        places = only_fit(shapes, available)
        if places is not None:
            chosen = (
                names[i] if shape is not None else ""
                for i, shape in zip(places, shapes, strict=True)
            )
            fits.setdefault(tuple(chosen), label)
        else:
            unsettled |= first_fit(shapes, available) is not None
    if order is None:
        cause = "the file does not keep the model's order either"
    elif len(fits) == 1 and not unsettled:
        ((chosen_names, label),) = fits.items()
        warn(
            f"The optimizer's state has no names. Assumed {label}, the only order that fits every "
            "shape. Pass param_names= to state the order."
        )
        return list(chosen_names)
    else:
        cause = (
            "more than one order fits its shapes"
            if fits or unsettled
            else "no usual order fits its shapes"
        )
    raise CheckpointError(
        f"The optimizer's state goes by position, and {cause}. Pass param_names=: the name of "
        "every parameter of every group in order, frozen ones too."
        + listing(
            "positions",
            (f"{i}: {'no state' if s is None else list(s)}" for i, s in enumerate(shapes)),
        )
    )
