"""Finds a PyTorch optimizer's state in a file, and the name of the parameter at each position."""

import collections
import dataclasses
from collections.abc import Collection

from jax_ema._errors import CheckpointError, describe, listing, warn
from jax_ema._layouts import pairing
from jax_ema._layouts.tree import Tensors, Tree, join, last, parent
from jax_ema._weights import names as _names
from jax_ema._weights.tensors import Tensor

_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "meta.iter")


@dataclasses.dataclass
class Optimizer:
    """`slots` has each position's tensors, such as `exp_avg`; none for a frozen parameter."""

    location: str
    slots: list[Tensors]
    names: list[str] | None
    steps: set[int]

    def shapes(self) -> list[tuple[int, ...] | None]:
        return [next((tensor.shape for tensor in slot.values()), None) for slot in self.slots]


def locations(tree: Tree) -> list[str]:
    return [parent(at) for at in tree.containers if last(at) == "param_groups"]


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


def run_step(tree: Tree) -> int | None:
    """The step that the training script saved, for optimizers that do not count."""
    return next((n for key in _STEP_KEYS if (n := tree.count(key)) is not None), None)


def scheduler_step(tree: Tree) -> int | None:
    counts = {tree.count(key) for key in tree.entries if last(key) == "last_epoch"}
    return counts.pop() if len(counts) == 1 else None


def by_name(
    optimizer: Optimizer,
    weights: Tensors,
    order: list[str] | None,
    trainable: Collection[str],
    param_names: list[str] | None,
) -> dict[str, Tensors]:
    """Each parameter's state. `order` is the model's order of names, if the file keeps it."""
    given = param_names or optimizer.names
    if given is None:
        names = _assumed(optimizer, weights, order, trainable)
    elif len(given) == len(optimizer.slots) == len(set(given)):
        names = _scoped(list(_names.unwrapped(given, weights).values()), weights)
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


def _scoped(names: list[str], weights: Tensors) -> list[str]:
    """An optimizer that was built on a child names its parameters from there."""
    scopes = [key.removesuffix(names[0]) for key in weights if ("." + key).endswith("." + names[0])]
    fitting = [scope for scope in scopes if all(scope + name in weights for name in names)]
    return [fitting[0] + name for name in names] if len(fitting) == 1 else names


def _assumed(
    optimizer: Optimizer, weights: Tensors, order: list[str] | None, trainable: Collection[str]
) -> list[str]:
    shapes = optimizer.shapes()
    everything = pairing.parameter_names({name: weights[name] for name in order or weights})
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
        places = pairing.only_fit(shapes, available)
        if places is not None:
            chosen = (
                names[i] if shape is not None else ""
                for i, shape in zip(places, shapes, strict=True)
            )
            fits.setdefault(tuple(chosen), label)
        else:
            unsettled |= pairing.first_fit(shapes, available) is not None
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
