"""Small runs and exact comparisons that several test files use."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


def bits(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    return array.dtype, array.shape, array.tobytes()


def assert_same(left, right):
    """The same structure, dtypes and bits."""
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for (path, a), b in zip(jax.tree.leaves_with_path(left), jax.tree.leaves(right), strict=True):
        assert bits(a) == bits(b), f"{jax.tree_util.keystr(path)}: {a} != {b}"


def assert_close(left, right, tolerance=1e-5):
    def check(a, b):
        np.testing.assert_allclose(np.asarray(a, "f8"), np.asarray(b, "f8"), tolerance, tolerance)

    jax.tree.map(check, left, right)


def weights(dtype=jnp.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"dense": {"kernel": (8, 16), "bias": (16,)}, "scale": (8,)}
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.normal(size=shape), dtype),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def gradients(params):
    return jax.tree.map(lambda p: p * 0.5 + 0.25, params)


def stepper(tx):
    """A jitted, donating step on (params, opt_state)."""

    def step(carry):
        params, state = carry
        updates, state = tx.update(gradients(params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=0)


def repeat(step, carry, times):
    for _ in range(times):
        carry = step(carry)
    return carry


def train(tx, params, steps):
    return repeat(stepper(tx), (params, tx.init(params)), steps)


def reference(history, decay, every=1, start=0, debias=False):
    """The average of history[0] (the initial weights) and its successors, in float64."""
    history = np.asarray(history, np.float64)
    decay = decay if callable(decay) else lambda t, d=decay: d
    base, total, share, pending = history[0], 0.0, 1.0, 1.0
    for n, weight in enumerate(history[1:], 1):
        if n <= start:
            base = weight
            continue
        pending *= decay(n - start - 1)
        if (n - start) % every == 0:
            total, share, pending = pending * total + (1 - pending) * weight, share * pending, 1.0
    return total / (1 - share) if debias and share < 1 else total + share * base


def mesh_of(count, kind="Auto"):
    axis_type = getattr(jax.sharding.AxisType, kind)
    return jax.make_mesh((count,), ("x",), (axis_type,), devices=jax.devices("cpu")[:count])


def spread(tree, mesh):
    """Shards each array's first axis, and replicates the scalars."""

    def put(leaf):
        spec = ["x"] if leaf.ndim and leaf.shape[0] % 8 == 0 else []
        if mesh.explicit_axes:  # Spelled as jit spells its outputs.
            spec += [None] * (leaf.ndim - len(spec))
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map(put, tree)


def list_collectives(text):
    """The operations of a compiled program in which devices exchange data."""
    return sorted(re.findall(r" (all-\w+|reduce-scatter|collective-permute)[\w-]*\(", text))


def allow_float64():
    return jax.enable_x64()


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)])
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.drop(self.norm(self.layers[0](x))))


def without_keys(model):
    """A model's state, less the random keys, which `ema_model` replaces."""
    return nnx.state(model, nnx.Not(nnx.RngKey))


@nnx.jit
def nnx_step(model, optimizer):
    x = jnp.sin(jnp.arange(24.0)).reshape(6, 4)
    wrt = nnx.DiffState(0, optimizer.wrt)
    optimizer.update(model, nnx.grad(lambda m: ((m(x) - 1) ** 2).mean(), argnums=wrt)(model))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(
            [
                bytes([rng.randrange(256)]),
                b"",
                b"\xff\xff\xff\x7f",
                data[other : other + rng.randrange(24)],
            ]
        )
    return bytes(data)
