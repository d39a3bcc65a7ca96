"""The ports in examples/, against the published PyTorch models."""

import ddpm_cifar10
import dinov2
import distilgpt2
import faults
import huggingface_hub
import jax
import numpy as np
import pytest
import resnet50
import safetensors.torch
import torch
from diffusers import UNet2DModel
from huggingface_hub import snapshot_download
from PIL import Image
from torch_support import assert_equal, scramble
from transformers import GPT2LMHeadModel, ResNetForImageClassification

from jax_ema import pytorch

pytestmark = pytest.mark.published


def downloaded(repo):
    try:
        return snapshot_download(repo, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{repo} could not be downloaded: {error}")


def assert_within_scale(ours, theirs):
    theirs = theirs.detach().numpy()
    error = np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max()
    print(f"error as a share of the output's scale: {error:.1e}")
    assert error < 1e-4


def assert_loads_back(original, exported, path):
    expected = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    pytorch.write(path, weights=exported)
    scramble(original).load_state_dict(torch.load(path, weights_only=True), strict=True)
    assert_equal(original.state_dict(), expected)


def test_ddpm(tmp_path):
    original, model = (
        UNet2DModel.from_pretrained(downloaded(ddpm_cifar10.REPO)),
        ddpm_cifar10.load(),
    )
    x, steps = torch.randn(2, 3, 32, 32, generator=torch.manual_seed(0)), torch.tensor([10, 900])

    def run(model):
        return jax.jit(lambda m: m(x.movedim(1, -1).numpy(), steps.numpy()))(model).transpose(
            0, 3, 1, 2
        )

    assert_within_scale(run(model), original(x, steps).sample)
    assert pytorch.compare(original, model, x, steps, flax_inputs=(x.movedim(1, -1), steps)).ok
    assert_loads_back(original, pytorch.from_flax(model), tmp_path / "w.pt")

    averaged = ddpm_cifar10.main(tmp_path, side=2, sampling_steps=2, training_steps=2)
    tuned, info = UNet2DModel.from_pretrained(tmp_path / "unet", output_loading_info=True)
    assert not any(info.values())
    assert not torch.equal(tuned.conv_in.weight, original.conv_in.weight)
    assert_within_scale(run(averaged), tuned(x, steps).sample)
    assert Image.open(tmp_path / "samples.png").size == (64, 64)


def test_resnet(tmp_path, capsys):
    original = ResNetForImageClassification.from_pretrained(downloaded(resnet50.REPO)).eval()
    variables, x = resnet50.load(), torch.randn(2, 3, 224, 224, generator=torch.manual_seed(0))
    resnet50.main()
    assert capsys.readouterr().out.count("%") == 3
    ours = jax.jit(resnet50.ResNet50().apply)(variables, x.movedim(1, -1).numpy())
    assert_within_scale(ours, original(x).logits)
    port = resnet50.ResNet50(), variables
    assert pytorch.compare(original, port, x, flax_inputs=(x.movedim(1, -1),)).ok
    exported = pytorch.from_flax(variables, like=zeroed(original), rules=resnet50.RULES)
    assert_loads_back(original, exported, tmp_path / "w.pt")


def zeroed(model):
    """Lends the batch counts, which Flax does not keep, and no weights."""
    return {k: v * 0 if v.is_floating_point() else v for k, v in model.state_dict().items()}


def test_gpt2(tmp_path, capsys):
    original, model = (
        GPT2LMHeadModel.from_pretrained(downloaded(distilgpt2.REPO)).eval(),
        distilgpt2.load(),
    )
    distilgpt2.main()
    assert "One, two, three, four" in capsys.readouterr().out
    tokens = torch.randint(50257, (2, 12), generator=torch.manual_seed(0))
    assert_within_scale(model(tokens.numpy()), original(tokens).logits)
    assert pytorch.compare(original, model, tokens).ok
    assert_loads_back(original, pytorch.from_flax(model, rules=distilgpt2.RULES), tmp_path / "w.pt")


def test_the_hub_is_read_by_range_and_through_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    url = "hf://sentence-transformers/all-MiniLM-L6-v2@main"
    ckpt = pytorch.read(url)
    assert ckpt.parts[0].tensors > 100 and not list(tmp_path.rglob("*.safetensors"))
    bias = ckpt.weights()["pooler.dense.bias"]
    (file,) = tmp_path.rglob("snapshots/*/model.safetensors")
    assert bias.tolist() == safetensors.torch.load_file(file)["pooler.dense.bias"].tolist()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pytorch.read(url).path == file


def test_the_dinov2_example(capsys):
    downloaded(dinov2.REPO)
    dinov2.main()
    assert "The port matches." in capsys.readouterr().out


def test_whisper_ports_without_a_rule_by_hand():
    downloaded("openai/whisper-tiny")
    pair = faults.port("Whisper", faults.PUBLISHED)
    assert_within_scale(
        pair.load()(*(x if x is None else x.numpy() for x in pair.inputs)),
        pair.original(*pair.inputs).logits,
    )
