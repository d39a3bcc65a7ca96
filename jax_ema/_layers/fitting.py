"""Makes a plan fit a state dict, or says why it does not."""

import dataclasses
from collections.abc import Iterable, Mapping

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layers import plan as plans
from jax_ema._layers.mismatches import Mismatch
from jax_ema._layers.models import Model
from jax_ema._layers.plan import Plan
from jax_ema._layers.rules import Lora, Rule, Within, of_type
from jax_ema._weights import adapters, wrappers
from jax_ema._weights.tensors import Tensor
from jax_ema._weights.weights import Weights

_ADVICE = (
    "pytorch.find_rules(torch_model, flax_model, *inputs) writes the rules. Or pass your own as "
    "rules=: rename, ignore, within, tie, split, fuse, stack, zeros, kind or linen_rules."
)
_RENAMED = (
    "transformers 5 renames some keys as it loads, so rules fit either a model's state_dict() or "
    "its files. Pass the one that they were written for: pytorch.read(folder).weights(), or "
    "from_pretrained(folder).state_dict()."
)
_LORA = "For nnx.LoRA, add the rule lora(scale), where the scale is PEFT's lora_alpha / r."


def fit(
    model: Model, rules: Iterable[Rule], weights: Weights, unused_allowed: bool = False
) -> tuple[Plan, Mapping[str, Tensor]]:
    """The plan for the names as they are or, failing that, without their wrappers."""
    given, torch = [rules] if isinstance(rules, Rule) else list(rules), weights.tensors
    is_lora = any(p[-1:] == ("lora_a",) for p in model.leaves) and adapters.is_adapter(torch)
    if is_lora and weights.adapter and not of_type(given, Lora):
        given += _read_scales(weights)
    plan = plans.make(model, given, torch)
    if not set(plan.shapes) <= set(torch) or plan.unused:
        clean = wrappers.strip_prefixes(torch, like=plan.shapes)
        prefix = adapters.PEFT_PREFIX
        if all(k.startswith(prefix) for k in clean) and clean.keys().isdisjoint(plan.shapes):
            is_named = of_type(given, Within) or any(k.startswith(prefix) for k in plan.shapes)
            clean = clean if is_named else {k.removeprefix(prefix): t for k, t in clean.items()}
        if list(clean) != list(torch):
            plan, torch = plans.make(model, given, clean), clean
    if is_lora and of_type(given, Lora):
        plan = _leave_base(plan, torch)
    mismatch = Mismatch.of(plan, torch)
    if mismatch.missing or mismatch.reshaped or (mismatch.unused and not unused_allowed):
        hints = [_LORA] * (is_lora and not of_type(given, Lora))
        hints += [_RENAMED] * bool(given and mismatch.missing and mismatch.unused)
        raise CheckpointError(
            f"The state dict and the model do not match.{mismatch}"
            + listing("rules that match nothing", plan.idle[:4])
            + "".join(f"\n{line}" for line in (*hints, _ADVICE))
        )
    warn_of_idle_rules(plan)
    return plan, torch


def warn_of_idle_rules(plan: Plan) -> None:
    if plan.idle:
        warn(f"These rules match nothing. Correct or remove them.{listing('rules', plan.idle)}")


def _read_scales(weights: Weights) -> list[Rule]:
    scales = {
        k: f.scale for k, f in adapters.parse(weights.tensors, weights.adapter).layers.items()
    }
    if len(set(scales.values())) == 1:
        return [Lora(scales.popitem()[1], None)]
    return [Lora(scale, layer) for layer, scale in scales.items()]


def _leave_base(plan: Plan, torch: Mapping[str, Tensor]) -> Plan:
    """An adapter's own file has no frozen weights, so the model keeps those that it has."""
    adapted = {name.partition("lora_A.")[0] for name in torch if "lora_A." in name}
    if any(f"{at}{leaf}" in torch for at in adapted for leaf in ("weight", "base_layer.weight")):
        return plan
    steps = [s for s in plan.steps if any(x.name in torch or "lora_" in x.name for x in s.slots)]
    shapes = {x.name: plan.shapes[x.name] for s in steps for x in s.slots if x.name in plan.shapes}
    return dataclasses.replace(plan, steps=steps, shapes=shapes)
