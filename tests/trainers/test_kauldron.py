"""Kauldron's evaluator scores the average, and its work folder gives it back."""

import dataclasses

import flax.linen as linen
import jax
import numpy as np
import optax
import pytest
import torch
from kauldron import kd
from pages import run_section
from safetensors.torch import load_file

import jax_ema
from jax_ema import checkpoint, presets

X, Y = (np.random.default_rng(n).normal(size=(16, n)).astype("f4") for n in (4, 2))


class Net(linen.Module):
    x: kd.kontext.Key = "batch.x"

    @linen.compact
    def __call__(self, x):
        return linen.Dense(2, name="head")(x)


@pytest.fixture
def page(my_data):
    my_data.load_examples, my_data.make_model = lambda: {"x": X, "y": Y}, Net
    return run_section("trainers.md", "Kauldron")


def compute_loss(params):
    return ((Net().apply({"params": params}, X) - Y) ** 2).mean()


def follow(params, steps):
    """The average in float64, beside plain Adam."""
    tx = optax.adam(1e-2)
    state, average = tx.init(params), jax.tree.map(lambda w: np.array(w, "f8"), params)
    for _ in range(steps):
        updates, state = tx.update(jax.grad(compute_loss)(params), state)
        params = optax.apply_updates(params, updates)
        average = jax.tree.map(lambda e, w: 0.9 * e + 0.1 * np.asarray(w), average, params)
    return average


def test_the_average_is_evaluated_and_published(page):
    trainer, state = page["trainer"], page["state"]
    first = trainer.init_state().params
    # Kauldron's state is a step ahead of its last checkpoint.
    for name, params in (("averaged", follow(first, int(state.step))), ("trained", state.params)):
        scored = trainer.evals[name].evaluate(state, 20).compute().loss_values["losses/error"]
        np.testing.assert_allclose(scored, compute_loss(params), rtol=1e-5)
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(4, 2)})
    model.load_state_dict(load_file("kauldron.safetensors"))
    expected = Net().apply({"params": follow(first, 20)}, X)
    np.testing.assert_allclose(model.head(torch.tensor(X)).detach(), expected, atol=1e-5)


def test_kauldrons_own_average_is_read_and_is_lit_emas(page, tmp_path):
    def train(name, link):
        settings = {"workdir": tmp_path / name, "optimizer": optax.chain(optax.adam(1e-2), link)}
        saver = kd.ckpts.Checkpointer(save_interval_steps=10)
        dataclasses.replace(page["trainer"], **settings, checkpointer=saver, evals={}).train()
        return checkpoint.load_ema(name, like=page["state"].params)

    theirs = train("theirs", kd.optim.ema_params(decay=0.9))
    ours = train("ours", jax_ema.ema(presets.lit_ema(0.9)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), theirs, ours)
