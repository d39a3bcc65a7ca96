"""Which parameter is which, where neither the optimizer nor the weights' file says."""

import os

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import save_file
from torch import nn

from jax_ema import CheckpointError, EmaWarning, pytorch

RNGS = nnx.Rngs(0)


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(4)
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.gain * self.key(torch.tanh(self.query(self.ln_1(x))))


class TorchModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.Sequential(*(TorchBlock() for _ in range(11)))

    def forward(self, x):
        return {"loss": self.blocks(self.stem(x)).square().mean()}


class Block(nnx.Module):
    def __init__(self):
        self.ln_1 = nnx.LayerNorm(4, rngs=RNGS)
        self.query, self.key = nnx.Linear(4, 4, rngs=RNGS), nnx.Linear(4, 4, rngs=RNGS)
        self.gain = nnx.Param(jnp.ones(4))


class Model(nnx.Module):
    def __init__(self):
        self.stem = nnx.Linear(4, 4, rngs=RNGS)
        self.blocks = nnx.List([Block() for _ in range(11)])


def save_folder(folder, model, parameters):
    optimizer = torch.optim.Adam(parameters)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    os.makedirs(folder, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    return optimizer


def assert_same_means(means, model, optimizer):
    found = pytorch.from_flax(means)
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(found[name], optimizer.state[parameter]["exp_avg"], name)


def means_as_model(model, optimizer):
    nnx.update(model, nnx.to_pure_dict(nnx.state(optimizer.opt_state[0].mu)))
    return model


def test_the_flax_models_order_serves_and_what_hangs_on_it_is_named(tmp_path):
    torch_optimizer = save_folder(tmp_path, model := TorchModel(), model.parameters())
    with pytest.warns(EmaWarning, match=r"(?s)Flax model's serves.*same-shaped.*query"):
        resumed = pytorch.resume(tmp_path, optax.adam(1e-3), Model())
    assert_same_means(means_as_model(*resumed), model, torch_optimizer)


def test_the_trainers_groups(tmp_path):
    """`gain` decays and `ln_1.weight` does not, though they have one shape."""
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, save_steps=2, **quiet)
    data = [{"x": x} for x in torch.randn(16, 4)]
    trainer = transformers.Trainer(TorchModel(), arguments, train_dataset=data)
    trainer.train()
    with pytest.warns(EmaWarning, match="Flax model's serves"):
        tx = optax.adam(optax.linear_schedule(arguments.learning_rate, 0, 2))
        resumed = pytorch.resume(tmp_path / "checkpoint-2", tx, Model())
    assert_same_means(means_as_model(*resumed), trainer.model, trainer.optimizer)


class LinenNet(linen.Module):
    widths: tuple[int, int]

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(self.widths[0], name="up")(x)
        return linen.Dense(self.widths[1], name="down")(x)


def sorted_variables(*widths):
    return jax.eval_shape(LinenNet(widths).init, jax.random.key(0), jnp.ones(4))


def test_shapes_that_all_differ_need_no_order(tmp_path):
    model = nn.ModuleDict({"up": nn.Linear(4, 8), "down": nn.Linear(8, 2)})
    optimizer = save_folder(tmp_path, model, list(model.parameters())[::-1])
    _, state = pytorch.resume(tmp_path, optax.adam(1e-3), sorted_variables(8, 2))
    assert_same_means({"params": state[0].mu}, model, optimizer)


def test_an_order_that_jax_has_sorted_is_no_evidence(tmp_path):
    model = nn.ModuleDict({"up": nn.Linear(4, 4), "down": nn.Linear(4, 4)})
    save_folder(tmp_path, model, model.parameters())
    with pytest.raises(CheckpointError, match=r"(?s)keeps the layers' order.*named_parameters"):
        pytorch.resume(tmp_path, optax.adam(1e-3), sorted_variables(4, 4))
