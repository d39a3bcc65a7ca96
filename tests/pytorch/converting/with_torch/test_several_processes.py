"""Processes that share a model each read their share of its file."""

import json
import sys
from pathlib import Path

import hosts
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from shared_load import SPECS, WIDTH
from torch import nn
from torch_support import scramble


def make():
    layers = {"embed": nn.Embedding(3 * WIDTH, WIDTH), "dense": nn.Linear(WIDTH, 2 * WIDTH)}
    return scramble(nn.ModuleDict(layers | {"attention": nn.MultiheadAttention(WIDTH, 12)}))


def save_files(folder, count):
    model = make()
    optimizer = torch.optim.Adam(model.named_parameters())
    ema = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    weights = model.state_dict()
    torch.save({"model": weights, "ema": ema, "opt": optimizer.state_dict()}, folder / "run.pt")
    for name in ("model", *(f"copy{rank}" for rank in range(count))):
        save_file(weights, folder / f"{name}.safetensors")
    torch.save(weights, folder / "damaged.pt")
    data = bytearray((folder / "damaged.pt").read_bytes())
    data[len(data) // 8] ^= 1
    (folder / "damaged.pt").write_bytes(data)
    moments = {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}
    return dict.fromkeys(SPECS, weights) | {"ema": ema, "exp_avg": moments}


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the bytes by /proc.")
@pytest.mark.usual_cases("2-2")
@pytest.mark.parametrize(("count", "devices"), [(2, 2), (3, 1)])
def test_each_reads_its_share_and_gets_the_right_weights(tmp_path, count, devices):
    expected = save_files(tmp_path, count)
    hosts.run(Path(__file__).with_name("shared_load.py"), tmp_path, count=count, devices=devices)
    for rank in range(count):
        notes = json.loads((tmp_path / f"{rank}.json").read_text())
        for name in (*SPECS, "resume"):
            assert 0.9 / count < notes[name] < 1.2 / count, name
        assert "damaged.pt" in notes["damaged"]
        assert ("copy1" if rank == 1 else "Another process") in notes["gone"]
        back, run = (torch.load(tmp_path / name) for name in (f"back{rank}.pt", "run.pt"))
        for key in ("model", "ema"):
            torch.testing.assert_close(back[key], run[key], rtol=0, atol=0)
        with np.load(tmp_path / f"{rank}.npz") as found:
            for copy, tensors in expected.items():
                for name, tensor in tensors.items():
                    np.testing.assert_array_equal(found[f"{copy}/{name}"], tensor, f"{copy}/{name}")
