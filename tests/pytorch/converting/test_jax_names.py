"""Keys of the user's own that look like NNX's or Optax's, and Flax's names in other files."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from safetensors.numpy import load_file
from support import assert_close, train

import jax_ema
from jax_ema import checkpoint, pytorch


@pytest.mark.parametrize("averaged", ["policy", "value"])
def test_a_mask_with_the_key_value(averaged):
    params = {"policy": {"w": jnp.array(8.0)}, "value": {"w": jnp.array(8.0)}}
    link = jax_ema.averager(0.5, mask={name: name == averaged for name in params})
    state = link.update(zeros := jax.tree.map(jnp.zeros_like, params), link.init(params))
    expected = {name: {"w": 4 * (name == averaged)} for name in params}
    assert_close(jax_ema.ema_params(state, zeros), expected)


def attention_params():
    return linen.MultiHeadAttention(2).init(jax.random.key(0), jnp.ones((3, 4)))["params"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"mem": {"key": jnp.ones(2), "value": jnp.ones(3)}},
        lambda: {"policy": jnp.ones(2), "value": jnp.ones(3)},
        lambda: {"head": {"value": jnp.ones(2)}, "a": jnp.ones(3), "b": jnp.ones(3)},
        lambda: {"mu": {"kernel": jnp.ones((2, 2))}, "nu": {"kernel": jnp.ones((2, 3))}},
        lambda: {"encoder": {"mu": {"bias": jnp.ones(2)}, "logvar": {"bias": jnp.ones(2)}}},
        attention_params,
    ],
)
@pytest.mark.parametrize("with_average", [False, True])
def test_the_users_keys_are_exported_whole(cli, make, with_average):
    tx = optax.chain(optax.adam(0.1), *[jax_ema.ema(0.0)] * with_average)
    params, state = train(tx, make(), 2)
    checkpoint.save("run", {"params": params, "opt_state": state})
    checkpoint.save("bare", params)
    paths = jax.tree.leaves_with_path(params)
    expected = {jax.tree_util.keystr(k, simple=True, separator="."): leaf for k, leaf in paths}
    for source in ("run", "bare"):
        cli(f"convert {source} {source}.safetensors")
        assert_close(load_file(f"{source}.safetensors"), expected)
    assert_close(dict(jax_ema.read("run").online()), expected)


def test_flax_names_in_safetensors_convert_later(cli):
    Path("my_model.py").write_text(
        "from flax import nnx\ndef make(): return nnx.Linear(3, 3, rngs=nnx.Rngs(0))"
    )
    checkpoint.save("run", model := nnx.Linear(3, 3, rngs=nnx.Rngs(1)))
    cli("convert run flax.safetensors")
    assert jax_ema.read("flax.safetensors").framework == "jax"
    cli("convert flax.safetensors torch.safetensors --model my_model:make")
    np.testing.assert_equal(load_file("torch.safetensors")["weight"], np.array(model.kernel[...]).T)
    assert jax_ema.read("torch.safetensors").framework == "pytorch"
    assert "already" in cli("convert torch.safetensors again.pt --model my_model:make", 2)


def test_an_equinox_model_with_functions_goes_to_orbax_and_back(cli):
    Path("my_model.py").write_text(
        "import equinox, jax\ndef make(): return equinox.nn.MLP(2, 3, 4, 1, key=jax.random.key(0))"
    )
    model, blank = (eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(seed)) for seed in (1, 2))
    pytorch.write("in.pt", ema=pytorch.from_flax(model))
    cli("convert in.pt run --model my_model:make")
    assert_close(checkpoint.restore("run", blank)(jnp.ones(2)), model(jnp.ones(2)))
    cli("convert run back.pt --model my_model:make")
    np.testing.assert_equal(dict(jax_ema.read("back.pt").ema()), pytorch.from_flax(model))
