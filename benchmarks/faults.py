"""Ports four models with `find_rules`, plants faults, and shows where `compare` puts each.

Usage: python benchmarks/faults.py [published]

The models are small and new, or with `published` those on the Hugging Face Hub.
"""

import copy
import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import dinov2
import jax
import jax.numpy as jnp
import ports
import torch
import transformers
from flax import nnx

from jax_ema import pytorch

SMALL = {
    "DINOv2": lambda: transformers.Dinov2Model(
        transformers.Dinov2Config(
            hidden_size=32, num_hidden_layers=3, num_attention_heads=4, image_size=42
        )
    ),
    "Whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            **{"vocab_size": 60, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 12},
            **{f"{side}coder_layers": 3 for side in ("en", "de")},
            **{f"{side}coder_attention_heads": 4 for side in ("en", "de")},
            **{f"{side}coder_ffn_dim": 128 for side in ("en", "de")},
            **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        )
    ),
    "Llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=60,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
    ),
    "ResNet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic", num_labels=16
        )
    ),
}
PUBLISHED = {
    "DINOv2": lambda: transformers.Dinov2Model.from_pretrained(dinov2.REPO),
    "Whisper": lambda: transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny"
    ),
    "Llama": lambda: transformers.LlamaForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    ),
    "ResNet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(
            hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=512
        )
    ),
}


class DinoOnChannelsFirst(dinov2.Dino):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        sizes = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
        super().__init__(rngs, *sizes, config.image_size // 14)

    def __call__(self, images: jax.Array) -> jax.Array:
        return super().__call__(images.transpose(0, 2, 3, 1))


PORTS = {
    "DINOv2": (DinoOnChannelsFirst, lambda c: [torch.randn(1, 3, c.image_size, c.image_size)]),
    "Whisper": (
        ports.Whisper,
        lambda c: [
            torch.randn(1, c.num_mel_bins, 2 * c.max_source_positions),
            None,
            torch.randint(50, (1, 7)),
        ],
    ),
    "Llama": (ports.Llama, lambda c: [torch.randint(c.vocab_size, (2, 16))]),
    "ResNet": (ports.ResNet, lambda c: [torch.randn(2, 3, 32, 32)]),
}


@dataclasses.dataclass
class Pair:
    original: Any
    like: Any
    inputs: list[Any]
    rules: list[Any]

    def load(self) -> Any:
        return pytorch.to_flax(self.original.state_dict(), self.like, rules=self.rules)


def port(name: str, originals: dict[str, Any] = SMALL) -> Pair:
    torch.manual_seed(0)
    original, (make, draw) = originals[name]().eval(), PORTS[name]
    like, inputs = nnx.eval_shape(lambda: make(original.config, nnx.Rngs(0))), draw(original.config)
    return Pair(original, like, inputs, pytorch.find_rules(original, like, *inputs))


def change(variable: Any, function: Callable[[Any], Any], block: int = 1) -> None:
    variable[...] = variable[...].at[block].set(function(variable[...][block]))


def swap(a: Any, b: Any) -> None:
    for x, y in ((a.kernel, b.kernel), (a.bias, b.bias)):
        if x is not None:
            first, second = x[...][1], y[...][1]
            change(x, lambda _, new=second: new), change(y, lambda _, new=first: new)


def interleave(mix: Any) -> None:
    """As if PyTorch's q, k and v took turns head by head."""
    layers = mix.query, mix.key, mix.value
    for variables in ([x.kernel for x in layers], [x.bias for x in layers]):
        rows = jnp.concatenate([variable[...][1] for variable in variables], -2)
        for part, variable in enumerate(variables):
            change(variable, lambda _, new=rows[..., part::3, :]: new)


def pair_neighbours(block: Any) -> None:
    def turn(w: jax.Array) -> jax.Array:
        return w.reshape(*w.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(w.shape)

    change(block.ask.kernel, turn), change(block.tell.kernel, lambda w: w.at[0].set(turn(w[0])))


def halve_heads(mix: Any) -> None:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        wide = (x.reshape(*x.shape[:2], x.shape[2] // 2, -1) for x in (q, k, v))
        return jax.nn.dot_product_attention(*wide).reshape(q.shape)

    mix.attention_fn = attend


class TanhBlock(dinov2.Block):
    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.mix_gain[...] * self.mix(self.before_mix(x))
        return x + self.feed_gain[...] * self.narrow(nnx.gelu(self.widen(self.before_feed(x))))


class UnmaskedBlock(ports.WhisperBlock):
    def __call__(self, x: jax.Array, heard: jax.Array | None = None) -> jax.Array:
        x += self.own(self.norms[0](x))
        x += self.cross(self.norms[1](x), heard)
        return x + self.down(nnx.gelu(self.up(self.norms[2](x)), approximate=False))


def become(module: Any, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


# The model, the fault, how to plant it in the port `m` or the original `t`, a pattern for the
# module where it belongs, and a word of its cause if it is a usual one.
FAULTS = [
    (
        "DINOv2",
        "Epsilon 1e-5 for 1e-6",
        lambda m, t: setattr(m.blocks.before_feed, "epsilon", 1e-5),
        r"layers?\.0\.norm2",
        "epsilon",
    ),
    (
        "DINOv2",
        "GELU's tanh form",
        lambda m, t: become(m.blocks, TanhBlock),
        r"layers?\.0\.mlp\.act",
        "GELU",
    ),
    (
        "DINOv2",
        "q and k swapped",
        lambda m, t: swap(m.blocks.mix.query, m.blocks.mix.key),
        r"layers?\.1\.attention",
        "swapped",
    ),
    (
        "DINOv2",
        "Head-interleaved qkv",
        lambda m, t: interleave(m.blocks.mix),
        r"layers?\.1\.attention",
        "interleaved",
    ),
    (
        "DINOv2",
        "Half the heads",
        lambda m, t: halve_heads(m.blocks.mix),
        r"layers?\.0\.attention",
        None,
    ),
    (
        "Whisper",
        "SAME at a stride",
        lambda m, t: setattr(m.shrink, "padding", "SAME"),
        r"encoder\.conv2",
        "SAME",
    ),
    (
        "Whisper",
        "Flax's default epsilon",
        lambda m, t: setattr(m.after_ear, "epsilon", 1e-6),
        r"encoder\.layer_norm",
        "epsilon",
    ),
    (
        "Whisper",
        "A transposed square kernel",
        lambda m, t: change(
            m.voice.cross.out.kernel, lambda w: w.reshape(w.shape[-1], -1).T.reshape(w.shape)
        ),
        r"decoder\.layers\.1\.encoder_attn\.out_proj",
        "transposed",
    ),
    (
        "Whisper",
        "No causal mask",
        lambda m, t: become(m.voice, UnmaskedBlock),
        r"decoder\.layers\.0\.self_attn",
        None,
    ),
    (
        "Llama",
        "Gate and up swapped",
        lambda m, t: swap(m.tower.wide, m.tower.valve),
        r"layers\.1\.mlp",
        "swapped",
    ),
    (
        "Llama",
        "k and v swapped",
        lambda m, t: change(m.tower.tell.kernel, lambda w: w[::-1]),
        r"layers\.1\.self_attn",
        "swapped",
    ),
    (
        "Llama",
        "The rotary base",
        lambda m, t: setattr(m.tower, "base", 5e5),
        r"layers\.0\.self_attn",
        "rotary base",
    ),
    (
        "Llama",
        "Rotary pairs",
        lambda m, t: pair_neighbours(m.tower),
        r"layers\.1\.self_attn",
        "rotary",
    ),
    (
        "Llama",
        "A norm's scale off by 1%",
        lambda m, t: change(m.tower.mid.scale, lambda w: w * 1.01, 2),
        r"layers\.2\.post_attention_layernorm",
        None,
    ),
    (
        "ResNet",
        "SAME at a stride",
        lambda m, t: setattr(m.body[1].layers[0].a.conv, "padding", "SAME"),
        r"stages\.1\.layers\.0\.layer\.0\.convolution",
        "SAME",
    ),
    (
        "ResNet",
        "The port's batch norm training",
        lambda m, t: m.body[0].layers[1].b.train(),
        r"stages\.0\.layers\.1\.layer\.1\.normalization",
        "training mode",
    ),
    (
        "ResNet",
        "PyTorch's batch norm training",
        lambda m, t: t.train(),
        r"embedder\.normalization",
        "training mode",
    ),
    (
        "ResNet",
        "The port's dropout training",
        lambda m, t: m.drop.train(),
        r"classifier",
        "training mode",
    ),
    (
        "ResNet",
        "A flipped kernel",
        lambda m, t: m.stem.conv.kernel.set_value(m.stem.conv.kernel[...][::-1]),
        r"embedder\.convolution",
        None,
    ),
]


def compare_with_fault(pair: Pair, plant: Callable[[Any, Any], object]) -> Any:
    model, original = pair.load(), copy.deepcopy(pair.original)
    plant(model, original)
    return pytorch.compare(original, model, *pair.inputs)


def main(originals: dict[str, Any]) -> None:
    for name in originals:
        start = time.perf_counter()
        pair = port(name, originals)
        print(
            f"{name}: {len(pair.rules)} rules in {time.perf_counter() - start:.0f} s\n{pair.rules}"
        )
        print(pytorch.compare(pair.original, pair.load(), *pair.inputs))
        for _, fault, plant, _, _ in (entry for entry in FAULTS if entry[0] == name):
            result = compare_with_fault(pair, plant)
            print(f"| {name} | {fault} | `{result.first}` | {result.cause or ''} |", flush=True)


if __name__ == "__main__":
    main(PUBLISHED if "published" in sys.argv else SMALL)
