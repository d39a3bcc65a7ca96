"""A LoRA that we write has its strength when diffusers loads it."""

import json

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from diffusers.loaders import StableDiffusionLoraLoaderMixin

import jax_ema

SAVED = "saved/pytorch_lora_weights.safetensors"
CONFIG = {"r": 2, "lora_alpha": 16, "target_modules": ["to_v", "to_out.0"]}


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "norm_num_groups": 2, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(cross_attention_dim=4, **sizes, **blocks).eval()


def run(model):
    with torch.no_grad():
        return model(torch.ones(1, 4, 4, 4), 1, torch.ones(1, 2, 4)).sample


def assert_loads_as(adapted, path, prefix):
    model = unet()
    model.load_lora_adapter(".", weight_name=path, prefix=prefix)
    torch.testing.assert_close(run(model), run(adapted), atol=1e-5, rtol=0)
    assert (run(model) - run(unet())).abs().max() > 1e-2


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(prefix):
    """As one model saves its adapter or, with a prefix, as a pipeline does."""
    model, config = unet(), peft.LoraConfig(**CONFIG, init_lora_weights=False)
    model.add_adapter(config)
    if prefix:
        layers = peft.get_peft_model_state_dict(model)
        StableDiffusionLoraLoaderMixin.save_lora_weights(
            "saved", layers, unet_lora_adapter_metadata=config.to_dict()
        )
    else:
        model.save_lora_adapter("saved")
    return model


@pytest.mark.parametrize("prefix", [None, "unet"])
def test_through_convert_and_other_formats(cli, prefix):
    adapted = save(prefix)
    cli("convert saved a.safetensors")
    cli("convert saved b.pt")
    cli("convert b.pt b.safetensors")
    for name in "ab":
        assert_loads_as(adapted, f"{name}.safetensors", prefix)


@pytest.mark.parametrize("prefix", [None, "unet"])
def test_through_a_merge_of_notes_that_list_a_set_in_two_orders(cli, prefix):
    adapted, key = save(prefix), "unet.target_modules" if prefix else "target_modules"
    with safetensors.safe_open(SAVED, "pt") as file:
        config = json.loads(file.metadata()["lora_adapter_metadata"])
    note = {"lora_adapter_metadata": json.dumps(config | {key: config[key][::-1]})}
    safetensors.torch.save_file(safetensors.torch.load_file(SAVED), "other.safetensors", note)
    cli(f"merge {SAVED} other.safetensors -o merged.safetensors")
    assert_loads_as(adapted, "merged.safetensors", prefix)


@pytest.mark.parametrize("prefix", [None, "unet"])
@pytest.mark.parametrize("config", [{"lora_alpha": 16}, peft.LoraConfig(**CONFIG).to_dict()])
def test_with_the_callers_configuration(prefix, config):
    adapted = save(prefix)
    jax_ema.write("a.safetensors", safetensors.torch.load_file(SAVED), adapter_config=config)
    assert_loads_as(adapted, "a.safetensors", prefix)


def test_as_one_component_of_a_pipelines_file(cli):
    adapted = save("unet")
    cli(f"convert {SAVED} a.safetensors --at unet")
    assert_loads_as(adapted, "a.safetensors", None)


def test_a_folded_adapter_leaves_its_notes_behind(cli):
    adapted = save(None)
    unet().save_pretrained("base")
    cli("convert saved out --layout pretrained --base base")
    loaded = diffusers.UNet2DConditionModel.from_pretrained("out")
    torch.testing.assert_close(run(loaded), run(adapted), atol=1e-4, rtol=0)
    with safetensors.safe_open("out/diffusion_pytorch_model.safetensors", "pt") as file:
        assert "lora_adapter_metadata" not in file.metadata()
