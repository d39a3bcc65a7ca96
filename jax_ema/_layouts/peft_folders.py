"""The folder that PEFT loads an adapter from."""

import re
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._formats import saving
from jax_ema._formats.saving import Files
from jax_ema._layouts.facts import ADAPTER_CONFIG
from jax_ema._layouts.publishing import Job, lay_out_weights, require_one
from jax_ema._weights import adapters
from jax_ema._weights.weights import Weights


def lay_out(job: Job) -> Files:
    (weights,) = require_one(job.copies)
    adapter = adapters.parse(weights.tensors, weights.adapter)
    config, prefix = dict(weights.adapter or {}), ""
    is_pefts = any(adapters.PEFT_PREFIX in name for name in weights)
    firsts = {layer.partition(".")[0] for layer in adapter.layers}
    if not is_pefts and firsts <= {"unet", "transformer", "text_encoder", "text_encoder_2"}:
        if len(firsts) > 1:
            raise CheckpointError(
                f"PEFT loads one model's adapter. Pass at= (--at) with one of {sorted(firsts)}."
            )
        # A diffusers file names the component. GPT-2's own first segment is `transformer` too.
        prefix = "" if "peft_type" in config else f"{firsts.pop()}."
    tensors: dict[str, Any] = {}
    for layer, factors in adapter.layers.items():
        form = "lora_embedding_{}" if factors.is_embedding else "lora_{}.weight"
        own = {
            form.format("A"): factors.down,
            form.format("B"): factors.up,
            "lora_B.bias": factors.bias,
        }
        tensors |= {f"{layer.removeprefix(prefix)}.{leaf}": t for leaf, t in own.items() if t}
    if "target_modules" not in config:
        config = _describe_adapter(adapter, prefix)
    tensors |= _find_trained_rest(weights, adapter, config)
    named = {adapters.PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
    saved = Weights(
        named, weights.role, "pytorch", False, count=weights.count, settings=weights.settings
    )
    saved = saved if job.dtype is None else saved.astype(job.dtype)
    files = lay_out_weights(job.folder / "adapter_model.safetensors", saved, 2**62)
    config = {"peft_type": "LORA"} | config | {"inference_mode": True}
    return files | {job.folder / ADAPTER_CONFIG: saving.as_json(config)}


def _describe_adapter(adapter: adapters.Adapter, prefix: str) -> dict[str, Any]:
    layers = {name.removeprefix(prefix): factors for name, factors in adapter.layers.items()}
    first = next(iter(layers.values()))
    flags = ("use_rslora", "fan_in_fan_out", "modules_to_save", "bias", "task_type")
    return {key: first.settings[key] for key in flags if key in first.settings} | {
        "r": first.rank,
        "lora_alpha": first.alpha,
        "target_modules": "|".join(map(re.escape, layers)),
        "rank_pattern": {f"^{k}": f.rank for k, f in layers.items() if f.rank != first.rank},
        "alpha_pattern": {f"^{k}": f.alpha for k, f in layers.items() if f.alpha != first.alpha},
        "lora_bias": any(factors.bias for factors in layers.values()),
    }


def _find_trained_rest(weights: Weights, adapter: adapters.Adapter, config: dict[str, Any]) -> Any:
    """A live model's state dict also has the frozen base, which the adapter's folder leaves out."""
    is_live = any(
        f"{layer}.weight" in adapter.whole
        for layer, f in adapter.layers.items()
        if not f.is_embedding
    )
    is_live = is_live and any(re.search(r"\.lora_A\.[^.]+\.weight", name) for name in weights)
    bare = (name.replace(adapters.PEFT_PREFIX, "", 1) for name in weights)
    saved = {name.partition(".modules_to_save.")[0] for name in bare if ".modules_to_save." in name}
    if saved and not config.get("modules_to_save"):
        config["modules_to_save"] = sorted(saved)
    found = {}
    for name, tensor in adapter.whole.items():
        layer, _, leaf = name.rpartition(".")
        biases = {"all": True, "lora_only": layer in adapter.layers}.get(
            config.get("bias", ""), False
        )
        if (
            not is_live
            or name.startswith(tuple(f"{s}." for s in saved))
            or (biases and leaf == "bias")
        ):
            found[f"{layer}.base_layer.{leaf}" if layer in adapter.layers else name] = tensor
    return found
