"""A seeded property: a layer of any small size gives PyTorch's output, in both directions."""

import dataclasses
import random
from collections.abc import Callable

import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch_support import as_torch, scramble

from jax_ema import CheckpointError, pytorch

KEY, RNGS = jax.random.key(0), {"rngs": nnx.Rngs(0)}


@dataclasses.dataclass
class Case:
    """`x` has its channels last. `call` and `call_torch` run the layers on it."""

    x: np.ndarray
    torch: Callable
    nnx: Callable
    linen: Callable
    equinox: Callable
    call_torch: Callable = lambda layer, x: layer(x.movedim(-1, 1)).movedim(1, -1)
    call: Callable = lambda layer, x: layer(x)
    call_equinox: Callable = lambda layer, x: np.moveaxis(layer(np.moveaxis(x, -1, 0)), 0, -1)


def sizes(rng, count):
    return tuple(rng.choice([1, 1, 2, 3]) for _ in range(count))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def linear(rng):
    (a, b), bias = sizes(rng, 2), rng.random() < 0.5
    return Case(
        normal(2, a),
        lambda: nn.Linear(a, b, bias),
        lambda: nnx.Linear(a, b, use_bias=bias, **RNGS),
        lambda: linen.Dense(b, use_bias=bias),
        lambda: eqx.nn.Linear(a, b, bias, key=KEY),
    )


def conv(rng):
    rank, groups, bias = rng.randint(1, 3), rng.choice([1, 1, 2]), rng.random() < 0.5
    (a, b), size = (groups * n for n in sizes(rng, 2)), sizes(rng, rank)
    options = {"padding": "VALID", "feature_group_count": groups, "use_bias": bias}
    return Case(
        normal(2, *[4] * rank, a),
        lambda: getattr(nn, f"Conv{rank}d")(a, b, size, groups=groups, bias=bias),
        lambda: nnx.Conv(a, b, size, **options, **RNGS),
        lambda: linen.Conv(b, size, **options),
        lambda: eqx.nn.Conv(rank, a, b, size, groups=groups, use_bias=bias, key=KEY),
    )


def transposed(rng):
    rank, bias = rng.randint(1, 3), rng.random() < 0.5
    (a, b), size = sizes(rng, 2), sizes(rng, rank)
    strides = tuple(rng.randint(1, n) for n in size)
    options = {"padding": "VALID", "transpose_kernel": rng.random() < 0.3, "use_bias": bias}
    return Case(
        normal(2, *[3] * rank, a),
        lambda: getattr(nn, f"ConvTranspose{rank}d")(a, b, size, strides, bias=bias),
        lambda: nnx.ConvTranspose(a, b, size, strides, **options, **RNGS),
        lambda: linen.ConvTranspose(b, size, strides, **options),
        lambda: eqx.nn.ConvTranspose(rank, a, b, size, strides, use_bias=bias, key=KEY),
    )


def embedding(rng):
    a, b = sizes(rng, 2)
    return Case(
        np.arange(a),
        lambda: nn.Embedding(a, b),
        lambda: nnx.Embed(a, b, **RNGS),
        lambda: linen.Embed(a, b),
        lambda: eqx.nn.Embedding(a, b, key=KEY),
        call_torch=lambda layer, x: layer(x),
        call_equinox=lambda layer, x: layer(x),
    )


def norm(rng):
    groups, each = sizes(rng, 2)
    width = groups * each
    return Case(
        normal(2, 5, width),
        lambda: nn.GroupNorm(groups, width),
        lambda: nnx.GroupNorm(width, groups, epsilon=1e-5, **RNGS),
        lambda: linen.GroupNorm(groups, epsilon=1e-5),
        lambda: eqx.nn.GroupNorm(groups, width),
    )


def attention(rng):
    heads, each = sizes(rng, 2)
    width = heads * each
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    return Case(
        normal(2, 3, width),
        lambda: nn.MultiheadAttention(width, heads, batch_first=True),
        lambda: nnx.MultiHeadAttention(heads, width, decode=False, **RNGS),
        lambda: linen.MultiHeadDotProductAttention(heads),
        lambda: eqx.nn.MultiheadAttention(heads, width, **biases, key=KEY),
        call_torch=lambda layer, x: layer(x, x, x)[0],
        call_equinox=lambda layer, x: layer(x, x, x),
    )


def lstm(rng):
    a, b = sizes(rng, 2)
    state = normal(b), normal(b)
    return Case(
        normal(1, a),
        lambda: nn.LSTMCell(a, b),
        lambda: nnx.OptimizedLSTMCell(a, b, **RNGS),
        lambda: linen.LSTMCell(b),
        lambda: eqx.nn.LSTMCell(a, b, key=KEY),
        call_torch=lambda layer, x: layer(x, [torch.tensor(s)[None] for s in state])[0],
        call=lambda layer, x: layer(tuple(s[None] for s in state), x)[1],
        call_equinox=lambda layer, x: layer(x, state)[0],
    )


def list_ports(case):
    """By name: the target, its rules, and how to run what was loaded into it."""
    model, module, inputs = case.nnx(), case.linen(), []
    case.call(lambda *args: inputs.extend(args) or (None, None), case.x)
    variables = jax.eval_shape(module.init, KEY, *inputs)

    def apply(loaded):
        return case.call(lambda *args: module.apply(loaded, *args), case.x)

    def run_equinox(layer):
        return np.stack([case.call_equinox(layer, row) for row in case.x])

    return {
        "nnx": (model, [], lambda layer: case.call(layer, case.x)),
        "state": (
            nnx.state(model),
            [],
            lambda s: case.call(nnx.merge(nnx.graphdef(model), s), case.x),
        ),
        "traced": (variables, pytorch.linen_rules(module, *inputs), apply),
        "variables": (variables, [], apply),
        "equinox": (case.equinox(), [], run_equinox),
    }


@pytest.mark.usual_cases("0")
@pytest.mark.parametrize("batch", range(4))
def test_a_random_layer_is_right_or_asks_for_its_kind(batch):
    makers = [
        linear,
        conv,
        conv,
        transposed,
        transposed,
        transposed,
        embedding,
        norm,
        attention,
        lstm,
    ]
    for seed in range(20 * batch, 20 * batch + 20):
        maker = makers[seed % len(makers)]
        case = maker(random.Random(seed))
        torch.manual_seed(seed)
        source = scramble(case.torch())
        expected = case.call_torch(source, torch.tensor(case.x)).detach()
        for name, (like, rules, run) in list_ports(case).items():
            label, target = f"{seed} {name} {source}", scramble(case.torch())
            try:
                loaded = pytorch.to_flax(source.state_dict(), like, rules=rules)
            except CheckpointError as error:
                assert name in ("state", "variables") and maker in (conv, transposed), label
                assert "linen_rules(module" in str(error), label
                continue
            np.testing.assert_allclose(run(loaded), expected, 1e-4, 1e-4, err_msg=label)
            for own in (None, target.state_dict()):
                exported = pytorch.from_flax(loaded, like=own, rules=rules)
                scramble(target).load_state_dict(as_torch(exported))
                found = case.call_torch(target, torch.tensor(case.x)).detach()
                np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=label)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (nn.Conv2d(2, 3, (3, 1)), lambda: nnx.Conv(2, 3, (1, 3), **RNGS)),
        (nn.Conv2d(1, 1, (3, 1)), lambda: eqx.nn.Conv2d(1, 1, (1, 3), key=KEY)),
        (nn.Conv1d(1, 3, 2, bias=False), lambda: nnx.Conv(3, 1, (2, 1), use_bias=False, **RNGS)),
        (nn.Linear(1, 3, bias=False), lambda: nnx.Linear(3, 1, use_bias=False, **RNGS)),
        (nn.Embedding(1, 3), lambda: nnx.Embed(3, 1, **RNGS)),
    ],
)
def test_an_axis_of_size_one_counts(theirs, ours):
    with pytest.raises(CheckpointError, match="different shapes"):
        pytorch.to_flax(theirs.state_dict(), ours())
    with pytest.raises(CheckpointError, match="different shapes"):
        pytorch.from_flax(ours(), like=theirs.state_dict())
