"""A run that moves from PyTorch to JAX halfway equals one that stays."""

import copy
import warnings

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_support import scramble

import jax_ema
from jax_ema import CheckpointError, pytorch

X = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.pos = nn.Parameter(torch.ones(4), requires_grad=False)
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        scramble(self)

    def forward(self, x):
        return self.c(torch.tanh(self.b(torch.tanh(self.a(x + self.pos)))))


class NnxNet(nnx.Module):
    def __init__(self):
        self.pos = nnx.Variable(jnp.ones(4))
        self.a, self.b, self.c = (nnx.Linear(4, n, rngs=nnx.Rngs(0)) for n in (4, 4, 2))

    def __call__(self, x):
        return self.c(jnp.tanh(self.b(jnp.tanh(self.a(x + self.pos)))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = x + self.variable("frozen", "pos", jnp.ones, 4).value
        x = jnp.tanh(linen.Dense(4, name="b")(jnp.tanh(linen.Dense(4, name="a")(x))))
        return linen.Dense(2, name="c")(x)


RATE = optax.exponential_decay(0.01, 1, 0.97)
OPTIMIZERS = {
    "adam": (lambda groups: torch.optim.Adam(groups, 0.01), optax.adam(RATE)),
    "adamw": (
        lambda g: torch.optim.AdamW(g, 0.01, weight_decay=0.1),
        optax.adamw(RATE, weight_decay=0.1),
    ),
    "sgd": (lambda groups: torch.optim.SGD(groups, 0.01, 0.9), optax.sgd(RATE, 0.9)),
}
GROUPS = {
    "model order": lambda m: m.parameters(),
    "trainable": lambda m: [p for p in m.parameters() if p.requires_grad],
    "matrices first": lambda m: [
        {"params": [p for p in m.parameters() if (p.ndim > 1) == big]} for big in (True, False)
    ],
    "named": lambda m: list(m.named_parameters())[::-1],
    "reversed": lambda m: list(m.parameters())[::-1],
}


def torch_run(path, optimizer="adam", groups="model order"):
    """Saves after 20 steps, and returns the weights and the average after 40."""
    model = TorchNet()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    opt = OPTIMIZERS[optimizer][0](GROUPS[groups](model))
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.97)
    for step in range(40):
        if step == 20:
            parts = {"model": model, "ema": average, "opt": opt, "schedule": schedule}
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)
        opt.zero_grad()
        ((model(torch.tensor(X)) - 1) ** 2).mean().backward()
        opt.step()
        schedule.step()
        average.update_parameters(model)
    return model.state_dict(), average.module.state_dict()


def tx_for(optimizer):
    return optax.chain(OPTIMIZERS[optimizer][1], jax_ema.ema(jax_ema.presets.averaged_model(0.9)))


def assert_agree(trees, state_dicts):
    for tree, expected in zip(trees, state_dicts, strict=True):
        for name, found in pytorch.from_flax(tree).items():
            np.testing.assert_allclose(found, expected[name], atol=1e-5, rtol=0, err_msg=name)


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: ((m(X) - 1) ** 2).mean())(model))


@pytest.mark.parametrize(
    ("optimizer", "groups", "assumed"),
    [
        ("adam", "model order", "model's order"),
        ("adamw", "matrices first", "matrices first"),
        ("sgd", "trainable", "model's order"),
        ("adamw", "named", None),
    ],
)
def test_nnx(tmp_path, optimizer, groups, assumed):
    expected = torch_run(tmp_path / "run.pt", optimizer, groups)
    with pytest.warns(jax_ema.EmaWarning, match=assumed) if assumed else warnings.catch_warnings():
        model, opt = pytorch.resume(
            pytorch.read(tmp_path / "run.pt"), tx_for(optimizer), nnx.eval_shape(NnxNet)
        )
    assert opt.step[...] == opt.opt_state[1].count[...] == 20
    for _ in range(20):
        nnx_step(model, opt)
    assert_agree((model, jax_ema.ema_model(opt, model)), expected)


def test_linen_with_an_order_that_only_the_caller_knows(tmp_path):
    expected = torch_run(tmp_path / "run.pt", groups="reversed")
    ckpt, tx, module = pytorch.read(tmp_path / "run.pt"), tx_for("adam"), LinenNet()
    like, names = jax.eval_shape(module.init, jax.random.key(0), X), list(TorchNet().state_dict())
    with pytest.raises(CheckpointError, match=r"no usual order.*param_names"):
        pytorch.resume(ckpt, tx, like)
    with pytest.raises(CheckpointError, match=r"c\.weight: float32\[4, 4\].*\[2, 4\] in the model"):
        pytorch.resume(ckpt, tx, like, param_names=names)
    variables, state = pytorch.resume(ckpt, tx, like, param_names=names[::-1])

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: ((module.apply(variables | {"params": p}, X) - 1) ** 2).mean())(
            params
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = variables["params"]
    for _ in range(20):
        params, state = step(params, state)
    assert_agree((params, jax_ema.ema_params(state)), expected)


def saved_after_a_step(path, model, parameters, optimizer=torch.optim.Adam):
    opt = optimizer(parameters)
    sum(p.sum() for p in model.parameters()).backward()
    opt.step()
    torch.save(
        {
            "model": model.state_dict(),
            "ema": copy.deepcopy(model).state_dict(),
            "opt": opt.state_dict(),
        },
        path,
    )
    return path


def test_an_optimizer_over_one_of_two_like_layers_is_refused(tmp_path):
    model = TorchNet()
    path = saved_after_a_step(tmp_path / "run.pt", model, model.b.parameters())
    with pytest.raises(CheckpointError, match="more than one order"):
        pytorch.resume(path, tx_for("adam"), NnxNet())
    _, opt = pytorch.resume(path, tx_for("adam"), NnxNet(), param_names=["b.weight", "b.bias"])
    mu = opt.opt_state[0][0].mu
    assert (mu["a"]["bias"][0], mu["b"]["bias"][0]) == pytest.approx((0, 0.1))
    assert opt.opt_state[1].count[...] == 1  # The optimizer's step serves as the average's count.


@pytest.mark.filterwarnings("ignore:The optimizer's state has no names")
def test_state_without_a_counterpart_is_refused(tmp_path):
    model, cell = TorchNet(), nn.LSTMCell(2, 3)
    path = saved_after_a_step(tmp_path / "run.pt", model, model.parameters(), torch.optim.RMSprop)
    with pytest.raises(CheckpointError, match="square_avg"):
        pytorch.resume(path, tx_for("adam"), NnxNet())
    path = saved_after_a_step(tmp_path / "cell.pt", cell, cell.parameters())
    with pytest.raises(CheckpointError, match=r"(?s)optimizer=False.*bias_hh"):
        pytorch.resume(path, tx_for("adam"), nnx.LSTMCell(2, 3, rngs=nnx.Rngs(0)))


def test_a_file_without_an_optimizer_needs_leave_to_start_one(tmp_path):
    weights = TorchNet().state_dict()
    torch.save({"model": weights, "ema": weights, "step": 7}, tmp_path / "run.pt")
    with pytest.raises(CheckpointError, match="optimizer=False"):
        pytorch.resume(tmp_path / "run.pt", tx_for("adam"), NnxNet())
    _, opt = pytorch.resume(tmp_path / "run.pt", tx_for("adam"), NnxNet(), optimizer=False)
    assert (opt.opt_state[0][0].count[...], opt.opt_state[1].count[...]) == (0, 7)
