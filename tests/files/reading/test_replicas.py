"""States saved under `pmap`, and seeds under `vmap`, which look much like them."""

import flax.serialization
import jax
import numpy as np
import optax
import pytest
from support import assert_same, train, weights

import jax_ema
from jax_ema import CheckpointError, checkpoint

TX = optax.chain(optax.adam(0.01), jax_ema.ema(0.9))


def run(seed=0):
    params, state = train(TX, weights(seed=seed), 5)
    return jax.device_get({"step": np.array(5), "params": params, "opt_state": state})


def stack(*states):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


def save(tree, path):
    if path.suffix:
        path.write_bytes(flax.serialization.to_bytes(tree))
    else:
        checkpoint.save(path, tree)
    return path


@pytest.mark.parametrize("name", ["orbax", "run.msgpack"])
@pytest.mark.parametrize("devices", [1, 4])
def test_the_device_axis_goes_unless_it_is_asked_for(tmp_path, name, devices):
    state = run()
    kernel = jax_ema.ema_params(state["opt_state"])["dense"]["kernel"]
    path = save(stack(*[state] * devices), tmp_path / name)
    ckpt = jax_ema.read(path)
    assert (ckpt.step, ckpt.count()) == (5, 5)
    np.testing.assert_array_equal(ckpt.ema()["dense.kernel"], kernel)
    kept = jax_ema.read(path, unreplicate=False)
    assert (kept.step, kept.ema()["dense.kernel"].shape) == (5, (devices, 8, 16))
    jax_ema.write(tmp_path / "kept.safetensors", kept.ema())
    assert jax_ema.read(tmp_path / "kept.safetensors").ema()["scale"].shape == (devices, 8)


def test_load_ema_drops_the_axis_that_like_lacks(tmp_path, cli):
    state = run()
    path, average = (
        save(stack(state, state), tmp_path / "run"),
        jax_ema.ema_params(state["opt_state"]),
    )
    assert_same(checkpoint.load_ema(path, weights()), average)
    assert_same(checkpoint.load_ema(path), average)
    assert_same(checkpoint.load_ema(path, stack(weights(), weights())), stack(average, average))
    cli("convert run out.safetensors")
    assert jax_ema.read("out.safetensors").ema()["scale"].shape == (8,)


def test_seeds_are_never_unreplicated(tmp_path):
    path = save(stack(run(0), run(1)), tmp_path / "run")
    assert jax_ema.read(path).ema()["scale"].shape == (2, 8)
    with pytest.raises(CheckpointError):
        checkpoint.load_ema(path, weights())


def test_one_odd_slice_is_caught_when_it_is_read(tmp_path):
    path = save(stack(run(0), run(1), run(0)), tmp_path / "run")
    with pytest.raises(CheckpointError, match="differs between the devices"):
        dict(jax_ema.read(path).ema())
