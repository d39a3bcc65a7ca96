"""Each array that the framework lists is converted, is named by a rule, or is a run's state."""

import collections
import dataclasses
import random
import types

import equinox as eqx
import flax.linen as linen
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ema
from jax_ema import CheckpointError, pytorch

SPACE = types.SimpleNamespace(shape=(3,), dtype=np.dtype("f4"))  # As Gym's spaces are.
AWKWARD = {
    "shape": (4, 4),
    "dtype": np.float32,
    "ndim": 2,
    "size": 16,
    "value": "text",
    "space": SPACE,
    "unbox": len,
    "sharding": None,
    "keys": ("a", "b"),
}
Pair = collections.namedtuple("Pair", "left right")
CONTAINERS = [
    ("01", list),
    ("ab", lambda items: dict(zip("ab", items, strict=True))),
    (Pair._fields, Pair._make),
]


@flax.struct.dataclass
class Packed:
    """Looks like an array, and is a tree of two, as quantised weights are."""

    codes: jax.Array
    step: jax.Array
    shape, dtype = (2,), jnp.float32


class Layer(nnx.Module):
    def __init__(self, fields):
        for name, field in fields.items():
            setattr(self, name, field)


class LooseLayer(Layer, pytree=False):
    pass


def equinox_layer(fields):
    def start(self):
        for name, field in fields.items():
            setattr(self, name, field)

    body = {"__annotations__": dict.fromkeys(fields, object), "__init__": start}
    return type(eqx.Module)("Layer", (eqx.Module,), body)()


def nnx_layer(fields, rng):
    def hold(name, field):
        if name in AWKWARD or isinstance(field, nnx.Module):
            return field
        is_array = isinstance(field, jax.Array | Packed)
        return (
            rng.choice([nnx.Param, nnx.Variable, nnx.data])(field) if is_array else nnx.data(field)
        )

    held = {name: hold(name, field) for name, field in fields.items()}
    return Layer(held | {"rngs": nnx.Rngs(0), "past": nnx.Cache(jnp.zeros(7))})


def linen_layer(fields, rng):
    own = {name: field for name, field in fields.items() if name not in AWKWARD}
    return {
        name: linen.Partitioned(x, (None,))
        if isinstance(x, jax.Array) and rng.random() < 0.5
        else x
        for name, x in own.items()
    }


LAYERS = {
    "nnx": nnx_layer,
    "equinox": lambda fields, _: equinox_layer(fields),
    "linen": linen_layer,
}


def grow(framework, seed, offset):
    """A random model, and the state dict that was written down as each weight was made."""
    rng, expected = random.Random(seed), {}

    def array(name):
        expected[name] = np.full(2, offset + len(expected), "f4")
        return jnp.asarray(expected[name])

    def layer(prefix, depth):
        names = {"shape", "dtype"} if rng.random() < 0.6 else set()
        fields = {name: AWKWARD[name] for name in sorted(names | {*rng.sample([*AWKWARD], 3)})}
        fields["w"] = array(f"{prefix}w")
        if rng.random() < 0.5:
            fields["q"] = Packed(array(f"{prefix}q.codes"), array(f"{prefix}q.step"))
        if depth:
            fields["one"] = layer(f"{prefix}one.", depth - 1)
            keys, gather = rng.choice(CONTAINERS)
            fields["many"] = gather([layer(f"{prefix}many.{key}.", depth - 1) for key in keys])
        return LAYERS[framework](fields, rng)

    model = layer("", 2)
    return {
        "params": model,
        "cache": {"past": jnp.zeros(7)},
    } if framework == "linen" else model, expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("framework", LAYERS)
def test_awkward_attributes_hide_no_weight(framework, seed):
    (model, own), (_, other) = grow(framework, seed, 1), grow(framework, seed, 100)
    np.testing.assert_equal(pytorch.from_flax(model), own)
    filled = pytorch.to_flax(other, model)
    leaves = jax.tree.leaves(
        nnx.state(filled, nnx.Not(nnx.RngState)) if framework == "nnx" else filled
    )
    values = [float(x[0]) for x in leaves if isinstance(x, jax.Array) and x.shape == (2,)]
    assert sorted(values) == list(range(100, 100 + len(own)))
    np.testing.assert_equal(pytorch.from_flax(filled, like=own), other)
    there = jax_ema.convert(other, model, to="jax")
    np.testing.assert_equal(dict(jax_ema.convert(there, model, to="pytorch")), other)


def test_a_module_that_is_no_pytree_may_look_like_an_array():
    inner = LooseLayer({"shape": (2,), "dtype": jnp.float32, "w": [nnx.Param(jnp.ones(2))]})
    assert list(pytorch.from_flax(Layer({"inner": inner}))) == ["inner.w.0"]


def test_a_box_may_call_its_array_anything():
    class Tagged(flax.struct.PyTreeNode, linen.meta.AxisMetadata):
        inner: jax.Array
        add_axis = remove_axis = None

        def unbox(self):
            return self.inner

        def replace_boxed(self, value):
            return dataclasses.replace(self, inner=value)

    filled = pytorch.to_flax({"w": np.ones(2, "f4")}, {"params": {"w": Tagged(jnp.zeros(2))}})
    assert filled["params"]["w"].inner.tolist() == [1, 1]


def test_a_table_that_numpy_could_convert_is_no_weight():
    class Frame:
        """As in pandas, it has a type for each column and no `dtype`."""

        def __array__(self):
            return np.ones((2, 2))

    assert list(pytorch.from_flax(equinox_layer({"w": jnp.ones(2), "data": Frame()}))) == ["w"]


def two_equinox_models():
    return tuple(equinox_layer({"w": jnp.ones(2)}) for _ in range(2))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Layer({"w": nnx.Param(jnp.ones(2)), "gain": nnx.Param(0.5)}), "gain"),
        (lambda: {"params": {"w": jnp.ones(2), "gain": 0.5}}, "params.gain"),
        (two_equinox_models, "1.w"),
        (lambda: {"w": jnp.ones(2), "head": LooseLayer({"w": nnx.Param(jnp.ones(2))})}, "head"),
    ],
)
def test_a_weight_that_cannot_be_converted_must_be_named(make, name):
    stored = {"w": np.ones(2, "f4")}
    calls = [
        lambda **rules: pytorch.from_flax(make(), **rules),
        lambda **rules: pytorch.from_flax(make(), like=stored, **rules),
        lambda **rules: pytorch.from_flax(pytorch.to_flax(stored, make(), **rules), **rules),
    ]
    for call in calls:
        with pytest.raises(CheckpointError, match=rf"(?s)ignore.*weights:\s+{name}$"):
            call()
        np.testing.assert_equal(call(rules=[pytorch.ignore(name)]), stored)


def test_settings_and_a_runs_state_need_no_rule():
    model = Layer(
        {"w": nnx.Param(jnp.ones(2)), "rate": nnx.Variable(0.1), "rates": nnx.List([0.1])}
    )
    model.seen = nnx.Intermediate((jnp.ones(3), jnp.ones(3)))
    assert list(pytorch.from_flax(model)) == ["w"]
    norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
    for pair in (
        (norm, eqx.nn.State(norm)),
        eqx.nn.make_with_state(type(norm))(2, "b", mode="batch"),
    ):
        assert {"running_mean", "running_var"} <= set(pytorch.from_flax(pair))
