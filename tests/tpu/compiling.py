"""Compiles training steps with the real TPU compiler. Nothing runs, so no TPU is needed."""

import os

# Without these, libtpu asks the cloud's metadata server for a TPU.
os.environ |= {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies

DEVICES = topologies.get_topology_desc("v5e:2x2", "tpu").devices
BLOCK = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024), (3072,), (1024,), (1024,)]
MODELS = {
    # 566M parameters, near the size that the H200 ran.
    "140 leaves": {
        f"{i:02}_{j}": tuple(3 * n // 2 for n in s) for i in range(20) for j, s in enumerate(BLOCK)
    },
    "252M": {f"{i:02}_{j}": s for i in range(20) for j, s in enumerate(BLOCK)},
    "14 leaves": {f"{i}_{j}": tuple(4 * n for n in s) for i in "ab" for j, s in enumerate(BLOCK)},
    "stacked": {"embed": (50_304, 1024), **{str(j): (12, *s) for j, s in enumerate(BLOCK)}},
    "odd": {
        "embed": (50_257, 768),
        "head": (768, 50_257),
        "conv": (3, 3, 600, 600),
        "torch": (1024, 1024, 3, 3),
        "flat": (2**23,),
    },
    "80 leaves": {
        f"{i:02}_{j}": s for i in range(40) for j, s in enumerate([(1024, 1024), (1024,)])
    },
}


def place(shape, axis):
    """`axis` is None for one device, or else the axis to shard over four."""
    if axis is None:
        return jax.sharding.make_single_device_sharding(DEVICES[0])
    spec = [None] * len(shape)
    if shape:
        spec[min(axis, len(shape) - 1)] = "x"
    return jax.NamedSharding(jax.sharding.Mesh(np.array(DEVICES), ("x",)), jax.P(*spec))


def loss(params, x):
    for i in range(40):
        x = jnp.tanh(x @ params[f"{i:02}_0"] + params[f"{i:02}_1"])
    return jnp.mean(x**2)


def compile_step(link, model, axis=None, batch=None, donate=(0, 1), on_host=True):
    """The compiled step, and its temporary memory in models."""
    tx = optax.chain(optax.adamw(1e-3), link)

    def abstract(shape, dtype="f4"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=place(shape, axis))

    def abstract_state(path, leaf):
        name, found = jax.tree_util.keystr(path), abstract(leaf.shape, leaf.dtype)
        is_large = any(f".{field}[" in name for field in ("weight_ema", "residual"))
        if is_large and on_host and state[1].offload.dtype == np.uint8:
            return found.update(sharding=found.sharding.with_memory_kind("pinned_host"))
        return found

    def step(params, state, data):
        updates, state = tx.update(jax.grad(loss)(params, data) if batch else data, state, params)
        return optax.apply_updates(params, updates), state

    params = {name: abstract(shape) for name, shape in MODELS[model].items()}
    state = jax.eval_shape(tx.init, params)
    inputs = params, jax.tree.map_with_path(abstract_state, state)
    data = abstract((batch, 1024)) if batch else params
    compiled = jax.jit(step, donate_argnums=donate).lower(*inputs, data).compile()
    size = sum(4 * leaf.size for leaf in params.values()) / (1 if axis is None else 4)
    return compiled, compiled.memory_analysis().temp_size_in_bytes / size


def compile_replicated_step(link, kind):
    """A step with replicated weights and a batch split over four, and its abstract arguments."""
    mesh = jax.sharding.Mesh(np.array(DEVICES), ("data",), (getattr(jax.sharding.AxisType, kind),))
    tx = optax.chain(optax.adamw(1e-3), link)

    def abstract(shape, *spec):
        return jax.ShapeDtypeStruct(shape, "f4", sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = {name: abstract(shape) for name, shape in MODELS["80 leaves"].items()}
    # Zeros that owe nothing to an argument have no sharding of their own.
    everywhere = jax.tree.map(
        lambda x: abstract(x.shape).update(dtype=x.dtype), jax.eval_shape(tx.init, params)
    )
    placed = jax.jit(link.init, keep_unused=True).lower(params).compile().output_shardings
    state = everywhere[0], jax.tree.map(lambda x, s: x.update(sharding=s), everywhere[1], placed)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, state, abstract((1024, 1024), "data")
    )
    return lowered.compile(), (params, state)
