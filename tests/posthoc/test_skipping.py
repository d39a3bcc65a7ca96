"""A state stores the decay of its last update. Under some presets, that stands for many calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc, presets

WALK = np.random.default_rng(0).normal(scale=0.01, size=(2001, 512)).cumsum(0).astype("f4")
SKIPPING = presets.mmengine(0.05, interval=10)
LONG_GAPS, SHORT_GAPS = range(500, 2001, 500), range(1800, 2001, 40)


def store(folder, decay, counts, is_released=False, **options):
    """Release 0.2 noted no stride, and 0.1 no share of the initial weights either."""
    average = jax_ema.averager(decay, **options)

    def step(state, weight):
        return (average.update({"w": weight}, state),) * 2

    states = jax.lax.scan(step, average.init({"w": WALK[0]}), WALK[1:])[1]
    for count in counts:
        state = jax.tree.map(lambda leaf, at=count - 1: leaf[at], states)
        if is_released:
            state = state._replace(filled_residual={"ema": jnp.float32(0)})
        checkpoint.save(folder / str(count), {"params": {"w": WALK[count]}, "average": state})
    return state


def find_error(run, decay):
    true = reference(WALK, decay)
    found = posthoc.reconstruct(run, decay)["w"]
    return np.linalg.norm(found - true) / np.linalg.norm(WALK[-1] - true)


@pytest.mark.parametrize("debias", [False, True])
def test_the_state_says_how_often_a_preset_acts(tmp_path, debias):
    state = store(tmp_path / "run", SKIPPING, LONG_GAPS, debias=debias)
    assert find_error(tmp_path / "run", 0.995) < 0.25
    assert find_error(posthoc.read(tmp_path / "run", decay=SKIPPING), 0.995) < 0.25
    assert jax_ema.ema_metrics(state)["initial_share"] == 0
    with pytest.raises(CheckpointError, match="one call in 10"):
        posthoc.read(tmp_path / "run", decay=0.95, check_values=False)
    with pytest.raises(CheckpointError, match="one call in 10"):
        posthoc.Snapshots(tmp_path / "snapshots", 0.95).save(state)


@pytest.mark.usual_cases("0.95-{}", "0.997-{'debias': True}", "0.997-{}")
@pytest.mark.parametrize("options", [{}, {"debias": True}, {"start": 3}, {"every": 4}], ids=str)
@pytest.mark.parametrize("decay", [0.5, 0.95, 0.98, 0.997])
def test_a_constant_decay_needs_no_argument_however_short_it_is(tmp_path, decay, options):
    """The longer ones have yet to forget their start, and so have no room for their stride."""
    state = store(tmp_path, decay, LONG_GAPS, **options)
    np.testing.assert_array_equal(
        posthoc.reconstruct(tmp_path, "ema")["w"], state.weight_ema["ema"]["w"]
    )


@pytest.mark.parametrize("counts", [LONG_GAPS, SHORT_GAPS], ids=["long", "short"])
def test_a_released_run_with_a_preset_needs_it(tmp_path, counts):
    store(tmp_path, SKIPPING, counts, is_released=True)
    for check_values in (True, False):
        with pytest.raises(CheckpointError, match=r"decay=.*about 0\.95, or a preset that skips"):
            posthoc.read(tmp_path, check_values=check_values)
    assert find_error(posthoc.read(tmp_path, decay=SKIPPING), 0.995) < 0.25


def test_a_released_run_needs_its_constant_decay_only_if_the_values_cannot_confirm_it(tmp_path):
    store(tmp_path / "short", 0.995, SHORT_GAPS, is_released=True)
    assert find_error(tmp_path / "short", 0.99) < 0.1
    store(tmp_path / "long", 0.995, LONG_GAPS, is_released=True)
    with pytest.raises(CheckpointError, match="decay="):
        posthoc.read(tmp_path / "long")
    assert find_error(posthoc.read(tmp_path / "long", decay=0.995), 0.996) < 0.25


def test_a_schedule_of_your_own_that_skips_calls_is_asked_for(tmp_path):
    def decay(count):
        return jnp.where(count % 10 == 9, 0.95, 1.0)

    store(tmp_path, decay, LONG_GAPS)
    with pytest.raises(CheckpointError, match="decay="):
        posthoc.read(tmp_path)
    assert find_error(posthoc.read(tmp_path, decay=decay), 0.995) < 0.25
