"""A small transformer that predicts the next byte of Python's own reference manual."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

WIDTH, LENGTH, SYMBOLS = 32, 32, 128
_TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), "u1")
_WINDOWS = _TEXT[: len(_TEXT) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
HELD_OUT, TRAINING = _WINDOWS[::10], np.delete(_WINDOWS, slice(None, None, 10), axis=0)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp(x)


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.symbols = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.net = nnx.Sequential(
            Block(rngs),
            Block(rngs),
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, SYMBOLS, rngs=rngs),
        )

    def __call__(self, text: jax.Array) -> jax.Array:
        return self.net(self.symbols(text) + self.positions(jnp.arange(LENGTH)))


def batch(seed: jax.Array, windows: np.ndarray = TRAINING) -> jax.Array:
    return jax.random.choice(jax.random.key(seed), windows, (16,))


def loss(model: Transformer, windows: jax.Array) -> jax.Array:
    text = windows.astype(int)
    return optax.softmax_cross_entropy_with_integer_labels(model(text[:, :-1]), text[:, 1:]).mean()


@nnx.jit
def held_out_loss(model: Transformer) -> jax.Array:
    return loss(model, jnp.asarray(HELD_OUT))
