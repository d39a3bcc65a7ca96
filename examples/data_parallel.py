"""A data-parallel NNX run. Every device has all the weights, and only its share of the average.

Usage: JAX_NUM_CPU_DEVICES=8 python examples/data_parallel.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_ema

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
width = 16 * jax.device_count()


def make_batch(seed: int) -> jax.Array:
    x = jax.random.normal(jax.random.key(seed), (4 * jax.device_count(), width))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))


def loss(model: nnx.Sequential, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x) - jnp.sin(x)) ** 2)


@nnx.jit
def step(model: nnx.Sequential, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss)(model, x))


with jax.set_mesh(mesh):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(width, width, rngs=rngs), nnx.gelu, nnx.Linear(width, width, rngs=rngs)
    )
    link = jax_ema.ema(jax_ema.schedules.warmup(0.99), shard_over="data")
    optimizer = nnx.Optimizer(model, optax.chain(optax.adam(1e-2), link), wrt=nnx.Param)
    for seed in range(200):
        step(model, optimizer, make_batch(seed))
        jax.block_until_ready(nnx.state(model))

    stored = jax.tree.leaves(optimizer.opt_state[1].weight_ema)
    share = sum(x.addressable_shards[0].data.size for x in stored) / sum(x.size for x in stored)
    averaged = jax_ema.ema_model(optimizer, model)
    print(f"Each device keeps {share:.1%} of the average")
    print(f"Held-out loss, trained weights:  {loss(model, make_batch(10**6)):.4f}")
    print(f"Held-out loss, averaged weights: {loss(averaged, make_batch(10**6)):.4f}")
