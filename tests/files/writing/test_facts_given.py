"""What the caller of `write` says about the weights."""

import numpy as np
import pytest

import jax_ema

AVERAGE, TRAINED = {"a.weight": np.ones((2, 2), "f4")}, {"a.weight": np.zeros((2, 2), "f4")}


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "orbax"])
def test_a_role_and_a_count_are_stored(tmp_path, name):
    jax_ema.write(tmp_path / name, ema=AVERAGE, count=12)
    ckpt = jax_ema.read(tmp_path / name)
    assert isinstance(ckpt, jax_ema.Checkpoint)
    assert (ckpt.ema().count, ckpt.ema()["a.weight"].sum()) == (12, 4)


def test_online_needs_an_average_beside_it(tmp_path):
    with pytest.raises(ValueError, match="as ema="):
        jax_ema.write(tmp_path / "w.pt", AVERAGE, online=TRAINED, layout="dit")
    jax_ema.write(tmp_path / "w.pt", ema=AVERAGE, online=TRAINED, layout="dit")
    assert jax_ema.read(tmp_path / "w.pt").online()["a.weight"].sum() == 0


def test_a_folder_has_no_room_for_online(tmp_path):
    with pytest.raises(ValueError, match="Omit online="):
        jax_ema.write(tmp_path / "out", ema=AVERAGE, online=TRAINED, layout="pretrained")


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "orbax"])
def test_nothing_is_replaced_unasked(tmp_path, name):
    assert jax_ema.pytorch.write is jax_ema.write
    jax_ema.write(tmp_path / name, online=TRAINED)
    with pytest.raises(jax_ema.CheckpointError, match="overwrite=True"):
        jax_ema.write(tmp_path / name, ema=AVERAGE)
    assert jax_ema.read(tmp_path / name).online()["a.weight"].sum() == 0


def test_a_set_of_names_gives_no_order(tmp_path):
    with pytest.raises(TypeError, match="a set has none"):
        jax_ema.write(tmp_path / "w.pt", ema=AVERAGE, param_names=set(AVERAGE))


@pytest.mark.parametrize("name", ["ema.h5", "ema.npz", "ema.gguf"])
def test_a_files_suffix_never_makes_an_orbax_folder(tmp_path, name):
    with pytest.raises(ValueError, match="names no format"):
        jax_ema.write(tmp_path / name, AVERAGE)
    assert not list(tmp_path.iterdir())
