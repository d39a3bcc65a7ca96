"""A BYOL-style teacher: `averager` keeps a slow copy of the student, inside the jitted step.

Usage: python examples/teacher.py
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import jax_ema

STEPS = 500
encoder = nn.Sequential([nn.Dense(64), nn.LayerNorm(), nn.relu, nn.Dense(16)])
predictor = nn.Dense(16)
tx = optax.adam(1e-3)
teacher = jax_ema.averager(jax_ema.schedules.cosine(0.99, 1.0, STEPS))


def two_views(seed: int) -> jax.Array:
    """The same 8 features in both views, beside 8 of noise that differ."""
    signal, noise = jax.random.split(jax.random.key(seed))
    shared = jnp.broadcast_to(jax.random.normal(signal, (128, 8)), (2, 128, 8))
    return jnp.concatenate([shared, jax.random.normal(noise, (2, 128, 8))], axis=-1)


def loss(student: Any, target: Any, views: jax.Array) -> jax.Array:
    guess = predictor.apply(student["predictor"], encoder.apply(student["encoder"], views))
    return optax.cosine_distance(guess, encoder.apply(target, views[::-1])).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
def step(student: Any, opt_state: Any, average: Any, seed: int) -> tuple[Any, ...]:
    target = jax_ema.ema_params(average, student["encoder"])
    value, grads = jax.value_and_grad(loss)(student, target, two_views(seed))
    updates, opt_state = tx.update(grads, opt_state)
    student = optax.apply_updates(student, updates)
    return student, opt_state, teacher.update(student["encoder"], average), value


student = {
    "encoder": encoder.init(jax.random.key(0), jnp.ones(16)),
    "predictor": predictor.init(jax.random.key(1), jnp.ones(16)),
}
opt_state, average = tx.init(student), teacher.init(student["encoder"])
for seed in range(STEPS):
    student, opt_state, average, value = step(student, opt_state, average, seed)
    if seed % 100 == 0 or seed == STEPS - 1:
        print(f"step {average.count:3}  decay {average.last_decay['ema']:.4f}  loss {value:.4f}")
