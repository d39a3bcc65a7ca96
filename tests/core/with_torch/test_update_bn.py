"""Fresh batch-norm statistics, against PyTorch's."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch_support import scramble

import jax_ema
from jax_ema import posthoc, pytorch

SIZE = 16
BATCHES = [np.random.default_rng(n).normal(n, 1 + n, (SIZE, 3)).astype("f4") for n in range(4)]


def in_nnx():
    rngs = nnx.Rngs(0)
    norms = [nnx.BatchNorm(4, momentum=m, rngs=rngs) for m in (0.99, 0.6)]
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), norms[0], jnp.tanh, norms[1])
    model.eval()
    return model, None


def in_linen():
    module = linen.Sequential(
        [linen.Dense(4), linen.BatchNorm(False), jnp.tanh, linen.BatchNorm(False, momentum=0.6)]
    )

    def forward(variables, batch):
        return module.apply(variables, batch, mutable=["batch_stats"])[1]["batch_stats"]

    return module.init(jax.random.key(0), BATCHES[0]), forward


def in_equinox(mode):
    def make():
        first, second = (eqx.nn.BatchNorm(4, "b", momentum=m, mode=mode) for m in (0.99, 0.6))
        linear = eqx.nn.Linear(3, 4, key=jax.random.key(0))
        return eqx.nn.Sequential([linear, first, eqx.nn.Lambda(jnp.tanh), second])

    return eqx.nn.inference_mode(eqx.nn.make_with_state(make)()), None


MODELS = {
    "nnx": in_nnx,
    "linen": in_linen,
    "equinox ema": lambda: in_equinox("ema"),
    "equinox batch": lambda: in_equinox("batch"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_statistics_are_those_of_torch(kind):
    theirs = scramble(
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4))
    )
    like, forward = MODELS[kind]()
    model = pytorch.to_flax(theirs.state_dict(), like)
    before = pytorch.from_flax(model)
    found = pytorch.from_flax(jax_ema.update_bn(model, iter(BATCHES), forward))
    np.testing.assert_equal(pytorch.from_flax(model), before)
    torch.optim.swa_utils.update_bn(map(torch.tensor, BATCHES), theirs)
    for name, tensor in theirs.state_dict().items():
        is_biased = name.endswith(
            "running_var"
        )  # JAX's layers divide by n, and PyTorch's by n - 1.
        if tensor.is_floating_point():
            expected = tensor * ((SIZE - 1) / SIZE if is_biased else 1)
            np.testing.assert_allclose(found[name], expected, 1e-4, 1e-5, err_msg=name)


def test_bad_calls_say_what_to_pass():
    variables, forward = in_linen()
    with pytest.raises(TypeError, match="forward="):
        jax_ema.update_bn(variables, BATCHES)
    with pytest.raises(ValueError, match="empty"):
        jax_ema.update_bn(variables, [], forward)
    with pytest.raises(ValueError, match="training mode"):
        jax_ema.update_bn(variables, BATCHES, lambda variables, batch: variables["batch_stats"])
    for lacking in ({"params": variables["params"]}, nnx.Linear(3, 4, rngs=nnx.Rngs(0))):
        with pytest.raises(ValueError, match="no batch statistics"):
            jax_ema.update_bn(lacking, BATCHES, forward)
    with pytest.raises(TypeError, match="pair"):
        jax_ema.update_bn(in_equinox("ema")[0][0], BATCHES)


@pytest.mark.parametrize("kind", ["nnx", "linen", "equinox ema"])
def test_a_sweep_gives_each_candidate_its_own_statistics(tmp_path, kind):
    like, forward = MODELS[kind]()
    params = {
        "nnx": lambda: nnx.state(like, nnx.Param),
        "linen": lambda: like["params"],
        "equinox ema": lambda: eqx.filter(like[0], eqx.is_inexact_array),
    }[kind]()
    link = jax_ema.ema(decays := posthoc.profiles())
    state = link.init(params)
    for _ in range(20):
        state = link.update(updates := jax.tree.map(lambda p: p / 10, params), state, params)[1]
        params = optax.apply_updates(params, updates)
    with posthoc.Snapshots(tmp_path, decays) as snapshots:
        snapshots.save(state)

    def stale(model):
        found = pytorch.from_flax(model)
        mean = np.mean(BATCHES, (0, 1)) @ found["0.weight"].T + found["0.bias"]
        return np.abs(found["1.running_mean"] - mean).max()

    options = {"like": like, "sigma_rels": (0.05, 0.1)}
    fresh = posthoc.sweep(tmp_path, stale, batches=iter(BATCHES), forward=forward, **options)
    with pytest.raises(ValueError, match="batches="):
        posthoc.sweep(tmp_path, stale, **options)
    copied = posthoc.reconstruct(tmp_path, "sigma_0.1", like=like)
    assert max(fresh.losses.values()) < 1e-3 < stale(copied)
