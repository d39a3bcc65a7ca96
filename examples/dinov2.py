"""facebook/dinov2-small in NNX, with its own names and scanned blocks. Its rules are found.

Usage: python examples/dinov2.py (it needs torch and transformers)
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ema import pytorch

REPO = "facebook/dinov2-small"


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.before_mix, self.before_feed = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.mix = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.widen = nnx.Linear(width, 4 * width, rngs=rngs)
        self.narrow = nnx.Linear(4 * width, width, rngs=rngs)
        self.mix_gain, self.feed_gain = (nnx.Param(jnp.ones(width)) for _ in range(2))

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.mix_gain[...] * self.mix(self.before_mix(x))
        hidden = nnx.gelu(self.widen(self.before_feed(x)), approximate=False)
        return x + self.feed_gain[...] * self.narrow(hidden)


class Dino(nnx.Module):
    def __init__(
        self, rngs: nnx.Rngs, width: int = 384, heads: int = 6, depth: int = 12, side: int = 37
    ) -> None:
        self.patches = nnx.Conv(3, width, (14, 14), 14, padding="VALID", rngs=rngs)
        self.summary = nnx.Param(jnp.zeros(width))
        self.places = nnx.Param(jnp.zeros((1 + side**2, width)))
        keys = jax.random.split(rngs(), depth)
        self.blocks = nnx.vmap(lambda key: Block(width, heads, nnx.Rngs(key)))(keys)
        self.finish = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jax.lax.collapse(self.patches(images), 1, 3)
        summary = jnp.broadcast_to(self.summary[...], x[:, :1].shape)
        x = jnp.concatenate([summary, x], axis=1) + self.places[...]
        return self.finish(nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks))


def main() -> None:
    from transformers import Dinov2Model

    original, like = Dinov2Model.from_pretrained(REPO), nnx.eval_shape(lambda: Dino(nnx.Rngs(0)))
    images = np.random.default_rng(0).normal(size=(1, 3, 518, 518)).astype("f4")
    last = (images.transpose(0, 2, 3, 1),)
    rules = pytorch.find_rules(original, like, images, flax_inputs=last)
    print(rules)
    model = pytorch.to_flax(original.state_dict(), like, rules=rules)
    print(pytorch.compare(original, model, images, flax_inputs=last))


if __name__ == "__main__":
    main()
