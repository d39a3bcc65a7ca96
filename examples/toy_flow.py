"""A small flow-matching model of points on a spiral, which several examples train."""

import jax
import jax.numpy as jnp
from flax import nnx

Batch = tuple[jax.Array, jax.Array, jax.Array]


class Flow(nnx.Module):
    """Predicts the velocity that carries noise at time 0 to data at time 1."""

    def __init__(self, rngs: nnx.Rngs, width: int = 96) -> None:
        self.net = nnx.Sequential(
            nnx.Linear(3, width, rngs=rngs),
            nnx.silu,
            nnx.Linear(width, width, rngs=rngs),
            nnx.silu,
            nnx.Linear(width, width, rngs=rngs),
            nnx.silu,
            nnx.Linear(width, 2, rngs=rngs),
        )

    def __call__(self, x: jax.Array, t: jax.Array) -> jax.Array:
        return self.net(jnp.concatenate([x, 4 * t - 2], axis=-1))


def batch(seed: int | jax.Array, size: int = 64) -> Batch:
    """Points on their way, their times and their true velocities."""
    rngs = nnx.Rngs(jax.random.key(seed))
    angle, t = 9 * rngs.uniform((size, 1)) ** 0.5, rngs.uniform((size, 1))
    data = angle / 3 * jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=-1)
    noise = rngs.normal((size, 2))
    return noise + t * (data - noise), t, data - noise


def loss(model: Flow, points: Batch) -> jax.Array:
    x, t, velocity = points
    return jnp.mean((model(x, t) - velocity) ** 2)


@nnx.jit
def held_out_loss(model: Flow) -> jax.Array:
    return loss(model, batch(2**30, 32_768))


@nnx.jit(static_argnames="steps")
def train(model: Flow, optimizer: nnx.Optimizer, steps: int) -> None:
    """Each batch follows from the step number, so a resumed run sees the same data."""

    def step(_: int, run: tuple[Flow, nnx.Optimizer]) -> tuple[Flow, nnx.Optimizer]:
        model, optimizer = run
        optimizer.update(model, nnx.grad(loss)(model, batch(optimizer.step[...])))
        return run

    nnx.fori_loop(0, steps, step, (model, optimizer))
