"""The manual's run on two processes gives what PyTorch does on one."""

import hosts
import torch
from pages import ROOT, list_blocks
from safetensors.torch import load_file, save_file

import jax_ema


def test_it_loads_trains_saves_and_publishes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, code),) = list_blocks((ROOT / "docs/hosts.md").read_text())
    (tmp_path / "train.py").write_text(code)
    layer = torch.nn.Linear(256, 256)
    save_file(layer.state_dict(), "start.safetensors")
    hosts.run("train.py")

    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    expected = {name: weight.clone() for name, weight in layer.state_dict().items()}
    for _ in range(10):
        optimizer.zero_grad()
        layer(torch.ones(8, 256)).square().mean().backward()
        optimizer.step()
        expected = {name: expected[name].lerp(w, 0.1) for name, w in layer.state_dict().items()}
    torch.testing.assert_close(load_file("averaged.safetensors"), expected)
    torch.testing.assert_close(
        torch.tensor(jax_ema.read("run").ema()["kernel"]).T, expected["weight"]
    )
