"""Low-rank adapters, under any of the names that PEFT, diffusers and kohya give them."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import adapter_variants
from jax_ema._base.weights.tensors import Tensor, Tensors

CONFIG_FILE = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<layer>.+?)(\.processor)?"
    r"[._](lora_(?P<embedding>embedding_)?(?P<letter>[AB])|lora(_linear_layer)?[._](?P<word>down|up))"
    r"(\.(?P<adapter>(?!weight$|bias$)[^.]+))?(\.(?P<leaf>weight|bias))?"
)
_NNX_FACTOR = re.compile(r"(?P<layer>(.*[._])?)lora_a(?P<box>(\.value)?)")
_INNER_LAYER = re.compile(r"\.(base_layer|modules_to_save(\.[^.]+(?=\..))?)(?=\.)")
_LAYERS_OWN = ("weight", "bias", "alpha")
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
    """A LoRA adapter, by the names of the model without it.

    Attributes:
        layers: The factors of each layer that has them.
        whole: The tensors that replace the base's.
        copied: The modules that were trained as copies, as `modules_to_save` are; or None if
            neither the names nor a configuration can tell.
    """

    layers: dict[str, Factors]
    whole: Tensors
    copied: tuple[str, ...] | None = ()

    def is_copied(self, name: str) -> bool:
        return any(f"{module}." in name for module in self.copied or ())


@dataclasses.dataclass(frozen=True)
class Pair:
    """The names of one layer's two factors. NNX's are the transposes of PyTorch's."""

    layer: str
    down: str
    up: str
    is_transposed: bool

    def load(self, weights: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """As float64 matrices, whose product `up @ down` is the change before its scale."""
        down, up = (weights[name].astype("f8") for name in (self.down, self.up))
        if self.is_transposed:
            down, up = down.T, np.moveaxis(up, 0, -1)
        return down.reshape(len(down), -1), up.reshape(-1, len(down))


def list_pairs(tensors: Mapping[str, Tensor]) -> list[Pair]:
    """The factors that multiply as a LoRA's do, even in a variant that `parse` refuses."""
    found: dict[tuple[str, str], dict[str, str]] = {}
    named = [name for name in tensors if "lora" in name]
    for name in named:
        if match := _FACTOR.fullmatch(name.replace(PEFT_PREFIX, "", 1)):
            found.setdefault((_name_layer(match), match["adapter"]), {})[_name_field(match)] = name
    pairs = [Pair(k[0], own.get("down", ""), own.get("up", ""), False) for k, own in found.items()]
    for name in named:
        if match := _NNX_FACTOR.fullmatch(name):
            pairs.append(Pair(match["layer"], name, f"{match['layer']}lora_b{match['box']}", True))
    return [pair for pair in pairs if _multiplies(pair, tensors)]


def _multiplies(pair: Pair, tensors: Mapping[str, Tensor]) -> bool:
    down, up = (tensors.get(name) for name in (pair.down, pair.up))
    if down is None or up is None or min(len(down.shape), len(up.shape)) < 2 or not up.size:
        return False
    if pair.is_transposed:
        return down.shape[-1] == up.shape[0]
    return up.size == up.shape[0] * down.shape[0]


def is_adapter(names: Iterable[str]) -> bool:
    text = "\n".join(names)
    has_factors = "lora" in text and any(map(_FACTOR.fullmatch, text.split("\n")))
    return has_factors or adapter_variants.name_variant([text]) is not None


def is_live(names: Iterable[str]) -> bool:
    """Whether these are a running model's names, in which PEFT puts the adapter's own."""
    matches = filter(None, map(_FACTOR.fullmatch, names))
    return any(match["adapter"] for match in matches)


def parse(tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None) -> Adapter:
    """`config` is PEFT's, or diffusers' with a component before each key."""
    if variant := adapter_variants.name_variant(tensors):
        raise adapter_variants.refuse(variant)
    adapter_variants.check_settings(config or {})
    bare = {name.replace(PEFT_PREFIX, "", 1): tensor for name, tensor in tensors.items()}
    parts = _collect_factors(bare)
    rest = [name for name in bare if not _FACTOR.fullmatch(name)]
    _refuse_unknown_tensors(rest, parts)
    whole = {_INNER_LAYER.sub("", k): bare[k] for k in rest if ".original_module." not in k}
    layers = {
        layer: _make_factors(layer, own, whole.pop(f"{layer}.alpha", None), config)
        for layer, own in parts.items()
    }
    return Adapter(layers, whole, _list_copied(bare, config or {}))


def _collect_factors(tensors: Tensors) -> dict[str, dict[str, Any]]:
    """By layer, the fields of its `Factors` that the tensors give."""
    matches = list(filter(None, map(_FACTOR.fullmatch, tensors)))
    if not matches:
        raise CheckpointError("These weights are no LoRA adapter: no name has lora_A or lora_down.")
    _require_one_adapter({str(match["adapter"]) for match in matches})
    parts: dict[str, dict[str, Any]] = {}
    for match in matches:
        own = parts.setdefault(_name_layer(match), {"bias": None})
        own["is_embedding"] = bool(match["embedding"])
        own[_name_field(match)] = tensors[match[0]]
    if lone := [layer for layer, own in parts.items() if not own.keys() >= {"down", "up"}]:
        raise CheckpointError(
            f"The adapter lacks one of two factors. Save it again.{listing('layers', lone)}"
        )
    return parts


def _require_one_adapter(names: set[str]) -> None:
    if len(names) > 1:
        raise CheckpointError(
            f"These weights hold several adapters: {sorted(names)}. Save one by "
            "itself, as save_pretrained(selected_adapters=...) does."
        )


def _name_layer(factor: re.Match[str]) -> str:
    """diffusers once kept the factors in an attention's processor."""
    if "processor" not in factor[0]:
        return factor["layer"]
    return re.sub(r"\.to_out$", ".to_out.0", factor["layer"].replace(".processor.", "."))


def _name_field(factor: re.Match[str]) -> str:
    if factor["leaf"] == "bias":
        return "bias"
    return factor["word"] or {"A": "down", "B": "up"}[factor["letter"]]


def _refuse_unknown_tensors(names: Iterable[str], layers: Collection[str]) -> None:
    """Beside its factors, an adapted layer may have the base's weight and bias, and an alpha."""
    for name in names:
        layer, _, leaf = name.rpartition(".")
        if re.search(r"\.lora_", name) or (layer in layers and leaf not in _LAYERS_OWN):
            raise adapter_variants.refuse(f"the tensor {name}")


def _make_factors(
    layer: str, fields: dict[str, Any], stored: Tensor | None, config: Mapping[str, Any] | None
) -> Factors:
    """`stored` is the alpha that kohya keeps among the tensors."""
    settings, inner = _settings_for(layer, config)
    alpha = float(stored.load().item()) if stored else _find_alpha(inner, fields["down"], settings)
    if not math.isfinite(alpha):
        raise CheckpointError(f"The adapter's lora_alpha is {alpha}. {_PASS_CONFIG}.")
    return Factors(**fields, alpha=alpha, settings=settings or {})


def _list_copied(names: Collection[str], config: Mapping[str, Any]) -> tuple[str, ...] | None:
    marked = {
        name.partition(".modules_to_save.")[0] for name in names if ".modules_to_save." in name
    }
    listed = config.get("modules_to_save") or ()
    if not isinstance(listed, list | tuple | set):
        raise CheckpointError(f"The adapter's modules_to_save is no list. {_PASS_CONFIG}.")
    is_known = "peft_type" in config or listed or is_live(names)
    return tuple(sorted(marked) or map(str, listed)) if is_known else None


def _settings_for(
    layer: str, config: Mapping[str, Any] | None
) -> tuple[Mapping[str, Any] | None, str]:
    """The settings that apply to a layer, and its name as they spell it."""
    component, _, inner = layer.partition(".")
    own = settings_under(f"{component}.", config or {})
    return (own, inner) if own else (config, layer)


def settings_under(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """One component's part of diffusers' configuration for a pipeline."""
    return {key.removeprefix(prefix): v for key, v in config.items() if key.startswith(prefix)}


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
