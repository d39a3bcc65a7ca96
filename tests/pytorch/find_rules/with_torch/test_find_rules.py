"""`find_rules` on ports in many styles. The judge is PyTorch's output under scrambled weights."""

import copy

import equinox as eqx
import faults
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import peft
import ports
import pytest
import torch
import transformers
from flax import nnx
from rule_checks import KEY, TOKENS, abstract, check, data, gelu, linen_pair
from torch import nn

from jax_ema import CheckpointError, pytorch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class LinenLayer(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        x = linen.LayerNorm(1e-5)(x + linen.MultiHeadDotProductAttention(4)(x))
        return linen.LayerNorm(1e-5)(x + linen.Dense(16)(linen.relu(linen.Dense(16)(x)))), None


class LinenEncoder(linen.Module):
    axis: int | None

    @linen.compact
    def __call__(self, x):
        if self.axis is not None:
            options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
            return linen.scan(linen.remat(LinenLayer), length=3, **options)()(x, None)[0]
        for _ in range(3):
            x = LinenLayer()(x)[0]
        return x


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 16, batch_first=True), 3)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_linen_with_automatic_names(axis):
    x = data(2, 5, 16)
    check(encoder(), linen_pair(LinenEncoder(axis), x), x, most=7)


class EquinoxLayer(eqx.Module):
    look: eqx.nn.MultiheadAttention
    think: eqx.nn.MLP
    second: eqx.nn.LayerNorm
    first: eqx.nn.LayerNorm

    def __call__(self, x, key=None):
        x = jax.vmap(self.first)(x + self.look(x, x, x))
        return jax.vmap(self.second)(x + jax.vmap(self.think)(x))


def test_equinox():
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    parts = eqx.nn.MultiheadAttention(4, 16, **biases, key=KEY), eqx.nn.MLP(16, 16, 16, 1, key=KEY)
    layers = [EquinoxLayer(*parts, eqx.nn.LayerNorm(16), eqx.nn.LayerNorm(16)) for _ in range(3)]
    check(
        encoder(),
        eqx.nn.Sequential(layers),
        data(2, 5, 16),
        forward=lambda m, x: jax.vmap(m)(x),
        most=7,
    )


class Raw(nnx.Module):
    """GPT-2 from bare arrays, stacked and sliced in a Python loop."""

    def __init__(self, rngs):
        shapes = {"wq": (4, 16, 4), "wk": (4, 16, 4), "wv": (4, 16, 4), "wo": (4, 4, 16)}
        shapes |= {
            "bq": (4, 4),
            "bk": (4, 4),
            "bv": (4, 4),
            "w1": (64, 16),
            "b1": (64,),
            "w2": (64, 16),
        }
        shapes |= dict.fromkeys(["bo", "b2", "g1", "g2", "c1", "c2"], (16,))
        self.p = nnx.Dict({k: nnx.Param(jnp.zeros((2, *shape))) for k, shape in shapes.items()})
        self.e, self.pos = nnx.Param(jnp.zeros((50, 16))), nnx.Param(jnp.zeros((1, 16, 16)))
        self.g, self.c = nnx.Param(jnp.zeros(16)), nnx.Param(jnp.zeros(16))

    def __call__(self, tokens):
        x = self.pos[:, :7] + self.e[tokens]
        for i in range(2):
            p = {name: value[i] for name, value in self.p.items()}
            h = jax.nn.standardize(x) * p["g1"] + p["c1"]
            v, k, q = (jnp.einsum("btd,hdk->bthk", h, p[f"w{c}"]) + p[f"b{c}"] for c in "vkq")
            h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += jnp.einsum("bthk,hkd->btd", h, p["wo"]) + p["bo"]
            h = jax.nn.standardize(x) * p["g2"] + p["c2"]
            x += jax.nn.gelu(h @ p["w1"].T + p["b1"]) @ p["w2"] + p["b2"]
        return (jax.nn.standardize(x) * self.g[...] + self.c[...]) @ self.e[...].T


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 16, "vocab_size": 50}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def test_bare_arrays_against_gpt2():
    check(gpt2(), abstract(Raw), TOKENS)


class NeoXBlock(nnx.Module):
    def __init__(self, fused, rngs):
        self.n1, self.n2 = ports.norm(16, rngs), ports.norm(16, rngs)
        self.into = nnx.List(
            nnx.Linear(16, 48 // n, rngs=rngs) for n in ([1] if fused else [3] * 3)
        )
        self.out = nnx.Linear(16, 16, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(16, 32, rngs=rngs), gelu, nnx.Linear(32, 16, rngs=rngs)
        )
        self.base = 10_000

    def __call__(self, x):
        h = self.n1(x)
        parts = (
            jnp.split(self.into[0](h), 3, -1) if len(self.into) == 1 else [f(h) for f in self.into]
        )
        q, k, v = (part.reshape(2, 7, 2, 8) for part in parts)
        q, k = (ports.LlamaBlock.rotate(self, part) for part in (q, k))
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        return x + self.mlp(self.n2(x)) + self.out(h)


@pytest.mark.parametrize("fused", [False, True])
def test_head_interleaved_qkv(fused):
    rope = {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 1.0}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.GPTNeoXConfig(**sizes, num_hidden_layers=2, rope_parameters=rope)
    rngs = nnx.Rngs(0)
    blocks = (NeoXBlock(fused, rngs) for _ in range(2))
    port = nnx.Sequential(nnx.Embed(50, 16, rngs=rngs), *blocks, ports.norm(16, rngs))
    assert "head" in str(check(transformers.GPTNeoXModel(config), port, TOKENS))


class MetaBlock(ports.LlamaBlock):
    """Rotates neighbours, and fuses q, k and v of different sizes, and gate and up."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        del self.ask, self.tell, self.wide, self.valve
        self.qkv = nnx.Linear(32, 64, use_bias=False, rngs=rngs)
        self.both = nnx.Linear(32, 96, use_bias=False, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(self.pre(x)).reshape(2, 7, 8, 8), [4, 6], 2)
        q, k = (self.rotate(jnp.concatenate([y[..., ::2], y[..., 1::2]], -1)) for y in (q, k))
        x += self.merge(jax.nn.dot_product_attention(q, k, v, is_causal=True))
        up, gate = jnp.split(self.both(self.mid(x)), 2, -1)
        return x + self.back(up * nnx.silu(gate))


def test_neighbouring_rotary_pairs_in_a_fused_layer():
    original = faults.SMALL["Llama"]()
    port = nnx.eval_shape(lambda: ports.Llama(original.config, nnx.Rngs(0), MetaBlock))
    assert "sizes=[32, 16, 16]" in str(check(original, port, TOKENS, most=14))


class GemmaBlock(ports.LlamaBlock):
    def __call__(self, x):
        h = self.pre(x)
        (k, v), q = self.tell(h), self.ask(h)
        k, v = (jnp.tile(y, (1, 1, 2, 1)) for y in (k, v))  # PyTorch repeats each group instead.
        x += self.merge(
            jax.nn.dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        )
        h = self.mid(x)
        return x + self.back(self.wide(h) * nnx.gelu(self.valve(h)))


class Gemma(ports.Llama):
    def __call__(self, tokens):
        return self.table.attend(self.top(ports.scan(self.tower, self.table(tokens) * 32**0.5)))


def test_offset_norms_and_another_order_of_groups():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GemmaConfig(**sizes, **heads, num_hidden_layers=2)
    port = nnx.eval_shape(lambda: Gemma(config, nnx.Rngs(0), GemmaBlock))
    check(transformers.GemmaForCausalLM(config), port, TOKENS)


class LinenConvolutions(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3), name="first")(x)
        x = linen.relu(linen.BatchNorm(use_running_average=True)(x))
        x = linen.ConvTranspose(4, (2, 2), (2, 2), "VALID")(linen.Conv(4, (3, 3), name="second")(x))
        x = linen.GroupNorm(2, epsilon=1e-5)(linen.Dense(4)(x))
        return linen.Dense(6)(jnp.tanh(linen.Dense(6)(x.reshape(2, -1))))


def test_convolutions_and_a_flatten():
    original = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Conv2d(4, 4, 3, padding=1),
        ),
        *(nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Flatten()),
        *(nn.Linear(4 * 6 * 10, 6), nn.Tanh(), nn.Linear(6, 6)),
    )
    x = data(2, 3, 3, 5)
    last = np.moveaxis(x, 1, -1)
    check(original, linen_pair(LinenConvolutions(), last), x, flax_inputs=(last,))


def test_patches_as_a_linear_layer():
    class Port(nnx.Linear):
        def __call__(self, x):
            patches = x.reshape(2, 3, 2, 4, 2, 4).transpose(0, 2, 4, 3, 5, 1).reshape(2, 2, 2, 48)
            return super().__call__(patches).transpose(0, 3, 1, 2)

    check(nn.Conv2d(3, 5, 4, 4), Port(48, 5, rngs=nnx.Rngs(0)), data(2, 3, 8, 8))


def test_recurrent_layers():
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.LSTM(4, 4, 2, batch_first=True), nn.Linear(4, 4)

        def forward(self, x):
            return self.out(self.rnn(x)[0])

    rngs = nnx.Rngs(0)
    cells = (nnx.RNN(nnx.OptimizedLSTMCell(4, 4, rngs=rngs)) for _ in range(2))
    check(Original(), nnx.Sequential(*cells, nnx.Linear(4, 4, rngs=rngs)), data(2, 5, 4))


def test_lora():
    base = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0", "2"])
    rngs = nnx.Rngs(0)
    wrapped = nnx.LoRA(4, 4, 4, base_module=nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
    port = nnx.Sequential(nnx.LoRALinear(4, 4, lora_rank=4, rngs=rngs), jnp.tanh, wrapped)
    assert "lora(2.0)" in str(check(peft.get_peft_model(base, config), port, data(3, 4)))


def test_no_layer_is_left_at_its_random_start():
    class Port(nnx.Module):
        def __init__(self, rngs):
            self.used, self.spare = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))

        def __call__(self, x):
            return self.used(x)

    def find(name, *rules):
        original = nn.Linear(4, 4)
        original.add_module(name, other := nn.Linear(4, 4))
        found = pytorch.find_rules(original, Port(nnx.Rngs(0)), data(3, 4), rules=rules)
        port = pytorch.to_flax(original.state_dict(), Port(nnx.Rngs(0)), rules=found)
        return found, np.array_equal(port.spare.kernel[...].T, other.weight.detach())

    with pytest.raises(CheckpointError, match=r"(?s)random start.*spare\.kernel"):
        find("other")
    assert find("spare")[1] and find("other", pytorch.rename("other", "spare"))[1]
    found, _ = find("other", pytorch.ignore("spare"))
    assert 'ignore("other"),  # The inputs never reach it.' in str(found)


def test_one_token_cannot_tell_queries_from_keys():
    x = data(2, 1, 16)
    with pytest.raises(CheckpointError, match="several different tokens"):
        pytorch.find_rules(encoder().eval(), linen_pair(LinenEncoder(None), x), x)


def test_a_faulty_port_gets_the_closest_comparison():
    original = faults.SMALL["Llama"]().eval()
    port = ports.Llama(original.config, nnx.Rngs(0))
    port.tower.base = 5e5
    with pytest.raises(CheckpointError, match=r"(?s)layers\.0\.self_attn.*rotary base"):
        pytorch.find_rules(original, port, TOKENS)


def test_a_missing_bias_does_not_hide_behind_new_weights():
    original = nn.Linear(4, 4)
    nn.init.zeros_(original.bias)
    with pytest.raises(CheckpointError, match="other weights"):
        pytorch.find_rules(original, nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)), data(3, 4))


def test_keys_that_transformers_renames_on_loading_are_explained(tmp_path):
    pair = faults.port("DINOv2")
    pair.original.save_pretrained(tmp_path)
    stored = pytorch.read(tmp_path).weights()
    assert set(stored) != set(pair.original.state_dict())
    with pytest.raises(CheckpointError, match=r"renames some keys.*from_pretrained"):
        pytorch.to_flax(stored, pair.like, rules=pair.rules)
    with pytest.raises(CheckpointError, match="renames some keys"):
        pytorch.from_flax(pair.load(), like=stored, rules=pair.rules)


@pytest.mark.parametrize("loop", ["vmap", "fori_loop"])
def test_blocks_under_other_loops(loop):
    class Original(nn.ModuleList):
        def forward(self, x):
            if loop == "vmap":
                return torch.stack([layer(x) for layer in self])
            return nn.Sequential(*self)(x)

    def forward(model, x):
        if loop == "vmap":
            return nnx.vmap(lambda layer: layer(x))(model.stack)
        return jax.lax.fori_loop(
            0, 3, lambda i, x: x @ model.stack.kernel[i] + model.stack.bias[i], x
        )

    stack = ports.repeat(lambda rngs: nnx.Linear(4, 4, rngs=rngs), 3, nnx.Rngs(0))
    original = Original(nn.Linear(4, 4) for _ in range(3))
    check(original, nnx.Dict(stack=stack), data(5, 4), forward=forward, most=1)


def test_a_bfloat16_model_with_fused_grouped_queries():
    class Block(ports.LlamaBlock):
        def __init__(self, config, rngs):
            super().__init__(config, rngs)
            del self.tell
            self.k, self.v = (nnx.Einsum("btd,dhk->bthk", (32, 2, 8), rngs=rngs) for _ in "kv")

        def tell(self, x):
            return self.k(x), self.v(x)

    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config = transformers.Phi3Config(**sizes, **heads, num_hidden_layers=2, pad_token_id=0)
    original, port = (
        transformers.Phi3ForCausalLM(config).eval(),
        ports.Llama(config, nnx.Rngs(0), Block),
    )
    found = pytorch.find_rules(copy.deepcopy(original).bfloat16(), port, TOKENS)
    model = pytorch.to_flax(original.state_dict(), port, rules=found)
    np.testing.assert_allclose(
        model(TOKENS), original(torch.tensor(TOKENS)).logits.detach(), atol=1e-5
    )
    model.tower.base = 3
    assert pytorch.compare(original, model, TOKENS).first == "model.layers.0.self_attn"


def test_small_trained_scales_do_not_blind_the_search():
    original = faults.SMALL["Llama"]()
    for layer in original.model.layers:
        nn.init.normal_(layer.input_layernorm.weight, std=0.003)
    check(original, abstract(ports.Llama, original.config), TOKENS)
