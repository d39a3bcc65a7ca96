"""Runs whose script has counted more steps than its optimizer has taken."""

import numpy as np
import optax
import pytest
import torch
import transformers
from test_resume import NnxNet, TorchNet, X, nnx_step
from test_run_folders import WithLoss

from jax_ema import CheckpointError, pytorch

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
RATE = optax.exponential_decay(0.01, 1, 0.9)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(until, save, load=None, gamma=0.9):
    """The first three steps overflow, so the scaler skips them."""
    model = TorchNet()
    optimizer = torch.optim.Adam(model.named_parameters(), 0.01)
    parts = {"model": model, "opt": optimizer, "scaler": torch.amp.GradScaler("cpu")}
    if gamma:
        parts["schedule"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    state = torch.load(load) if load else {"iteration": 0}
    for name in parts.keys() & state.keys():
        parts[name].load_state_dict(state[name])
    for step in range(state["iteration"], until):
        optimizer.zero_grad()
        loss = ((model(torch.tensor(X)) - 1) ** 2).mean() * (np.inf if step < 3 else 1)
        parts["scaler"].scale(loss).backward()
        parts["scaler"].step(optimizer)
        parts["scaler"].update()
        gamma and parts["schedule"].step()
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state | {"iteration": until, "num_steps": 12}, save)
    return torch.load(save)


def hand_back(source, target, tx, export=None, **options):
    model, optimizer = pytorch.resume(source, tx, NnxNet(), **options)
    for _ in range(10):
        nnx_step(model, optimizer)
    pytorch.export_run(target, model, optimizer, like=source, **export or {})


@pytest.mark.parametrize("step", [None, 10])
@pytest.mark.parametrize("gamma", [0.9, None])
def test_each_counter_gains_the_steps_that_jax_took(step, gamma):
    assert train(10, "10.pt", gamma=gamma)["opt"]["state"][1]["step"] == 7
    hand_back("10.pt", "20.pt", optax.adam(RATE if gamma else 0.01), step=step)
    assert (torch.load("20.pt")["iteration"], torch.load("20.pt")["num_steps"]) == (20, 12)
    found, expected = train(30, "back.pt", "20.pt", gamma), train(30, "stayed.pt", gamma=gamma)
    torch.testing.assert_close(found["model"], expected["model"], atol=2e-5, rtol=0)
    assert found["opt"]["state"][1]["step"] == 27


@pytest.mark.parametrize("gamma", [0.9, None])
def test_new_moments_count_from_zero_and_the_script_goes_on(gamma):
    train(12, "12.pt", gamma=gamma)
    hand_back("12.pt", "22.pt", optax.adam(RATE if gamma else 0.01), optimizer=False)
    back = torch.load("22.pt")
    assert (back["iteration"], back["opt"]["state"][1]["step"]) == (22, 10)


@pytest.mark.parametrize("count", [2, 28])
def test_a_count_that_may_be_of_batches_is_asked_for(count):
    torch.save(train(10, "10.pt", gamma=None) | {"iteration": count}, "10.pt")
    with pytest.raises(CheckpointError, match=r"counters=\{'iteration'"):
        hand_back("10.pt", "20.pt", optax.adam(0.01))
    hand_back("10.pt", "20.pt", optax.adam(0.01), {"counters": {"iteration": 68}})
    assert torch.load("20.pt")["iteration"] == 68


def test_a_global_step_from_before_the_optimizers_start_moves_on():
    torch.save(train(10, "10.pt", gamma=None) | {"global_step": 5000}, "10.pt")
    hand_back("10.pt", "20.pt", optax.adam(0.01))
    assert torch.load("20.pt")["global_step"] == 5010


class Overflowing(transformers.Trainer):
    def training_step(self, model, *arguments):
        loss = super().training_step(model, *arguments)
        model.a.bias.grad *= np.inf if self.state.global_step < 3 else 1
        return loss


def trainer_run(folder, resume=None):
    settings = {"learning_rate": 0.01, "lr_scheduler_type": "cosine", "max_steps": 30}
    settings |= {"save_steps": 10, "per_device_train_batch_size": len(X), "max_grad_norm": 0}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"x": torch.tensor(x), "labels": torch.ones(2)} for x in X]
    arguments = transformers.TrainingArguments(folder, **settings, **quiet)
    trainer = Overflowing(WithLoss(), arguments, train_dataset=data)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # It makes one only for a GPU.
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


def test_the_transformers_trainer_loses_no_step():
    expected = trainer_run("run")
    assert torch.load("run/checkpoint-10/optimizer.pt")["state"][0]["step"] == 7
    tx = optax.adam(optax.cosine_decay_schedule(0.01, 30))
    with pytest.warns(match="Flax model's serves"):
        model, optimizer = pytorch.resume("run/checkpoint-10", tx, NnxNet())
        for _ in range(10):
            nnx_step(model, optimizer)
        pytorch.export_run("back/checkpoint-20", model, optimizer, like="run/checkpoint-10")
    found = trainer_run("back", "back/checkpoint-20")
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
