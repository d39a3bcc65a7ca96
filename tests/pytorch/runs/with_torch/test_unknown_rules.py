"""Optimizers, schedulers and counters that only look like those we know."""

import functools
import importlib
import importlib.metadata
import sys
import types

import jax.numpy as jnp
import optax
import pytest
import torch
from test_resume import NnxNet, TorchNet, X, nnx_step
from torch.optim import lr_scheduler

from jax_ema import CheckpointError, EmaWarning, pytorch

ADAM = functools.partial(torch.optim.Adam, lr=0.01)


def run(make, steps=5, schedule=None, **entries):
    model = TorchNet()
    optimizer = make([(name, p) for name, p in model.named_parameters() if p.requires_grad])
    scheduler = schedule and schedule(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        ((model(torch.tensor(X)) - 1) ** 2).mean().backward()
        optimizer.step()
        scheduler and scheduler.step()
    parts = {"model": model, "opt": optimizer} | ({"schedule": scheduler} if scheduler else {})
    return {key: part.state_dict() for key, part in parts.items()} | entries


@pytest.fixture
def resume(tmp_path):
    def save_and_resume(state, tx, **options):
        torch.save(state, tmp_path / "run.pt")
        return pytorch.resume(tmp_path / "run.pt", tx, NnxNet(), **options)

    return save_and_resume


def timm_optimizer(path, **settings):
    """timm's package wants torchvision, but its optimizers need only torch."""
    package = sys.modules.setdefault("timm_optimizers", types.ModuleType("timm_optimizers"))
    package.__path__ = [str(importlib.metadata.distribution("timm").locate_file("timm/optim"))]
    module, name = path.split(".")
    kind = getattr(importlib.import_module(f"timm_optimizers.{module}"), name)
    return functools.partial(kind, lr=0.01, **settings)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("adopt.Adopt", "ADOPT"),
        ("adamp.AdamP", "AdamP"),
        ("nadam.NAdamLegacy", "NAdam"),
        ("nadamw.NAdamW", "NAdamW"),
        ("rmsprop_tf.RMSpropTF", "RMSpropTF"),
        ("laprop.LaProp", "LaProp"),
        ("sgdw.SGDW", "SGDW"),
    ],
)
def test_timms_optimizers_are_refused_by_name(resume, path, name):
    make = timm_optimizer(path)
    names = [name for name, p in TorchNet().named_parameters() if p.requires_grad]
    state = run(lambda named: make([p for _, p in named]), step=5)
    with pytest.raises(CheckpointError, match=f"optimizer is {name},"):
        resume(state, optax.adam(0.01), param_names=names)


def test_an_optimizer_that_no_key_tells_from_adam(resume):
    with pytest.warns(EmaWarning, match=r"not torch\.optim's"):
        resume(run(timm_optimizer("radam.RAdamLegacy")), optax.adam(0.01))


def test_a_cautious_variant_is_refused(resume):
    tx = optax.lion(0.01, weight_decay=0)
    resume(run(timm_optimizer("lion.Lion"), step=5), tx)
    cautious = run(timm_optimizer("lion.Lion", caution=True), step=5)
    with pytest.raises(CheckpointError, match="caution=True"):
        resume(cautious, tx)
    assert resume(cautious, tx, changed="caution")[1].step[...] == 5


def test_a_tx_that_cannot_be_probed_is_refused(resume):
    def update(updates, state, params=None, *, loss):
        return updates, state

    needs_loss = optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
    tx = optax.chain(optax.adam(0.5), needs_loss)
    with pytest.raises(CheckpointError, match="could not be tried"):
        resume(run(ADAM), tx)
    assert resume(run(ADAM), tx, changed="optimizer")[1].step[...] == 5
    resume(run(ADAM), optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau()))


def test_counters_that_disagree(resume):
    sgd, tx = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9), optax.sgd(0.01, 0.9)
    with pytest.raises(CheckpointError, match=r"(?s)Pass step=.*iteration = 5.*num_steps = 1000"):
        resume(run(sgd, iteration=5, num_steps=1000), tx)
    assert resume(run(sgd, iteration=5, num_steps=1000), tx, step=5)[1].step[...] == 5
    assert resume(run(sgd, global_step=5, iter=4), tx)[1].step[...] == 5
    assert resume(run(ADAM, num_steps=1000), optax.adam(0.01))[1].step[...] == 5


def hand_back(resume, folder, schedule, first, more, **options):
    rates = [
        run(ADAM, n, schedule)["opt"]["param_groups"][0]["lr"] for n in range(first + more + 1)
    ]
    model, optimizer = resume(run(ADAM, first, schedule), optax.adam(lambda t: jnp.array(rates)[t]))
    for _ in range(more):
        nnx_step(model, optimizer)
    pytorch.export_run(folder / "back.pt", model, optimizer, like=folder / "run.pt", **options)
    back = torch.load(folder / "back.pt", weights_only=False)
    assert back["opt"]["param_groups"][0]["lr"] == pytest.approx(rates[-1], rel=1e-4)
    return back["schedule"]


@pytest.mark.parametrize("cycle_momentum", [False, True])
def test_a_cyclic_scheduler_is_not_an_exponential_one(resume, tmp_path, cycle_momentum):
    def schedule(optimizer):
        return lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, cycle_momentum=cycle_momentum)

    if cycle_momentum:
        with pytest.raises(CheckpointError, match=r"(?s)keep=\['schedule'\].*cycle_momentum"):
            hand_back(resume, tmp_path, schedule, 4, 3)
    keep = ["schedule"] if cycle_momentum else []
    assert hand_back(resume, tmp_path, schedule, 4, 3, keep=keep)["last_epoch"] == 7


@pytest.mark.parametrize("first", [2, 5])
def test_a_finished_warm_up_stays_finished(resume, tmp_path, first):
    def schedule(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, total_iters=4),
            lr_scheduler.ExponentialLR(optimizer, 0.9),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [4])

    found, expected = (
        hand_back(resume, tmp_path, schedule, first, 3),
        run(ADAM, first + 3, schedule),
    )
    calls = [
        [part["last_epoch"] for part in state["_schedulers"]]
        for state in (found, expected["schedule"])
    ]
    assert calls[0] == calls[1]
