"""What an adapter may have and still be plain LoRA. Everything else is refused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jax_ema._base.errors import CheckpointError, listing

_SETTINGS_WE_APPLY = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "init_lora_weights"),
}
# They say where the factors are, how they began or how they were trained.
_SETTINGS_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "lora_dropout", "merge_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
}
_STARTS_THAT_KEEP_THE_BASE = {"true", "gaussian", "eva", "orthogonal", "mica", "nora"}

# These two tables only put a name to a refusal.
_VARIANT_TENSORS = {
    "lora_magnitude_vector|dora_scale": "DoRA",
    "hada_w": "LoHa",
    "lokr_": "LoKr",
    "lora_E": "AdaLoRA",
    "lora_mid": "LoCon with a Tucker core",
    "ia3_l": "IA3",
    "oft_": "OFT",
    "vera_lambda": "VeRA",
    "trainable_tokens_delta": "trainable tokens",
}
_VARIANT_SETTINGS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "layer_replication": "layer replication",
    "target_parameters": "target_parameters",
    "use_bdlora": "BD-LoRA",
    "kasa_config": "KaSA",
    "trainable_token_indices": "trainable tokens",
    "enable_lora": "enable_lora",
}


def name_variant(names: Iterable[str]) -> str | None:
    """The variant that a tensor's name gives away."""
    text = "\n".join(names)
    found = (kind for mark, kind in _VARIANT_TENSORS.items() if re.search(rf"\.({mark})", text))
    return next(found, None)


def check_settings(config: Mapping[str, Any]) -> None:
    """`config` is PEFT's, or diffusers' with a component before each key."""
    known, unknown = _SETTINGS_WE_APPLY | _SETTINGS_WITHOUT_EFFECT, []
    for key, value in config.items():
        setting = str(key).rpartition(".")[2]
        if value and (variant := _describe_variant(setting, value)):
            raise refuse(variant)
        if value and setting not in known:
            unknown.append(f"{key} = {value!r}")
    if unknown:
        raise CheckpointError(
            "The adapter's configuration has settings that are not known here. If they leave it "
            "plain LoRA, pass adapter_config= (--adapter-config) without them. Otherwise use "
            f"PEFT's merge_and_unload.{listing('settings', unknown)}"
        )


def _describe_variant(setting: str, value: Any) -> str | None:
    if setting == "peft_type" and value != "LORA":
        return str(value)
    if setting == "init_lora_weights" and str(value).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        return f"the initialisation {value}, which may also change the base"
    return _VARIANT_SETTINGS.get(setting)


def refuse(variant: str) -> CheckpointError:
    return CheckpointError(
        f"This adapter uses {variant}, and only plain LoRA and rsLoRA are supported. Load it "
        "with PEFT, and use merge_and_unload."
    )
