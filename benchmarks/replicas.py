"""An average split over data-parallel replicas, beside the one that each replica keeps whole.

Usage: python benchmarks/replicas.py

It makes four virtual CPU devices. They share the cores, so the time is the sum of their work.
"""

import os

os.environ |= {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}

import jax
from measure import interleaved, machine, table
from step import CALLS, looped, size, weights

import jax_ema

if __name__ == "__main__":
    machine()
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    params = jax.device_put(weights(), jax.NamedSharding(mesh, jax.P()))
    cases, models = {}, {}
    for name, axis in {"Replicated": None, 'shard_over="data"': "data"}.items():
        average = jax_ema.averager(shard_over=axis)
        state = average.init(params)
        on_one = jax.tree.map(lambda leaf: leaf.addressable_shards[0].data, state)
        models[name] = size(on_one) / size(params)
        update = jax.jit(lambda s, p, average=average: average.update(p, s), donate_argnums=0)
        cases[name] = looped(update, state, params)
    seconds = interleaved(cases, 11)
    table(
        ["The update on four devices", "ms", "Against the first", "Models on each device"],
        [(n, s * 1000 / CALLS, s / seconds["Replicated"], models[n]) for n, s in seconds.items()],
    )
