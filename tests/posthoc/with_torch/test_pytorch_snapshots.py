"""Post-hoc averages from PyTorch's snapshots."""

import pickle

import numpy as np
import posthoc_ema
import pytest
import torch
from ema_pytorch import PostHocEMA
from support import reference

from jax_ema import CheckpointError, posthoc, presets, pytorch, schedules

HISTORY = np.cumsum(np.random.default_rng(0).normal(size=(2101, 128)), 0).astype("f4")


def miss(found, true, history=HISTORY):
    return np.linalg.norm(found - true) / np.linalg.norm(history[-1] - true)


@pytest.mark.parametrize("every", [1, 10])
def test_ema_pytorch_folder(tmp_path, every):
    model = torch.nn.ParameterDict({"w": torch.tensor(HISTORY[0])})
    average = PostHocEMA(
        model,
        sigma_rels=(0.05, 0.1),
        update_every=every,
        checkpoint_every_num_steps=175,
        checkpoint_folder=tmp_path,
    )
    for weight in HISTORY[1:]:
        model["w"].data.copy_(torch.tensor(weight))
        average.update()
    assert pytorch.read(tmp_path / "0.2100.pt").count() == 2100
    with pytest.raises(CheckpointError, match="sigma_rels="):
        posthoc.reconstruct(tmp_path, 0.99)

    run = posthoc.read(tmp_path, sigma_rels=(0.05, 0.1), update_every=every)
    stored = posthoc.reconstruct(run, presets.karras_ema(0.1, update_every=every))["w"]
    np.testing.assert_array_equal(stored, average.ema_models[1].ema_model["w"].half().float())
    true = reference(HISTORY, lambda t: (t / (t + 1)) ** 2)
    assert miss(posthoc.reconstruct(run, schedules.power(gamma=1))["w"], true) < 0.06


def test_edm2_files(tmp_path):
    history = HISTORY[:2001]  # At 8 images a step, 250 steps are 2 thousand images.
    for step in range(250, 2001, 250):
        for width, gamma in (("0.050", 16.9722), ("0.100", 6.9372)):
            weight = reference(history[: step + 1], lambda t, g=gamma: (t / (t + 1)) ** (g + 1))
            tree = {"ema": torch.nn.ParameterDict({"w": torch.tensor(weight).half()})}
            (tmp_path / f"network-snapshot-{step // 125:07}-{width}.pkl").write_bytes(
                pickle.dumps(tree)
            )
    true = reference(history, lambda t: (t / (t + 1)) ** 4)
    assert miss(posthoc.reconstruct(tmp_path, schedules.power(gamma=3))["w"], true, history) < 0.04
    with pytest.raises(CheckpointError, match="batch_size"):
        posthoc.reconstruct(tmp_path, 0.998)
    found = posthoc.reconstruct(posthoc.read(tmp_path, batch_size=8), 0.998)["w"]
    assert miss(found, reference(history, 0.998), history) < 0.04


@pytest.mark.parametrize(
    ("dtype", "interval"), [(None, 175), (torch.float16, 175), (torch.bfloat16, 525)]
)
def test_pytorch_posthoc_ema_folder(tmp_path, dtype, interval):
    model = torch.nn.ParameterDict({"w": torch.tensor(HISTORY[0])})
    average = posthoc_ema.PostHocEMA.from_model(
        model, tmp_path, sigma_rels=(0.05, 0.1), checkpoint_every=interval, checkpoint_dtype=dtype
    )
    for weight in HISTORY[1:]:
        model["w"].data.copy_(torch.tensor(weight))
        average.update_(model)
    last = pytorch.read(tmp_path / "0.2100.pt")
    assert list(last.ema()) == list(last.weights()) == ["w"]

    given = {"sigma_rels": (0.05, 0.1), "update_every": 10}
    if dtype is torch.bfloat16:  # It cannot count to 426.
        with pytest.raises(CheckpointError, match="update_after_step="):
            posthoc.read(tmp_path, **given)
        given["update_after_step"] = 100
    run = posthoc.read(tmp_path, **given)
    shares = np.diff(run._stored[-1].profile.at(np.arange(2101)), prepend=0)
    kept = average.ema_models[1].state_dict()["w"]
    np.testing.assert_allclose(shares @ HISTORY, kept, atol=1e-3)
    true = reference(HISTORY, lambda t: (t / (t + 1)) ** 2)
    found = posthoc.reconstruct(run, schedules.power(gamma=1))["w"]
    assert miss(found, true) < 1.3 * posthoc.fit(run, schedules.power(gamma=1)).error < 0.25


def test_a_models_own_buffers_with_those_names_stay_weights(tmp_path):
    codebook = torch.nn.ModuleDict({"project": torch.nn.Linear(2, 2)})
    codebook.register_buffer("initted", torch.tensor(True))
    codebook.register_buffer("step", torch.tensor(3))
    for model in (codebook, torch.nn.ModuleDict({"vq": codebook})):
        torch.save(model.state_dict(), tmp_path / "a.pt")
        ckpt = pytorch.read(tmp_path / "a.pt")
        assert ckpt.names == () and list(ckpt.weights()) == list(model.state_dict())
