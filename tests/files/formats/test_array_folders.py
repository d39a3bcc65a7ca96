"""Folders of Zarr arrays, with Orbax's index or with none."""

import json
import os
import random
import shutil
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from jax.experimental.array_serialization import serialization
from support import mutated, weights

import jax_ema
from jax_ema import CheckpointError, checkpoint

RUN = {
    "params": weights(),
    "ema": jax.tree.map(lambda w: w * 1.01, weights()),
    "step": jax.numpy.array(9),
}


def assert_is_the_average(found):
    expected = {"dense.kernel": RUN["ema"]["dense"]["kernel"], "scale": RUN["ema"]["scale"]}
    assert len(found) == 3
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array)


def save_zarr_tree(folder, driver="zarr"):
    for path, leaf in jax.tree.leaves_with_path(RUN):
        home = folder / jax.tree_util.keystr(path, simple=True, separator="/")
        spec = {"driver": driver, "kvstore": f"file://{home}"}
        made = tensorstore.open(spec, create=True, dtype=leaf.dtype, shape=leaf.shape).result()
        made.write(np.asarray(leaf)).result()
    return folder


def save_without_ocdbt(folder, tree=RUN):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder, tree, force=True)
    return folder


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_a_tree_of_zarr_arrays(tmp_path, driver):
    ckpt = jax_ema.read(save_zarr_tree(tmp_path, driver))
    assert_is_the_average(ckpt.ema())
    assert ckpt.step == 9


def test_jaxs_own_array_serialisation(tmp_path):
    leaves = jax.tree.leaves_with_path(RUN)
    homes = [tmp_path / jax.tree_util.keystr(p, simple=True, separator="/") for p, _ in leaves]
    manager = serialization.GlobalAsyncCheckpointManager()
    manager.serialize_with_paths(
        [leaf for _, leaf in leaves], list(map(str, homes)), on_commit_callback=list
    )
    manager.wait_until_finished()
    assert_is_the_average(jax_ema.read(tmp_path).ema())


@pytest.mark.parametrize("save", [save_zarr_tree, save_without_ocdbt])
def test_a_lost_chunk_is_never_zeros_in_silence(tmp_path, save):
    folder = save(tmp_path / "run")
    (chunk,) = (file for file in folder.rglob("0.0") if "ema" in str(file.relative_to(folder)))
    chunk.unlink()
    with pytest.raises((CheckpointError, jax_ema.EmaWarning), match=r"damaged|chunk"):
        dict(jax_ema.read(folder).ema())


@pytest.mark.filterwarnings("ignore::jax_ema.EmaWarning")
def test_a_damaged_zarr_index_is_read_or_refused_cleanly(tmp_path):
    index = save_zarr_tree(tmp_path) / "ema/dense/kernel/.zarray"
    whole, rng, refused = index.read_bytes(), random.Random(0), 0
    for _ in range(100):
        index.write_bytes(mutated(whole, rng))
        try:
            dict(jax_ema.read(tmp_path).weights())
        except CheckpointError:
            refused += 1
    assert refused > 50


def test_an_item_that_is_one_array(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        seen = ocp.args.ArraySave(jax.numpy.arange(3))
        manager.save(9, args=ocp.args.Composite(state=ocp.args.StandardSave(RUN), seen=seen))
    ckpt = jax_ema.read(tmp_path)
    assert_is_the_average(ckpt.ema())
    assert any("seen" in part.location for part in ckpt.parts)
    np.testing.assert_array_equal(checkpoint.load_ema(tmp_path)["scale"], RUN["ema"]["scale"])


def save_with_ocdbt(folder):
    checkpoint.save(folder, RUN, overwrite=True)
    return folder


@pytest.mark.parametrize("is_saved_again", [True, False])
@pytest.mark.parametrize("save", [save_zarr_tree, save_without_ocdbt, save_with_ocdbt])
def test_a_folder_that_was_replaced_says_so(tmp_path, save, is_saved_again):
    average = jax_ema.read(save(tmp_path / "run")).ema()
    shutil.rmtree(tmp_path / "run")
    if is_saved_again:
        save(tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"replaced|removed"):
        dict(average)


CAPPED = """
import resource, sys, jax_ema
resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
try:
    print(len(dict(jax_ema.read(sys.argv[1]).weights())), "tensors")
except jax_ema.CheckpointError as error:
    print(error)
"""


def read_under_caps(path):
    command, env = [sys.executable, "-c", CAPPED, path], os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        command, env=env, timeout=60, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("save", [save_zarr_tree, save_without_ocdbt])
def test_an_array_that_declares_terabytes(tmp_path, save):
    for index in save(tmp_path / "run").rglob(".zarray"):
        if len((stated := json.loads(index.read_text()))["shape"]) == 2:
            index.write_text(
                json.dumps(stated | dict.fromkeys(["shape", "chunks"], (2**20, 2**20)))
            )
    assert "does not fit in memory" in read_under_caps(tmp_path / "run")


def test_a_named_pipe_is_never_read(tmp_path):
    jax_ema.write(tmp_path / "model.safetensors", {"a.weight": np.ones(2, "f4")})
    for name in ("ema.pt", "config.json"):
        os.mkfifo(tmp_path / name)
    assert "1 tensors" in read_under_caps(tmp_path)
    assert "pipe" in read_under_caps(tmp_path / "ema.pt")
