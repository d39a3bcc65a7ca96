"""`merge` of tensors that are read in parts, against float64."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import jax_ema
from jax_ema import CheckpointError

SHAPE = (300, 501)


def save_deflated(state, path):
    torch.save(state, plain := path.with_name("plain.pt"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def save_as_views(state, path):
    torch.save({k: torch.cat([v, v])[len(v) :] for k, v in state.items()}, path)


@pytest.mark.parametrize("count", [5, 35])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_files_of_every_kind_add_up_to_the_float64_sum(tmp_path, count, dtype):
    torch.manual_seed(0)
    tensors = torch.randn(count, *SHAPE).to(dtype)
    tensors[:, -1, -1], tensors[:, 0] = -torch.inf, 0.1
    savers = [torch.save, save_file, save_deflated, save_legacy, save_as_views]
    for number, tensor in enumerate(tensors):
        savers[number % len(savers)]({"fc.weight": tensor.clone()}, tmp_path / f"{number}")
    shares = np.linspace(-1, 3, count)
    sources = [jax_ema.read(tmp_path / f"{number}").weights() for number in range(count)]
    found = torch.tensor(np.float32(jax_ema.merge(sources, shares)["fc.weight"])).to(dtype)
    expected = torch.tensordot(torch.tensor(shares / shares.sum()), tensors.double(), 1).to(dtype)
    expected[-1, -1] = -torch.inf
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-7)
    assert torch.equal(found[0], tensors[0, 0])


@pytest.mark.parametrize("damaged", [0, 1])
def test_a_damaged_record_is_noticed_and_nothing_is_written(tmp_path, damaged):
    paths = [tmp_path / "a.pt", tmp_path / "b.npz"]
    torch.save({"fc.weight": torch.ones(SHAPE)}, paths[0])
    np.savez(paths[1], **{"fc.weight": np.full(SHAPE, 3, "f4")})
    whole = jax_ema.merge([jax_ema.read(path).weights() for path in paths])
    assert (whole["fc.weight"] == 2).all()
    data = bytearray(paths[damaged].read_bytes())
    data[len(data) // 2] ^= 1
    paths[damaged].write_bytes(data)
    merged = jax_ema.merge([jax_ema.read(path).weights() for path in paths])
    with pytest.raises(CheckpointError, match=f"{paths[damaged].name}.*checksum"):
        jax_ema.write(tmp_path / "out.safetensors", merged)
    assert not (tmp_path / "out.safetensors").exists()
