"""JAX training states whose average needs more than its key to be right."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from support import assert_close, assert_same, gradients, mesh_of, train, weights

import jax_ema
from jax_ema import CheckpointError, EmaWarning, checkpoint, posthoc
from jax_ema._files.formats.torch import jax_objects

ADAM = optax.adam(1e-3)


def run_with_optax_ema(decay, steps):
    """The training state, and the average that Optax itself gives."""
    params, link = weights(), optax.ema(decay)
    moments, state = ADAM.init(params), link.init(params)
    for _ in range(steps):
        updates, moments = ADAM.update(gradients(params), moments)
        params = optax.apply_updates(params, updates)
        average, state = link.update(params, state)
    return {"params": params, "opt_state": moments, "ema_state": state}, average


@pytest.mark.parametrize("decay", [0.999, 0.9, 0.65])
@pytest.mark.parametrize("at", [None, "ema_state/ema"])
def test_optax_ema_from_a_short_run_needs_its_decay(cli, decay, at):
    run, average = run_with_optax_ema(decay, 10)
    checkpoint.save("run", run)
    flags = "--weights ema" + (f" --ema-at {at}" if at else "")
    assert "--stored-decay" in cli(f"convert run out {flags}", 1)
    cli(f"convert run out {flags} --stored-decay {decay}")
    assert_close(checkpoint.load_ema("out"), average, 1e-4)


def test_optax_ema_from_a_long_run_needs_nothing(tmp_path):
    run, average = run_with_optax_ema(0.3, 10)
    checkpoint.save(tmp_path / "run", run)
    assert_close(checkpoint.load_ema(tmp_path / "run"), average, 1e-4)


def test_optax_ema_is_adopted_debiased(tmp_path):
    run, average = run_with_optax_ema(0.99, 10)
    checkpoint.save(tmp_path / "run", run)
    like = {"params": weights(), "opt_state": optax.chain(ADAM, jax_ema.ema()).init(weights())}
    with pytest.raises(CheckpointError, match="Pass decay="):
        checkpoint.adopt(tmp_path / "run", like)
    adopted = checkpoint.adopt(tmp_path / "run", like, decay=0.99)
    assert_close(jax_ema.ema_params(adopted), average, 1e-4)


def moved(tree, by):
    return jax.tree.map(lambda x: x + by, tree)


def training_state(step, seed=0):
    params = moved(weights(seed=seed), step / 1000)
    rest = {"ema_params": moved(params, -0.01), "opt_state": ADAM.init(params)}
    return {"step": np.int32(step), "params": params} | rest


@pytest.mark.parametrize(("key", "best_step"), [("state", 20), ("last", 20), ("last", 40)])
def test_of_several_states_the_latest_is_meant(tmp_path, key, best_step):
    latest = training_state(40)
    checkpoint.save(tmp_path / "run", {"best_state": moved_state(best_step), key: latest})
    assert jax_ema.read(tmp_path / "run").step == 40
    with pytest.warns(EmaWarning, match="There are others"):
        assert_same(checkpoint.load_ema(tmp_path / "run"), latest["ema_params"])


def moved_state(step):
    state = training_state(step)
    return state | {key: moved(state[key], 0.1) for key in ("params", "ema_params")}


def test_two_networks_are_not_two_times_of_one(tmp_path):
    checkpoint.save(
        tmp_path / "run", {"actor": training_state(20), "critic": training_state(40, 1)}
    )
    with pytest.raises(CheckpointError, match="several averages"):
        checkpoint.load_ema(tmp_path / "run")


def test_an_averager_that_was_never_updated_is_no_average(tmp_path):
    state = training_state(40)
    state["ema_params"] = jax_ema.averager(0.9).init(weights())
    checkpoint.save(tmp_path / "idle", state)
    assert_same(jax_ema.read(tmp_path / "idle").weights()["scale"], state["params"]["scale"])
    with pytest.raises(CheckpointError, match="never updated"):
        checkpoint.load_ema(tmp_path / "idle")
    state["ema_params"] = jax_ema.set_ema(state["ema_params"], weights(), count=0)
    checkpoint.save(tmp_path / "set", state)
    assert_same(checkpoint.load_ema(tmp_path / "set"), weights())


def test_a_link_that_averages_no_weight_is_no_average(tmp_path):
    state = training_state(40)
    link = jax_ema.ema(0.9).init(state["params"])
    holes = {"ema": jax.tree.map(lambda _: optax.MaskedNode(), state.pop("ema_params"))}
    state["opt_state"] = state["opt_state"], link._replace(weight_ema=holes, count=jnp.int32(40))
    checkpoint.save(tmp_path / "run", state)
    ckpt = jax_ema.read(tmp_path / "run")
    with pytest.raises(CheckpointError, match="covers no weight"):
        ckpt.ema()
    with pytest.warns(EmaWarning, match="covers no weight"):
        assert_same(ckpt.weights()["scale"], state["params"]["scale"])


def test_flaxs_statistics_that_were_never_updated(tmp_path):
    def variables(shift, mean, variance):
        statistics = {"norm": {"mean": jnp.full(8, mean, "f4"), "var": jnp.full(8, variance, "f4")}}
        return {"params": moved(weights(), shift), "batch_stats": statistics}

    checkpoint.save(tmp_path / "run", {"model": variables(0, 2, 3), "ema": variables(0.01, 0, 1)})
    assert_same(checkpoint.load_ema(tmp_path / "run"), variables(0.01, 2, 3))


def test_a_folders_number_is_no_step_if_it_is_the_epoch(tmp_path):
    for name, more in {"a": {}, "b": {"epoch": 3}, "c": {"train_state": {"step": 90}}}.items():
        checkpoint.save(tmp_path / name / "3", {"params": weights()} | more)
    assert [jax_ema.read(tmp_path / name).step for name in "abc"] == [3, None, 90]


@pytest.mark.parametrize("inner", [ADAM, optax.sgd(0.1)], ids=["adam", "sgd"])
@pytest.mark.parametrize(("calls", "updates"), [(1, 0), (6, 2), (7, 2)])
def test_the_step_of_a_run_that_accumulates_counts_its_updates(tmp_path, inner, calls, updates):
    tx = optax.MultiSteps(inner, 3).gradient_transformation()
    state = TrainState.create(apply_fn=None, params=weights(), tx=tx)
    for _ in range(calls):
        state = state.apply_gradients(grads=weights())
    checkpoint.save(tmp_path / "run", state)
    assert jax_ema.read(tmp_path / "run").step == updates
    checkpoint.save(tmp_path / "new_optimizer", state.replace(step=1000 + calls + 1))
    assert jax_ema.read(tmp_path / "new_optimizer").step == 1000 + calls + 1


def test_a_pickled_state_under_shard_over(tmp_path):
    params = jax.device_put(weights(), jax.NamedSharding(mesh_of(2), jax.P()))
    params, state = train(optax.chain(optax.sgd(1.0), jax_ema.ema(0.5, shard_over="x")), params, 1)
    run = jax.device_get({"params": params, "opt_state": state})
    (tmp_path / "run.pkl").write_bytes(pickle.dumps(run))
    ckpt = jax_ema.read(tmp_path / "run.pkl")
    assert_close(ckpt.weights()["scale"], (weights()["scale"] + run["params"]["scale"]) / 2)
    assert (ckpt.count(), ckpt.settings["every"]) == (1, 1)


def test_the_fields_that_pickles_lose_are_optaxs_own():
    modules = (optax, optax.contrib, optax.transforms, optax.transforms._monitoring, jax_ema)
    classes = {
        name: getattr(module, name)
        for module in modules
        for name in dir(module)
        if name in jax_objects.FIELDS
    }
    newer = {"GaLoreState", "MonitorState"}  # Optax 0.2.6 lacks them.
    assert jax_objects.FIELDS.keys() - classes.keys() <= newer
    for name in jax_objects.FIELDS.keys() & classes.keys():
        assert classes[name]._fields == jax_objects.FIELDS[name]


def test_a_frozen_average_among_runs_that_vmap_has_stacked(tmp_path):
    def run(decay):
        average = jax_ema.averager(decay)
        return average.update(weights(seed=1), average.init(weights()))

    checkpoint.save(tmp_path / "run", {"average": jax.vmap(run)(jnp.array([0.5, 1.5]))})
    with pytest.raises(CheckpointError, match="above 1"):
        checkpoint.load_ema(tmp_path / "run")


def test_stale_statistics_are_taken_at_the_callers_word_in_each_call(tmp_path):
    statistics = {"mean": jnp.zeros(8), "var": jnp.ones(8), "scale": jnp.arange(8.0)}
    for step in (10, 20):
        average = {"norm": statistics} | moved(weights(), step / 1000)
        checkpoint.save(tmp_path / str(step), {"ema_params": average, "step": step})
    with pytest.raises(CheckpointError, match='buffers="stored"'):
        checkpoint.load_ema(tmp_path)
    assert_same(checkpoint.load_ema(tmp_path, buffers="stored"), average)
    with pytest.raises(CheckpointError, match='buffers="stored"'):
        posthoc.read(tmp_path, decay=0.9)
    found = posthoc.weights(posthoc.read(tmp_path, decay=0.9, buffers="stored"), 0.9)
    np.testing.assert_allclose(found["scale"], average["scale"], rtol=1e-5)
