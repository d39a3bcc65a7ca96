"""The commands that take a run's folder."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from ema_pytorch import PostHocEMA
from hub_models import unet
from safetensors.torch import load_file, save_file

import jax_ema
from jax_ema import checkpoint, posthoc

MY_MODEL = """
import torch
from flax import nnx
from hub_models import unet
from torch import nn
X = torch.linspace(-2, 2, 256).reshape(64, 4).sin()
def normed(): return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
def batches(): return X.split(16)
def error(model): return (model(X) - X).square().mean()
def near_five(state): return (state["fc.weight"] - 5).square().mean()
def flax(): return nnx.Dict(fc=nnx.Linear(8, 40, use_bias=False, rngs=nnx.Rngs(0)))
def flax_near_five(model): return ((model.fc.kernel[...] - 5) ** 2).mean()
def unet_size(net): return net.conv_in.weight.square().mean()
def never(state): raise AssertionError
"""
START = torch.tensor(np.random.default_rng(0).normal(size=(40, 8)), dtype=torch.float32)


@pytest.fixture(autouse=True)
def in_a_run(cli):
    Path("run").mkdir()
    Path("my_model.py").write_text(MY_MODEL)
    torch.manual_seed(0)


def save_rising(decay=0.99, name="step_{}.pt", **more):
    """Every weight rises by 0.01 a step, so the mean passes 5 at about step 500."""
    average = START.clone()
    for step in range(1, 1001):
        average.lerp_(START + step / 100, 1 - decay)
        if step % 100 == 0:
            copies = {"model": {"fc.weight": START + step / 100}, "ema": {"fc.weight": average}}
            torch.save(copies | more, Path("run", name.format(step)))


def list_next(text):
    return re.findall(r"^(?:next)? +jax-ema (.*)", text, re.MULTILINE)


def test_the_winner_is_written_and_drawn(cli):
    save_rising()
    flags = "--stored-decay 0.99 -o best.safetensors --plot plots/losses.png"
    text = cli(f"sweep run --evaluate my_model:near_five {flags}")
    written = (load_file("best.safetensors")["fc.weight"] - 5).square().mean().item()
    assert written == pytest.approx(START.var(correction=0).item(), abs=0.01)
    assert f"with a loss of {written:.6g}" in text and "1 of at most 24" in text
    assert Path("plots/losses.png").read_bytes().startswith(b"\x89PNG")


def test_trained_weights_that_win_are_not_called_an_average(cli):
    save_rising()
    cli("sweep run --evaluate my_model:near_five --stored-decay 0.99 --count 300 -o best.pt")
    np.testing.assert_array_equal(jax_ema.read("best.pt").online()["fc.weight"], START + 3)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-o my_model.py", 2, "names no format"),
        ("-o run/step_100.pt", 1, "--force"),
        ("-o run", 1, "left alone"),
        ("-o out --layout pretrained", 1, "--base"),
        ("-o out.pt --dtype int3", 2, "int3"),
        ("--plot run", 1, "--force"),
        ("--plot losses", 2, "sweep.png"),
        ("--batches my_model:batches", 2, "--model"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_work(cli, flags, status, cause):
    save_rising()
    assert cause in cli(f"sweep run --evaluate my_model:never --stored-decay 0.99 {flags}", status)


def test_the_written_winner_has_the_statistics_that_were_scored(cli):
    exec(MY_MODEL, mine := {})
    model = mine["normed"]()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for step in range(1, 61):
        optimizer.zero_grad()
        (model(x := torch.randn(8, 4)) - x).square().mean().backward()
        optimizer.step()
        if step % 10 == 0:
            torch.save(model.state_dict(), f"run/step_{step}.pt")
    line = "sweep run --evaluate my_model:error --model my_model:normed"
    assert "--batches" in cli(line, 2)
    cli(f"{line} --keep-statistics")
    text = cli(f"{line} --batches my_model:batches -o best.safetensors")
    model.load_state_dict(load_file("best.safetensors"))
    assert f"with a loss of {mine['error'](model.eval()).item():.6g}" in text


def test_a_diffusers_run_gives_a_folder_for_from_pretrained(cli):
    net = unet()
    diffusers.DDPMPipeline(net, diffusers.DDPMScheduler()).save_pretrained("original")
    kinds = {"model_cls": type(net), "model_config": net.config}
    average = diffusers.EMAModel(net.parameters(), 0.99, **kinds)
    for step in range(1, 41):
        for parameter in net.parameters():
            parameter.data += 1e-3 * torch.randn_like(parameter)
        average.step(net.parameters())
        if step % 10 == 0:
            net.save_pretrained(f"run/checkpoint-{step}/unet")
            average.save_pretrained(f"run/checkpoint-{step}/unet_ema")
    diffusers.DDPMPipeline(net, diffusers.DDPMScheduler()).save_pretrained("run")
    assert "4, from checkpoint-10 to checkpoint-40" in cli("inspect run")
    line = "sweep run --evaluate my_model:unet_size --model my_model:unet --max-evaluations 6"
    text = cli(f"{line} -o best --layout pretrained --base original")
    best = diffusers.DDPMPipeline.from_pretrained("best").unet
    assert f"with a loss of {best.conv_in.weight.square().mean().item():.6g}" in text


def test_a_flax_model_scores_an_orbax_run_and_converts_the_winner(cli):
    for step in range(100, 1001, 100):
        kernel = START.T.numpy() + np.float32(step / 100)
        checkpoint.save(f"run/{step}", {"params": {"fc": {"kernel": kernel}}})
    assert "100 to 1000, every 100" in cli("inspect run")
    cli("sweep run --evaluate my_model:flax_near_five --model my_model:flax -o best.safetensors")
    best = load_file("best.safetensors")["fc.weight"]
    torch.testing.assert_close(best, START - START.mean() + 5, rtol=0, atol=0.2)


def test_inspect_sums_up_a_run_and_its_commands_work(cli):
    save_rising(args={"ema_decay": 0.99})
    text = cli("inspect run")
    for fact in ("100 to 1000, every 100", "at ema", "ema: 0.99", "decays 0.9"):
        assert fact in text
    assert len(text.splitlines()) < 24 and "not opened" not in text
    assert [line.split()[0] for line in list_next(text)] == ["sweep", "posthoc", "convert"]
    for line in list_next(text):
        cli(line.replace("module:function", "my_model:near_five") + " --force")
    decays = json.loads(cli("inspect run --json"))["run"]["decays"]
    assert max(posthoc.fit("run", decay).error for decay in decays) <= 0.25


def test_inspect_asks_for_what_a_run_does_not_store(cli):
    save_rising()
    [sweep, _] = list_next(cli("inspect run"))
    cli(sweep.replace("module:function", "my_model:near_five").replace("DECAY", "0.99"))
    assert "can make" in cli("inspect run --stored-decay 0.99")


def test_inspect_sums_up_the_snapshots_of_posthocema(cli):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 40, bias=False)})
    saving = {"checkpoint_every_num_steps": 20, "checkpoint_folder": "run"}
    average = PostHocEMA(model, sigma_rels=(0.05, 0.1), update_every=1, **saving)
    for _ in range(100):
        model["fc"].weight.data += 0.01 * torch.randn(40, 8)
        average.update()
    text = cli("inspect run")
    assert "20 to 100, every 20" in text
    filled = {"module:function": "my_model:near_five", "FIRST": "0.05", "SECOND": "0.1", "N": "1"}
    cli(" ".join(filled.get(word, word) for word in list_next(text)[0].split()))


def test_inspect_offers_a_merge_where_the_steps_are_unknown(cli):
    save_rising(name="epoch_{}.pt")
    text = cli("inspect run")
    assert "--stored-step" in text
    cli(list_next(text)[0])


def test_a_checkpoint_of_several_numbered_files_is_no_run(cli):
    for name in ("model", "model_1", "model_2"):
        save_file({"fc.weight": torch.randn(4, 4)}, f"run/{name}.safetensors")
    assert "run" not in json.loads(cli("inspect run --json"))


@pytest.mark.parametrize(
    ("cooldown", "rates"),
    [
        ("sqrt", [1 - 0.25**0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
        ("linear", [0.75, 0.5, 0.25]),
        ("cosine", [0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5]),
    ],
)
def test_a_cooldown_scales_each_stretch_of_the_trained_weights(cli, cooldown, rates):
    save_rising()
    cli(f"merge run --last 4 --cooldown {cooldown} -o wsm.safetensors")
    torch.testing.assert_close(load_file("wsm.safetensors")["fc.weight"], START + 7 + sum(rates))
    assert "only one" in cli(f"merge run --last 4 --cooldown {cooldown} --decay 0.5 -o x.pt", 2)


def save_as_kohya(name, step, value=None, **notes):
    tensors = {"fc.weight": START + (step if value is None else value)}
    save_file(tensors, f"run/{name}.safetensors", {"ss_steps": str(step)} | notes)


def merge_last(cli, count=2):
    text = cli(f"merge run --last {count} -o mean.safetensors --force")
    return round((load_file("mean.safetensors")["fc.weight"] - START).mean().item(), 3), text


@pytest.mark.parametrize("name", ["style", "style_v2"])
def test_kohyas_final_file_is_the_last(cli, name):
    for epoch in (1, 2, 3):
        save_as_kohya(f"{name}-{epoch:06}", 10 * epoch)
    for step in (15, 30):
        save_as_kohya(f"{name}-step{step:08}", step)
    save_as_kohya(name, 40)
    save_as_kohya("other", 90)
    assert merge_last(cli)[0] == 35
    assert [count for count, _ in posthoc.read("run").averages] == [10, 15, 20, 30, 40]


def test_kohyas_default_names_are_one_run(cli):
    for name, step in {"epoch-000001": 10, "at-step00000015": 15, "last": 20}.items():
        save_as_kohya(name, step, ss_output_name="None")
    assert merge_last(cli)[0] == 17.5


def test_two_of_kohyas_runs_are_not_mixed(cli):
    for epoch in (1, 2):
        save_as_kohya(f"cat-{epoch:06}", 10 * epoch)
        save_as_kohya(f"dog-{epoch:06}", 15 * epoch)
    assert "several runs" in cli("merge run --last 2 -o mean.safetensors", 1)


def test_kohyas_steps_may_begin_again_and_a_final_file_is_not_dropped_in_silence(cli):
    for epoch, step in enumerate((10, 20, 30, 10, 20), 1):
        save_as_kohya(f"style-{epoch:06}", step, value=epoch)
    assert merge_last(cli)[0] == 4.5
    save_file({"fc.weight": START}, "run/style.safetensors")
    assert "style.safetensors may be the run's final file" in merge_last(cli)[1]
