"""A Linen run with sharded bfloat16 weights. The float32 average is sharded as they are.

Usage: JAX_NUM_CPU_DEVICES=8 python examples/sharded_linen.py
"""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import jax_ema

mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
width = 16 * jax.device_count()
model = nn.Sequential(
    [nn.Dense(width, param_dtype=jnp.bfloat16), nn.gelu, nn.Dense(width, param_dtype=jnp.bfloat16)]
)


def loss(params: optax.Params, seed: int | jax.Array) -> jax.Array:
    x = jax.random.normal(jax.random.key(seed), (32, width))
    return jnp.mean((model.apply({"params": params}, x) - jnp.sin(x)) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def step(state: TrainState) -> TrainState:
    return state.apply_gradients(grads=jax.grad(loss)(state.params, state.step))


params = model.init(jax.random.key(0), jnp.ones((1, width)))["params"]
params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("devices")))
tx = optax.chain(optax.adam(1e-2), jax_ema.ema(jax_ema.schedules.warmup(0.99)))
state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
for _ in range(200):
    state = jax.block_until_ready(step(state))

stored = jax_ema.ema_params(state)["layers_0"]["kernel"]
print(f"The average is {stored.dtype}, in {len(stored.addressable_shards)} shards")
print(f"Held-out loss, trained weights:  {loss(state.params, 10**6):.4f}")
print(
    f"Held-out loss, averaged weights: {loss(jax_ema.ema_params(state, state.params), 10**6):.4f}"
)
