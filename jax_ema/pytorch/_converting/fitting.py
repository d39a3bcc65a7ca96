"""Makes a plan fit a state dict, or says why it does not."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from jax_ema._base.errors import CheckpointError, describe, listing, warn
from jax_ema._base.weights import adapters, order, wrappers
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting.mismatches import Mismatch
from jax_ema.pytorch._converting.plan import Plan
from jax_ema.pytorch._converting.rules import Lora, Rule, Within, of_type

_ADVICE = (
    "pytorch.find_rules(torch_model, flax_model, *inputs) writes the rules. Or pass your own as "
    "rules=: rename, ignore, within, tie, split, fuse, stack, zeros, kind or linen_rules."
)
_RENAMED = (
    "transformers 5 renames some keys as it loads, so rules fit either a model's state_dict() or "
    "its files. Pass the one that they were written for: pytorch.read(folder).weights(), or "
    "from_pretrained(folder).state_dict()."
)
_TRANSPOSED = (
    "A transposed convolution has its channels the other way round. Where the model does not show "
    'its layers\' classes, pass rules=linen_rules(module, *inputs) or kind(name, "conv_transpose").'
)
_LORA = "For nnx.LoRA, add the rule lora(scale), where the scale is PEFT's lora_alpha / r."


def fit(
    model: Model, rules: Iterable[Rule], weights: Weights, is_export: bool = False
) -> tuple[Plan, Mapping[str, Tensor]]:
    """The plan for the names as they are or, failing that, without their wrappers.

    In an export, the state dict may have buffers and a LoRA's base that the model lacks.
    """
    given: list[Rule] = [rules] if isinstance(rules, Rule) else list(rules)
    is_lora = _has_lora(model) and adapters.is_adapter(weights.tensors)
    if is_lora and weights.adapter and not of_type(given, Lora):
        given += _read_scales(weights)
    plan, torch = _plan_for_names(model, given, weights.tensors)
    if is_lora and of_type(given, Lora):
        plan = _leave_base(plan, torch)
    mismatch = Mismatch.of(plan, torch)
    if mismatch.missing or mismatch.reshaped or (mismatch.unused and not is_export):
        raise _explain(mismatch, plan, given, is_lora)
    is_adapter_alone = is_lora and not _has_base_weights(plan.shapes)
    if is_export and not is_adapter_alone:
        _require_parameters(plan, torch, weights)
    warn_of_idle_rules(plan)
    return plan, torch


def _require_parameters(plan: Plan, torch: Mapping[str, Tensor], weights: Weights) -> None:
    """An export must not fill in a parameter from the state dict that gives it its names."""
    stored_names = dict(zip(torch, weights, strict=True))
    exported = {tensor.identity for name, tensor in torch.items() if name not in plan.unused}
    possible = set(order.possible_parameters(plan.unused))
    parameters = set(weights.parameters or ())

    def may_be_parameter(name: str) -> bool:
        stored = stored_names[name]
        return stored in parameters or (name in possible and not _is_buffer(stored, weights))

    lacking = [
        f"{name} {describe(tensor)}"
        for name, tensor in plan.unused.items()
        if tensor.identity not in exported and may_be_parameter(name)
    ]
    if lacking:
        raise CheckpointError(
            "The Flax model lacks tensors that like has and that may be parameters, so the result "
            "could mix two models. Add them to the Flax model. If they are buffers, give from_flax "
            "the PyTorch module itself as like, which knows. To keep like's values in any case, "
            f"pass rules=[pytorch.ignore(name), ...].{listing('only in like', lacking)}"
        )


def _is_buffer(name: str, weights: Weights) -> bool:
    if weights.buffers is not None:
        return name in weights.buffers
    return order.is_known_buffer(name, weights.tensors[name].shape)


def _has_lora(model: Model) -> bool:
    return any(place[-1:] == ("lora_a",) for place in model.leaves)


def _plan_for_names(
    model: Model, given: list[Rule], torch: Mapping[str, Tensor]
) -> tuple[Plan, Mapping[str, Tensor]]:
    plan = plans.make(model, given, torch)
    if set(plan.shapes) <= set(torch) and not plan.unused:
        return plan, torch
    clean = wrappers.strip_prefixes(torch, like=plan.shapes)
    if _has_unwanted_peft_prefix(clean, plan) and not of_type(given, Within):
        clean = {name.removeprefix(adapters.PEFT_PREFIX): t for name, t in clean.items()}
    return (plan, torch) if list(clean) == list(torch) else (plans.make(model, given, clean), clean)


def _has_unwanted_peft_prefix(names: Iterable[str], plan: Plan) -> bool:
    is_wanted = any(name.startswith(adapters.PEFT_PREFIX) for name in plan.shapes)
    return not is_wanted and all(name.startswith(adapters.PEFT_PREFIX) for name in names)


def _explain(mismatch: Mismatch, plan: Plan, given: list[Rule], is_lora: bool) -> CheckpointError:
    hints = []
    if is_lora and not of_type(given, Lora):
        hints.append(_LORA)
    if any(len(a) > 2 and (a[1], a[0], *a[2:]) == b for a, b in mismatch.reshaped.values()):
        hints.append(_TRANSPOSED)
    if given and mismatch.missing and mismatch.unused:
        hints.append(_RENAMED)
    return CheckpointError(
        f"The state dict and the model do not match.{mismatch}"
        + listing("rules that match nothing", plan.idle[:4])
        + "".join(f"\n{line}" for line in (*hints, _ADVICE))
    )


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
    if _has_base_weights(torch):
        return plan
    steps = [s for s in plan.steps if any(x.name in torch or "lora_" in x.name for x in s.slots)]
    kept = {slot.name for step in steps for slot in step.slots}
    shapes = {name: shape for name, shape in plan.shapes.items() if name in kept}
    return dataclasses.replace(plan, steps=steps, shapes=shapes)


def _has_base_weights(torch: Collection[str]) -> bool:
    adapted = {name.partition("lora_A.")[0] for name in torch if "lora_A." in name}
    return any(at + leaf in torch for at in adapted for leaf in ("weight", "base_layer.weight"))
