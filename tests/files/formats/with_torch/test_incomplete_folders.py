"""Folders with variants or with something missing, and errors about large files."""

import re

import pytest
import torch
from diffusers.training_utils import EMAModel
from hub_models import llama, unet
from torch_support import Model, assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning


@pytest.mark.parametrize("make", [llama, unet])
def test_a_sharded_variant(tmp_path, make):
    (model := make().half()).save_pretrained(tmp_path, variant="fp16", max_shard_size="1KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_equal(jax_ema.read(tmp_path).weights(), model)


def test_an_averages_folder_that_has_only_its_configuration(tmp_path):
    (model := unet()).save_pretrained(tmp_path / "unet")
    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    average.save_pretrained(tmp_path / "unet_ema")
    (tmp_path / "unet_ema/diffusion_pytorch_model.safetensors").unlink()
    ckpt = jax_ema.read(tmp_path)
    for call in (ckpt.ema, ckpt.weights):
        with pytest.raises(CheckpointError, match="unet_ema"):
            call()
    with pytest.warns(EmaWarning, match="unet_ema was not opened"):
        assert_equal(ckpt.online(), model)


@pytest.mark.parametrize("form", ["net{}", "a b {}", "é[{}]*", "{}" + "y" * 300])
def test_an_error_fits_a_screen_and_its_locations_work(tmp_path, form):
    models = {form.format(i): Model(i, width=3 + i).state_dict() for i in range(60)}
    torch.save(models, tmp_path / "run.pt")
    with pytest.raises(CheckpointError) as error:
        jax_ema.read(tmp_path / "run.pt").weights()
    assert len(str(error.value).splitlines()) <= 24
    listed = re.findall(r"^    (.*?/\*)", str(error.value), re.MULTILINE)
    assert len(listed) > 5, str(error.value)
    for location in listed:
        found = jax_ema.read(tmp_path / "run.pt", at=location).weights()
        assert_equal(found, models[form.format(found["head.weight"].shape[1] - 3)])
