"""An average split over data-parallel replicas, on virtual devices."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import NamedSharding, P
from orbax.checkpoint import v1 as ocp
from support import assert_close, assert_same, list_collectives, reference

import jax_ema
from jax_ema import checkpoint, posthoc

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("on_cpu")]
KINDS = ["Auto", "Explicit"]
SHAPES = {"up": (8, 32), "down": (32, 8), "bias": (32,), "odd": (3, 5), "gain": ()}
TENSOR_PARALLEL = {"up": P(None, "model"), "down": P("model", None), "bias": P("model")}
OPTIONS = [
    {},
    {"every": 2, "dtype": "bfloat16"},
    {"compensated": True, "debias": True, "start": 1},
    {"offload": True},
    {"mask": {name: name != "up" for name in SHAPES}},
]


def make_mesh(kind, **sizes):
    types = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def make_params(mesh):
    rng, specs = np.random.default_rng(0), TENSOR_PARALLEL if "model" in mesh.shape else {}
    return {
        name: jax.device_put(
            rng.normal(size=shape).astype("f4") / 4,
            NamedSharding(mesh, specs.get(name, P(*[None] * len(shape)))),
        )
        for name, shape in SHAPES.items()
    }


def make_batch(mesh, axes="data"):
    return jax.device_put(
        np.sin(np.arange(64, dtype="f4")).reshape(8, 8), NamedSharding(mesh, P(axes))
    )


def loss(params, x):
    hidden = jnp.tanh(x @ params["up"] + params["bias"])
    output = (hidden[:, :, None] * params["down"]).sum(1)
    return jnp.mean((params["gain"] * output - x) ** 2) + jnp.sum(params["odd"] ** 2)


def make_step(tx):
    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def chain(**options):
    return optax.chain(optax.sgd(0.125, 0.5), jax_ema.ema(0.75, **options))


def train(tx, mesh, steps=4, carry=None):
    with jax.set_mesh(mesh):
        step, params = make_step(tx), make_params(mesh)
        carry = carry or (params, tx.init(params))
        for _ in range(steps):
            carry = jax.block_until_ready(step(*carry, make_batch(mesh)))
    return carry


def list_step_collectives(step, *inputs):
    return list_collectives(step.lower(*inputs).compile().as_text())


def count_slices(tree):
    return jax.tree.map(lambda x: x.size // x.addressable_shards[0].data.size, tree)


def assert_placed_alike(left, right):
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.sharding, b.sharding)


@pytest.mark.usual_cases(
    "-data-Auto",
    "every-dtype-data-model-Auto",
    "compensated-debias-start-data-model-Explicit",
    "offload-data-Explicit",
    "mask-data-model-Auto",
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [{"data": 4}, {"data": 4, "model": 2}], ids="-".join)
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_the_step_is_the_same_and_each_replica_keeps_its_share(kind, sizes, options):
    mesh, plain, split = (
        make_mesh(kind, **sizes),
        chain(**options),
        chain(**options, shard_over="data"),
    )
    params, x = make_params(mesh), make_batch(mesh)
    first = split.init(params)
    with jax.set_mesh(mesh):
        usual = list_step_collectives(make_step(plain), params, plain.init(params), x)
        assert usual and list_step_collectives(make_step(split), params, first, x) == usual
    found, expected = train(split, mesh), train(plain, mesh)
    assert_placed_alike(found, (params, first))
    assert_same(jax.tree.leaves(found), jax.tree.leaves(expected))
    slices = count_slices(found[1][1].weight_ema["ema"])
    assert [slices[k] for k in ("down", "bias", "odd", "gain")] == [mesh.size, mesh.size, 1, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_values_against_float64_over_two_axes_and_without_jit(kind):
    mesh, average = make_mesh(kind, a=2, b=4), jax_ema.averager(0.9, shard_over=("a", "b"))
    history = np.random.default_rng(0).normal(size=(6, 3, 16)).astype("f4")
    trees = [{"w": w, "n": np.arange(8) + i} for i, w in enumerate(history)]
    trees = jax.device_put(trees, NamedSharding(mesh, P()))
    state = average.init(trees[0])
    for tree in trees[1:]:
        state = average.update(tree, state)
    assert count_slices(state.weight_ema["ema"]) == {"w": 8, "n": 1}
    assert_close(jax_ema.ema_params(state), {"w": reference(history, 0.9), "n": np.arange(8) + 5})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_ema_params_has_the_weights_sharding(kind, transform):
    mesh = make_mesh(kind, data=4, model=2)
    params, state = train(chain(shard_over="data"), mesh)
    expected = jax_ema.ema_params(train(chain(), mesh)[1])
    for like in (None, params):
        found = transform(jax_ema.ema_params)(state, like)
        assert_placed_alike(found, params)
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("kind", "sizes"), [("Auto", {"data": 4}), ("Explicit", {"data": 4, "model": 2})], ids=str
)
def test_init_under_jit_splits_alike(kind, sizes):
    tx, params = chain(shard_over="data"), make_params(make_mesh(kind, **sizes))
    assert_placed_alike(jax.jit(tx.init)(params)[1], tx.init(params)[1])


def test_weights_that_are_made_in_the_same_jit_stay_whole():
    def make():
        params = {"w": jax.random.normal(jax.random.key(0), (8, 32))}
        return params, chain(shard_over="data").init(params)[1].weight_ema["ema"]

    with jax.set_mesh(make_mesh("Auto", data=4, model=2)):
        assert count_slices(jax.jit(make)()) == ({"w": 1}, {"w": 4})


def test_init_under_jit_says_when_it_could_not_see_the_weights_sharding():
    params = make_params(make_mesh("Auto", data=4, model=2))
    jax.eval_shape(chain(shard_over="data").init, params)
    with pytest.warns(jax_ema.EmaWarning, match="Call init outside jit"):
        jax.jit(chain(shard_over="data").init)(params)
    with pytest.raises(jax.errors.JaxRuntimeError, match="'model' already splits"):
        jax.jit(chain(shard_over="model").init)(params)


def test_an_abstract_target_is_split_beside_tensor_parallelism(tmp_path):
    mesh, tx = make_mesh("Auto", data=4, model=2), chain(shard_over="data")
    params, state = train(tx, mesh)
    checkpoint.save(tmp_path / "run", (params, state))
    _, found = checkpoint.restore(tmp_path / "run", (params, jax.eval_shape(tx.init, params)))
    assert_placed_alike(found[1].weight_ema, state[1].weight_ema)


@pytest.mark.parametrize("kind", KINDS)
def test_switching_onto_a_split_average(kind):
    mesh = make_mesh(kind, data=4, model=2)
    found = train(chain(switch_every=3, shard_over="data"), mesh)
    assert_close(jax.tree.leaves(found), jax.tree.leaves(train(chain(switch_every=3), mesh)), 1e-6)
    assert_placed_alike(found[0], make_params(mesh))


class Block(nnx.Module):
    def __init__(self):
        def layer(shape, spec):
            start = nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)
            return nnx.Linear(*shape, kernel_init=start, use_bias=False, rngs=nnx.Rngs(0))

        self.up, self.down = layer((8, 32), (None, "model")), layer((32, 8), ("model", None))

    def __call__(self, x):
        return (jnp.tanh(self.up(x))[:, :, None] * self.down.kernel[...]).sum(1)


@pytest.mark.usual_cases("eager-Explicit", "jit-Auto")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_with_annotated_weights(kind, transform):
    mesh = make_mesh(kind, data=4, model=2)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(x) - x) ** 2))(model))

    def run(tx):
        def make():
            model = Block()
            return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

        model, optimizer = transform(make)()
        for _ in range(3):
            step(model, optimizer, make_batch(mesh))
        return model, optimizer, list_step_collectives(step, model, optimizer, make_batch(mesh))

    with jax.set_mesh(mesh):
        model, optimizer, collectives = run(chain(shard_over="data"))
        plain_model, plain, usual = run(chain())
        found = jax_ema.ema_model(optimizer, model)
        assert_same(nnx.state(found), nnx.state(jax_ema.ema_model(plain, plain_model)))
        assert_placed_alike(jax_ema.ema_params(optimizer), nnx.state(model))
    assert collectives == usual
    assert jax.tree.leaves(count_slices(optimizer.opt_state[1].weight_ema)) == [8, 8]
    assert_placed_alike((found, model), (plain_model, plain_model))


def test_linen_shardings_made_from_the_boxes_keep_the_split():
    mesh, tx = make_mesh("Auto", data=4, model=2), chain(shard_over="data")
    layer = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, ("model", None)))

    def make():
        params = layer.init(jax.random.key(0), jnp.ones(32))
        return params, tx.init(params)

    with jax.set_mesh(mesh):
        params, state = jax.jit(make, out_shardings=nn.get_sharding(jax.eval_shape(make), mesh))()
        average = tx.update(params, state, params)[1][1].weight_ema["ema"]
    assert average["params"]["kernel"].value.sharding.spec[0] == ("model", "data")
    assert params["params"]["kernel"].names == ("model", None)


@pytest.mark.usual_cases(
    "None-data-8-True-Auto", "data-None-2-False-Auto", "data-data-2-True-Explicit"
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize(
    ("saved", "restored", "devices"), [("data", None, 2), (None, "data", 8), ("data", "data", 2)]
)
def test_a_checkpoint_restores_with_or_without_the_option(
    tmp_path, kind, abstract, saved, restored, devices
):
    carry = train(chain(shard_over=saved), make_mesh(kind, data=4))
    checkpoint.save(tmp_path / "run", carry)
    mesh, tx = make_mesh(kind, data=devices), chain(shard_over=restored)
    params = make_params(mesh)
    with jax.set_mesh(mesh):
        like = params, jax.eval_shape(tx.init, params) if abstract else tx.init(params)
        found = checkpoint.restore(tmp_path / "run", like)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(carry))
    state = train(tx, mesh, 1, found)[1][1]
    assert count_slices(state.weight_ema["ema"])["up"] == (devices if restored else 1)


def test_stock_orbax_pickle_set_ema_and_snapshots(tmp_path):
    mesh, tx = make_mesh("Auto", data=4), chain(shard_over="data")
    params, state = train(tx, mesh)
    ocp.save(tmp_path / "run", state)
    assert_same(
        jax.tree.leaves(ocp.load(tmp_path / "run", chain().init(params))), jax.tree.leaves(state)
    )
    assert_same(pickle.loads(pickle.dumps(jax.device_get(state))), state)
    assert_placed_alike(jax_ema.set_ema(state, params, count=3), state)
    with posthoc.Snapshots(tmp_path / "snapshots", 0.75) as snapshots:
        snapshots.save(state)
    assert_same(posthoc.reconstruct(tmp_path / "snapshots", 0.75), jax_ema.ema_params(state))


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_axes_are_named(kind):
    params = make_params(make_mesh(kind, data=4, model=2))
    with pytest.raises(ValueError, match=r"'batch', but the mesh has the axes \('data', 'model'\)"):
        chain(shard_over="batch").init(params)
    with pytest.raises(ValueError, match="'model' already splits the weight bias"):
        chain(shard_over=("data", "model")).init(params)


def test_other_misuse_is_named():
    average, mesh = jax_ema.averager(shard_over="data"), make_mesh("Auto", data=4)
    with pytest.raises(ValueError, match="needs a mesh"):
        average.init(jnp.ones(8))
    inside = functools.partial(jax.shard_map, mesh=mesh, in_specs=P(), out_specs=P())
    with pytest.raises(ValueError, match="Inside shard_map"):
        jax.jit(inside(average.init))(jnp.ones(8))
    with pytest.raises(TypeError, match="mesh axis"):
        jax_ema.ema(shard_over=4)
    with pytest.raises(ValueError, match="each once"):
        jax_ema.ema(shard_over=("data", "data"))
