"""microsoft/resnet-50 in Linen, with its batch statistics.

Usage: python examples/resnet50.py [IMAGE]
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from jax_ema import pytorch

REPO = "microsoft/resnet-50"


class ConvNorm(nn.Module):
    width: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape, padding = (self.size, self.size), self.size // 2
        x = nn.Conv(self.width, shape, self.stride, padding, use_bias=False, name="convolution")(x)
        return nn.BatchNorm(use_running_average=True, name="normalization")(x)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = nn.relu(ConvNorm(self.width // 4, name="layer_0")(x))
        h = nn.relu(ConvNorm(self.width // 4, 3, self.stride, name="layer_1")(h))
        h = ConvNorm(self.width, name="layer_2")(h)
        if x.shape != h.shape:
            x = ConvNorm(self.width, 1, self.stride, name="shortcut")(x)
        return nn.relu(x + h)


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(ConvNorm(64, 7, 2, name="stem")(x)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, depth in enumerate((3, 4, 6, 3)):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                x = Bottleneck(256 << stage, stride, name=f"stage{stage}_block{index}")(x)
        return nn.Dense(1000, name="head")(x.mean(axis=(1, 2)))


BLANK = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
RULES = [
    *pytorch.linen_rules(ResNet50(), BLANK),
    pytorch.rename("resnet.embedder.embedder", "stem"),
    pytorch.rename("resnet.encoder.stages.{s}.layers.{b}", "stage{s}_block{b}"),
    pytorch.rename("classifier.1", "head"),
]


def load() -> Any:
    weights = pytorch.read(hf_hub_download(REPO, "model.safetensors")).weights()
    like = jax.eval_shape(ResNet50().init, jax.random.key(0), BLANK)
    return pytorch.to_flax(weights, like, rules=RULES)


def main(path: str | None = None) -> None:
    board = Image.fromarray((np.indices((224, 224)) // 28).sum(axis=0) % 2 == 0)
    picture = ImageOps.fit((Image.open(path) if path else board).convert("RGB"), (224, 224))
    x = (np.asarray(picture) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    shares = jax.nn.softmax(jax.jit(ResNet50().apply)(load(), x[None]))[0]
    labels = json.loads(Path(hf_hub_download(REPO, "config.json")).read_bytes())["id2label"]
    for index in np.argsort(-shares)[:3]:
        print(f"{shares[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
