"""`compare`: right ports pass, and a planted fault is found where it was planted."""

import copy
import functools
import re
import subprocess
import sys

import equinox as eqx
import faults
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch_support import assert_equal

from jax_ema import pytorch

X = np.random.default_rng(0).normal(size=(5, 8)).astype("f4")
ported = functools.cache(faults.port)


@pytest.mark.usual_cases("Llama", "ResNet")
@pytest.mark.parametrize("name", faults.SMALL)
def test_planted_faults_are_located(name):
    pair = ported(name)
    assert pytorch.compare(pair.original, pair.load(), *pair.inputs).first is None
    for _, fault, plant, place, cause in (entry for entry in faults.FAULTS if entry[0] == name):
        result = faults.compare_with_fault(pair, plant)
        assert not result.ok and re.search(place, result.first), (fault, result)
        assert cause in result.cause if cause else result.cause is None, (fault, result)
        assert re.search(r"(ports|dinov2|faults)\.py:\d+$", result.line), (fault, result)
        assert len(str(result).splitlines()) < 16


def test_bfloat16_has_a_tolerance_of_its_own():
    pair = ported("Llama")
    graph, state = nnx.split(pair.load())
    narrow = nnx.merge(graph, jax.tree.map(lambda x: x.astype(jnp.bfloat16), state))
    for original in (pair.original, copy.deepcopy(pair.original).bfloat16()):
        assert pytorch.compare(original, narrow, *pair.inputs).ok
    faults.change(narrow.tower.tell.kernel, lambda w: w[::-1])
    assert "layers.1.self_attn" in pytorch.compare(pair.original, narrow, *pair.inputs).first


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)).eval()


def plain(original, epsilon=1e-5, approximate=False):
    w = {name: jnp.asarray(tensor.numpy()) for name, tensor in original.state_dict().items()}

    @jax.jit
    def port(x):
        x = x @ w["0.weight"].T + w["0.bias"]
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + epsilon)
        x = jax.checkpoint(lambda x: jax.nn.gelu(x, approximate=approximate))(x)
        return x @ w["3.weight"].T + w["3.bias"]

    return port


def test_a_plain_function_and_its_line():
    original = mlp()
    assert pytorch.compare(original, plain(original), X).ok
    result = pytorch.compare(original, plain(original, approximate=True), torch.tensor(X))
    file, line = result.line.rsplit(":", 1)
    with open(file) as source:
        assert (result.first, "gelu" in source.readlines()[int(line) - 1]) == ("2", True)
    assert pytorch.compare(original, plain(original, epsilon=1e-6), X).first == "1"
    assert pytorch.compare(original, plain(original, approximate=True), X, tolerance=1e-2).ok


def test_linen_and_equinox():
    original, key = mlp(), jax.random.key(0)
    gelu = functools.partial(jax.nn.gelu, approximate=False)
    module = linen.Sequential([linen.Dense(8), linen.LayerNorm(1e-5), gelu, linen.Dense(3)])
    variables = pytorch.to_flax(original.state_dict(), module.init(key, X))
    assert pytorch.compare(original, (module, variables), X).ok
    assert pytorch.compare(original, module.bind(variables), X).ok
    layers = [eqx.nn.Linear(8, 8, key=key), eqx.nn.LayerNorm(8), eqx.nn.Lambda(gelu)]
    like = eqx.nn.Sequential([*layers, eqx.nn.Linear(8, 3, key=key)])
    model = pytorch.to_flax(original.state_dict(), like)
    assert pytorch.compare(original, jax.vmap(model), X).ok
    wrong = eqx.tree_at(lambda m: m.layers[0].weight, model, replace_fn=jnp.transpose)
    result = pytorch.compare(original, eqx.filter_jit(jax.vmap(wrong)), X)
    assert (result.first, "transposed" in result.cause) == ("0", True)


def test_outputs_in_another_order_or_shape_are_wrong():
    original = mlp()
    port = plain(original)
    for wrong in (lambda y: y[::-1], lambda y: y[:, :2], lambda y: y * jnp.nan, lambda y: y.T):
        assert not pytorch.compare(original, lambda x, wrong=wrong: wrong(port(x)), X).ok


def test_several_outputs_pair_by_key_or_position():
    class Two(nn.Module):
        def __init__(self, pack):
            super().__init__()
            self.pack = pack

        def forward(self, x):
            return self.pack(x.sin(), x.cos())

    as_tuple, as_dict = Two(lambda *xs: xs), Two(lambda a, b: {"z": a, "a": b})
    assert pytorch.compare(as_tuple, lambda x: (jnp.sin(x), jnp.cos(x)), X).ok
    assert not pytorch.compare(as_tuple, lambda x: (jnp.cos(x), jnp.sin(x)), X).ok
    assert pytorch.compare(as_dict, lambda x: {"a": jnp.cos(x), "z": jnp.sin(x)}, X).ok
    assert not pytorch.compare(as_dict, lambda x: {"z": jnp.cos(x), "a": jnp.sin(x)}, X).ok


def test_neither_model_changes_even_in_training_mode_or_in_a_closure():
    original = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    rngs = nnx.Rngs(0)
    like = nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    model, before = (
        pytorch.to_flax(original.state_dict(), like),
        copy.deepcopy(original.state_dict()),
    )
    seed = torch.get_rng_state()
    result = pytorch.compare(original, lambda x: model(x), X)
    assert (result.first, "torch_model.eval()" in result.cause) == ("2", True)
    assert_equal(original.state_dict(), before)
    assert original.training and torch.equal(seed, torch.get_rng_state())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in original.modules())
    assert not model.layers[1].mean[...].any() and model.layers[2].rngs.count[...] == 0


def test_a_port_that_cannot_be_traced_is_judged_by_its_outputs():
    original = mlp()
    port = plain(original)
    assert pytorch.compare(original, lambda x: port(x) if x.sum() < 1e9 else x, X).ok
    assert not pytorch.compare(original, lambda x: np.asarray(port(x)) + 1, X).ok


@pytest.mark.parametrize("bias", [[0, 0, 0], [1, 2, 3]])
def test_constant_outputs_prove_nothing(bias):
    original = nn.Linear(8, 3)
    original.weight.data.zero_(), original.bias.data.copy_(torch.tensor(bias))
    result = pytorch.compare(original, lambda x: 0 * x[:, :3] + np.float32(bias), X)
    assert not result.ok and result.error == 0
    assert "cannot show" in str(result) and "hardly depends" in result.cause


def test_one_zero_proves_nothing():
    assert not pytorch.compare(nn.ReLU(), lambda x: 0 * x, -np.ones(1, "f4")).ok
    assert pytorch.compare(nn.ReLU(), lambda x: x, np.ones(1, "f4")).ok


def test_a_tolerance_that_swamps_the_outputs_proves_nothing():
    assert "smaller" in pytorch.compare(nn.Tanh(), lambda x: -x, X, tolerance=100).cause
    assert pytorch.compare(nn.Tanh(), jnp.tanh, X, tolerance=0.01).ok


def test_a_port_must_have_the_main_output():
    class Pooled(nn.Module):
        def forward(self, x):
            return x.tanh(), x.mean(0)

    assert "lacks PyTorch's main" in pytorch.compare(Pooled(), lambda x: x.mean(0), X).cause
    assert pytorch.compare(Pooled(), jnp.tanh, X).ok


def test_wrong_arguments():
    with pytest.raises(TypeError, match="PyTorch module"):
        pytorch.compare(jnp.sin, mlp(), X)
    with pytest.raises(TypeError, match=r"flax_inputs=\(x,\)"):
        pytorch.compare(mlp(), jnp.sin, X, flax_inputs=X)


class Outputs(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(x.sin(), x.cos()[:, 0], x.sum())


def cache(x):
    return jnp.zeros((5, 2, 3, 4))


@pytest.mark.parametrize(
    ("theirs", "ours", "is_right"),
    [
        (lambda y, p, s: (y, p), lambda y, p, c: y, True),
        (lambda y, p, s: y, lambda y, p, c: (y, p, c), True),
        (lambda y, p, s: y, lambda y, p, c: (c, y), True),
        (lambda y, p, s: (y, p), lambda y, p, c: (y, c), True),
        (lambda y, p, s: (y, p), lambda y, p, c: (c, c, y), True),
        (lambda y, p, s: (s, y, p), lambda y, p, c: (y, c), True),
        (lambda y, p, s: (y, p), lambda y, p, c: (p, y, c), True),
        (lambda y, p, s: (y, p), lambda y, p, c: (y.reshape(5, 2, 4), p, c), True),
        (lambda y, p, s: (y, p), lambda y, p, c: (-y.reshape(5, 2, 4), p, c), False),
        (lambda y, p, s: (y, p), lambda y, p, c: (y[:, :7], p, c), False),
        (lambda y, p, s: (y, p), lambda y, p, c: (p, -y, c), False),
        (lambda y, p, s: (y, p), lambda y, p, c: (y, p[:4]), False),
        (lambda y, p, s: (p, y), lambda y, p, c: (y[:, :7], p, c), False),
        (lambda y, p, s: {"a": y, "b": p}, lambda y, p, c: {"b": p, "out": y.T, "c": c}, False),
    ],
)
def test_a_main_output_is_compared_and_a_spare_one_is_not(theirs, ours, is_right):
    def port(x):
        return ours(jnp.sin(x), jnp.cos(x)[:, 0], cache(x))

    assert pytorch.compare(Outputs(theirs), port, X).ok == is_right


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: jnp.roll(x, 4, -1), "halves are exchanged"),
        (lambda x: x.reshape(5, 2, 4).swapaxes(1, 2).reshape(5, 8), "interleaves"),
        (lambda x: x[:, ::-1], "reversed"),
        (lambda x: jnp.roll(x, 1, -1), "another order"),
    ],
)
def test_an_input_in_another_order_is_the_cause(change, words):
    original = mlp()
    port = plain(original)
    result = pytorch.compare(original, lambda x: port(change(x)), X)
    assert (result.first, words in result.cause) == ("0", True)
    assert re.search(r"input of 0 .* in another order", str(result))


def test_every_differing_setting_is_reported_at_once():
    original = mlp()
    result = pytorch.compare(original, plain(original, epsilon=0.1, approximate=True), X)
    assert "epsilon" in result.cause and "At 2: GELU has the erf form" in str(result)


@pytest.mark.usual_cases("backends.cuda.matmul.fp32_precision = 'tf32'")
@pytest.mark.parametrize(
    "setting",
    [
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "set_float32_matmul_precision('medium')",
    ],
)
def test_pytorchs_precision_switches_are_put_back(setting):
    """In a process of its own, since PyTorch remembers which set of switches was used."""
    code = f"""
import jax.numpy as jnp, torch; from jax_ema import pytorch
torch.{setting}
b = torch.backends
owners = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul
read = lambda: [owner.fp32_precision for owner in owners]
before, layer = read(), torch.nn.Linear(64, 64, bias=False)
w = jnp.asarray(layer.weight.detach().numpy())
assert pytorch.compare(layer, lambda x: x @ w.T, torch.randn(64, 64)).ok and read() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
