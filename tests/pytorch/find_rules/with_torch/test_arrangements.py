"""`find_rules` where the port arranges a layer's parts, or its names, in a way of its own."""

import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from diffusers.models.normalization import AdaLayerNormContinuous
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from flax import nnx
from rule_checks import abstract, check, data, linen_pair
from torch import nn

from jax_ema import pytorch

D = 16


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.ada, self.a, self.b = nn.Linear(D, 6 * D), nn.Linear(D, D), nn.Linear(D, D)

    def forward(self, x):
        parts = self.ada(x.sin()).chunk(6, -1)
        for layer, (shift, scale, gate) in ((self.a, parts[:3]), (self.b, parts[3:])):
            x = x + gate * layer(x * (1 + scale) + shift).tanh()
        return x


class ModulatedPort(nnx.Module):
    def __init__(self, order, rngs):
        self.order, self.mod = order, nnx.Linear(D, 6 * D, rngs=rngs)
        self.one, self.two = (nnx.Linear(D, D, rngs=rngs) for _ in "12")

    def __call__(self, x):
        parts = jnp.split(self.mod(jnp.sin(x)), 6, -1)
        parts = [parts[n] for n in self.order]
        for layer, (shift, scale, gate) in ((self.one, parts[:3]), (self.two, parts[3:])):
            x = x + gate * jnp.tanh(layer(x * (1 + scale) + shift))
        return x


@pytest.mark.parametrize(
    "order", [(1, 0, 2, 4, 3, 5), (2, 1, 0, 5, 4, 3), (3, 4, 5, 0, 1, 2)], ids=str
)
def test_six_parts_in_another_order(order):
    port = nnx.Sequential(*(ModulatedPort(order, nnx.Rngs(0)) for _ in range(2)))
    check(nn.Sequential(Modulated(), Modulated()), port, data(5, D), most=5)


def test_an_order_must_name_each_part_once():
    with pytest.raises(ValueError, match="each number from 0 once"):
        pytorch.reorder("ada", "part i -> part i", part=[1, 1])


class PoolingHead(linen.Module):
    @linen.compact
    def __call__(self, x):
        probe = self.param("probe", linen.initializers.zeros, (1, 1, D))
        x = linen.MultiHeadDotProductAttention(4)(jnp.tile(probe, (len(x), 1, 1)), x)
        hidden = linen.gelu(linen.Dense(24)(linen.LayerNorm()(x)))
        return (x + linen.Dense(D)(hidden))[:, 0]


def test_siglips_pooling_head():
    config = transformers.SiglipVisionConfig(
        hidden_size=D, intermediate_size=24, num_attention_heads=4
    )
    head = transformers.models.siglip.modeling_siglip.SiglipMultiheadAttentionPoolingHead(config)
    x = data(2, 5, D)
    check(head, linen_pair(PoolingHead(), x), x, most=6)


def test_latents_that_are_normalised_before_they_are_projected():
    class Resampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.latents, self.norm = nn.Parameter(torch.randn(3, D)), nn.LayerNorm(D)
            self.q, self.k, self.v, self.o = (nn.Linear(D, D) for _ in range(4))

        def forward(self, x):
            scores = self.q(self.norm(self.latents)) @ self.k(x).mT / 4
            return self.latents + self.o(scores.softmax(-1) @ self.v(x))

    class Port(nnx.Module):
        def __init__(self, rngs):
            self.seeds, self.ln = (
                nnx.Param(jnp.zeros((3, D))),
                nnx.LayerNorm(D, epsilon=1e-5, rngs=rngs),
            )
            self.w1, self.w2, self.w3, self.w4 = (nnx.Linear(D, D, rngs=rngs) for _ in range(4))

        def __call__(self, x):
            values, keys, queries = self.w1(x), self.w2(x), self.w3(self.ln(self.seeds[...]))
            return self.seeds[...] + self.w4(jax.nn.softmax(queries @ keys.mT / 4) @ values)

    check(Resampler(), abstract(Port), data(2, 5, D))


class SingleStream(nnx.Module):
    """As Black Forest Labs arrange it, with one matrix for q, k, v and the MLP."""

    def __init__(self, rngs):
        self.modulation, self.linear1 = (nnx.Linear(D, n * D, rngs=rngs) for n in (3, 7))
        self.linear2 = nnx.Linear(5 * D, D, rngs=rngs)
        self.query_norm, self.key_norm = (nnx.RMSNorm(8, rngs=rngs) for _ in "qk")

    def __call__(self, x, vec):
        shift, scale, gate = jnp.split(self.modulation(jax.nn.silu(vec))[:, None], 3, -1)
        qkv, mlp = jnp.split(
            self.linear1(jax.nn.standardize(x, epsilon=1e-6) * (1 + scale) + shift), [3 * D], -1
        )
        q, k, v = (part.reshape(*x.shape[:2], 2, 8) for part in jnp.split(qkv, 3, -1))
        heard = jax.nn.dot_product_attention(self.query_norm(q), self.key_norm(k), v)
        both = jnp.concatenate([heard.reshape(x.shape), jax.nn.gelu(mlp)], -1)
        return x + gate * self.linear2(both)


def test_fluxs_single_blocks_and_last_norm():
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(FluxSingleTransformerBlock(D, 2, 8) for _ in range(2))
            self.norm_out = AdaLayerNormContinuous(D, D, False, 1e-6)

        def forward(self, x, vec):
            for block in self.blocks:
                x = torch.cat(block(x[:, 2:], x[:, :2], vec), 1)
            return self.norm_out(x, vec)

    def forward(model, x, vec):
        for block in model.singles:
            x = block(x, vec)
        shift, scale = jnp.split(model.final(jax.nn.silu(vec))[:, None], 2, -1)
        return jax.nn.standardize(x, epsilon=1e-6) * (1 + scale) + shift

    rngs = nnx.Rngs(0)
    singles = nnx.List([SingleStream(rngs), SingleStream(rngs)])
    port = nnx.Dict(singles=singles, final=nnx.Linear(D, 2 * D, rngs=rngs))
    check(Original(), port, data(2, 5, D), data(2, D), forward=forward, most=8)


def test_one_of_pytorchs_matrices_for_layers_of_two_parents():
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear1, self.linear2 = nn.Linear(D, 5 * D), nn.Linear(3 * D, D)

        def forward(self, x):
            q, k, v, m = self.linear1(x).split([D, D, D, 2 * D], -1)
            return self.linear2(torch.cat([(q @ k.mT / 4).softmax(-1) @ v, m.tanh()], -1))

    def forward(model, x):
        q, k, v = (model.attn[name](x) for name in "qkv")
        heard = jax.nn.softmax(q @ k.mT / 4) @ v
        return model.out(jnp.concatenate([heard, jnp.tanh(model.mlp(x))], -1))

    linear = functools.partial(nnx.Linear, rngs=nnx.Rngs(0))
    attention = nnx.Dict({name: linear(D, D) for name in "qkv"})
    port = nnx.Dict(attn=attention, mlp=linear(D, 2 * D), out=linear(3 * D, D))
    check(Original(), port, data(2, 5, D), forward=forward, most=2)


def convolve(x, width, size=1, stride=1):
    x = linen.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)
    return linen.BatchNorm(use_running_average=True)(x)


class Bottleneck(linen.Module):
    width: int
    stride: int

    @linen.compact
    def __call__(self, x):
        h = linen.relu(convolve(x, self.width // 4))
        h = convolve(linen.relu(convolve(h, self.width // 4, 3, self.stride)), self.width)
        return linen.relu(
            h + (x if x.shape == h.shape else convolve(x, self.width, 1, self.stride))
        )


class ResNet50(linen.Module):
    """It numbers its 16 blocks in one row, where PyTorch has four stages."""

    @linen.compact
    def __call__(self, x):
        x = linen.max_pool(linen.relu(convolve(x, 8, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate((3, 4, 6, 3)):
            for index in range(depth):
                x = Bottleneck(16 + 8 * stage, 2 if stage and not index else 1)(x)
        return linen.Dense(2)(x.mean((1, 2)))


def test_linens_flat_numbering_takes_a_rule_for_each_block_and_each_name():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24, 32, 40])
    original, x = transformers.ResNetForImageClassification(config).eval(), data(2, 3, 32, 32)
    last = x.transpose(0, 2, 3, 1)
    port = linen_pair(ResNet50(), last)
    found = pytorch.find_rules(original, port, x, flax_inputs=(last,))
    print(found)
    assert len(found) <= 16 + 8 + 3  # The blocks, the layers in a block, and the stem and head.
    assert (
        pytorch.from_flax(
            pytorch.to_flax(original.state_dict(), port[1], rules=found), rules=found
        ).keys()
        == original.state_dict().keys()
    )
