"""Folders and adapters, loaded by diffusers, transformers and PEFT."""

import copy
import json
from pathlib import Path

import diffusers
import jax.numpy as jnp
import peft
import pytest
import torch
import transformers
from diffusers.training_utils import EMAModel
from hub_models import adapt, assert_same_output, gpt2, llama, unet
from torch_support import assert_equal, scramble

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch


@pytest.fixture
def training_folder(cli):
    """As diffusers' scripts leave it. Gives the averaged model."""
    model = unet()
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler(77)).save_pretrained("base")
    average = EMAModel(
        scramble(model).parameters(), model_cls=type(model), model_config=model.config
    )
    average.optimization_step, expected = 5, copy.deepcopy(model)
    average.save_pretrained("run/unet_ema")
    scramble(model).save_pretrained("run/unet")
    return expected


def test_a_training_folder_becomes_a_model_folder(cli, training_folder):
    cli("convert run out --layout pretrained")
    assert "decay" not in json.loads(Path("out/config.json").read_text())
    assert_same_output(diffusers.UNet2DModel.from_pretrained("out"), training_folder)
    assert "--force" in cli("convert run out --layout pretrained", 1)


def test_a_training_folder_becomes_a_pipeline(cli, training_folder):
    cli("convert run out --layout pretrained --base base")
    pipeline = diffusers.DiffusionPipeline.from_pretrained("out")
    assert_same_output(pipeline.unet, training_folder)
    assert pipeline.scheduler.config.num_train_timesteps == 77
    assert "scheduler: DDPMScheduler" in cli("inspect out")


@pytest.mark.parametrize("base", ["", "--base model", "--base base"])
def test_a_flax_run_is_told_to_convert_its_weights(cli, training_folder, base):
    training_folder.save_pretrained("model")
    params = {"conv_in": {"kernel": jnp.ones((3, 3, 3, 8))}}
    checkpoint.save("flax", {"params": params, "opt_state": jax_ema.ema().init(params)})
    assert "--model" in cli(f"convert flax out --layout pretrained {base}", 1)
    assert not Path("out").exists()


def test_each_average_goes_to_its_own_component(cli):
    models = {name: unet() for name in ("first", "second", "third")}
    for name, model in models.items():
        model.save_pretrained(f"base/{name}")
    index = {name: ["diffusers", "UNet2DModel"] for name in models}
    Path("base/model_index.json").write_text(json.dumps(index))
    torch.save({f"{k}_ema": scramble(models[k]).state_dict() for k in ("first", "third")}, "run.pt")
    cli("convert run.pt out --layout pretrained --base base")
    for name, model in models.items():
        assert_same_output(diffusers.UNet2DModel.from_pretrained(f"out/{name}"), model)
    with pytest.raises(CheckpointError, match="several parts"):
        pytorch.write("more", ema=unet().state_dict(), layout="pretrained", base="base")


@pytest.mark.parametrize("make", [gpt2, llama])
def test_the_base_supplies_what_is_frozen_and_shards_load(cli, make):
    (model := make()).save_pretrained("base")
    Path("base/tokenizer_config.json").write_text("{}")
    trained = {k: t.normal_(0, 0.3) for k, t in model.state_dict().items() if ".1." not in k}
    for _ in range(2):
        pytorch.write(
            "out", ema=trained, layout="pretrained", base="base", shard_bytes=2000, overwrite=True
        )
    assert {"model.safetensors.index.json", "tokenizer_config.json"} <= {
        p.name for p in Path("out").iterdir()
    }
    assert_same_output(transformers.AutoModelForCausalLM.from_pretrained("out"), model)
    with pytest.raises(CheckpointError, match=r"(?s)not in the base.*extra"):
        pytorch.write(
            "out", ema=trained | {"extra": torch.ones(2)}, layout="pretrained", base="base"
        )
    with pytest.raises(CheckpointError, match="--base"):
        pytorch.write("out", ema=trained, layout="pretrained")


ADAPTERS = {
    "plain": (llama, {"target_modules": ["q_proj", "up_proj"]}),
    "rslora": (llama, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {"1.self_attn.q_proj": 9},
        },
    ),
    "embedding": (
        llama,
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "norm"]},
    ),
    "conv1d": (
        gpt2,
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"},
    ),
    "square conv1d": (gpt2, {"target_modules": ["attn.c_proj"], "fan_in_fan_out": True}),
    "convolutions": (
        unet,
        {"target_modules": ["conv1", "conv_shortcut", "to_q"], "lora_bias": True},
    ),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_is_merged_as_peft_merges_it(cli, case):
    make, options = ADAPTERS[case]
    (base := make()).save_pretrained("base")
    adapted = adapt(copy.deepcopy(base), **options)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    torch.save({"ema": adapted.state_dict()}, "live.pt")
    merged = copy.deepcopy(adapted).merge_and_unload()
    for name, array in pytorch.merge_adapter("base", "adapter").items():
        torch.testing.assert_close(torch.tensor(array), merged.state_dict()[name], msg=name)

    assert "--adapter-config" in cli("convert live.pt out --layout peft", 1)
    for source in ("adapter", "live.pt --adapter-config adapter/adapter_config.json"):
        cli(f"convert {source} whole --layout pretrained --base base --force")
        assert_same_output(type(base).from_pretrained("whole"), merged)
        cli(f"convert {source} between.safetensors --force")
        cli("convert between.safetensors out --layout peft --force")
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), "out")
        assert_same_output(loaded.merge_and_unload(), merged)


@pytest.mark.parametrize("with_settings", [False, True])
def test_an_adapter_that_diffusers_saved(cli, with_settings):
    diffusers.DDPMPipeline(base := unet(), diffusers.DDPMScheduler()).save_pretrained("base")
    config = {"target_modules": ["to_q", "to_out.0"], "lora_alpha": 7 if with_settings else 2}
    adapted = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=2, init_lora_weights=False, **config)
    )
    layers = {
        k.removeprefix("base_model.model."): t
        for k, t in peft.get_peft_model_state_dict(adapted).items()
    }
    settings = (
        {"unet_lora_adapter_metadata": adapted.peft_config["default"].to_dict()}
        if with_settings
        else {}
    )
    diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights("lora", layers, **settings)
    merged = adapted.merge_and_unload()
    cli("convert lora out --layout pretrained --base base")
    assert_same_output(diffusers.DiffusionPipeline.from_pretrained("out").unet, merged)
    cli("convert lora again --layout peft")
    assert_same_output(peft.PeftModel.from_pretrained(base, "again").merge_and_unload(), merged)


def test_kohyas_names_and_alphas():
    base, down, up = {"to.q_proj.weight": torch.zeros(3, 2)}, torch.ones(1, 2), torch.ones(3, 1)
    own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.5)}
    merged = pytorch.merge_adapter(base, {f"lora_unet_to_q_proj.{k}": t for k, t in own.items()})
    assert_equal(merged, {"to.q_proj.weight": torch.full((3, 2), 0.5)})


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "DoRA"),
        (peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"), "pissa"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LoHa"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, config, name):
    base = copy.deepcopy((model := llama()).state_dict())
    peft.get_peft_model(model, config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=name):
        pytorch.merge_adapter(base, jax_ema.read(tmp_path))
