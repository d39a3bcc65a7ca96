"""Moves a PyTorch optimizer's state for each parameter into an Optax state."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import optax

from jax_ema._core import paths, placement
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing
from jax_ema._layers import moving
from jax_ema._layers.plan import Plan
from jax_ema._layers.units import Unit, several
from jax_ema._porting import loading
from jax_ema._weights.tensors import Tensor, Tensors

# Optax's state and field for each tensor that a PyTorch optimizer keeps for a parameter.
_MOMENTS = {
    (optax.ScaleByAdamState, "mu"): "exp_avg",
    (optax.ScaleByAdamState, "nu"): "exp_avg_sq",
    (optax.TraceState, "trace"): "momentum_buffer",
}


@dataclasses.dataclass(frozen=True)
class Bridge:
    """From a checkpoint's names to the parameters that Optax trains.

    Attributes:
        plan: Between the model and `weights`.
        weights: The trained weights, under the plan's names.
        names: The plan's name for each of the checkpoint's.
        keys: For each trained leaf of the model, its key among the parameters.
    """

    plan: Plan
    weights: Mapping[str, Tensor]
    names: dict[str, str]
    keys: dict[Path, Path]

    def trains(self, unit: Unit) -> bool:
        return any(leaf.key in self.keys for leaf in unit.leaves)

    def trainable(self) -> set[str]:
        planned = {slot.name for unit, slot in self.plan.slots() if self.trains(unit)}
        return {name for name, ours in self.names.items() if ours in planned}

    def carry(self, tensors: Mapping[str, Tensor]) -> dict[Path, Tensor]:
        leaves = moving.to_leaves(self.plan, tensors)
        return {self.keys[key]: tensor for key, tensor in leaves.items() if key in self.keys}


def fill(state: Any, slots: dict[str, Tensors], bridge: Bridge) -> Any:
    """The Optax state with PyTorch's tensors, which `slots` has by parameter."""
    slots, wanted = {bridge.names[name]: slot for name, slot in slots.items()}, fields(state)
    _require_counterparts(wanted, slots, bridge)
    old, new = paths.named(state), {}
    for field, places in wanted.items():
        for key, tensor in bridge.carry(_state_dict(field, slots, bridge)).items():
            for path in filter(old.__contains__, ((*place, *key) for place in places)):
                new[path] = loading.load_leaf(path, tensor, old[path])
    return paths.replace(state, new)


def fields(state: Any) -> dict[str, list[Path]]:
    """Where the Optax state wants each of PyTorch's tensors."""
    known = (*(cls for cls, _ in _MOMENTS), states.WeightEmaState)
    found: dict[str, list[Path]] = {}
    for path, node in paths.named(state, lambda node: isinstance(node, known)).items():
        for (cls, field), torch in _MOMENTS.items():
            if isinstance(node, cls):
                found.setdefault(torch, []).append((*path, field))
        if placement.is_array(node) and node.shape and "acc_grads" not in path:
            found.setdefault(paths.show(path[:3]), [])
    return found


def _require_counterparts(
    fields: Mapping[str, Any], slots: dict[str, Tensors], bridge: Bridge
) -> None:
    kept = {field for slot in slots.values() for field in slot}
    if kept != set(fields) and (kept or set(fields) - set(_MOMENTS.values())):
        raise CheckpointError(
            f"The file's optimizer keeps {sorted(kept)}, but tx keeps {sorted(fields)}. Only Adam, "
            "AdamW and SGD with momentum carry over: pass the same kind as tx, or optimizer=False."
        )
    norms = bridge.plan.norms
    merged = [
        slot.name
        for unit, slot in bridge.plan.slots()
        if bridge.trains(unit)
        and any(name in slots for name in (slot.name, *norms.get(slot.name, ())))
        and (slot.name in norms or not _only_rearranges(unit))
    ]
    if merged:
        raise CheckpointError(
            "Flax stores these parameters in another form, so their optimizer state has no "
            f"counterpart. Pass optimizer=False to start a new one.{listing('names', merged)}"
        )


def _only_rearranges(unit: Unit) -> bool:
    if unit.torch_blanks is None:
        return False
    size = sum(blank.size for blank in unit.torch_blanks)
    if size * unit.depth != sum(math.prod(leaf.value.shape) for leaf in unit.leaves):
        return False
    probes = (np.broadcast_to(np.float32(3), blank.shape) for blank in unit.torch_blanks)
    return all((np.asarray(value) == 3).all() for value in several(unit.link.to_flax(*probes)))


def _state_dict(field: str, slots: dict[str, Tensors], bridge: Bridge) -> Tensors:
    """One moment as a state dict. A parameter that was never updated has zeros."""
    found, weights = {name: slot[field] for name, slot in slots.items()}, bridge.weights
    found |= {b: found[a] for a, b in bridge.plan.ties if a in found and b not in found}
    tied = {weights[name].identity: tensor for name, tensor in found.items() if name in weights}
    return {
        name: found.get(name)
        or tied.get(t.identity)
        or Tensor(t.dtype, t.shape, functools.partial(np.zeros, t.shape, t.dtype), t.identity)
        for name, t in weights.items()
    }
