"""Asks a file's optimizer which of two copies is ahead."""

import collections
import contextlib
import re
from collections.abc import Mapping

from jax_ema._errors import CheckpointError
from jax_ema._layouts import optimizers, values
from jax_ema._layouts.optimizers import Optimizer
from jax_ema._layouts.tree import Tree
from jax_ema._weights import order, wrappers
from jax_ema._weights.tensors import Tensor, Tensors

_FIELDS = {
    **dict.fromkeys(("exp_avg", "momentum_buffer", "mu", "trace", "grad_ema", "momentum"), "first"),
    **dict.fromkeys(("exp_avg_sq", "nu", "grad_sq_ema"), "second"),
}


def lead(tree: Tree, a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> int:
    """As `values.lead`, by the optimizer that has state for most of `a`."""
    found = []
    for at in optimizers.locations(tree.whole):
        with contextlib.suppress(CheckpointError):
            found.append(_moments(optimizers.read(tree.whole, at), a))
    verdicts = {values.lead(a, b, m) for m in found if m and len(m) == max(map(len, found))}
    return sum(verdicts)


def _moments(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """A wrong pairing gives noise, and so no verdict. It does not give the opposite one."""
    slots = [{_FIELDS[k]: t for k, t in slot.items() if k in _FIELDS} for slot in optimizer.slots]
    names = optimizer.names or [""] * len(slots)
    stepped = [(name, slot) for name, slot in zip(names, slots, strict=False) if "first" in slot]
    found = _by_name(dict(stepped), weights) or _by_shape([slot for _, slot in stepped], weights)
    return {k: s for k, s in found.items() if all(t.shape == weights[k].shape for t in s.values())}


def _by_name(slots: dict[str, Tensors], weights: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """Either side may have a prefix that the other lacks."""

    def shorten(names: Mapping[str, object], cut: int) -> dict[str, str]:
        bare = ((wrappers.skeleton(name).split(".", cut), name) for name in names if name)
        return {parts[cut]: name for parts, name in bare if len(parts) > cut}

    for ours, theirs in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2)):
        homes = shorten(slots, theirs)
        if found := {k: slots[homes[s]] for s, k in shorten(weights, ours).items() if s in homes}:
            return found
    return {}


def _by_shape(slots: list[Tensors], weights: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """However a script groups its parameters, those of one shape mostly keep their order."""
    names = order.possible_parameters(weights)
    if not order.judge(weights):
        names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for name in names:
        ours[weights[name].shape].append(name)
    for slot in slots:
        theirs[slot["first"].shape].append(slot)
    found: dict[str, Tensors] = {}
    for shape, group in theirs.items():
        likely = list(filter(order.sounds_like_parameter, ours[shape]))
        if len(chosen := max(ours[shape], likely, key=lambda g: len(g) == len(group))) == len(
            group
        ):
            found |= dict(zip(chosen, group, strict=True))
    return found
