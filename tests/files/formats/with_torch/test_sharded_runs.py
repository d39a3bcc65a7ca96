"""Runs that two processes saved, each with a piece of every tensor."""

import functools
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
from ranks import run_two
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, pytorch
from jax_ema._files.reading.views import report

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    run_two(HERE / "dcp_run.py", folder)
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
    assert (ckpt.step, report.make(ckpt)["optimizers"][0]["groups"][0]["kind"]) == (1, "AdamW")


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


@pytest.fixture
def muon(tmp_path):
    shutil.unpack_archive(HERE / "zero_muon.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("stage", ["1", "2"])
def test_deepspeeds_muon_whose_ranks_hold_whole_parameters(muon, stage):
    expected = torch.load(muon / f"{stage}.pt")
    assert_equal(jax_ema.read(muon / stage).online(), expected["online"])
    state = jax_ema.read(muon / stage, layout={"online": "optimizer/state"}).online()
    for name, tensor in expected["momentum"].items():
        np.testing.assert_allclose(state[f"{name}.momentum_buffer"], tensor, atol=1e-6)


def test_deepspeed_ranks_from_different_steps(muon):
    (older,) = (muon / "2/global_step1").glob("*rank_1*")
    shutil.copy(older, muon / "2/global_step2")
    with pytest.warns(jax_ema.EmaWarning, match="different steps"):
        assert_equal(jax_ema.read(muon / "2").weights(), torch.load(muon / "2.pt")["online"])


@pytest.mark.filterwarnings("ignore:.*tx keeps none")
def test_a_run_resumes_from_deepspeeds_float32_weights(zero):
    online = jax_ema.read(zero / "2b").online()
    like = {name: np.zeros(array.shape, "f4") for name, array in online.items() if array.ndim}
    layers = {}
    for name, array in like.items():
        *above, leaf = name.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), above, layers)[leaf] = array
    rules = [pytorch.ignore("norm.num_batches_tracked")]
    found, _ = pytorch.resume(zero / "2b", optax.identity(), layers, rules=rules, optimizer=False)
    expected = torch.load(zero / "2b.pt")["master"]["head.bias"].numpy()
    np.testing.assert_array_equal(found["head"]["bias"], expected)
    assert (online["head.bias"].astype("f4") != expected).any()
