"""google/ddpm-cifar10-32 in NNX: draws samples, fine-tunes with an average, exports for diffusers.

Usage: python examples/ddpm_cifar10.py [FOLDER]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image

import jax_ema
from jax_ema import pytorch

REPO, FILE = "google/ddpm-cifar10-32", "diffusion_pytorch_model.safetensors"
WIDTHS = (128, 256, 256, 256)
SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype("f4")
# The published file has diffusers' older names for attention. The newer ones need no rules.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def norm(width: int, rngs: nnx.Rngs) -> nnx.GroupNorm:
    return nnx.GroupNorm(width, 32, epsilon=1e-6, rngs=rngs)


class Residual(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.conv1 = norm(inputs, rngs), nnx.Conv(inputs, width, (3, 3), rngs=rngs)
        self.time_emb_proj = nnx.Linear(512, width, rngs=rngs)
        self.norm2, self.conv2 = norm(width, rngs), nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.conv_shortcut = nnx.Conv(inputs, width, (1, 1), rngs=rngs) if inputs != width else None

    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        h = self.conv1(nnx.silu(self.norm1(x))) + self.time_emb_proj(nnx.silu(time))[:, None, None]
        skip = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return skip + self.conv2(nnx.silu(self.norm2(h)))


class Attention(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.group_norm = norm(width, rngs)
        self.to_q, self.to_k, self.to_v = (nnx.Linear(width, width, rngs=rngs) for _ in range(3))
        self.to_out = nnx.Sequential(nnx.Linear(width, width, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.group_norm(x).reshape(len(x), -1, 1, x.shape[-1])
        h = jax.nn.dot_product_attention(self.to_q(h), self.to_k(h), self.to_v(h))
        return x + self.to_out(h).reshape(x.shape)


class Resample(nnx.Module):
    def __init__(self, width: int, down: bool, rngs: nnx.Rngs) -> None:
        self.down, self.conv = down, nnx.Conv(width, width, (3, 3), 2 if down else 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x if self.down else x.repeat(2, axis=1).repeat(2, axis=2))


class Level(nnx.Module):
    def __init__(
        self, inputs: list[int], width: int, attentions: int, then: str | None, rngs: nnx.Rngs
    ) -> None:
        self.resnets = nnx.List(Residual(size, width, rngs) for size in inputs)
        self.attentions = nnx.List(Attention(width, rngs) for _ in range(attentions))
        self.downsamplers = nnx.List([Resample(width, True, rngs)] if then == "down" else [])
        self.upsamplers = nnx.List([Resample(width, False, rngs)] if then == "up" else [])

    def layer(self, index: int, x: jax.Array, time: jax.Array) -> jax.Array:
        x = self.resnets[index](x, time)
        return self.attentions[index](x) if index < len(self.attentions) else x


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv_in = nnx.Conv(3, 128, (3, 3), rngs=rngs)
        self.time_embedding = nnx.Dict(
            linear_1=nnx.Linear(128, 512, rngs=rngs), linear_2=nnx.Linear(512, 512, rngs=rngs)
        )
        self.down_blocks, self.up_blocks, skips = nnx.List(), nnx.List(), [128]
        for depth, width in enumerate(WIDTHS):
            then = "down" if depth < 3 else None
            self.down_blocks.append(Level([skips[-1], width], width, 2 * (depth == 1), then, rngs))
            skips += [width] * (3 if then else 2)
        self.mid_block, below = Level([256, 256], 256, 1, None, rngs), 256
        for depth, width in reversed(list(enumerate(WIDTHS))):
            inputs = [size + skips.pop() for size in (below, width, width)]
            self.up_blocks.append(
                Level(inputs, width, 3 * (depth == 1), "up" if depth else None, rngs)
            )
            below = width
        self.conv_norm_out, self.conv_out = norm(128, rngs), nnx.Conv(128, 3, (3, 3), rngs=rngs)

    def __call__(self, x: jax.Array, steps: jax.Array) -> jax.Array:
        angles = steps[:, None] * 10_000.0 ** -(np.arange(64) / 63)
        time = self.time_embedding["linear_1"](jnp.hstack([jnp.sin(angles), jnp.cos(angles)]))
        time = self.time_embedding["linear_2"](nnx.silu(time))
        skips = [x := self.conv_in(x)]
        for level in self.down_blocks:
            for index in range(2):
                skips.append(x := level.layer(index, x, time))
            for shrink in level.downsamplers:
                skips.append(x := shrink(x))
        for index in range(2):
            x = self.mid_block.layer(index, x, time)
        for level in self.up_blocks:
            for index in range(3):
                x = level.layer(index, jnp.concatenate([x, skips.pop()], axis=-1), time)
            for grow in level.upsamplers:
                x = grow(x)
        return self.conv_out(nnx.silu(self.conv_norm_out(x)))


def load() -> UNet:
    weights = pytorch.read(hf_hub_download(REPO, FILE)).weights()
    rules = [pytorch.rename(old, new) for old, new in OLD_NAMES.items()]
    return pytorch.to_flax(weights, nnx.eval_shape(lambda: UNet(nnx.Rngs(0))), rules=rules)


def sample(model: UNet, count: int, steps: int) -> jax.Array:
    """Deterministic DDIM. Returns images in [-1, 1]."""
    predict = nnx.jit(UNet.__call__)
    x = jax.random.normal(jax.random.key(0), (count, 32, 32, 3))
    times = (np.linspace(0.9, 0, steps) ** 2 * 1000).astype(int)
    for time, after in zip(times, [*SIGNAL[times[1:]], 1], strict=True):
        noise = predict(model, x, jnp.full(count, time))
        image = (x - (1 - SIGNAL[time]) ** 0.5 * noise) / SIGNAL[time] ** 0.5
        x = after**0.5 * image + (1 - after) ** 0.5 * noise
    return jnp.clip(x, -1, 1)


@nnx.jit
def fine_tune(model: UNet, optimizer: nnx.Optimizer, images: jax.Array) -> jax.Array:
    rngs = nnx.Rngs(jax.random.key(optimizer.step[...]))
    steps, noise = rngs.randint((len(images),), 0, 1000), rngs.normal(images.shape)
    signal = jnp.asarray(SIGNAL)[steps, None, None, None]
    noisy = signal**0.5 * images + (1 - signal) ** 0.5 * noise
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(noisy, steps) - noise) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def main(folder: Path, side: int = 4, sampling_steps: int = 25, training_steps: int = 4) -> UNet:
    model = load()
    images = sample(model, side**2, sampling_steps)
    grid = (
        np.asarray(images).reshape(side, side, 32, 32, 3).swapaxes(1, 2).reshape(side * 32, -1, 3)
    )
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(((grid + 1) * 127.5).round().astype("u1")).save(folder / "samples.png")

    tx = optax.chain(optax.adam(1e-5), jax_ema.ema(jax_ema.presets.diffusers()))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for step in range(training_steps):  # The samples, in grey, stand in for your data.
        grey = images[:4].mean(axis=-1, keepdims=True).repeat(3, axis=-1)
        print(f"step {step}: loss {fine_tune(model, optimizer, grey):.4f}")

    averaged = jax_ema.ema_model(optimizer, model)
    weights, base = pytorch.from_flax(averaged), f"hf://{REPO}"
    pytorch.write(folder / "unet", ema=weights, layout="pretrained", base=base, overwrite=True)
    print(f"Wrote {folder}/samples.png, and {folder}/unet for UNet2DModel.from_pretrained")
    return averaged


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "outputs/ddpm"))
