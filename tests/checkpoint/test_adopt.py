"""A run that joins the link with an average of its own, or leaves it, equals one that stays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state
from support import (
    Net,
    assert_close,
    assert_same,
    gradients,
    mesh_of,
    nnx_step,
    repeat,
    spread,
    stepper,
    train,
    weights,
)

import jax_ema
from jax_ema import CheckpointError, EmaWarning, checkpoint

ADAM = optax.adam(0.05)


def warm_up(t):
    return jnp.minimum(0.9, (1 + t) / (10 + t))


class State(train_state.TrainState):
    ema_params: Any = None


def own_run(steps, decay=warm_up):
    state = State.create(apply_fn=None, params=weights(), tx=ADAM, ema_params=weights())
    for t in range(steps):
        state = state.apply_gradients(grads=gradients(state.params))
        average = optax.incremental_update(state.params, state.ema_params, 1 - decay(t))
        state = state.replace(ema_params=average)
    return state


def new_run(tx):
    return train_state.TrainState.create(apply_fn=None, params=weights(seed=1), tx=tx)


def go_on(state, steps):
    return repeat(stepper(state.tx), (state.params, state.opt_state), steps)


@pytest.mark.usual_cases("concrete-options0", "abstract-options1", "sharded-options2")
@pytest.mark.parametrize("options", [{}, {"debias": True}, {"compensated": True}])
@pytest.mark.parametrize("target", ["concrete", "abstract", "sharded"])
def test_a_field_of_a_train_state(tmp_path, on_cpu, options, target):
    checkpoint.save(tmp_path / "run", own_run(6))
    like = new_run(optax.chain(ADAM, jax_ema.ema(warm_up, **options)))
    if target == "abstract":
        like = jax.eval_shape(lambda: like)
    elif target == "sharded":
        like = spread(like.replace(step=jnp.array(0)), mesh_of(8))
    run = checkpoint.adopt(tmp_path / "run", like)
    if target == "sharded":
        assert len(jax_ema.ema_params(run.opt_state)["scale"].sharding.device_set) == 8
    params, state = go_on(run, 4)
    assert (run.step, state[1].count) == (6, 10)
    assert_close(params, own_run(10).params)
    assert_close(jax_ema.ema_params(state), own_run(10).ema_params)


def test_a_separate_item(tmp_path):
    old, tx = own_run(6), optax.chain(ADAM, jax_ema.ema(warm_up))
    items = {"state": {"params": old.params, "opt_state": old.opt_state}, "ema": old.ema_params}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(
            6, args=ocp.args.Composite(**{k: ocp.args.StandardSave(v) for k, v in items.items()})
        )
    like = {"state": {"params": weights(), "opt_state": tx.init(weights())}}
    state = checkpoint.adopt(tmp_path, like)["state"]["opt_state"]
    assert state[1].count == 6
    assert_same(jax_ema.ema_params(state), old.ema_params)


def nnx_run(tx, with_ema):
    model = Net()
    run = {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}
    return run | ({"ema": nnx.EMA(model, 0.8, only=nnx.Param)} if with_ema else {})


def train_nnx(run, steps):
    for _ in range(steps):
        nnx_step(run["model"], run["optimizer"])
        if "ema" in run:
            run["ema"].update(run["model"])
    return run


def test_nnx_ema_there_and_back(tmp_path):
    checkpoint.save(tmp_path / "3", train_nnx(nnx_run(ADAM, True), 3))
    ours = checkpoint.adopt(tmp_path / "3", nnx_run(optax.chain(ADAM, jax_ema.ema(0.8)), False))
    checkpoint.save(tmp_path / "6", train_nnx(ours, 3))
    back = checkpoint.restore(tmp_path / "6", nnx_run(ADAM, True), ema_into="ema/params")
    found, expected = train_nnx(back, 3), train_nnx(nnx_run(ADAM, True), 9)
    assert_close(jax.tree.leaves(found["ema"].params), jax.tree.leaves(expected["ema"].params))


def test_the_count_is_the_averages_own_then_the_step_then_asked_for(tmp_path):
    tx = optax.chain(optax.sgd(0.1), jax_ema.ema(0.9))
    like = {"params": weights(), "opt_state": tx.init(weights())}
    checkpoint.save(tmp_path / "a", {"params": weights(), "ema": {"params": weights(), "count": 4}})
    checkpoint.save(tmp_path / "b", {"params": weights(), "slow": weights(seed=2)})
    assert checkpoint.adopt(tmp_path / "a", like)["opt_state"][1].count == 4
    with pytest.raises(CheckpointError, match="Pass at="):
        checkpoint.adopt(tmp_path / "b", like)
    with pytest.raises(CheckpointError, match="Pass count="):
        checkpoint.adopt(tmp_path / "b", like, at="slow")
    state = checkpoint.adopt(tmp_path / "b", like, at="slow", count=9)["opt_state"]
    assert state[1].count == 9
    assert_same(jax_ema.ema_params(state), weights(seed=2))


def test_what_the_link_does_not_cover_is_named(tmp_path):
    checkpoint.save(tmp_path / "run", own_run(2))
    masked = optax.chain(ADAM, jax_ema.ema(0.9, mask={"dense": True, "scale": False}))
    with pytest.warns(EmaWarning, match=r"(?s)dropped.*scale"):
        checkpoint.adopt(tmp_path / "run", new_run(masked))


def test_the_other_routes_point_to_adopt(tmp_path):
    checkpoint.save(tmp_path / "run", own_run(2))
    like = new_run(optax.chain(ADAM, jax_ema.ema(0.9)))
    with pytest.raises(CheckpointError, match=r"ema_params.*checkpoint\.adopt"):
        checkpoint.restore(tmp_path / "run", like)
    with pytest.warns(EmaWarning, match=r"passes it over.*checkpoint\.adopt"):
        run = checkpoint.restore(
            tmp_path / "run", like, init_ema_from="params", ignore=["ema_params"]
        )
    checkpoint.save(tmp_path / "ours", run)
    with pytest.raises(CheckpointError, match="in a link already"):
        checkpoint.adopt(tmp_path / "ours", like)


@pytest.mark.parametrize("links", [[ADAM], [optax.clip(9), ADAM]], ids=["nested", "flat"])
def test_leaving(tmp_path, links):
    mask = {"dense": True, "scale": False}
    params, state = train(optax.chain(*links, jax_ema.ema(0.9, mask=mask)), weights(), 5)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    plain = optax.chain(*links) if links[1:] else ADAM
    like = {"params": weights(), "opt_state": plain.init(weights()), "ema_params": weights()}
    with pytest.raises(CheckpointError, match="ema_into="):
        checkpoint.restore(tmp_path / "run", like)
    run = checkpoint.restore(tmp_path / "run", like, ema_into="ema_params")
    assert_same(run["ema_params"], jax_ema.ema_params(state, params))
    assert_same(run["opt_state"], train(plain, weights(), 5)[1])

    del like["ema_params"]
    without = checkpoint.restore(tmp_path / "run", like, ignore=f"opt_state/{len(links)}")
    assert_same(without["opt_state"], run["opt_state"])
    with pytest.raises(CheckpointError, match=r"(?s)not found.*opt_stat"):
        checkpoint.restore(tmp_path / "run", like, ignore=["opt_stat"])


def test_several_averages_leave_by_name(tmp_path):
    params, state = train(optax.chain(ADAM, jax_ema.ema({"fast": 0.5, "slow": 0.9})), weights(), 5)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    like = {"params": weights(), "opt_state": ADAM.init(weights()), "a": weights(), "b": weights()}
    with pytest.raises(CheckpointError, match="a dict"):
        checkpoint.restore(tmp_path / "run", like, ema_into="a")
    run = checkpoint.restore(tmp_path / "run", like, ema_into={"fast": "a", "slow": "b"})
    np.testing.assert_array_equal(
        run["b"]["scale"], jax_ema.ema_params(state, name="slow")["scale"]
    )
    np.testing.assert_array_equal(
        run["a"]["scale"], jax_ema.ema_params(state, name="fast")["scale"]
    )


@pytest.mark.parametrize("sign", "./")
def test_a_place_has_dots_or_slashes_and_so_may_its_keys(tmp_path, sign):
    def wrap(**entries):
        return {"run.v2": {"net/a": weights()} | entries}

    def place(key):
        return sign.join(("run.v2", key))

    tx = optax.chain(optax.sgd(0.1), jax_ema.ema(0.5))
    checkpoint.save(tmp_path / "plain", wrap(spare=weights(seed=1)))
    like = wrap(opt_state=tx.init(weights(seed=2)))
    run = checkpoint.restore(
        tmp_path / "plain", like, init_ema_from=place("net/a"), ignore=place("spare")
    )
    checkpoint.save(tmp_path / "run", run, online=place("net/a"))
    left = checkpoint.restore(tmp_path / "run", wrap(ema=weights(seed=3)), ema_into=place("ema"))
    assert_same(left["run.v2"]["ema"], weights())
    with pytest.raises(CheckpointError, match="leads to no weights"):
        checkpoint.restore(tmp_path / "run", wrap(), ema_into=place("ema"))


def test_a_run_leaves_with_the_strings_and_numbers_of_its_trained_network(tmp_path):
    params = weights() | {"axis_name": "batch", "rate": 0.1}
    state = jax_ema.averager(0.5).init(weights(seed=1))
    checkpoint.save(tmp_path / "run", {"params": params, "average": state})
    like = weights(seed=2) | {"axis_name": "", "rate": 0.0}
    left = checkpoint.restore(tmp_path / "run", {"params": like, "ema": like}, ema_into="ema")[
        "ema"
    ]
    assert (left.pop("axis_name"), left.pop("rate")) == ("batch", 0.1)
    assert_same(left, weights(seed=1))


def test_a_teacher_beside_the_old_average_is_no_rival(tmp_path):
    def near(by):
        return jax.tree.map(lambda leaf: leaf + by, weights())

    run = {"params": weights(), "teacher": near(0.002), "step": 3}
    checkpoint.save(tmp_path / "run", run | {"ema": near(0.001)})
    found = checkpoint.adopt(tmp_path / "run", run | {"link": jax_ema.ema().init(weights())})
    assert_same((jax_ema.ema_params(found), found["teacher"]), (near(0.001), near(0.002)))
