"""Runs that two processes saved, each with a piece of every tensor."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    command, env = [sys.executable, HERE / "dcp_run.py", folder], {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=os.environ | env) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    return folder


def moments(path, at):
    state = jax_ema.read(path, layout={"online": at}).online()
    return {k.removesuffix(".exp_avg"): state[k] for k in state if k.endswith(".exp_avg")}


@pytest.mark.parametrize("form", ["flat", "no_collectives", "safetensors"])
def test_a_distributed_checkpoint(saved, form):
    ckpt, expected = jax_ema.read(saved / form), torch.load(saved / "expected.pt")
    assert_equal(ckpt.ema(), expected["ema"])
    assert_equal(ckpt.online(), expected["model"])
    assert_equal(moments(saved / form, "optimizer/state"), expected["exp_avg"])
    assert [(p.role, p.tensors) for p in ckpt.parts] == [
        ("ema", 4),
        ("online", 4),
        ("optimizer", 12),
    ]
    assert (ckpt.step, ckpt.report()["optimizers"][0]["groups"][0]["kind"]) == (1, "AdamW")


def test_one_rank_of_hugging_face_shards_stands_for_all(saved):
    for path in (saved / "hugging_face", *(saved / "hugging_face").glob("*.safetensors")):
        assert_equal(jax_ema.read(path).weights(), torch.load(saved / "expected.pt")["model"])


@pytest.mark.parametrize(
    ("form", "lost"),
    [
        ("hugging_face", "shard-00001*"),
        ("hugging_face", "shard-00002*"),
        ("no_collectives", "__1.m*"),
    ],
)
def test_a_missing_rank_is_never_a_short_tensor(saved, tmp_path, form, lost):
    shutil.copytree(saved / form, tmp_path / "run", ignore=shutil.ignore_patterns(lost))
    with pytest.raises((CheckpointError, jax_ema.EmaWarning), match=r"missing|only pieces"):
        jax_ema.read(tmp_path / "run").weights()


@pytest.fixture
def zero(tmp_path):
    shutil.unpack_archive(HERE / "zero.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.filterwarnings("ignore:.*never updated")
@pytest.mark.parametrize("stage", ["1", "2", "2b", "3"])
def test_deepspeed(zero, stage):
    expected = torch.load(zero / f"{stage}.pt")
    for path in (zero / stage, *(zero / stage).rglob("*rank_1*")):
        ckpt = jax_ema.read(path)
        assert ckpt.step == 3
        assert_equal(ckpt.ema(), expected["ema"])
        assert_equal(ckpt.online(), expected["online"])
    if stage == "2b":
        master = jax_ema.read(zero / stage, at="float32_master").weights()
        assert_equal({name: master[name] for name in expected["master"]}, expected["master"])
    else:
        found = moments(zero / stage, "optimizer/state")
        for name, tensor in expected["exp_avg"].items():
            np.testing.assert_allclose(found[name], tensor, atol=1e-6)


def test_deepspeed_without_a_rank(zero):
    for file in zero.rglob("*rank_1*"):
        file.unlink()
    assert_equal(jax_ema.read(zero / "2").online(), torch.load(zero / "2.pt")["online"])
    with pytest.raises(CheckpointError, match="2 ranks saved, and 1 have a file"):
        jax_ema.read(zero / "3")
