"""Low-rank adapters, under any of the names that PEFT, diffusers and kohya give them."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._weights.tensors import Tensor, Tensors

PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<layer>.+?)(\.processor)?"
    r"[._](lora_(?P<embedding>embedding_)?(?P<letter>[AB])|lora(_linear_layer)?[._](?P<word>down|up))"
    r"(\.(?P<adapter>(?!weight$|bias$)[^.]+))?(\.(?P<leaf>weight|bias))?"
)
# What a name or a setting gives away, and the variant that it means. None of these is folded.
_VARIANT_NAMES = {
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
}
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga")
_PASS_CONFIG = "Pass adapter_config= (--adapter-config), the run's adapter_config.json"


@dataclasses.dataclass(frozen=True)
class Factors:
    """One layer's change: `alpha`'s scale times `up @ down`, and perhaps times a bias."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    is_embedding: bool
    alpha: float
    settings: Mapping[str, Any]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.settings.get("use_rslora") else self.rank)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """`whole` are the tensors that replace the base's, as `modules_to_save` does."""

    layers: dict[str, Factors]
    whole: Tensors


def is_adapter(names: Iterable[str]) -> bool:
    text = "\n".join(names)
    has_factors = "lora" in text and any(map(_FACTOR.fullmatch, text.split("\n")))
    return has_factors or any(re.search(rf"\.({mark})", text) for mark in _VARIANT_NAMES)


def parse(tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None) -> Adapter:
    """`config` is PEFT's, or diffusers' with a component before each key."""
    _refuse_variants(tensors, config or {})
    parts: dict[str, dict[str, Any]] = {}
    whole, adapters = {}, set()
    for name, tensor in tensors.items():
        bare = name.replace(PEFT_PREFIX, "", 1)
        if match := _FACTOR.fullmatch(bare):
            side = "down" if match["letter"] == "A" or match["word"] == "down" else "up"
            layer = (
                re.sub(r"\.to_out$", ".to_out.0", match["layer"].replace(".processor.", "."))
                if "processor" in bare
                else match["layer"]
            )
            own = parts.setdefault(layer, {"is_embedding": bool(match["embedding"]), "bias": None})
            own["bias" if match["leaf"] == "bias" else side] = tensor
            adapters.add(match["adapter"])
        elif ".original_module." not in bare:
            whole[re.sub(r"\.(base_layer|modules_to_save(\.[^.]+(?=\..))?)(?=\.)", "", bare)] = (
                tensor
            )
    if len(adapters) > 1:
        raise CheckpointError(
            f"These weights hold several adapters: {sorted(map(str, adapters))}. Save one by "
            "itself, as save_pretrained(selected_adapters=...) does."
        )
    if lone := [layer for layer, own in parts.items() if not own.keys() >= {"down", "up"}]:
        raise CheckpointError(
            f"The adapter lacks one of two factors. Save it again.{listing('layers', lone)}"
        )
    if not parts:
        raise CheckpointError("These weights are no LoRA adapter: no name has lora_A or lora_down.")
    layers = {}
    for layer, own in parts.items():
        settings, inner = _settings_for(layer, config)
        stored = whole.pop(f"{layer}.alpha", None)
        alpha = float(stored.load().item()) if stored else _find_alpha(inner, own["down"], settings)
        if not math.isfinite(alpha):
            raise CheckpointError(f"The adapter's lora_alpha is {alpha}. {_PASS_CONFIG}.")
        layers[layer] = Factors(**own, alpha=alpha, settings=settings or {})
    return Adapter(layers, whole)


def _refuse_variants(names: Iterable[str], config: Mapping[str, Any]) -> None:
    text = "\n".join(names)
    settings = [(key.rpartition(".")[2], value) for key, value in config.items() if value]
    found = [kind for mark, kind in _VARIANT_NAMES.items() if re.search(rf"\.({mark})", text)]
    found += [_VARIANT_SETTINGS[key] for key, _ in settings if key in _VARIANT_SETTINGS]
    found += [str(value) for key, value in settings if key == "peft_type" and value != "LORA"]
    starts = (str(value) for key, value in settings if key == "init_lora_weights")
    found += [
        f"{start}, which also changes the base"
        for start in starts
        if _CHANGES_THE_BASE.fullmatch(start)
    ]
    if found:
        raise CheckpointError(
            f"This adapter uses {found[0]}, and only plain LoRA and rsLoRA are supported. Load it "
            "with PEFT, and use merge_and_unload."
        )


def _settings_for(
    layer: str, config: Mapping[str, Any] | None
) -> tuple[Mapping[str, Any] | None, str]:
    """The settings that apply to a layer, and its name as they spell it."""
    component, _, inner = layer.partition(".")
    prefix = component + "."
    own = {k.removeprefix(prefix): v for k, v in (config or {}).items() if k.startswith(prefix)}
    return (own, inner) if own else (config, layer)


def _find_alpha(layer: str, down: Tensor, settings: Mapping[str, Any] | None) -> float:
    if settings is None:
        raise CheckpointError(
            f"The adapter's scale is unknown: lora_alpha is not in its weights. {_PASS_CONFIG} "
            'or, in Python, a dict such as {"lora_alpha": 16}.'
        )
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        found = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", layer))
        # Where diffusers stores none, its loader takes alpha to be the rank. PEFT's default is 8.
        return float(
            next(found, settings.get("lora_alpha", 8 if "peft_type" in settings else down.shape[0]))
        )
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise CheckpointError(
            f"The adapter's lora_alpha or alpha_pattern is not valid: {error}. {_PASS_CONFIG}."
        ) from error
