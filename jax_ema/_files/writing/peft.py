"""The folder that PEFT loads an adapter from."""

from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import adapters, base_names, notes
from jax_ema._base.weights.tensors import Tensors
from jax_ema._base.weights.weights import Weights
from jax_ema._files.formats import file_plans
from jax_ema._files.writing import adapter_configs
from jax_ema._files.writing.pretrained import Folder, FolderJob, lay_out_weights, require_one


def lay_out(job: FolderJob) -> Folder:
    weights = require_one(job.copies)
    adapter = adapters.parse(weights.tensors, weights.adapter)
    if any(map(base_names.is_kohyas, adapter.layers)):
        raise CheckpointError(
            "This adapter has kohya's names, which PEFT cannot load. Write it to a .safetensors "
            "file for diffusers' load_lora_weights, or fold it in with the pretrained layout and "
            "base= (--base)."
        )
    prefix = _find_component(weights, adapter)
    config = adapter_configs.complete(weights.adapter or {}, adapter, prefix)
    if adapter.copied and not config.get("modules_to_save"):
        config["modules_to_save"] = list(adapter.copied)

    tensors = _name_factors(adapter, prefix) | _name_trained_rest(weights, adapter, config)
    named = {adapters.PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
    saved = Weights(
        named, weights.role, "pytorch", False, count=weights.count, settings=weights.settings
    )._with_notes(notes.after_renaming(weights._origin.notes))
    saved = saved if job.dtype is None else saved.astype(job.dtype)
    plan = lay_out_weights(job.folder / "adapter_model.safetensors", saved, 2**62)
    config = {"peft_type": "LORA"} | config | {"inference_mode": True}
    return Folder(plan | {job.folder / adapters.CONFIG_FILE: file_plans.as_json(config)}, [])


def _find_component(weights: Weights, adapter: adapters.Adapter) -> str:
    """The prefix by which a diffusers file names the adapter's model, if there is one."""
    firsts = {layer.partition(".")[0] for layer in adapter.layers}
    if (
        any(adapters.PEFT_PREFIX in name for name in weights)
        or not firsts <= adapter_configs.COMPONENTS
    ):
        return ""
    if len(firsts) > 1:
        raise CheckpointError(
            f"PEFT loads one model's adapter. Pass at= (--at) with one of {sorted(firsts)}."
        )
    # GPT-2's own first segment is `transformer` too.
    return "" if "peft_type" in (weights.adapter or {}) else f"{firsts.pop()}."


def _name_factors(adapter: adapters.Adapter, prefix: str) -> Tensors:
    tensors = {}
    for layer, factors in adapter.layers.items():
        start = f"{layer.removeprefix(prefix)}.lora_"
        form = "embedding_{}" if factors.is_embedding else "{}.weight"
        tensors[start + form.format("A")] = factors.down
        tensors[start + form.format("B")] = factors.up
        if factors.bias:
            tensors[start + "B.bias"] = factors.bias
    return tensors


def _name_trained_rest(
    weights: Weights, adapter: adapters.Adapter, config: dict[str, Any]
) -> Tensors:
    """A live model's state dict also has the frozen base, which the adapter's folder leaves out."""
    has_base = any(f"{layer}.weight" in adapter.whole for layer in adapter.layers)
    is_all_trained = not (has_base and adapters.is_live(weights))
    found = {}
    for name, tensor in adapter.whole.items():
        layer, _, leaf = name.rpartition(".")
        if is_all_trained or adapter.is_copied(name) or _is_trained_bias(name, adapter, config):
            found[f"{layer}.base_layer.{leaf}" if layer in adapter.layers else name] = tensor
    return found


def _is_trained_bias(name: str, adapter: adapters.Adapter, config: dict[str, Any]) -> bool:
    layer, _, leaf = name.rpartition(".")
    trained = {"all": True, "lora_only": layer in adapter.layers}
    return leaf == "bias" and trained.get(str(config.get("bias")), False)
