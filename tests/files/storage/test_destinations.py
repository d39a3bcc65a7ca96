"""Awkward names, links and other people's files, at and around a destination on a disk."""

import errno
import fcntl
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from destinations import check_one_write, filled, make_base
from orbax.checkpoint import v1 as ocp
from support import assert_same

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch
from jax_ema._files.formats import safetensors_format
from jax_ema._files.storage import locks


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value_at(path):
    return jax_ema.read(path).weights()["l0.weight"][0, 0]


@pytest.mark.parametrize("kinds", [["file", "shards"], ["pretrained"], ["orbax"]], ids="+".join)
def test_a_write_changes_its_destination_and_nothing_else(tmp_path, kinds):
    base = make_base(tmp_path / "base")
    succeeded = [check_one_write(str(tmp_path), seed, kinds, base) for seed in range(30)]
    assert sum(succeeded) > 15


@pytest.mark.parametrize("path", ["sweep[lr=0.1]/100", "sweep/run[1]"])
def test_a_run_resumes_from_a_path_with_brackets(path):
    def state(seed):
        return {"key": jax.random.key(seed), "w": jax.numpy.full(3, seed)}

    for seed in (1, 2):
        checkpoint.save(path, state(seed), overwrite=True)
    assert_same(checkpoint.restore(path, state(0)), state(2))


def test_an_orbax_draft_that_cannot_be_opened_replaces_nothing(monkeypatch):
    checkpoint.save("run", filled(1))
    real = ocp.save_async

    def save_and_lose_the_manifest(path, *args, **kwargs):
        (pending := real(path, *args, **kwargs)).result()
        Path(path, "state/manifest.ocdbt").unlink()
        return pending

    monkeypatch.setattr(ocp, "save_async", save_and_lose_the_manifest)
    for path in ("run", "first"):
        with pytest.raises(CheckpointError, match=r"unchanged.*cannot be opened"):
            checkpoint.save(path, filled(2), overwrite=True)
    assert value_at("run") == 1 and not Path("first").exists()


def test_a_file_that_cannot_be_opened_replaces_nothing(monkeypatch):
    pytorch.write("m.safetensors", ema=filled(1))
    real = safetensors_format.write

    def write_and_cut(stream, *args):
        real(stream, *args)
        stream.truncate(stream.tell() - 1)

    monkeypatch.setattr(safetensors_format, "write", write_and_cut)
    with pytest.raises(CheckpointError, match=r"unchanged.*cannot be read back"):
        pytorch.write("m.safetensors", ema=filled(2), overwrite=True)
    assert value_at("m.safetensors") == 1 and os.listdir() == ["m.safetensors"]


def test_a_file_that_comes_during_a_save_is_kept(monkeypatch):
    checkpoint.save("run", filled(1))
    real = ocp.save_async

    def save_beside_an_evaluation(*args, **kwargs):
        Path("run/eval.json").write_text("{}")
        return real(*args, **kwargs)

    monkeypatch.setattr(ocp, "save_async", save_beside_an_evaluation)
    with pytest.raises(CheckpointError, match=r"(?s)whole at.*eval.json"):
        checkpoint.save("run", filled(2), overwrite=True)
    assert value_at("run") == 1 and Path("run/eval.json").exists()


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_what_orbax_itself_wrote_is_replaced(tmp_path, use_ocdbt, use_zarr3):
    import orbax.checkpoint as v0

    handler = v0.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    tree = {"a": {"w": jax.numpy.ones((2, 2))}, "step": 3, "name": "x"}
    v0.Checkpointer(handler).save(tmp_path / "alone", tree)
    options = v0.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with v0.CheckpointManager(
        tmp_path / "run",
        options=options,
        item_handlers={"state": handler, "extra": v0.JsonCheckpointHandler()},
    ) as manager:
        items = v0.args.Composite(state=v0.args.PyTreeSave(tree), extra=v0.args.JsonSave({"a": 1}))
        manager.save(1, args=items, metrics={"loss": 1.0})
    for path in ("alone", "run/1"):
        checkpoint.save(path, filled(2), overwrite=True)
        assert value_at(path) == 2


def test_a_linked_subfolder_is_not_written_into():
    make_base("base/unet")
    Path("base/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    os.mkdir("mine")
    os.symlink("../base/unet", "mine/unet")
    with pytest.raises(CheckpointError, match="is a link"):
        pytorch.write("mine", ema=filled(2), layout="pretrained", base="base", overwrite=True)
    assert value_at("base/unet") == 0


def test_a_named_link_stays_unless_it_leads_into_the_hubs_cache():
    for folder, kept in (("steps", 2), ("blobs", 1)):
        pytorch.write(f"{folder}/1.safetensors", ema=filled(1))
        os.symlink(f"{folder}/1.safetensors", f"{folder}.safetensors")
        pytorch.write(f"{folder}.safetensors", ema=filled(2), overwrite=True)
        assert (value_at(f"{folder}.safetensors"), value_at(f"{folder}/1.safetensors")) == (2, kept)


def test_a_folder_is_filled_without_a_touch_to_its_parent():
    base = make_base("base")
    os.makedirs("mount/output")
    os.utime("mount", ns=(0, 0))  # The root user may write anywhere, so the time is the witness.
    pytorch.write("mount/output", ema=filled(2), layout="pretrained", base=base)
    assert os.stat("mount").st_mtime_ns == 0
    assert sorted(os.listdir("mount/output")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("path", ["m.safetensors", "orbax"])
def test_a_file_system_without_flock(monkeypatch, path, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)
    for value in (1, 2):
        jax_ema.write(path, filled(value), overwrite=True)
    with locks.hold(Path(path).absolute()), pytest.raises(CheckpointError, match="Another process"):
        jax_ema.write(path, filled(3), overwrite=True)
    assert value_at(path) == 2 and os.listdir() == [path]

    Path(f".{path}.lease").write_text("of a writer that died on another machine")
    jax_ema.write(path, filled(3), overwrite=True)
    assert value_at(path) == 3 and os.listdir() == [path]


def test_numpy_scalars_are_saved():
    def state(n):
        kinds = (
            np.int32,
            np.int64,
            np.uint8,
            np.float32,
            np.float64,
            np.bool_,
            jax.numpy.bfloat16.dtype.type,
        )
        return [kind(n) for kind in kinds]

    checkpoint.save("run", state(1))
    assert [float(value) for value in checkpoint.restore("run", state(0))] == [1] * 7
