"""Whisper, Llama and a ResNet in ordinary NNX, each with names and structure of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def repeat(make: Any, depth: int, rngs: nnx.Rngs) -> Any:
    return nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs(), depth))


def scan(blocks: Any, x: jax.Array, *rest: Any) -> jax.Array:
    step = nnx.remat(lambda x, block: block(x, *rest))
    return nnx.scan(step, out_axes=nnx.Carry)(x, blocks)


def norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)


class WhisperBlock(nnx.Module):
    def __init__(self, width: int, heads: int, listens: bool, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(norm(width, rngs) for _ in range(2 + listens))
        self.own = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        if listens:
            self.cross = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.up, self.down = (
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array, heard: jax.Array | None = None) -> jax.Array:
        x += self.own(
            self.norms[0](x), mask=None if heard is None else nnx.make_causal_mask(x[..., 0])
        )
        if heard is not None:
            x += self.cross(self.norms[1](x), heard)
        return x + self.down(nnx.gelu(self.up(self.norms[-1](x)), approximate=False))


class Whisper(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, heads = config.d_model, config.encoder_attention_heads
        self.stem = nnx.Conv(config.num_mel_bins, width, 3, padding=1, rngs=rngs)
        self.shrink = nnx.Conv(width, width, 3, 2, padding=1, rngs=rngs)
        self.times = nnx.Param(jnp.zeros((config.max_source_positions, width)))
        self.ear = repeat(
            lambda r: WhisperBlock(width, heads, False, r), config.encoder_layers, rngs
        )
        self.words = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.places = nnx.Embed(config.max_target_positions, width, rngs=rngs)
        self.voice = repeat(
            lambda r: WhisperBlock(width, heads, True, r), config.decoder_layers, rngs
        )
        self.after_ear, self.after_voice = norm(width, rngs), norm(width, rngs)

    def __call__(self, sound: jax.Array, mask: None, tokens: jax.Array) -> jax.Array:
        x = nnx.gelu(self.stem(sound.swapaxes(1, 2)), approximate=False)
        x = nnx.gelu(self.shrink(x), approximate=False) + self.times[...]
        heard = self.after_ear(scan(self.ear, x))
        x = self.words(tokens) + self.places(jnp.arange(tokens.shape[1]))
        return self.words.attend(self.after_voice(scan(self.voice, x, heard)))


class LlamaBlock(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, size, inner = config.hidden_size, config.head_dim, config.intermediate_size
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        self.pre, self.mid = (
            nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs) for _ in "ab"
        )
        self.ask = nnx.Einsum("btd,hdk->bthk", (heads, width, size), rngs=rngs)
        self.tell = nnx.Einsum("btd,shdk->sbthk", (2, groups, width, size), rngs=rngs)
        self.merge = nnx.Einsum("bthk,hkd->btd", (heads, size, width), rngs=rngs)
        self.wide, self.valve = (nnx.Linear(width, inner, use_bias=False, rngs=rngs) for _ in "ab")
        self.back = nnx.Linear(inner, width, use_bias=False, rngs=rngs)
        self.base = config.rope_parameters["rope_theta"]

    def rotate(self, x: jax.Array) -> jax.Array:
        half = x.shape[-1] // 2
        angles = np.arange(x.shape[1])[:, None, None] * self.base ** -(np.arange(half) / half)
        (a, b), cos, sin = jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.pre(x)
        (k, v), q = self.tell(h), self.ask(h)
        x += self.merge(
            jax.nn.dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        )
        h = self.mid(x)
        return x + self.back(self.wide(h) * nnx.silu(self.valve(h)))


class Llama(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, block: Any = LlamaBlock) -> None:
        self.table = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.tower = repeat(lambda rngs: block(config, rngs), config.num_hidden_layers, rngs)
        self.top = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.table.attend(self.top(scan(self.tower, self.table(tokens))))


class Filter(nnx.Module):
    def __init__(self, inputs: int, width: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, width, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        stride = 1 + (inputs != width)
        self.a, self.b = Filter(inputs, width, 3, stride, rngs), Filter(width, width, 3, 1, rngs)
        self.skip = Filter(inputs, width, 1, 2, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu((x if self.skip is None else self.skip(x)) + self.b(nnx.relu(self.a(x))))


class ResNet(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.stem, self.body, inputs = (
            Filter(3, config.embedding_size, 7, 2, rngs),
            nnx.List(),
            config.embedding_size,
        )
        for width, depth in zip(config.hidden_sizes, config.depths, strict=True):
            self.body.append(
                nnx.Sequential(
                    *(Residual(width if n else inputs, width, rngs) for n in range(depth))
                )
            )
            inputs = width
        self.drop = nnx.Dropout(0.2, deterministic=True, rngs=rngs)
        self.head = nnx.Linear(inputs, config.num_labels, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(images.transpose(0, 2, 3, 1)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage in self.body:
            x = stage(x)
        return self.head(self.drop(x.mean((1, 2))))
