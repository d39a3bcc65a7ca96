"""`ema_metrics`, and `set_ema` from another state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    Net,
    assert_close,
    assert_same,
    mesh_of,
    nnx_step,
    repeat,
    stepper,
    train,
    weights,
)

import jax_ema
from jax_ema import presets, schedules


def follow(average, steps, state=None):
    """From 1, toward weights that are 0. So the average is the initial weights' share."""

    def step(state, _):
        state = average.update(jnp.zeros(()), state)
        return state, jax_ema.ema_metrics(state) | {"average": jax_ema.ema_params(state)}

    return jax.lax.scan(step, state or average.init(jnp.ones(())), length=steps)[1]


DECAYS = {
    "number": 0.9,
    "warmup": schedules.warmup(0.95),
    "optax": optax.linear_schedule(0.8, 0.99, 20),
    "skipping": presets.mmengine(0.1, interval=3),
}


@pytest.mark.parametrize(
    "options", [{}, {"every": 3}, {"start": 4}, {"every": 2, "debias": True}], ids=str
)
@pytest.mark.parametrize("decay", DECAYS)
def test_the_initial_share_is_what_is_left_of_the_initial_weights(decay, options):
    found = follow(jax_ema.averager(DECAYS[decay], **options), 30)
    np.testing.assert_allclose(found["initial_share"], found["average"], 1e-5, 1e-12)
    np.testing.assert_array_equal(found["count"], np.arange(1, 31))


def test_a_debiased_average_never_gets_an_initial_share_again():
    """Its rounding error passes through the size of the mark that holds an undebiased one's."""
    assert not follow(jax_ema.averager(0.5, debias=True), 140)["initial_share"].any()


@pytest.mark.optimized
@pytest.mark.parametrize("rate", [1e-4, 1e-6, 2e-8])
def test_the_initial_share_does_not_stall_at_a_high_decay(rate):
    found = follow(jax_ema.averager(1 - rate, every=1), 50_000)["initial_share"][-1]
    assert 1 - found == pytest.approx(1 - (1 - rate) ** 50_000, rel=2e-3)


@pytest.mark.parametrize(("count", "share"), [(0, 0.81), (5, 0)])
def test_a_set_average_is_full_unless_it_is_a_start(count, share):
    average = jax_ema.averager(0.9)
    state = jax_ema.set_ema(average.init(jnp.zeros(())), jnp.ones(()), count=count)
    assert follow(average, 2, state)["initial_share"][-1] == pytest.approx(share)


def test_the_decay_is_that_of_one_call():
    found = follow(jax_ema.averager(0.999, every=10, start=2), 12)["decay"]
    assert_close(found, np.array([0] * 11 + [0.999]), 1e-7)
    found = follow(jax_ema.averager(optax.linear_schedule(0.5, 0.9, 4), every=2), 4)["decay"]
    assert_close(found, np.sqrt([1, 0.5 * 0.6, 0.5 * 0.6, 0.7 * 0.8]))


def distance(params, average):
    p, e = (
        np.concatenate([np.ravel(np.asarray(x, "f8")) for x in jax.tree.leaves(t)])
        for t in (params, average)
    )
    return np.linalg.norm(p - e) / np.linalg.norm(p)


@pytest.mark.parametrize(
    "options", [{}, {"offload": True}, {"mask": {"dense": True, "scale": False}}], ids=str
)
def test_the_distance_is_not_rounded_to_the_weights_type(options):
    tx = optax.chain(optax.sgd(0.01), jax_ema.ema(0.5, **options))
    params, state = train(tx, weights(jnp.bfloat16), 3)
    average = params | {k: v for k, v in state[1].weight_ema["ema"].items() if jax.tree.leaves(v)}
    expected = distance(params, average)
    found = [
        measure(state, params) for measure in (jax_ema.ema_metrics, jax.jit(jax_ema.ema_metrics))
    ]
    stepper(tx)((params, state))
    for metrics in found:
        assert {value.shape for value in metrics.values()} == {()}
        assert (metrics["count"], float(metrics["distance"])) == (3, pytest.approx(expected, 1e-5))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.usefixtures("on_cpu")
def test_an_average_that_is_split_over_replicas(kind):
    tx = optax.chain(optax.sgd(0.1), jax_ema.ema(0.5, shard_over="x"))
    params, state = train(
        tx, jax.device_put(weights(), jax.NamedSharding(mesh_of(4, kind), jax.P())), 2
    )
    expected = distance(params, state[1].weight_ema)
    for measure in (jax_ema.ema_metrics, jax.jit(jax_ema.ema_metrics)):
        assert measure(state, params)["distance"] == pytest.approx(expected, 1e-5)


def test_nnx_counts_parameters_and_no_statistics():
    model = Net()
    tx = optax.chain(optax.sgd(0.1), jax_ema.ema({"a": 0.5, "b": 0.75}))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    before = jax_ema.ema_metrics(optimizer, model, name="b")
    assert {k: float(v) for k, v in before.items()} == {
        "count": 0,
        "decay": 1,
        "initial_share": 1,
        "distance": 0,
    }
    nnx_step(model, optimizer)
    found = nnx.jit(lambda o, m: jax_ema.ema_metrics(o, m, name="b"))(optimizer, model)
    expected = distance(nnx.state(model, nnx.Param), optimizer.opt_state[1].weight_ema["b"])
    assert_close(found, {"count": 1, "decay": 0.75, "initial_share": 0.75, "distance": expected})


def test_a_mask_of_infinities_is_left_out_and_faults_show():
    average = jax_ema.averager(0.5)
    state = average.init(jnp.array([-jnp.inf, jnp.finfo("f4").min, 1]))
    assert (
        jax_ema.ema_metrics(state, jnp.array([-jnp.inf, jnp.finfo("f4").min, 2]))["distance"] == 0.5
    )
    assert np.isnan(jax_ema.ema_metrics(state, jnp.full(3, jnp.nan))["distance"])
    assert np.isnan(follow(jax_ema.averager(lambda t: jnp.where(t == 1, 2.0, 0.5)), 3)["decay"][-1])


def test_the_weights_average_speaks_beside_that_of_the_statistics():
    params, state = train(optax.chain(optax.sgd(0.1), jax_ema.ema(0.5)), weights(), 2)
    run = {"a": jax_ema.averager(0.9).init({"mean": jnp.ones(2)}), "opt_state": state}
    assert_same(jax_ema.ema_metrics(run, params), jax_ema.ema_metrics(state, params))
    assert jax_ema.ema_metrics(run)["count"] == 2


@pytest.mark.parametrize(
    "options",
    [
        {"debias": True, "every": 2},
        {"decay": {"a": 0.5, "b": schedules.warmup(0.9)}},
        {"dtype": "bfloat16", "compensated": True},
        {"offload": True, "mask": {"dense": True, "scale": False}},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_average_goes_on_in_another_optimizer_as_if_it_had_stayed(options):
    link = jax_ema.ema(**{"decay": 0.9} | options)
    old, new = optax.chain(optax.sgd(0.1), link), optax.chain(optax.clip(9), optax.sgd(0.1), link)
    params, state = train(old, weights(), 3)
    for carry in (jax_ema.set_ema, jax.jit(jax_ema.set_ema)):
        assert_same(carry(new.init(weights(seed=1)), state)[-1], state[-1])
    moved = jax.tree.map(jnp.copy, params), jax_ema.set_ema(new.init(params), state)
    assert_close(
        repeat(stepper(new), moved, 3)[1][-1], repeat(stepper(old), (params, state), 3)[1][-1], 1e-2
    )


def test_a_carried_error_is_kept_in_another_storage_type():
    values = {"w": jnp.array([1.001, -3.0007])}
    narrow, wide = (
        jax_ema.averager(0.5, dtype="bfloat16", compensated=True),
        jax_ema.averager({"x": 0.5}),
    )
    zeros = {"w": jnp.zeros(2)}
    state = jax_ema.set_ema(narrow.init(zeros), wide.init(values))
    assert state.weight_ema["ema"]["w"].tolist() == [1, -3]
    assert_same(jax_ema.ema_params(jax_ema.set_ema(wide.init(zeros), state)), values)


def test_an_nnx_optimizer_takes_anothers_average():
    model = Net()
    old, new = (
        nnx.Optimizer(model, optax.chain(make(0.1), jax_ema.ema(0.9, debias=True)), wrt=nnx.Param)
        for make in (optax.adam, optax.lion)
    )
    nnx_step(model, old)
    new = jax_ema.set_ema(new, old)
    assert_same(jax.tree.leaves(new.opt_state[1]), jax.tree.leaves(old.opt_state[1]))
    nnx_step(model, new)
    assert_close(new.opt_state[1].filled["ema"][...], 1 - 0.81)


def test_what_another_state_lacks_is_refused():
    def init(decay=0.5, **options):
        return jax_ema.averager(decay, **options).init(weights())

    with pytest.raises(ValueError, match=r"(?s)same weights.*scale"):
        jax_ema.set_ema(init(), init(mask={"dense": True, "scale": False}))
    with pytest.raises(ValueError, match="no average named 'b'"):
        jax_ema.set_ema(init({"a": 0.5, "b": 0.5}), init({"a": 0.5}))
    with pytest.raises(TypeError, match="count="):
        jax_ema.set_ema(init(), weights())
    assert (
        jax_ema.set_ema(init({"a": 0.5, "b": 0.5}), init({"a": 0.5}), name="a", count=4).count == 4
    )
