"""Averages from ordinary PyTorch checkpoints, against ones that PyTorch or float64 tracked."""

import copy
import shutil
from argparse import Namespace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from ema_pytorch import EMA
from hub_models import unet
from support import reference
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import jax_ema
from jax_ema import CheckpointError, EmaWarning, posthoc, presets

STEPS = range(100, 1201, 100)


@pytest.fixture(autouse=True)
def in_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()


def walk(seed=0, start=0, scale=1e-3):
    first = np.random.default_rng(start + 100).normal(size=(1, 1024))
    steps = np.random.default_rng(seed).normal(scale=scale, size=(STEPS[-1], 1024))
    return np.vstack([first, steps]).cumsum(0)


WALK = walk()


def layer(values, dtype=torch.float32):
    return {"fc.weight": torch.tensor(values).reshape(32, 32).to(dtype)}


def save(name="{:07}.pt", decay=0.999, steps=STEPS, history=WALK, more=dict, dtype=torch.float32):
    for step in steps:
        copies = {"model": layer(history[step], dtype)}
        if decay:
            copies["ema"] = layer(reference(history[: step + 1], decay), dtype)
        extra = {} if more is dict else more(step)
        torch.save(copies | extra, Path("run", name.format(step, step // 100)))


def check(run, decay=0.995, count=STEPS[-1], bound=0.04, history=WALK):
    true = reference(history[: count + 1], decay)
    found = posthoc.reconstruct(run, decay, count=count)["fc.weight"].ravel()
    error = np.linalg.norm(found - true) / np.linalg.norm(history[count] - true)
    assert error < bound
    assert 0.5 < posthoc.fit(run, decay, count=count).error / error < 2


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("{:07}.pt", dict),
        ("checkpoint-{}.pth.tar", dict),
        ("resnet50_v2_{}.pt", dict),
        ("epoch={1}-step={0}-val_loss=0.{1}.ckpt", dict),
        ("epoch_{1}.pt", lambda step: {"global_step": step, "num_steps": 5000}),
        ("model-{1}.pt", lambda step: {"step": step}),
    ],
)
def test_the_step_comes_from_the_file_or_from_a_name_that_gives_it(name, more):
    save(name, more=more)
    run = posthoc.read("run", decay=0.999)
    assert run.averages == [(step, copy) for step in STEPS for copy in ("ema", "online")]
    check(run)
    check(run, count=700)


def test_files_without_numbers_are_put_in_the_order_of_their_steps():
    for step, name in zip(STEPS, "lkjihgfedcba", strict=True):
        save(f"{name}.pt", steps=[step], more=lambda step: {"step": step})
    check(posthoc.read("run", decay=0.999))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("model-{1}.pt", dict),
        ("epoch_{0}.pt", dict),
        ("{0}.pt", lambda step: {"epoch": step}),
        ("1700000{0:04}.pt", dict),
        ("{0}.pt", lambda step: {"step": step, "iteration": 4 * step}),
    ],
)
def test_a_step_is_never_guessed(name, more, cli):
    save(name, more=more)
    with pytest.raises(CheckpointError, match="steps="):
        posthoc.read("run", decay=0.999)
    steps = {name.format(step, step // 100): step for step in STEPS}
    check(posthoc.read("run", decay=0.999, steps=steps))
    flags = " ".join(f"--stored-step {name}={step}" for name, step in steps.items())
    assert "count 1200" in cli(f"posthoc run out.pt --decay 0.995 --stored-decay 0.999 {flags}")


def test_what_lies_beside_the_checkpoints():
    save(steps=STEPS[:-1], more=lambda step: {"step": step})
    save("last.pt", steps=STEPS[-1:], more=lambda step: {"step": step})
    save("best.pt", steps=[450], more=lambda step: {"step": step})
    adam = torch.optim.Adam([nn.Parameter(torch.ones(2))])
    for step in STEPS:
        torch.save(adam.state_dict(), f"run/opt_{step}.pt")
        torch.save(nn.Linear(2, 2).state_dict(), f"run/net_d_{step}.pt")
        Path(f"run/sample-{step}.png").write_bytes(b"\x89PNG")
    Path("run/version_0").mkdir()
    run = posthoc.read("run", decay=0.999)
    assert [count for count, name in run.averages if name == "ema"] == list(STEPS)
    check(run)


def test_a_checkpoint_that_was_cut_short_is_named_and_left_out():
    save()
    Path("run/0001300.pt").write_bytes(Path("run/0001200.pt").read_bytes()[:5000])
    with pytest.warns(EmaWarning, match="0001300.pt is left out"):
        check(posthoc.read("run", decay=0.999))


@pytest.mark.parametrize("name", ["ema_0.999_{:06}.pt", "model{:06}-ema.pt"])
def test_copies_in_files_of_their_own(name):
    for step in STEPS:
        torch.save(layer(WALK[step]), f"run/model{step:06}.pt")
        torch.save(layer(reference(WALK[: step + 1], 0.999)), Path("run", name.format(step)))
    check(posthoc.read("run", decay=None if "0.999" in name else 0.999))


def test_a_warning_that_all_checkpoints_have_is_given_once():
    for step in STEPS:
        listed = list(layer(reference(WALK[: step + 1], 0.999)).values())
        average = {"shadow_params": listed, "decay": 0.999, "num_updates": None}
        packed = WALK[0].astype("f4").tobytes()
        torch.save({"model": layer(WALK[step]), "ema": average, "raw": packed}, f"run/{step}.pt")
    with pytest.warns(EmaWarning, match="may be weights") as caught:
        check(posthoc.read("run"))
    assert len(caught) == 1


def test_like_names_a_list_only_if_it_has_an_order():
    names = ["up.weight", "gate.weight", "down.weight"]
    for step in (100, 200):
        listed = [layer(WALK[step] + offset)["fc.weight"] for offset in range(3)]
        average = {"shadow_params": listed, "decay": 0.999, "num_updates": None}
        torch.save({"ema": average, "step": step}, f"run/{step}.pt")
    found = posthoc.reconstruct(posthoc.read("run", like=iter(names)), "ema")
    for name, expected in zip(names, listed, strict=True):
        np.testing.assert_array_equal(found[name], expected)
    with pytest.raises(CheckpointError, match="sets have none"):
        posthoc.read("run", like=set(names))
    with pytest.raises(TypeError, match="list of its names"):
        posthoc.read("run", like="abc")


def test_two_runs_with_the_same_numbers_are_refused():
    save("a_{}.pt")
    save("b_{}.pt", history=walk(1))
    with pytest.raises(CheckpointError, match="same number and different weights"):
        posthoc.read("run", decay=0.999)


def test_a_run_without_an_average():
    save(decay=None)
    check("run", 0.998, bound=0.15)
    with pytest.raises(CheckpointError, match="no average was found"):
        posthoc.read("run", decay=0.999)


TIME = np.linspace(0, 1, len(WALK))[:, None]
JITTER = np.random.default_rng(1).normal(scale=0.01, size=WALK.shape)
MOVEMENTS = {
    "jitter": WALK[0] + JITTER,
    "jitter and drift": WALK[0] * (1 + 0.1 * TIME) + JITTER,
    "drift that dies away": WALK + WALK[0] * (TIME + np.sin(np.pi * TIME) / np.pi),
    "steady drift": WALK + WALK[0] * TIME,
}


@pytest.mark.parametrize("movement", MOVEMENTS)
@pytest.mark.parametrize("stored", [None, 0.9])
def test_the_error_is_known_without_a_long_average(movement, stored):
    history = MOVEMENTS[movement]
    save(decay=stored, history=history)
    run = posthoc.read("run", decay=stored)
    for decay, count in ((0.99, 1200), (0.995, 1200), (0.99, 750)):
        true = reference(history[: count + 1], decay)
        found = posthoc.reconstruct(run, decay, count=count, max_error=np.inf)["fc.weight"]
        error = np.linalg.norm(found.ravel() - true) / np.linalg.norm(history[count] - true)
        assert 0.5 < posthoc.fit(run, decay, count=count).error / error < 2, (decay, count, error)


def test_a_run_that_saved_only_its_average():
    for step in STEPS:
        torch.save({"ema": layer(reference(WALK[: step + 1], 0.999))}, f"run/{step}.pt")
    check(posthoc.read("run", decay=0.999), 0.998, bound=0.1)


def test_the_rule_comes_from_the_files_unless_the_values_refute_it():
    save(more=lambda step: {"args": Namespace(ema_decay=0.999)})
    check("run")
    with pytest.raises(CheckpointError, match="do not favour the given one"):
        posthoc.read("run", decay=0.9999)
    save(more=lambda step: {"args": Namespace(ema_decay=0.9999)})
    with pytest.warns(EmaWarning, match="The given one counts"):
        check(posthoc.read("run", decay=0.999))


def test_a_missing_rule_is_asked_for_with_the_one_that_the_values_suggest():
    save()
    with pytest.raises(CheckpointError, match=r"decay=.*suggest a decay of about 0\.999\.$"):
        posthoc.read("run")


@pytest.mark.parametrize(
    ("true", "stated", "suggested"),
    [
        (0.999, 0.9999, "about 0.999 "),
        (0.9999, 0.999, "about 0.9999 "),
        (0.999, 0.9993, "about 0.999 "),
        (0.999, 0.9, "about 0.999 "),
        (0.9, 0.999, "or less"),
    ],
)
def test_a_wrong_rule_is_noticed(true, stated, suggested):
    save(decay=true)
    with pytest.raises(CheckpointError, match=suggested):
        posthoc.read("run", decay=stated)
    assert posthoc.read("run", decay=stated, check_values=False).averages[-1][0] == STEPS[-1]


@pytest.mark.parametrize("decay", [0.5, 0.98, 0.995, 0.9999])
def test_a_right_rule_passes_on_a_plateau(decay):
    noise = np.random.default_rng(0).normal(scale=0.01, size=WALK.shape)
    save(decay=decay, history=WALK[0] + noise)
    assert len(posthoc.read("run", decay=decay).averages) == 2 * len(STEPS)


def test_an_average_that_a_restart_reset_is_noticed():
    save(decay=lambda t: 0 if t == 650 else 0.999)
    with pytest.raises(CheckpointError, match=r"(?s)was reset.*0000600.pt to 0000700.pt$"):
        posthoc.read("run", decay=0.999)
    check(posthoc.read("run", decay=lambda t: (t != 650) * 0.999), bound=0.1)


@pytest.mark.parametrize(("decay", "start"), [(0.999, 0), (0.999, 1), (None, 1)])
@pytest.mark.parametrize("steps", [[600], STEPS[6:], STEPS[-1:]], ids=str)
def test_checkpoints_of_another_run_are_noticed(decay, steps, start):
    """Without an average, a run from the same start cannot be told from a warm restart."""
    save(decay=decay)
    save(decay=decay, steps=steps, history=walk(1, start))
    with pytest.raises(CheckpointError, match="another run") as caught:
        posthoc.read("run", decay=decay)
    assert f"to {steps[0]:07}.pt" in str(caught.value)


def test_another_model_is_refused():
    save()
    small = nn.Linear(2, 2).state_dict()
    torch.save({"model": small, "ema": copy.deepcopy(small)}, "run/0000500.pt")
    with pytest.raises(CheckpointError, match=r"(?s)not weights of one model.*0000500"):
        posthoc.read("run", decay=0.999)


def test_rounding_is_not_magnified_and_is_part_of_the_claim():
    history = walk(scale=3e-3)
    save(history=history, dtype=torch.bfloat16)
    check(posthoc.read("run", decay=0.999), bound=0.25, history=history)


def test_checkpoints_without_a_share_are_not_read():
    save()
    run = posthoc.read("run", decay=0.999)
    for step in (100, 200, 300, 1200):
        Path(f"run/{step:07}.pt").unlink()
    check(run, 0.985, count=1100, bound=0.2)


def train(keep, after_step):
    """A model with batch norm and a frozen layer. Returns its average at 0.98, by PyTorch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 16))
    model[0].requires_grad_(False)
    true, kept = copy.deepcopy(model), keep(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, 301):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        (model(x) - x.repeat(1, 2).sin() - torch.randn(16, 16)).square().mean().backward()
        optimizer.step()
        follow(true, model, 0.98)
        saved = after_step(kept, model)
        if step % 25 == 0:
            torch.save(saved | {"opt": optimizer.state_dict()}, f"run/epoch_{step // 25}.pt")
    return model.state_dict(), true.state_dict()


@torch.no_grad()
def follow(average, model, decay):
    for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
        mine.mul_(decay).add_(theirs, alpha=1 - decay)


def step_as_dit(average, model):
    follow(average, model, 0.999)
    return {"model": model.state_dict(), "ema": average.state_dict()}


def step_ema_pytorch(average, model):
    average.update()
    return {"ema": average.state_dict()}


def step_averaged_model(average, model):
    average.update_parameters(model)
    return {"model": model.state_dict(), "ema": average.state_dict()}


@pytest.mark.parametrize(
    ("keep", "after_step", "rule", "copied"),
    [
        (copy.deepcopy, step_as_dit, 0.999, True),
        (
            lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99)),
            step_averaged_model,
            presets.averaged_model(0.99),
            True,
        ),
        (
            lambda model: EMA(model, update_after_step=10, update_every=1),
            step_ema_pytorch,
            presets.ema_pytorch(update_after_step=10, update_every=1),
            False,
        ),
    ],
    ids=["dit", "averaged-model", "ema-pytorch"],
)
def test_real_training(keep, after_step, rule, copied):
    trained, true = train(keep, after_step)
    run = posthoc.read("run", decay=rule)
    for found in (posthoc.reconstruct(run, 0.98), posthoc.weights(run, 0.98)):
        miss = np.linalg.norm(found["3.weight"] - true["3.weight"].numpy())
        assert miss < 0.06 * (trained["3.weight"] - true["3.weight"]).norm()
        for name in ("0.weight", "1.num_batches_tracked", *["1.running_var"] * copied):
            np.testing.assert_array_equal(found[name], trained[name])
        np.testing.assert_allclose(found["1.running_var"], trained["1.running_var"], rtol=0.3)


def test_a_diffusers_run_gives_folders_for_from_pretrained(cli):
    torch.manual_seed(0)
    net = unet()
    diffusers.DDPMPipeline(net, diffusers.DDPMScheduler()).save_pretrained("original")
    kinds = {"model_cls": type(net), "model_config": net.config}
    average = diffusers.EMAModel(net.parameters(), 0.99, use_ema_warmup=True, **kinds)
    true, last = copy.deepcopy(net), []
    for step in range(1, 61):
        for parameter in net.parameters():
            parameter.data += 1e-3 * torch.randn_like(parameter)
        average.step(net.parameters())
        follow(true, net, 0.97)
        if step % 10 == 0:
            net.save_pretrained(f"run/checkpoint-{step}/unet")
            average.save_pretrained(f"run/checkpoint-{step}/unet_ema")
            last.append(net.conv_in.weight.detach().clone())
    shutil.copytree("original", "run", dirs_exist_ok=True)

    cli("posthoc run made --decay 0.97 --layout pretrained --base original")
    made = diffusers.DDPMPipeline.from_pretrained("made").unet.conv_in.weight
    assert (made - true.conv_in.weight).norm() < 0.1 * (last[-1] - true.conv_in.weight).norm()
    cli("merge run --last 3 --weights online -o merged --layout pretrained --base original")
    merged = diffusers.DDPMPipeline.from_pretrained("merged").unet.conv_in.weight
    torch.testing.assert_close(merged, sum(last[-3:]) / 3)


def test_merge_takes_the_last_by_number_and_says_when_it_has_too_few(cli):
    save("epoch_{1}.pt")
    assert "the average of run/epoch_11.pt" in cli("merge run --last 2 -o mean.pt")
    expected = (reference(WALK[:1101], 0.999) + reference(WALK, 0.999)) / 2
    np.testing.assert_allclose(
        jax_ema.read("mean.pt").ema()["fc.weight"].ravel(), expected, 0, 1e-6
    )
    assert "only one checkpoint" in cli("merge run/epoch_3.pt -o one.pt")
    assert "holds 12 checkpoints" in cli("merge run --last 13 -o many.pt", 1)
    assert "one folder" in cli("merge run run --last 2 -o two.pt", 2)
