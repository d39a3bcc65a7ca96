"""A layout that is a list holds the model's parameters, and no buffer that would shift them."""

import copy

import pytest
import torch
from diffusers.training_utils import EMAModel
from torch import nn
from torch_support import assert_equal, scramble

import jax_ema
from jax_ema import CheckpointError


def with_buffers(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def vectors(*names):
    return with_buffers(**{name: torch.ones(5) for name in names})


BUFFERS = {
    "class weights": lambda: nn.CrossEntropyLoss(torch.rand(5)),
    "positive weights": lambda: nn.BCEWithLogitsLoss(pos_weight=torch.rand(5)),
    "a blur": lambda: with_buffers(weight=torch.rand(3, 1, 3, 3)),
    "a causal mask": lambda: with_buffers(bias=torch.ones(1, 1, 4, 4)),
    "a frozen batch norm": lambda: vectors("weight", "bias", "running_mean", "running_var"),
}
LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(5),
    "embedding": lambda: nn.Embedding(7, 5),
    "convolution": lambda: nn.Conv2d(3, 4, 3, bias=False),
    "attention": lambda: nn.MultiheadAttention(6, 2, add_bias_kv=True),
    "recurrent": lambda: nn.LSTM(3, 4, bidirectional=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
}


def save_run(middle, has_optimizer):
    """The average takes in every floating tensor, as most hand-written ones do."""
    torch.manual_seed(0)
    model = scramble(
        nn.ModuleDict({"stem": nn.Linear(3, 5), "mid": middle, "head": nn.Linear(5, 5)})
    )
    model.register_buffer("ids", torch.arange(3))
    average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    sum(weight.square().sum() for weight in model.parameters()).backward()
    optimizer.step()
    floats = {k: t for k, t in average.state_dict().items() if t.is_floating_point()}
    run = {"model": model.state_dict(), "ema": floats}
    torch.save(run | {"optimizer": optimizer.state_dict()} if has_optimizer else run, "run.pt")
    return model, average


def write(**options):
    weights = jax_ema.read("run.pt").ema()
    jax_ema.write("list.pt", weights, layout="diffusers", count=1, **options)


def assert_loads(model, average):
    shadows = EMAModel(model.parameters())
    shadows.load_state_dict(torch.load("list.pt"))
    assert len(shadows.shadow_params) == len(list(model.parameters()))
    shadows.copy_to(model.parameters())
    assert_equal(dict(model.named_parameters()), dict(average.named_parameters()))


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_buffer_with_a_parameters_name_stays_out(buffer, has_optimizer):
    model, average = save_run(BUFFERS[buffer](), has_optimizer)
    with pytest.raises(CheckpointError, match=r"(?s)param_names.*mid\."):
        write()
    write(param_names=[name for name, _ in model.named_parameters()])
    assert_loads(model, average)


def test_an_optimizer_exposes_buffers_that_look_like_a_layer():
    save_run(with_buffers(weight=torch.rand(5, 5), bias=torch.rand(5)), has_optimizer=True)
    with pytest.raises(CheckpointError, match="param_names"):
        write()


@pytest.mark.parametrize("layer", LAYERS)
def test_pytorchs_own_layers_need_no_names(layer):
    model, average = save_run(LAYERS[layer](), has_optimizer=False)
    write()
    assert_loads(model, average)


def test_an_optimizer_or_the_types_vouch_for_a_lone_vector():
    model, average = save_run(nn.RMSNorm(5), has_optimizer=True)
    write()
    assert_loads(model, average)
    named = dict(average.named_parameters())
    jax_ema.write("list.pt", ema=named, layout="diffusers", count=1, overwrite=True)
    assert_loads(scramble(model), average)
