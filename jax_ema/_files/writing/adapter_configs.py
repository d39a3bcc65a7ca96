"""An adapter's configuration, in the forms that PEFT and diffusers load."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import adapter_variants, adapters, base_names, notes
from jax_ema._base.weights.notes import Notes
from jax_ema._base.weights.weights import Weights

COMPONENTS = {"unet", "transformer", "text_encoder", "text_encoder_2"}


def complete(config: Mapping[str, Any], adapter: adapters.Adapter, prefix: str) -> dict[str, Any]:
    """A configuration from which PEFT can build the layers whose names have this prefix."""
    if "target_modules" in config:
        return dict(config)
    layers = {k.removeprefix(prefix): f for k, f in adapter.layers.items() if k.startswith(prefix)}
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


def update_notes(weights: Weights) -> Notes:
    """The weights' notes, with the one from which diffusers takes an adapter's scale."""
    own, config = weights._origin.notes, weights.adapter
    if not config or not adapters.is_adapter(weights) or _states(own, config):
        return own
    new = {key: text for key, text in own.items() if key != notes.ADAPTER}
    if _has_diffusers_names(weights):
        new[notes.ADAPTER] = json.dumps(_spell_for_diffusers(weights, config))
    return new


def _states(own: Notes, config: Mapping[str, Any]) -> bool:
    try:
        return bool(json.loads(own.get(notes.ADAPTER, "null")) == config)
    except (ValueError, RecursionError):
        return False


def _has_diffusers_names(weights: Weights) -> bool:
    """diffusers renames the others as it loads them, and fails on a note beside stored alphas."""
    return not any(
        adapters.PEFT_PREFIX in name or name.endswith(".alpha") or base_names.is_kohyas(name)
        for name in weights
    )


def _spell_for_diffusers(weights: Weights, config: Mapping[str, Any]) -> dict[str, Any]:
    spelled: dict[str, Any] = {}
    for prefix in _list_prefixes(weights, config):
        own = adapters.settings_under(prefix, config) or config
        if "target_modules" not in own:
            own = complete(own, _parse_plain(weights), prefix)
        spelled |= {prefix + key: value for key, value in own.items()}
    return spelled


def _list_prefixes(weights: Weights, config: Mapping[str, Any]) -> list[str]:
    """In a pipeline's file, each key begins with its component, as the adapted layers' names do."""
    firsts = {name.partition(".")[0] for name in weights if adapters.is_adapter([name])}
    prefixes = [f"{first}." for first in sorted(firsts)]
    is_stated = any(adapters.settings_under(prefix, config) for prefix in prefixes)
    return prefixes if is_stated or firsts <= COMPONENTS else [""]


def _parse_plain(weights: Weights) -> adapters.Adapter:
    if variant := adapter_variants.name_variant(weights):
        raise CheckpointError(
            f"diffusers needs all of the configuration of an adapter that uses {variant}, and this "
            "one has no target_modules. Pass adapter_config= (--adapter-config), the run's whole "
            "adapter_config.json."
        )
    return adapters.parse(weights.tensors, weights.adapter)
