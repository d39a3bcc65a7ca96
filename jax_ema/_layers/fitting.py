"""Makes a plan fit a state dict, or says all that does not pair."""

import dataclasses
from collections.abc import Iterable, Mapping

from jax_ema._errors import CheckpointError, listing, nearest, unpaired
from jax_ema._layers import plan as plans
from jax_ema._layers.models import Model
from jax_ema._layers.plan import Plan, Slot
from jax_ema._layers.rules import Rule, of_type
from jax_ema._layers.units import Unit
from jax_ema._weights import order, wrappers
from jax_ema._weights.tensors import Shape, Tensor, Tensors


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """`reshaped` has the shape in the state dict, and then the one that the model needs."""

    missing: dict[str, tuple[Unit, Slot]]
    reshaped: dict[str, tuple[Shape, Shape]]
    unused: Tensors

    @classmethod
    def of(cls, plan: Plan, torch: Mapping[str, Tensor]) -> "Mismatch":
        known = plans.complete(torch, plan.ties)
        absent = ((unit, slot) for unit, slot in plan.slots() if slot.name not in known)
        missing = {
            s.name: (u, dataclasses.replace(s, shape=plan.shapes[s.name])) for u, s in absent
        }
        shapes = {k: (known[k].shape, shape) for k, shape in plan.shapes.items() if k in known}
        return cls(missing, {k: (a, b) for k, (a, b) in shapes.items() if a != b}, plan.unused)

    def __str__(self) -> str:
        reshaped = (
            f"{name}: {list(stored)} in the state dict, {list(needed)} for the model"
            for name, (stored, needed) in self.reshaped.items()
        )
        hints = (self._hint(*found) for found in list(self.missing.values())[:200])
        return (
            unpaired(
                "missing from the state dict",
                {k: s for k, (_, s) in self.missing.items()},
                self.unused,
            )
            + unpaired("unused by the model", self.unused, {})
            + listing("different shapes, in PyTorch's axis order", reshaped)
            + listing("likely rules", filter(None, dict.fromkeys(hints)))
        )

    def _hint(self, unit: Unit, slot: Slot) -> str | None:
        near = nearest(slot.name, slot, self.unused)
        if near is None or self.unused[near].shape != slot.shape:
            return None
        torch, flax = near.split(".")[::-1], [*unit.layer, slot.name.rpartition(".")[2]][::-1]
        shared = min(order.shared_start(torch, flax), len(flax) - 1)
        return f"rename({'.'.join(torch[shared:][::-1])!r}, {'.'.join(flax[shared:][::-1])!r})"


def fit(
    model: Model, rules: Iterable[Rule], torch: Mapping[str, Tensor], unused_allowed: bool = False
) -> tuple[Plan, Mapping[str, Tensor]]:
    """The plan for the names as they are or, failing that, without their wrappers."""
    rules = of_type(rules, Rule)
    plan = plans.make(model, rules, torch)
    if not set(plan.shapes) <= set(torch) or plan.unused:
        clean = wrappers.strip_prefixes(torch, like=plan.shapes)
        if list(clean) != list(torch):
            plan, torch = plans.make(model, rules, clean), clean
    mismatch = Mismatch.of(plan, torch)
    if mismatch.missing or mismatch.reshaped or (mismatch.unused and not unused_allowed):
        raise CheckpointError(
            f"The state dict and the model do not match.{mismatch}\n"
            "Pass rules=: rename(torch, flax) "
            "for other names, ignore(pattern) to leave a part out, within(prefix) for a sub-model, "
            "tie(a, b) for tied weights, and kind(...) or linen_rules(...) for other layer kinds."
        )
    return plan, torch
