"""distilbert/distilgpt2 in NNX: Conv1D layers, a fused qkv, tied weights and scanned blocks.

Usage: python examples/distilgpt2.py
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download

from jax_ema import pytorch

REPO = "distilbert/distilgpt2"
RULES = [
    pytorch.rename("transformer", ""),
    pytorch.stack("h.{i}", "blocks"),
    pytorch.kind("attn", "gpt2_attention"),
    pytorch.kind("mlp.*", "gpt2_conv1d"),
    pytorch.tie("transformer.wte", "lm_head"),
    pytorch.ignore("transformer.h.{i}.attn.bias"),  # The causal mask, which old files store.
]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(768, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(768, 3072, rngs=rngs), c_proj=nnx.Linear(3072, 768, rngs=rngs)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte, self.wpe = nnx.Embed(50257, 768, rngs=rngs), nnx.Embed(1024, 768, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 6))
        self.ln_f = nnx.LayerNorm(768, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[-1]))
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.wte.attend(self.ln_f(x))


def load() -> GPT2:
    weights = pytorch.read(hf_hub_download(REPO, "model.safetensors")).weights()
    return pytorch.to_flax(weights, nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))), rules=RULES)


def main() -> None:
    ids = json.loads(Path(hf_hub_download(REPO, "vocab.json")).read_bytes())
    words = {index: word for word, index in ids.items()}
    tokens = [ids[word] for word in ("One", ",", "Ġtwo", ",", "Ġthree", ",")]  # Ġ is a space.
    model, predict = load(), nnx.jit(GPT2.__call__)
    while len(tokens) < 16:
        padded = jnp.array([tokens + [0] * (16 - len(tokens))])
        tokens.append(int(predict(model, padded)[0, len(tokens) - 1].argmax()))
    print("".join(words[token] for token in tokens).replace("Ġ", " "))


if __name__ == "__main__":
    main()
