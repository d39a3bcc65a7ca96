"""Runs whose state is spread out: two models under one optimizer, two averages, or two files."""

import copy
import re

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from test_resume import X
from torch import nn

import jax_ema
from jax_ema import CheckpointError, EmaWarning, pytorch

ADAM = optax.adam(0.01)
KEYS = ("encoder", "predictor")
NAMES = [f"{key}.{name}" for key in KEYS for name in ("weight", "bias")]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(steps, decays):
    """The checkpoint's entries. `decays` has a decay for each average, by its key and model."""
    torch.manual_seed(0)
    models = {key: nn.Linear(4, 4) for key in KEYS}
    averages = {key: copy.deepcopy(models[own]) for key, own in decays}
    optimizer = torch.optim.Adam([p for m in models.values() for p in m.parameters()], 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        out = models["predictor"](torch.tanh(models["encoder"](torch.tensor(X))))
        ((out - 1) ** 2).mean().backward()
        optimizer.step()
        for (key, own), decay in decays.items():
            for old, new in zip(averages[key].parameters(), models[own].parameters(), strict=True):
                old.data.lerp_(new.data, 1 - decay)
    parts = models | averages | {"opt": optimizer}
    return {key: part.state_dict() for key, part in parts.items()} | {"step": steps}


class Both(nnx.Module):
    def __init__(self):
        self.encoder, self.predictor = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in KEYS)


def go_on(model, optimizer, steps=10):
    def loss(m):
        return ((m.predictor(nnx.tanh(m.encoder(X))) - 1) ** 2).mean()

    for _ in range(steps):
        optimizer.update(model, nnx.grad(loss)(model))


def assert_same(found, expected):
    for entries in (found, expected):
        entries.get("opt", {}).pop("param_groups", None)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("names", [NAMES, None])
def test_one_optimizer_over_two_models(names):
    decays = {("encoder_ema", "encoder"): 0.9}
    torch.save(train(10, decays), "10.pt")
    tx = optax.chain(ADAM, jax_ema.ema(0.9))
    with pytest.warns(EmaWarning, match="no single average of predictor"):
        model, optimizer = pytorch.resume("10.pt", tx, Both(), param_names=names)
    go_on(model, optimizer)
    assert pytorch.export_run("20.pt", model, optimizer, like="10.pt", param_names=names) == []
    assert_same(torch.load("20.pt"), train(20, decays))


def test_two_models_with_an_average_each():
    decays = {(f"{key}_ema", key): 0.9 for key in KEYS}
    torch.save(train(10, decays), "10.pt")
    options = {"name": jax_ema.read("10.pt").names[0], "param_names": NAMES}
    tx = optax.chain(ADAM, jax_ema.ema(0.9))
    model, optimizer = pytorch.resume("10.pt", tx, Both(), **options)
    go_on(model, optimizer)
    pytorch.export_run("20.pt", model, optimizer, like="10.pt", **options)
    assert_same(torch.load("20.pt"), train(20, decays))


def test_two_models_without_an_average():
    torch.save(train(10, {}), "10.pt")
    ckpt = jax_ema.read("10.pt", layout={"online": "encoder"})
    model, optimizer = pytorch.resume(ckpt, ADAM, Both(), param_names=NAMES)
    go_on(model, optimizer)
    pytorch.export_run("20.pt", model, optimizer, like=ckpt, param_names=NAMES)
    assert_same(torch.load("20.pt"), train(20, {}))


@pytest.mark.parametrize("names", [NAMES, None])
def test_one_of_two_models_takes_its_own_moments(names):
    torch.save(saved := train(10, {("predictor_ema", "predictor"): 0.9}), "10.pt")
    tx, like = optax.chain(ADAM, jax_ema.ema(0.9)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.warns(EmaWarning, match="also trains encoder"):
        _, optimizer = pytorch.resume("10.pt", tx, like, param_names=names)
    mean = optimizer.opt_state[0][0].mu["kernel"][...]
    np.testing.assert_array_equal(mean.T, saved["opt"]["state"][2]["exp_avg"])


def as_one_model(entries, key):
    return {f"{own}.{name}": t for own in KEYS for name, t in entries[key.format(own)].items()}


def with_two_averages(steps):
    entries = train(steps, {(f"{own}{d}", own): d for own in KEYS for d in (0.5, 0.9)})
    averages = {
        name: {"n_averaged": torch.tensor(steps)}
        | {f"module.{k}": t for k, t in as_one_model(entries, "{}" + str(decay)).items()}
        for name, decay in (("ema_fast", 0.5), ("ema_slow", 0.9))
    }
    return {"model": as_one_model(entries, "{}"), "opt": entries["opt"], **averages}


def test_a_second_average_and_its_count_are_exported_or_refused():
    torch.save(with_two_averages(10), "10.pt")
    fast, slow = jax_ema.read("10.pt").names
    tx = optax.chain(ADAM, jax_ema.ema({fast: 0.5, slow: 0.9}))
    model, optimizer = pytorch.resume("10.pt", tx, Both(), name=slow)
    go_on(model, optimizer)
    pytorch.export_run("20.pt", model, optimizer, like="10.pt", name=slow)
    assert_same(torch.load("20.pt"), with_two_averages(20))

    tx = optax.chain(ADAM, jax_ema.ema(0.9))
    model, optimizer = pytorch.resume("10.pt", tx, Both(), name=slow)
    go_on(model, optimizer)
    with pytest.raises(CheckpointError, match=f"old average. Give tx one named '{fast}'") as error:
        pytorch.export_run("new.pt", model, optimizer, like="10.pt", name=slow)
    keep = re.search(r"keep=\['(.*)'\]", str(error.value))[1]
    pytorch.export_run("new.pt", model, optimizer, like="10.pt", name=slow, keep=keep)
    assert [jax_ema.read("new.pt").count(name) for name in (fast, slow)] == [10, 20]


def nemo_pair(steps, listed):
    entries = train(steps, {(f"{own}_ema", own): 0.9 for own in KEYS})
    trained, average = as_one_model(entries, "{}"), as_one_model(entries, "{}_ema")
    tensors = [t.clone() for t in (average if listed == "average" else trained).values()]
    wrapper = {"opt": entries["opt"], "ema": tensors, "current_step": steps, "decay": 0.9}
    return {
        ".ckpt": {
            "state_dict": trained,
            "optimizer_states": [entries["opt"]],
            "global_step": steps,
        },
        "-EMA.ckpt": {"state_dict": average, "optimizer_states": [wrapper], "global_step": steps},
    }


@pytest.mark.parametrize("listed", ["average", "trained"])
def test_nemos_pair_of_files(listed):
    for ending, entries in nemo_pair(10, listed).items():
        torch.save(entries, f"last{ending}")
    model, optimizer = pytorch.resume("last.ckpt", optax.chain(ADAM, jax_ema.ema(0.9)), Both())
    go_on(model, optimizer)
    with pytest.raises(CheckpointError, match=r"Pass last\.ckpt"):
        pytorch.export_run("last-EMA.ckpt", model, optimizer, like="last-EMA.ckpt")
    pytorch.export_run("back.ckpt", model, optimizer, like="last.ckpt")
    for ending, expected in nemo_pair(20, listed).items():
        found = torch.load(f"back{ending}")
        for state in (found["optimizer_states"][0], expected["optimizer_states"][0]):
            state.get("opt", state).pop("param_groups", None)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
