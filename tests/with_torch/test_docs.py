"""Runs the Python and `jax-ema` blocks of the README and the manual, each page in order."""

import copy
import re
import sys
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
from ema_pytorch import PostHocEMA
from hub_models import llama, unet
from pages import ROOT, list_blocks, run_blocks
from safetensors.torch import load_file
from torch import nn

from jax_ema._files.layouts.claims import Ground
from jax_ema._files.layouts.table import LAYOUTS

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MY_MODEL = """
import collections, numpy, torch
from flax import nnx
def make():
    rngs = nnx.Rngs(0)
    return nnx.Dict(body=nnx.Linear(4, 8, rngs=rngs), head=nnx.Linear(8, 2, rngs=rngs))
layers = collections.OrderedDict(body=torch.nn.Linear(4, 8), head=torch.nn.Linear(8, 2))
torch_model, flax_model = torch.nn.Sequential(layers), nnx.Sequential(make().body, make().head)
x = numpy.arange(12, dtype="f4").reshape(3, 4)
def make_torch(): return torch_model
def loss(model): return model(torch.tensor(x)).square().mean()
"""


def list_checkpoints(weights):
    """Of a run in which every weight rises by 0.001 a step, with an average of decay 0.9999."""
    lags = {n: 0.9999 * (1 - 0.9999**n) / (1 - 0.9999) for n in range(200, 1601, 200)}
    return [
        {
            "model": {name: w + 0.001 * n for name, w in weights.items()},
            "ema": {name: w + 0.001 * (n - lag) for name, w in weights.items()},
        }
        for n, lag in lags.items()
    ]


def run_page(page):
    return run_blocks(page.read_text())


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = nn.ModuleDict({"body": nn.Linear(4, 8), "head": nn.Linear(8, 2)})
    optimizer, weights = torch.optim.AdamW(model.named_parameters()), model.state_dict()
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    torch.save(
        {"model": weights, "ema": copy.deepcopy(weights), "opt": optimizer.state_dict()}, "run.pt"
    )

    module = {"model_ema.decay": torch.tensor(0.9999), "model_ema.num_updates": torch.tensor(5)}
    for name, tensor in weights.items():
        module[f"model.diffusion_model.{name}"] = tensor
        module[f"model_ema.diffusion_model{name.replace('.', '')}"] = tensor
    torch.save({"state_dict": module}, "last.ckpt")

    Path("results").mkdir()
    for step, copies in enumerate(list_checkpoints(weights), 1):
        torch.save(copies, f"results/{200 * step:07}.pt")

    saving = {"checkpoint_every_num_steps": 5, "checkpoint_folder": "pytorch_snapshots"}
    average = PostHocEMA(model, sigma_rels=(0.05, 0.1), update_every=1, **saving)
    for _ in range(40):
        average.update()
    Path("my_model.py").write_text(MY_MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_model", raising=False)

    diffusers.DDPMPipeline(net := unet(), diffusers.DDPMScheduler()).save_pretrained("original")
    net.save_pretrained("checkpoint-500/unet")
    average = diffusers.EMAModel(net.parameters(), model_cls=type(net), model_config=net.config)
    average.step(net.parameters())
    average.save_pretrained("checkpoint-500/unet_ema")
    llama().save_pretrained("base-model")
    peft.get_peft_model(llama(), peft.LoraConfig()).save_pretrained("adapter")


CHECKED_ELSEWHERE = ("checkpoints.md", "training.md", "trainers.md", "hosts.md")


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if list_blocks(p.read_text()) and p.name not in CHECKED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs(page, readers_files):
    run_page(page)


def test_the_merging_recipes_give_their_formulas(readers_files):
    names = run_page(ROOT / "docs/merging.md")
    last = torch.load("results/0001600.pt")["model"]["head.bias"]
    torch.testing.assert_close(load_file("lawa.safetensors")["head.bias"], last - 0.3)
    decayed = sum(0.2 * (1 - (stretch / 5) ** 0.5) for stretch in range(1, 5))
    torch.testing.assert_close(load_file("wsm.safetensors")["head.bias"], last - 0.8 + decayed)
    average = 1
    for t in range(1, 21):
        average += (10 + t) ** -0.5 * (0.9**t - average)
    assert names["bema"]["w"][0] == pytest.approx(average + 30**-0.2 * (0.9**20 - 1), abs=1e-6)


def test_the_long_run_resumes_and_keeps_its_best_and_latest_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(ROOT / "docs/checkpoints.md")
    unbroken = {"params": names["params"], "opt_state": names["fast_tx"].init(names["params"])}
    scores = {}
    for step in range(1, 51):
        unbroken = names["train_step"](unbroken)
        scores[step] = names["loss"](unbroken["opt_state"][1].weight_ema["ema"])
    best = min(range(10, 51, 10), key=scores.get)
    assert {path.name for path in names["folder"].iterdir()} == {str(best), "40", "50"}
    assert (names["best_step"], names["loss"](names["averaged"])) == (best, scores[best])
    like = {"w": np.zeros(1)}
    names["checkpoint"].save("saved", {"w": np.ones(1)})
    assert names["ocp"].StandardCheckpointer().restore(tmp_path / "saved/state", like)["w"] == 1


def test_the_target_network_follows_td3s_rule():
    names = run_page(ROOT / "docs/training.md")
    critic = target = np.arange(3.0)
    for t in range(20):
        critic = critic + 0.1 * (1 + 0.9 * target - critic)
        target = target + 0.005 * (critic - target) * (t % 2)
    np.testing.assert_allclose(names["targets"].weight_ema["ema"]["w"], target, 1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file).read_text(errors="replace")
        headings = [
            h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings


def test_the_architecture_names_paths_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    homes = (ROOT, ROOT / "jax_ema")
    assert len(paths) > 30
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def test_every_layout_is_listed():
    text = (ROOT / "docs/layouts.md").read_text()
    assert [name for name in LAYOUTS if f"`{name}`" not in text] == []


def test_the_order_of_evidence_is_the_codes():
    section = (ROOT / "docs/layouts.md").read_text().split("| Ground |")[1].split("\n\n")[0]
    assert re.findall(r"^\| (.*?) \|", section, re.MULTILINE) == [ground.value for ground in Ground]
