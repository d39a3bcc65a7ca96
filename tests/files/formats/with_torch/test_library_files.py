"""Files that the real libraries wrote, read bit for bit."""

import argparse
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_two
from torch_support import Model, assert_equal

from jax_ema import CheckpointError, pytorch

DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e8m0fnu",
    "complex64",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "bool",
]


def every_type():
    values = torch.arange(24.0).reshape(2, 3, 4) * 0.75
    return {name: values.to(getattr(torch, name)) for name in DTYPES}


def every_view():
    base, wave = torch.randn(40, 60), torch.randn(3, 2, dtype=torch.complex128)
    return {
        "base": base,
        "tie": base,
        "transposed": base.T,
        "slice": base[3:30:4, 5:9],
        "expanded": base[2].expand(3, 60),
        "scalar": base[1, 1],
        "empty": base[:0],
        "half": base.bfloat16()[1:].T,
        "parameter": torch.nn.Parameter(base + 1),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": wave.conj(),
        "negated": wave.conj().imag.clone()._neg_view(),
        "näme/with.slash": torch.ones(1),
    }


def rezip(path, edit=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as old:
        records = {name: edit(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", **options) as new:
        for name, data in records.items():
            new.writestr(name, data)


def from_cuda(tree, path):
    torch.save(tree, path)
    rezip(path, lambda name, data: data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:3"))


def deflated(tree, path):
    torch.save(tree, path)
    rezip(path, compression=zipfile.ZIP_DEFLATED)


WRITERS = {
    "zip": torch.save,
    "protocol 5": lambda tree, path: torch.save(tree, path, pickle_protocol=5),
    "legacy": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "cuda": from_cuda,
    "deflated": deflated,
    **{
        f"pickle {n}": lambda tree, path, n=n: path.write_bytes(pickle.dumps(tree, n))
        for n in (0, 2, 4, 5)
    },
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_view_and_type_whatever_the_suffix(tmp_path, writer):
    expected = every_view() | every_type()
    WRITERS[writer](expected, tmp_path / "file.safetensors")
    assert_equal(pytorch.read(tmp_path / "file.safetensors").weights(), expected)


def test_safetensors_of_every_type(tmp_path):
    safetensors.torch.save_file(every_type(), tmp_path / "file.pt")
    assert_equal(pytorch.read(tmp_path / "file.pt").weights(), every_type())


def test_a_file_from_a_big_endian_machine(tmp_path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    torch.save({"w": torch.arange(5.0)}, tmp_path / "w.pt")
    rezip(tmp_path / "w.pt", swap)
    assert_equal(pytorch.read(tmp_path / "w.pt").weights(), {"w": torch.arange(5.0)})


@pytest.mark.parametrize("writer", ["zip", "legacy", "pickle 4"])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_module_is_walked_without_its_class(tmp_path, writer):
    model = Model()
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.again, model.nothing = model.head, None
    WRITERS[writer](model, tmp_path / "model")
    assert_equal(pytorch.read(tmp_path / "model").weights(), model)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_and_unknown_objects_do_not_stop_the_read(tmp_path):
    cycle = argparse.Namespace(scalar=np.float64(2), array=np.eye(2), kinds={int, Model})
    cycle.parent = cycle
    torch.save(
        {"ema": Model().state_dict(), "x": Payload(tmp_path / "ran"), Model: cycle}, tmp_path / "f"
    )
    assert_equal(pytorch.read(tmp_path / "f").ema(), Model())
    assert not (tmp_path / "ran").exists()


def test_a_tensor_that_is_not_dense_is_an_error_only_where_it_is_needed(tmp_path):
    odd = {"sparse": torch.eye(2).to_sparse(), "meta": torch.ones(2, device="meta")}
    torch.save({"model": Model().state_dict(), "ema": Model().state_dict() | odd}, tmp_path / "f")
    assert_equal(pytorch.read(tmp_path / "f").online(), Model())
    with pytest.raises(CheckpointError, match=r"(?s)sparse.*meta"):
        pytorch.read(tmp_path / "f").ema()


def test_a_zip_over_4_gb(tmp_path):
    with torch.serialization.skip_data():  # Leaves holes in place of the data.
        torch.save(
            {"big": torch.empty(2**32 + 64, dtype=torch.uint8), "w": torch.empty(3)}, tmp_path / "f"
        )
    with zipfile.ZipFile(tmp_path / "f") as archive, open(tmp_path / "f", "r+b") as file:
        info = next(info for info in archive.infolist() if info.filename.endswith("data/1"))
        assert info.header_offset > 2**32
        file.seek(info.header_offset + 26)
        file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), 1)
        file.write(np.array([1, 2, 3], "f4").tobytes())
    expected = torch.load(tmp_path / "f", mmap=True)["w"]
    assert pytorch.read(tmp_path / "f").weights()["w"].tolist() == expected.tolist() == [1, 2, 3]


TWO_RANKS = """
import ranks, sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
folder, rank = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
def copy(x):
    parts = {f"cut.{axis}": distribute_tensor(x, mesh, [Shard(axis)]) for axis in (0, 1)}
    return parts | {"row": distribute_tensor(x[:1].bfloat16(), mesh, [Shard(0)]), "plain": x[0]}
dcp.save({"model": copy(whole), "ema": copy(-whole), "step": 3}, checkpoint_id=f"{folder}/ckpt")
ranks.leave()
"""


def test_a_sharded_save_from_two_ranks(tmp_path):
    run_two("-c", TWO_RANKS, tmp_path)
    ckpt, x = pytorch.read(tmp_path / "ckpt"), torch.arange(35.0).reshape(5, 7)
    for found, whole in ((ckpt.online(), x), (ckpt.ema(), -x)):
        assert_equal(
            found, {"cut.0": whole, "cut.1": whole, "row": whole[:1].bfloat16(), "plain": whole[0]}
        )
    (tmp_path / "ckpt/__1_0.distcp").unlink()
    with pytest.raises(CheckpointError, match=r"__1_0\.distcp.*missing"):
        pytorch.read(tmp_path / "ckpt")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_without_its_hidden_index(tmp_path):
    dcp.save(Model().state_dict(), checkpoint_id=tmp_path)
    assert_equal(pytorch.read(tmp_path).weights(), Model())
    (tmp_path / ".metadata").unlink()
    with pytest.raises(CheckpointError, match="hidden index"):
        pytorch.read(tmp_path)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_what_we_write_loads_bit_for_bit(tmp_path, suffix):
    expected = every_view() | every_type()
    if suffix == ".safetensors":
        del expected["conjugate"]  # It has no complex128.
    view = np.arange(6.0).reshape(2, 3).T
    pytorch.write(path := tmp_path / f"w{suffix}", ema=expected | {"view": view})
    expected["view"] = torch.tensor(view)
    if suffix == ".safetensors":
        return assert_equal(safetensors.torch.load_file(path), expected)
    for mmap in (False, True):
        loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert_equal(loaded, expected)
        assert loaded["tie"].data_ptr() == loaded["base"].data_ptr()
