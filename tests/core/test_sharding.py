"""Placement on 8 virtual devices, and in two processes."""

from pathlib import Path

import hosts
import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, assert_same, mesh_of, repeat, spread, stepper, train, weights

import jax_ema
from jax_ema import checkpoint

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("on_cpu")]
OPTIONS = [{}, {"every": 2, "dtype": "bfloat16"}, {"compensated": True, "debias": True}]
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")


def chain(**options):
    return optax.chain(optax.sgd(0.125), jax_ema.ema(0.75, **options))


def placements(tree):
    return [leaf.sharding for leaf in jax.tree.leaves(tree)]


def assert_sharded_like(tree, params):
    for leaf, param in zip(jax.tree.leaves(tree), jax.tree.leaves(params), strict=True):
        assert leaf.sharding.is_equivalent_to(param.sharding, leaf.ndim)


@pytest.mark.usual_cases(
    "-False-Auto",
    "-True-Explicit",
    "every-dtype-True-Auto",
    "compensated-debias-False-Explicit",
    "offload-every-True-Auto",
    "offload-every-False-Explicit",
)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("options", [*OPTIONS, {"offload": True, "every": 2}], ids="-".join)
def test_sharding_is_kept_with_no_collectives_and_one_compilation(kind, jitted, options):
    tx, params = chain(**options), spread(weights(), mesh_of(8, kind))
    carry = params, (jax.jit(tx.init) if jitted else tx.init)(params)
    step = stepper(tx)
    program = step.lower(carry).compile().as_text()
    assert not any(word in program for word in COLLECTIVES)
    for _ in range(3):
        for tree in (*carry[1][1].weight_ema.values(), *carry[1][1].residual.values()):
            assert_sharded_like(tree, carry[0])
        carry = step(carry)
    assert step._cache_size() == 1
    found = jax_ema.ema_params(carry[1], carry[0])
    assert_sharded_like(found, carry[0])
    alone = train(tx, weights(), 3)
    assert_same(found, jax_ema.ema_params(alone[1], alone[0]))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_shard_map(options):
    mesh, average = mesh_of(8), jax_ema.averager(0.5, **options)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def run(x):
        state = average.update(3 * x, average.update(3 * x, average.init(x)))
        return jax_ema.ema_params(state, x)

    x = spread(jnp.arange(16.0), mesh)
    assert_close(jax.jit(run)(x), x * (3 if options.get("debias") else 2.5))


@pytest.mark.parametrize("offload", [False, True])
def test_evaluating_in_between_changes_nothing(offload):
    tx, mesh = chain(offload=offload), mesh_of(8)
    carry = train(tx, spread(weights(), mesh), 3)
    before = placements(carry)
    elsewhere = jax.device_put(carry[0], jax.devices("cpu")[3])
    for like in (None, carry[0], elsewhere):
        sampled = jax_ema.ema_params(carry[1], like)
        assert like is None or placements(sampled) == placements(like)
        jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(sampled)
    assert placements(carry) == before
    assert_same(repeat(stepper(tx), carry, 3), train(tx, spread(weights(), mesh), 6))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_half_precision_with_frozen_parts(dtype):
    labels = {"dense": "train", "scale": "frozen"}
    tx = optax.partition({"train": chain(), "frozen": optax.set_to_zero()}, labels)
    params, state = train(tx, spread(weights(dtype), mesh_of(8)), 1)
    first = weights(dtype)["dense"]["kernel"].astype("f4")
    expected = 0.75 * first + 0.25 * jax.device_get(params["dense"]["kernel"]).astype("f4")
    assert_close(jax_ema.ema_params(state)["dense"]["kernel"], expected, 1e-6)
    assert_same(jax_ema.ema_params(state, params)["scale"], weights(dtype)["scale"])


def test_two_processes_train_save_and_resume_as_one_does(tmp_path):
    hosts.run(Path(__file__).with_name("two_processes.py"), tmp_path)
    tx = optax.chain(optax.adam(0.125), jax_ema.ema(0.75, dtype="bfloat16"))
    alone = train(tx, jax.device_put(weights(), jax.devices("cpu")[0]), 6)
    assert_same(checkpoint.restore(tmp_path / "run", alone), alone)
    assert_same(checkpoint.restore(tmp_path / "split", alone), alone)
    assert_same(checkpoint.load_ema(tmp_path / "snapshots"), jax_ema.ema_params(alone[1]))
