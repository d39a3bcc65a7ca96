"""A run that moves from PyTorch to JAX halfway equals one that stays."""

import ast
import copy
import functools
import re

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
    ("optimizer", "groups"),
    [
        ("adam", "model order"),
        ("adamw", "matrices first"),
        ("sgd", "trainable"),
        ("adamw", "named"),
    ],
)
def test_nnx(tmp_path, optimizer, groups):
    expected = torch_run(tmp_path / "run.pt", optimizer, groups)
    model, opt = pytorch.resume(tmp_path / "run.pt", tx_for(optimizer), nnx.eval_shape(NnxNet))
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
    model, adam = TorchNet(), functools.partial(torch.optim.Adam, lr=0.0097)
    path = saved_after_a_step(tmp_path / "run.pt", model, model.b.parameters(), adam)
    with pytest.raises(CheckpointError, match="more than one order"):
        pytorch.resume(path, tx_for("adam"), NnxNet())
    _, opt = pytorch.resume(
        path, tx_for("adam"), NnxNet(), param_names=["b.weight", "b.bias"], changed="frozen"
    )
    mu = opt.opt_state[0][0].mu
    assert (mu["a"]["bias"][0], mu["b"]["bias"][0]) == pytest.approx((0, 0.1))
    assert opt.opt_state[1].count[...] == 1  # The optimizer's step serves as the average's count.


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


def adam(*links):
    return optax.chain(optax.adam(1e-3), *links, jax_ema.ema(0.9))


def test_names_that_fit_two_parts_of_the_model_are_refused(tmp_path):
    model = nn.ModuleDict(
        {"proj": nn.Linear(2, 2), "adapter": nn.ModuleDict({"proj": nn.Linear(2, 2)})}
    )
    path = saved_after_a_step(tmp_path / "run.pt", model, model.adapter.named_parameters())
    layer = functools.partial(nnx.Linear, 2, 2, rngs=nnx.Rngs(0))
    like = nnx.Dict(proj=layer(), adapter=nnx.Dict(proj=layer()))
    with pytest.raises(CheckpointError, match=r"(?s)param_names.*adapter\.proj\.weight"):
        pytorch.resume(path, adam(), like)
    _, opt = pytorch.resume(
        path,
        adam(),
        like,
        param_names=["adapter.proj.weight", "adapter.proj.bias"],
        changed="frozen",
    )
    mu = opt.opt_state[0][0].mu
    assert (mu["proj"]["bias"][0], mu["adapter"]["proj"]["bias"][0]) == pytest.approx((0, 0.1))


@pytest.mark.parametrize(("every", "key"), [(32, "model_ema"), (1, "ema"), (48, "ema")])
def test_sgd_takes_no_step_from_a_counter_of_something_else(tmp_path, every, key):
    model = TorchNet()
    average, opt = AveragedModel(model), torch.optim.SGD(model.named_parameters(), 0.01, 0.9)
    schedule = torch.optim.lr_scheduler.StepLR(opt, 30)
    for step in range(96):
        model(torch.tensor(X)).sum().mul(1e-3).backward()
        opt.step()
        average.update_parameters(model) if step % every == 0 else None
        schedule.step() if step % 48 == 47 else None
    parts = {"model": model, key: average, "optimizer": opt, "lr_scheduler": schedule}
    torch.save(
        {k: v.state_dict() for k, v in parts.items()} | {"epoch": 1}, path := tmp_path / "run.pt"
    )
    tx = optax.chain(optax.sgd(lambda step: 0.01, 0.9), jax_ema.ema(0.9))
    with pytest.raises(CheckpointError, match="step="):
        pytorch.resume(path, tx, NnxNet())
    assert pytorch.resume(path, tx, NnxNet(), step=96)[1].opt_state[0][1].count[...] == 96
    steady = optax.chain(optax.sgd(0.01, 0.9), jax_ema.ema(0.9))
    assert pytorch.resume(path, steady, NnxNet())[1].step[...] == 0


def test_a_new_optimizer_keeps_the_schedules_step(tmp_path):
    torch_run(tmp_path / "run.pt")
    _, opt = pytorch.resume(
        tmp_path / "run.pt", tx_for("adam"), NnxNet(), optimizer=False, step=5000
    )
    assert [link.count[...] for link in opt.opt_state[0]] == [0, 5000]


@pytest.mark.parametrize(
    ("make", "tx", "words"),
    [
        (torch.optim.Adam, optax.adamax(1e-3), "is Adam, but tx is Adamax"),
        (torch.optim.Adamax, optax.adam(2e-3), "is Adamax, but tx is Adam"),
        (
            lambda ps: torch.optim.Muon([p for p in ps if p[1].ndim == 2]),
            optax.sgd(1e-3, 0.95),
            "is Muon",
        ),
        (torch.optim.Adam, optax.sgd(1e-3), "is Adam"),
        (torch.optim.SGD, optax.adam(1e-3), "is SGD"),
        (torch.optim.Adam, optax.adabelief(1e-3), "is Adam"),
        *(
            (getattr(torch.optim, k), optax.adam(1e-3), f"is {k}")
            for k in ("RAdam", "NAdam", "Adadelta")
        ),
    ],
)
def test_another_kind_is_refused_by_name(tmp_path, make, tx, words):
    model = TorchNet()
    path = saved_after_a_step(tmp_path / "run.pt", model, model.named_parameters(), make)
    with pytest.raises(CheckpointError, match=words):
        pytorch.resume(path, optax.chain(tx, jax_ema.ema(0.9)), NnxNet(), step=1)


@pytest.mark.parametrize(
    ("make", "tx", "words"),
    [
        (torch.optim.AdamW, optax.adamw(1e-3), "weight decay is 0.01 in the file and 0.0001 in tx"),
        (torch.optim.AdamW, optax.adamw(3e-4, weight_decay=0.01), "0.001 in the file and 0.0003"),
        (
            torch.optim.Adam,
            optax.adam(1e-3, b2=0.95),
            r"\(0.9, 0.999\) in the file and \(0.9, 0.95\)",
        ),
        (torch.optim.Adam, optax.adam(1e-3, eps=1e-6), "eps is 1e-08"),
        (
            functools.partial(torch.optim.Adam, weight_decay=0.1),
            optax.adamw(1e-3, weight_decay=0.1),
            "through the gradient",
        ),
        (torch.optim.RMSprop, optax.rmsprop(0.01), "alpha is 0.99 in the file and 0.9 in tx"),
        (torch.optim.RMSprop, optax.rmsprop(0.01, 0.99), "under the square root"),
        (torch.optim.Adagrad, optax.adagrad(0.01), "under the square root"),
        (functools.partial(torch.optim.SGD, momentum=0.9), optax.sgd(1e-3, 0.8), "momentum is 0.9"),
    ],
)
def test_other_settings_than_the_files_are_refused(tmp_path, make, tx, words):
    model = TorchNet()
    path = saved_after_a_step(tmp_path / "run.pt", model, model.named_parameters(), make)
    tx = optax.chain(optax.clip_by_global_norm(0.1), tx, jax_ema.ema(0.9))
    with pytest.raises(CheckpointError, match=words) as refusal:
        pytorch.resume(path, tx, NnxNet(), step=1)
    changed = ast.literal_eval(re.search(r"changed=(\(.*?\))", str(refusal.value))[1])
    assert pytorch.resume(path, tx, NnxNet(), step=1, changed=changed)[1].step[...] == 1


def test_timms_order_has_the_vectors_first(tmp_path):
    model = TorchNet()
    groups = GROUPS["matrices first"](model)[::-1]
    del groups[0]["params"][0]  # It leaves out what is frozen.
    opt = torch.optim.Adam(groups)
    model(torch.tensor(X)).square().sum().backward()
    opt.step()
    weights = model.state_dict()
    torch.save(
        {"state_dict": weights, "state_dict_ema": weights, "optimizer": opt.state_dict()},
        tmp_path / "run.pt",
    )
    mu = pytorch.resume(tmp_path / "run.pt", adam(), NnxNet())[1].opt_state[0][0].mu
    for name in "abc":
        np.testing.assert_allclose(
            mu[name]["kernel"][...].T, 0.1 * getattr(model, name).weight.grad, 1e-6
        )
        np.testing.assert_allclose(
            mu[name]["bias"][...], 0.1 * getattr(model, name).bias.grad, 1e-6
        )


def test_a_flattened_optimizer_in_a_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    model = TorchNet()
    opt = torch.optim.Adam(GROUPS["trainable"](model))
    model(torch.tensor(X)).square().sum().backward()
    opt.step()
    flat = get_optimizer_state_dict(
        model, opt, options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    dcp.save(
        {"model": model.state_dict(), "optimizer": flat},
        checkpoint_id=tmp_path / "run",
        no_dist=True,
    )
    state = pytorch.resume(tmp_path / "run", optax.adam(1e-3), NnxNet())[1].opt_state[0]
    np.testing.assert_allclose(state.mu["b"]["kernel"][...].T, 0.1 * model.b.weight.grad, 1e-6)
    assert state.count[...] == 1


def test_a_flat_dict_under_pytorchs_names_needs_no_port(tmp_path):
    """As torchax has it. Here the average is also split over replicas."""

    def train_in_torch(net, average, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            net(torch.tensor(X)).square().mean().backward()
            optimizer.step()
            for mine, theirs in zip(average.parameters(), net.parameters(), strict=True):
                mine.data.lerp_(theirs.data, 0.1)

    def loss(w):
        hidden = jnp.tanh(X @ w["0.weight"].T + w["0.bias"])
        return jnp.mean((hidden @ w["2.weight"].T + w["2.bias"]) ** 2)

    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    parts = {"model": net, "ema": copy.deepcopy(net)}
    parts["opt"] = torch.optim.Adam(net.named_parameters(), 0.01)
    train_in_torch(*parts.values(), 3)
    torch.save({key: part.state_dict() for key, part in parts.items()}, tmp_path / "run.pt")

    whole = jax.NamedSharding(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P()
    )
    like = {
        name: jax.ShapeDtypeStruct(w.shape, "f4", sharding=whole)
        for name, w in net.state_dict().items()
    }
    tx = optax.chain(optax.adam(0.01), jax_ema.ema(0.9, shard_over="data"))
    params, state = pytorch.resume(tmp_path / "run.pt", tx, like)
    assert state[1].weight_ema["ema"]["0.weight"].addressable_shards[0].data.size == 8
    for _ in range(3):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    pytorch.export_run(tmp_path / "back.pt", params, state, like=tmp_path / "run.pt")

    train_in_torch(*parts.values(), 3)
    back = torch.load(tmp_path / "back.pt")
    for key in ("model", "ema"):
        torch.testing.assert_close(back[key], parts[key].state_dict())
    torch.testing.assert_close(back["opt"]["state"], parts["opt"].state_dict()["state"])


def test_layers_that_look_like_arrays_cross_in_both_directions(tmp_path):
    def make():
        model = NnxNet()
        model.a.shape = model.c.shape = (4, 4)  # They have a `dtype` already.
        return model

    expected = torch_run(tmp_path / "run.pt")
    model, opt = pytorch.resume(tmp_path / "run.pt", tx_for("adam"), make())
    for _ in range(20):
        nnx_step(model, opt)
    pytorch.export_run(
        tmp_path / "back.pt", model, opt, like=tmp_path / "run.pt", tx=tx_for("adam")
    )
    back = torch.load(tmp_path / "back.pt")
    for name in expected[0]:
        torch.testing.assert_close(back["model"][name], expected[0][name], atol=1e-5, rtol=0)
        torch.testing.assert_close(
            back["ema"][f"module.{name}"], expected[1][name], atol=1e-5, rtol=0
        )
    model.gain = nnx.Param(1.0)
    with pytest.raises(CheckpointError, match=r"(?s)cannot be converted.*gain"):
        pytorch.export_run(tmp_path / "more.pt", model, opt, like=tmp_path / "run.pt")
    with pytest.raises(CheckpointError, match=r"(?s)cannot be converted.*gain"):
        pytorch.resume(tmp_path / "run.pt", tx_for("adam"), model)
