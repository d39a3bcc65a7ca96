"""`resume` takes the chain that `inspect` prints, and refuses a rule that Optax lacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from test_resume import LinenNet, NnxNet, TorchNet, X, nnx_step
from torch import optim

import jax_ema
from jax_ema import CheckpointError, pytorch


class Script:
    def __init__(self, make, frozen=(), wrap=lambda model: model):
        self.model = TorchNet()
        for name in frozen:
            self.model.get_parameter(name).requires_grad_(False)
        self.wrapped = wrap(self.model)
        self.optimizer = make(list(self.wrapped.named_parameters()))
        self.train(5)
        parts = {"model": self.wrapped, "opt": self.optimizer}
        torch.save({key: part.state_dict() for key, part in parts.items()} | {"step": 5}, "run.pt")

    def train(self, steps):
        for _ in range(steps):
            self.model.zero_grad()
            ((self.model(torch.tensor(X)) - 1) ** 2).mean().backward()
            self.optimizer.step()
        return self.model.state_dict()


@pytest.fixture
def printed(cli):
    def run():
        scope = {"jax": jax, "optax": optax, "jax_ema": jax_ema}
        exec(cli("inspect run.pt").partition("pytorch.resume:")[2], scope)
        return scope["tx"]

    return run


def all_trainable():
    model = NnxNet()
    model.pos = nnx.Param(jnp.ones(4))
    return model


def assert_follows(script, tx, atol=1e-5):
    model, optimizer = pytorch.resume("run.pt", tx, all_trainable())
    for _ in range(3):
        nnx_step(model, optimizer)
    expected = script.train(3)
    for name, found in pytorch.from_flax(model).items():
        np.testing.assert_allclose(found, expected[name], 0, atol, err_msg=name)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Script(lambda named: optim.AdamW([p for _, p in named])),
        lambda: Script(optim.AdamW, ("a.weight", "b.weight", "b.bias"), torch.nn.DataParallel),
        lambda: Script(lambda named: optim.Adagrad(named[1:], lr_decay=0.1)),
    ],
    ids=["DiT's, without state for pos", "layers and one matrix", "Adagrad with lr_decay"],
)
def test_what_pytorch_froze_stays_frozen(printed, make):
    assert_follows(make(), printed())


def test_linen_takes_the_same_chain(printed):
    Script(optim.AdamW, ("a.weight", "a.bias"))
    variables, state = pytorch.resume("run.pt", printed(), LinenNet().init(jax.random.key(0), X))
    updates, _ = printed().update(variables["params"], state, variables["params"])
    assert not updates["a"]["kernel"].any() and updates["b"]["kernel"].all()


def test_a_frozen_name_stays_text(printed):
    def with_odd_name(model):
        model.register_parameter("'),exit(3),('\n\u202e", torch.nn.Parameter(torch.ones(3)))
        return model

    Script(optim.AdamW, wrap=with_odd_name)
    params = {"'),exit(3),('\n\u202e": jnp.ones(3), "a": jnp.ones(3)}
    updates, _ = printed().update(params, printed().init(params), params)
    assert [bool(updates[key].any()) for key in params] == [False, True]


@pytest.mark.filterwarnings("ignore:Muon differs")
def test_muon_with_other_coefficients_and_no_optimizer_for_its_biases(printed):
    def make(named):
        return optim.Muon([x for x in named if x[1].ndim == 2], ns_coefficients=(1.5, -0.5, 0.0))

    assert_follows(Script(make), printed(), atol=5e-4)  # Three steps move a weight by 2e-3.


@pytest.mark.parametrize(
    ("make", "tx", "words"),
    [
        (functools.partial(optim.Adam, amsgrad=True), optax.amsgrad(1e-3), "largest second"),
        (functools.partial(optim.Adagrad, eps=0.1), optax.adagrad(0.01, 0.0, 0.01), "eps=0.1"),
        (functools.partial(optim.Adagrad, lr_decay=0.1), optax.adagrad(0.01, 0.0, 1e-20), "lr_dec"),
    ],
)
def test_another_rule_needs_leave(cli, make, tx, words):
    Script(make)
    with pytest.raises(CheckpointError, match=rf"(?s)changed=\('optimizer',\).*{words}"):
        pytorch.resume("run.pt", tx, NnxNet())
    assert pytorch.resume("run.pt", tx, NnxNet(), changed=("optimizer",))[1].step[...] == 5
