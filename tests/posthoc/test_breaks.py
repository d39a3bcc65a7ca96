"""Snapshots of an average that was set, or had another decay, in mid-run."""

import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same, reference

import jax_ema
from jax_ema import EmaWarning, checkpoint, posthoc, schedules

WALK = np.random.default_rng(0).normal(size=(301, 1024)).cumsum(0).astype("f4")


def record(folder, state, until, decay, stored=None, **options):
    update = jax.jit(jax_ema.averager(decay, **options).update)
    with posthoc.Snapshots(folder, stored or decay) as snapshots:
        for count in range(int(state.count) + 1, until + 1):
            state = update({"w": WALK[count]}, state)
            if count % 20 == 0:
                snapshots.save(state)
    return state


def start(decay=0.5):
    return jax_ema.averager(decay).init({"w": jnp.asarray(WALK[0])})


def measure(folder, decay):
    """The true error and the claimed one."""
    true = reference(WALK, decay)
    with warnings.catch_warnings(action="ignore"):
        miss = np.linalg.norm(posthoc.reconstruct(folder, decay, max_error=1)["w"] - true)
    return miss / np.linalg.norm(WALK[-1] - true), posthoc.fit(folder, decay).error


def assert_honest(folder):
    for decay in (0.97, 0.99, 0.995):
        error, claimed = measure(folder, decay)
        assert error < 1.2 * claimed
    assert measure(folder, 0.97)[0] < 0.1


@pytest.mark.usual_cases("100-0.9-0.995", "117-0.995-0.98")
@pytest.mark.parametrize(("old", "new"), [(0.9, 0.995), (0.995, 0.98), (0.98, 0.95)])
@pytest.mark.parametrize("restart", [100, 117])
def test_a_restart_with_another_decay(tmp_path, old, new, restart):
    record(tmp_path, record(tmp_path, start(), restart, old), 300, new)
    assert_honest(tmp_path)
    for count in range(20, 121, 20):  # Each snapshot describes itself.
        shutil.rmtree(tmp_path / str(count))
    assert_honest(tmp_path)


def test_a_schedule_for_the_whole_run_leaves_nothing_unknown(tmp_path):
    whole = optax.join_schedules([lambda _: 0.9, lambda _: 0.995], [110])
    record(tmp_path, record(tmp_path, start(), 110, 0.9), 300, 0.995, whole)
    error, claimed = measure(tmp_path, 0.99)
    assert error < 0.04 and claimed < 0.04


@pytest.mark.usual_cases(
    "[100]-False-0.995", "[113]-True-power(sigma_rel=0.2)", "[50, 130]-True-0.995"
)
@pytest.mark.parametrize("decay", [0.995, schedules.power(sigma_rel=0.2)], ids=repr)
@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("sets", [[100], [113], [50, 130]], ids=str)
def test_set_ema_in_mid_run(tmp_path, decay, debias, sets):
    state = start()
    for count in sets:
        state = record(tmp_path, state, count, decay, debias=debias)
        state = jax.jit(jax_ema.set_ema)(state, {"w": WALK[count]}, count=state.count)
    record(tmp_path, state, 300, decay, debias=debias)
    assert_honest(tmp_path)


def test_an_adopted_average_of_an_unknown_decay(tmp_path):
    params, old = {"w": jnp.asarray(WALK[110])}, {"w": reference(WALK[:111], 0.9).astype("f4")}
    checkpoint.save(tmp_path / "old", {"params": params, "ema_params": old, "step": 110})
    like = {"params": params, "state": start(), "step": 0}
    state = checkpoint.adopt(tmp_path / "old", like)["state"]
    state = record(tmp_path / "new", state, 300, 0.995)
    assert_honest(tmp_path / "new")
    with pytest.raises(jax_ema.CheckpointError, match="by its name"):
        posthoc.reconstruct(tmp_path / "new", 0.995)
    with pytest.warns(EmaWarning) as caught:
        same = posthoc.reconstruct(tmp_path / "new", 0.995, max_error=0.5)
    assert "39% of the result" in str(caught[-1].message)  # That is 0.995**190.
    assert_same(same, state.weight_ema["ema"])
    assert_same(posthoc.reconstruct(tmp_path / "new", "ema"), same)


def test_an_average_that_joins_a_link_in_mid_run(tmp_path):
    params, decays = {"w": jnp.asarray(WALK[110])}, {"ema": 0.9, "new": 0.995}
    state = record(tmp_path / "first", start(), 110, 0.9)
    checkpoint.save(tmp_path / "old", {"params": params, "state": state})
    like = {"params": params, "state": start(decays)}
    state = checkpoint.restore(tmp_path / "old", like, init_ema_from="params")["state"]
    record(tmp_path / "new", state, 300, decays, {"new": 0.995})
    assert_honest(tmp_path / "new")


@pytest.mark.parametrize("debias", [False, True])
def test_an_average_that_is_set_before_training_has_no_break(tmp_path, debias):
    record(tmp_path, jax_ema.set_ema(start(), {"w": WALK[0]}, count=0), 300, 0.995, debias=debias)
    assert measure(tmp_path, 0.995) == (pytest.approx(0, abs=1e-5), 0)


def test_only_some_of_a_states_averages_are_stored(tmp_path):
    decays = {"kept": 0.99, "other": 0.9}
    state = record(tmp_path, start(decays), 40, decays, {"kept": 0.99})
    assert jax_ema.read(tmp_path).names == ("kept",)
    assert_same(posthoc.reconstruct(tmp_path, "kept"), state.weight_ema["kept"])


@pytest.mark.parametrize("width", [0.15, np.float32(0.15), np.float64(0.15)], ids=repr)
def test_a_width_that_became_a_plain_number_gets_the_right_spelling(tmp_path, width):
    record(tmp_path, start(), 20, 0.9)
    for call in (posthoc.reconstruct, posthoc.weights, posthoc.fit):
        with pytest.raises(ValueError, match=r"schedules\.power\(sigma_rel="):
            call(tmp_path, width)
