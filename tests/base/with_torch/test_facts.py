"""Order, ties and parameters survive every step, and are never guessed in silence."""

import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers.training_utils import EMAModel
from flax import nnx
from torch import nn
from torch_ema import ExponentialMovingAverage
from torch_support import as_torch, assert_equal, scramble

import jax_ema
from jax_ema import CheckpointError, pytorch


def attention(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict([(name, nn.Linear(8, 8, bias=False)) for name in "qkvo"])


def nearby(model):
    return {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in model.items()}


def loaded_by_torch_ema(path, model):
    average = ExponentialMovingAverage(model.parameters(), 0.5)
    average.load_state_dict(torch.load(path))
    average.copy_to()
    return model


def names_file(model):
    Path("names.txt").write_text("\n".join(name for name, _ in model.named_parameters()))
    return "--param-names names.txt"


@pytest.mark.parametrize(
    ("step", "result"),
    [
        ("convert in.safetensors b.pt --ema-at ema", "b.pt"),
        ("convert in.safetensors b.safetensors", "b.safetensors"),
        ("convert in.safetensors b", "b"),
        ("merge in.safetensors in.safetensors -o b.pt", "b.pt"),
    ],
)
def test_a_lost_order_stays_lost(cli, step, result):
    state = {f"ema.{name}": tensor for name, tensor in attention().state_dict().items()}
    safetensors.torch.save_file(state, "in.safetensors")
    cli(step)
    line = f"convert {result} list.pt --layout torch-ema --decay 0.5"
    assert "--param-names" in cli(line, 1)
    cli(f"{line} {names_file(attention())}")
    assert_equal(loaded_by_torch_ema("list.pt", attention(1)).state_dict(), attention())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_real_order_is_kept(cli, suffix):
    torch.save({"ema": attention().state_dict()}, "in.pt")
    cli(f"convert in.pt b{suffix}")
    cli(f"merge b{suffix} b{suffix} -o c{suffix}")
    assert "warning" not in cli(f"convert c{suffix} list.pt --layout torch-ema --decay 0.5")
    assert_equal(loaded_by_torch_ema("list.pt", attention(1)).state_dict(), attention())


def test_a_note_that_does_not_give_the_order_is_refused(cli):
    state = {name: tensor for name, tensor in sorted(attention().state_dict().items())}
    metadata = '{"version": 1, "layout": "plain", "weights": "ema", "count": null, "listed": null}'
    safetensors.torch.save_file(state, "old.safetensors", {"jax_ema": metadata})
    output = cli("convert old.safetensors list.pt --layout torch-ema --decay 0.5", 1)
    assert "could change places" in output and "q.weight" in output


def sorted_likes(tmp_path):
    safetensors.torch.save_file(attention().state_dict(), tmp_path / "like")
    loaded = safetensors.torch.load_file(tmp_path / "like")
    return loaded, sorted(loaded), set(loaded), pytorch.read(tmp_path / "like").weights()


def test_a_sorted_like_does_not_overrule_the_values(tmp_path):
    model = attention().state_dict()
    average = nearby(model)
    shadows = {"decay": 0.5, "num_updates": 3, "shadow_params": list(average.values())}
    torch.save({"model": model, "ema": shadows}, tmp_path / "f")
    for like in sorted_likes(tmp_path):
        with warnings.catch_warnings(action="ignore"):
            assert_equal(pytorch.read(tmp_path / "f", like=like).ema(), average)
    with pytest.raises(CheckpointError, match="not in that order"):
        pytorch.read(tmp_path / "f", like=[f"{name}.weight" for name in "vkqo"]).ema()


def test_a_sorted_like_without_values_is_refused(tmp_path):
    torch.save(ExponentialMovingAverage(attention().parameters(), 0.5).state_dict(), tmp_path / "f")
    for like in sorted_likes(tmp_path):
        with pytest.raises(CheckpointError, match=r"(?s)alphabetical.*q.w|no.* order"):
            pytorch.read(tmp_path / "f", like=like).ema()
    assert_equal(pytorch.read(tmp_path / "f", like=attention().state_dict()).ema(), attention())


def test_writing_a_sorted_dict_as_a_list_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"(?s)alphabetical.*q.weight"):
        pytorch.write(tmp_path / "f.pt", ema=sorted_likes(tmp_path)[0], layout="diffusers", count=1)


class Attention(nnx.Module):
    def __init__(self):
        self.q = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
        self.k = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(1))
        self.v = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(2))
        self.o = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(3))


def test_from_flax_gives_the_order_of_definition():
    for model in (Attention(), nnx.clone(Attention()), jax.tree.map(np.array, Attention())):
        assert list(pytorch.from_flax(model)) == list(attention().state_dict())


def language_model():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(6, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 6, False)}
    layers["head"].weight = layers["embed"].weight
    return nn.ModuleDict(layers)


@pytest.mark.parametrize("file", ["in.pt", "in.safetensors"])
def test_a_tie_outlives_its_storage(cli, file):
    model = language_model()
    trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    average = nearby({name: tensor.detach() for name, tensor in model.named_parameters()})
    torch.save({"model": trained, "ema": average}, "in.pt")
    flat = {f"{k}.{n}": t for k, d in torch.load("in.pt").items() for n, t in d.items()}
    safetensors.torch.save_file(flat, "in.safetensors")
    expected = average | {"head.weight": average["embed.weight"]}
    assert_equal(pytorch.read(file).ema(), expected)

    cli(f"convert {file} b.safetensors")
    assert pytorch.read("b.safetensors").ema().ties == [["embed.weight", "head.weight"]]
    names = "" if file == "in.pt" else names_file(model)
    cli(f"convert b.safetensors c.pt --layout diffusers --count 1 {names}")
    shadows = EMAModel(model.parameters())
    shadows.load_state_dict(torch.load("c.pt"))
    assert len(shadows.shadow_params) == 3
    shadows.copy_to(model.parameters())
    assert_equal(model.state_dict(), expected)


def test_equal_constants_are_no_tie(tmp_path):
    trained = {"a.weight": torch.ones(4), "frozen.weight": torch.ones(4)}
    torch.save({"model": trained, "ema": {"a.weight": torch.zeros(4)}}, tmp_path / "f")
    assert pytorch.read(tmp_path / "f").ema()["frozen.weight"].tolist() == [1] * 4


@pytest.mark.parametrize("evidence", ["optimizer", "none"])
def test_a_floating_buffer_stays_out_of_a_list(cli, evidence):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    model[0].register_buffer("gain", torch.ones(7))
    optimizer = torch.optim.Adam(scramble(model).parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    run = {"model": model.state_dict(), "ema": model.state_dict()}
    torch.save(run | {"opt": optimizer.state_dict()} if evidence == "optimizer" else run, "in.pt")
    cli("convert in.pt b.pt")
    line = "convert b.pt c.pt --layout diffusers --count 1"
    # An optimizer cannot tell a buffer from a frozen parameter, so only the flag ends the doubt.
    assert re.search(r"(?s)--param-names.*0\.gain", cli(line, 1))
    cli(f"{line} {names_file(model)}")
    shadows = torch.load("c.pt")["shadow_params"]
    assert_equal(dict(enumerate(shadows)), dict(enumerate(model.parameters())))


@pytest.mark.parametrize("destination", ["b.pt", "b.safetensors", "b"])
def test_the_facts_come_back(tmp_path, destination):
    model = language_model()
    names = [name for name, _ in model.named_parameters()]
    facts = {"count": 7, "settings": {"decay": 0.5}, "param_names": names}
    pytorch.write(tmp_path / "a.pt", ema=model.state_dict(), **facts)
    jax_ema.write(tmp_path / destination, jax_ema.read(tmp_path / "a.pt").ema())
    found = jax_ema.read(tmp_path / destination).weights()
    assert (found.role, found.count, found.settings) == ("ema", 7, {"decay": 0.5})
    assert (found.parameters, found.buffers) == (tuple(names), ("head.weight",))
    assert found.ordered == (destination != "b")
    assert jax_ema.merge([found, found]).ties == found.ties == [["embed.weight", "head.weight"]]
    assert_equal(as_torch(found), model)
