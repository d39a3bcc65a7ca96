"""A resumed run goes on as PyTorch's would, or is refused until the change is named."""

import argparse
import copy
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from lion_pytorch import Lion
from torch import nn, optim

import jax_ema
from jax_ema import CheckpointError, presets, pytorch

X = np.random.default_rng(0).normal(size=(32, 16)).astype("f4") + 2
NAMES = ["up.weight", "up.bias", "down.weight", "down.bias"]
ADAM = functools.partial(optim.Adam, lr=3e-3)
SGD = functools.partial(optim.SGD, lr=0.01, momentum=0.9)


class Port(nnx.Module):
    def __init__(self):
        self.up, self.down = (nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2))


class Script:
    def __init__(self, make=ADAM, choose=nn.Module.parameters):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({"up": nn.Linear(16, 16), "down": nn.Linear(16, 16)})
        self.optimizer, self.average = make(choose(self.model)), copy.deepcopy(self.model)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            x = torch.tensor(X)
            (self.model.down(self.model.up(x).tanh()) - x.sin()).square().mean().backward()
            self.optimizer.step()
            for slow, fast in zip(self.average.parameters(), self.model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
        return self

    def save(self, **entries):
        parts = {"model": self.model, "ema": self.average, "opt": self.optimizer}
        torch.save({key: part.state_dict() for key, part in parts.items()} | entries, "run.pt")
        return self


@pytest.fixture(autouse=True)
def in_a_folder(cli):
    pass


def resume(tx, decay=0.9, **options):
    return pytorch.resume("run.pt", optax.chain(tx, jax_ema.ema(decay)), Port(), **options)


def freeze(tx, key):
    def label(params):
        return jax.tree.map_with_path(lambda path, _: f"'{key}'" in str(path), params)

    return optax.partition({True: optax.set_to_zero(), False: tx}, label)


@nnx.jit
def step(model, optimizer):
    def loss(m):
        return jnp.mean((m.down(jnp.tanh(m.up(X))) - jnp.sin(X)) ** 2)

    optimizer.update(model, nnx.grad(loss)(model))


def assert_goes_on_alike(resumed, script):
    for _ in range(3):
        step(*resumed)
    expected = script.train(3).model.state_dict()
    for name, found in pytorch.from_flax(resumed[0]).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


EXACT = {
    "dampening": functools.partial(SGD, dampening=0.7, weight_decay=0.1),
    "dampening without momentum": functools.partial(SGD, momentum=0, dampening=0.7),
    "climbing SGD": functools.partial(SGD, lr=1e-3, maximize=True, nesterov=True, weight_decay=0.1),
    "climbing Adam": functools.partial(ADAM, maximize=True, weight_decay=0.1),
    "climbing AdamW": functools.partial(optim.AdamW, lr=3e-3, maximize=True),
    "climbing Adamax": functools.partial(optim.Adamax, lr=3e-3, maximize=True),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_chain_that_inspect_prints_is_exact_and_accepted(cli, name):
    script = Script(EXACT[name]).train(10).save(step=10, args=argparse.Namespace(ema_decay=0.9))
    scope = {"optax": optax, "jax_ema": jax_ema}
    exec(cli("inspect run.pt").partition("pytorch.resume:")[2], scope)
    assert_goes_on_alike(pytorch.resume("run.pt", scope["tx"], Port()), script)


@pytest.mark.parametrize(
    ("make", "tx", "name"),
    [
        (functools.partial(SGD, dampening=0.9), optax.sgd(0.01, 0.9), "dampening"),
        (functools.partial(SGD, dampening=0.9), optax.sgd(0.001, 0.9), "dampening"),
        (functools.partial(SGD, nesterov=True), optax.sgd(0.019, 0.9), "nesterov"),
        (SGD, optax.sgd(0.01, 0.9, nesterov=True), "nesterov"),
        (functools.partial(ADAM, maximize=True), optax.adam(3e-3), "maximize"),
        (functools.partial(ADAM, maximize=True), optax.adam(-3e-3), "maximize"),
        (ADAM, optax.adam(optax.cosine_decay_schedule(3e-3, 5)), "learning_rate"),
        (ADAM, optax.MultiSteps(optax.adam(1e-3), 3).gradient_transformation(), "learning_rate"),
        (ADAM, optax.lamb(3e-3, eps=1e-8), "optimizer"),
        (functools.partial(ADAM, eps=1e-15), optax.adam(3e-3), "eps"),
        (Lion, optax.lion(1e-4, 0.8, weight_decay=0), "betas"),
    ],
)
def test_a_difference_is_refused_until_it_is_named(make, tx, name):
    Script(make).train(10).save(step=10)
    with pytest.raises(CheckpointError, match=rf"changed=\('{name}',\)"):
        resume(tx)
    assert resume(tx, changed=name)[1].step[...] == 10


@pytest.mark.parametrize("is_mean", [True, False])
def test_accumulating_gradients_changes_no_setting(is_mean):
    Script().train(10).save()
    tx = optax.MultiSteps(optax.adam(3e-3), 4, is_mean).gradient_transformation()
    assert resume(tx)[1].opt_state[0].gradient_step[...] == 10


@pytest.mark.parametrize(
    ("make", "tx"),
    [
        (ADAM, optax.adam(3e-3, mu_dtype=jnp.bfloat16)),
        (Lion, optax.lion(1e-4, mu_dtype=jnp.bfloat16, weight_decay=0)),
        (SGD, optax.sgd(0.01, 0.9, accumulator_dtype=jnp.bfloat16)),
    ],
)
def test_narrow_moments_change_no_setting(make, tx):
    Script(make).train(2).save(step=2)
    assert resume(tx)[1].step[...] == 2


def test_the_rounding_at_a_schedules_end_changes_no_setting():
    script, length = Script(SGD).train(1), 100_000
    script.optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * (1 - 20 / length)))
    script.save(step=length - 20)
    assert resume(optax.sgd(optax.cosine_decay_schedule(0.01, length), 0.9))[1].step[...] > 0


@pytest.mark.parametrize("key", ["last_epoch", "epochs_done", "current_epoch"])
def test_an_epoch_is_known_under_its_usual_keys(key):
    Script().train(2).save(**{key: 3})
    step(*(resumed := resume(optax.adam(3e-3))))
    with pytest.raises(CheckpointError, match=rf"counters=\{{'{key}'"):
        pytorch.export_run("back.pt", *resumed, like="run.pt")
    pytorch.export_run("back.pt", *resumed, like="run.pt", counters={key: 4})
    assert torch.load("back.pt")[key] == 4


def test_muons_rate_is_compared():
    def matrices(model):
        return [pair for pair in model.named_parameters() if pair[1].ndim == 2]

    Script(functools.partial(optim.Muon, lr=0.02, weight_decay=0), matrices).train(3).save(step=3)
    with pytest.raises(CheckpointError, match=r"changed=\('learning_rate',\)"):
        resume(freeze(optax.contrib.muon(0.03), "bias"))


def test_a_misspelt_change_is_an_error():
    Script().train(1).save()
    with pytest.raises(ValueError, match=r"learning_rate.*not 'lr'"):
        resume(optax.adam(3e-3), changed=["lr"])


def test_the_decay_among_the_arguments_is_compared():
    Script().train(2).save(args=argparse.Namespace(ema_decay=0.9))
    with pytest.raises(CheckpointError, match=r"changed=\('decay',\)"):
        resume(optax.adam(3e-3), 0.999)


@pytest.mark.parametrize("make", [ADAM, SGD, functools.partial(SGD, momentum=0)])
def test_what_pytorch_froze_stays_frozen(make):
    def choose(model):
        model.up.requires_grad_(False)
        return model.down.parameters()

    script = Script(make, choose).train(10).save(step=10)
    tx = optax.adam(3e-3) if make is ADAM else optax.sgd(0.01, make.keywords["momentum"] or None)
    with pytest.raises(CheckpointError, match="param_names="):
        resume(tx)
    with pytest.raises(CheckpointError, match=r"did not train up\.weight and 1 more"):
        resume(tx, param_names=NAMES[2:])
    frozen = freeze(tx, "up")
    assert_goes_on_alike(resume(frozen, param_names=NAMES[2:]), script)


def test_a_layer_that_was_thawed_late_has_another_bias_correction():
    script = Script()
    script.model.up.requires_grad_(False)
    script.train(20).model.up.requires_grad_(True)
    script.train(5).save()
    with pytest.raises(CheckpointError, match=r"up\.weight and 1 more took 5 steps where .* 25"):
        resume(optax.adam(3e-3))
    assert resume(optax.adam(3e-3), changed="steps")[1].step[...] == 25


@pytest.mark.parametrize("sizes", [(2, 2), (4,)], ids=["two groups", "one group"])
def test_layers_of_one_shape_in_another_order_are_not_guessed(sizes):
    names = NAMES[2:] + NAMES[:2]

    def choose(model):
        parameters = map(model.get_parameter, names)
        return [{"params": [next(parameters) for _ in range(size)]} for size in sizes]

    script = Script(ADAM, choose).train(10).save()
    with pytest.raises(CheckpointError, match="param_names="):
        resume(optax.adam(3e-3))
    assert_goes_on_alike(resume(optax.adam(3e-3), param_names=names), script)


def test_a_group_for_each_parameter_is_in_the_models_order():
    script = Script(ADAM, lambda m: [{"params": [p]} for p in m.parameters()]).train(10).save()
    assert_goes_on_alike(resume(optax.adam(3e-3)), script)


@pytest.mark.parametrize("decay", [presets.diffusers(), jax_ema.schedules.uniform()])
def test_a_warm_up_needs_the_count(decay):
    Script(SGD).train(10).save()
    with pytest.raises(CheckpointError, match=r"overwrite the file's\. Pass step="):
        resume(optax.sgd(0.01, 0.9), decay)
    assert resume(optax.sgd(0.01, 0.9), decay, step=10)[1].opt_state[1].count[...] == 10


def test_a_new_optimizer_keeps_the_old_ones_step():
    Script().train(10).save()
    _, optimizer = resume(optax.sgd(lambda step: 0.1), presets.diffusers(), optimizer=False)
    assert optimizer.step[...] == optimizer.opt_state[1].count[...] == 10


def test_a_scheduler_that_counts_epochs_follows_the_new_epoch():
    def run(epochs):
        script = Script()
        scheduler = optim.lr_scheduler.StepLR(script.optimizer, 1, 0.5)
        for _ in range(epochs):
            script.train(4)
            scheduler.step()
        args = argparse.Namespace(start_epoch=0)
        script.save(scheduler=scheduler.state_dict(), epoch=epochs - 1, args=args)
        return torch.load("run.pt", weights_only=False)

    expected, _ = run(3), run(1)
    resumed = resume(optax.adam(optax.exponential_decay(3e-3, 4, 0.5, staircase=True)))
    for _ in range(8):
        step(*resumed)
    with pytest.raises(CheckpointError, match=r"counters=\{'epoch'"):
        pytorch.export_run("back.pt", *resumed, like="run.pt")
    pytorch.export_run("back.pt", *resumed, like="run.pt", counters={"epoch": 2})
    found = torch.load("back.pt", weights_only=False)
    assert all(found[key] == expected[key] for key in ("epoch", "scheduler", "args"))
    assert found["opt"]["param_groups"] == expected["opt"]["param_groups"]


def test_without_a_scheduler_the_file_gets_the_rate_of_tx():
    Script().train(2).save()
    step(*(resumed := resume(optax.adam(1e-4), changed="learning_rate")))
    pytorch.export_run("back.pt", *resumed, like="run.pt")
    assert torch.load("back.pt")["opt"]["param_groups"][0]["lr"] == pytest.approx(1e-4, rel=1e-3)


def test_an_old_average_is_not_left_beside_new_weights():
    Script().train(2).save()
    with pytest.warns(jax_ema.EmaWarning, match="tx keeps none"):
        step(*(resumed := pytorch.resume("run.pt", optax.adam(3e-3), Port())))
    with pytest.raises(CheckpointError, match="ema: it is an old average"):
        pytorch.export_run("back.pt", *resumed, like="run.pt")
    assert pytorch.export_run("back.pt", *resumed, like="run.pt", keep="ema") == ["ema"]


def test_an_average_that_had_not_begun_in_like_is_exported():
    Script().train(1).save(ema=optim.swa_utils.AveragedModel(Script().model).state_dict())
    with pytest.warns(jax_ema.EmaWarning, match="starts as a copy"):
        step(*(resumed := resume(optax.adam(3e-3))))
    pytorch.export_run("back.pt", *resumed, like="run.pt")
    back = jax_ema.read("back.pt")
    expected = jax_ema.ema_model(resumed[1], resumed[0]).up.bias[...]
    assert back.count() == 1 and np.array_equal(back.ema()["up.bias"], expected)
