"""What the caller of `write` says about the weights."""

import numpy as np
import pytest

import jax_ema

AVERAGE, TRAINED = {"a.weight": np.ones((2, 2), "f4")}, {"a.weight": np.zeros((2, 2), "f4")}


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "orbax"])
def test_a_role_and_a_count_are_stored(tmp_path, name):
    jax_ema.write(tmp_path / name, AVERAGE, role="ema", count=12)
    ckpt = jax_ema.read(tmp_path / name)
    assert isinstance(ckpt, jax_ema.Checkpoint)
    assert (ckpt.ema().count, ckpt.ema()["a.weight"].sum()) == (12, 4)


def test_online_needs_an_average_beside_it(tmp_path):
    with pytest.raises(ValueError, match='role="ema"'):
        jax_ema.write(tmp_path / "w.pt", AVERAGE, online=TRAINED, layout="dit")
    jax_ema.write(tmp_path / "w.pt", AVERAGE, online=TRAINED, layout="dit", role="ema")
    assert jax_ema.read(tmp_path / "w.pt").online()["a.weight"].sum() == 0


def test_a_folder_says_that_it_leaves_online_out(tmp_path):
    jax_ema.write(tmp_path / "base/model.safetensors", TRAINED)
    (tmp_path / "base/config.json").write_text("{}")
    with pytest.warns(jax_ema.EmaWarning, match="online= is left out"):
        jax_ema.write(
            tmp_path / "out", AVERAGE, online=TRAINED, layout="pretrained", base=tmp_path / "base"
        )


@pytest.mark.parametrize("name", ["ema.h5", "ema.npz", "ema.gguf"])
def test_a_files_suffix_never_makes_an_orbax_folder(tmp_path, name):
    with pytest.raises(ValueError, match="names no format"):
        jax_ema.write(tmp_path / name, AVERAGE)
    assert not list(tmp_path.iterdir())
