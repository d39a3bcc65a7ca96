"""Training steps over abstract arrays. They can be lowered and compiled, and take no memory."""

import dataclasses
import inspect
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jax_ema
from jax_ema._trees import placement

DEVICE_KINDS = {"tpu": "TPU v5 lite", "cuda": "NVIDIA H100"}

_DEPTH = 8
_BLOCK = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024), (3072,), (1024,), (1024,)]
MODELS = {
    "3 leaves": {"sliced": (4096, 4096), "small": (256, 256), "bias": (1024,)},
    # 566M parameters.
    "140 leaves": {
        f"{i:02}_{j}": tuple(3 * length // 2 for length in shape)
        for i in range(20)
        for j, shape in enumerate(_BLOCK)
    },
    # A few large leaves, as `scan` gives.
    "stacked": {
        "embed": (50_304, 1024),
        **{str(j): (12, *shape) for j, shape in enumerate(_BLOCK)},
    },
    # Shapes that do not fill a TPU's tiles.
    "odd": {
        "embed": (50_257, 768),
        "head": (768, 50_257),
        "conv": (3, 3, 600, 600),
        "torch": (1024, 1024, 3, 3),
        "flat": (2**23,),
    },
    # The only one with a loss.
    "layers": {
        **{f"{i}_kernel": (1024, 1024) for i in range(_DEPTH)},
        **{f"{i}_bias": (1024,) for i in range(_DEPTH)},
    },
}
OPTIONS = [
    {},
    {"every": 10, "start": 5},
    {"debias": True},
    {"dtype": "bfloat16"},
    {"compensated": True},
    {"mask": lambda params: {name: leaf.ndim > 1 for name, leaf in params.items()}},
    {"decay": jax_ema.presets.ema_pytorch()},
    {"decay": {"a": 0.99, "b": jax_ema.schedules.power(sigma_rel=0.1)}},
]
# A model, the number of devices, and the axis along which they split each leaf.
OFFLOADED = [
    ("140 leaves", 4, 0),
    ("140 leaves", 1, 0),
    ("stacked", 4, 0),
    ("stacked", 4, 1),
    ("stacked", 4, 2),
    ("stacked", 1, 0),
    ("odd", 1, 0),
]


@dataclasses.dataclass(frozen=True)
class Step:
    """A jitted AdamW step. `data` is a batch, or else the gradients."""

    function: Any
    params: Any
    state: Any
    data: Any

    @property
    def carried(self):
        """The leaves that go in and come back."""
        return jax.tree.leaves((self.params, self.state))

    @property
    def model_bytes(self):
        """The weights' size on one device."""
        return count_device_bytes(self.params)

    def trace(self):
        return self.function.trace(self.params, self.state, self.data)

    def lower(self, platform):
        return self.trace().lower(lowering_platforms=(platform,))

    def compile(self):
        return self.trace().lower().compile()


def make_step(link, model, mesh, *, axis=0, on_host=False, donate=(0, 1), batch=None):
    """Each leaf is split along `axis`, or its last if it has fewer.

    With `axis=None`, only the average is split. With `batch`, the step computes its own gradients.
    """
    tx = optax.chain(optax.adamw(1e-3), link)

    def step(params, state, data):
        grads = jax.grad(_loss)(params, data) if batch else data
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def place(path, leaf):
        if is_average(jax.tree_util.keystr(path)):
            kind = placement.HOST if on_host else None
            return make_leaf(leaf.shape, leaf.dtype, mesh, axis or 0, kind)
        return make_leaf(leaf.shape, leaf.dtype, mesh, axis)

    params = make_params(model, mesh, axis)
    state = jax.tree.map_with_path(place, jax.eval_shape(tx.init, params))
    data = make_leaf((batch, 1024), "f4", mesh, 0) if batch else params
    return Step(jax.jit(step, donate_argnums=donate), params, state, data)


def make_params(model, mesh, axis=0):
    return {name: make_leaf(shape, "f4", mesh, axis) for name, shape in MODELS[model].items()}


def make_leaf(shape, dtype, mesh, axis, memory_kind=None):
    spec = [None] * len(shape)
    if shape and axis is not None:
        spec[min(axis, len(shape) - 1)] = "x"
    sharding = jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory_kind)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def make_abstract_mesh(platform, count=4):
    fields = {"device_kind": DEVICE_KINDS[platform], "num_cores": 1, "platform": platform}
    known = inspect.signature(AbstractDevice).parameters  # Older versions have no `platform`.
    device = AbstractDevice(**{name: fields[name] for name in known})
    return AbstractMesh((count,), ("x",), (AxisType.Auto,), abstract_device=device)


def is_average(name):
    return bool(re.search(r"\.(weight_ema|residual)\[", name))


def count_device_bytes(tree):
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def assert_shardings_come_back(step, compiled):
    after = jax.tree.leaves(compiled.output_shardings)
    for leaf, sharding in zip(step.carried, after, strict=True):
        assert sharding.is_equivalent_to(leaf.sharding, leaf.ndim), (leaf, sharding)


def _loss(params, x):
    for i in range(_DEPTH):
        x = jnp.tanh(x @ params[f"{i}_kernel"] + params[f"{i}_bias"])
    return jnp.mean(x**2)
