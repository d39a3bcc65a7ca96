"""The optimizer's last step, as each of Optax's optimizers stores it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from healthy_inputs import jax_runs, trials
from support import assert_same

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc

OPTIMIZERS = jax_runs.list_optimizers()


@pytest.mark.usual_cases("adam", "lars", "rmsprop with momentum", "sm3", "a flat chain")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimizer_turns_the_copies_round(tmp_path, name):
    for number, trial in enumerate(jax_runs.list_trials(name, OPTIMIZERS[name])):
        (tmp_path / str(number)).mkdir()
        assert trials.judge(trial, tmp_path / str(number)).outcome in ("right", "warned")


@pytest.mark.parametrize("name", ["adam", "sgd with momentum", "lion"])
def test_exchanged_copies_are_refused_until_the_caller_says(tmp_path, name):
    params, state, average = jax_runs.train(OPTIMIZERS[name])
    checkpoint.save(tmp_path / "run", {"params": average, "opt_state": state, "ema": params})
    with pytest.raises(CheckpointError, match="exchanged=True"):
        checkpoint.load_ema(tmp_path / "run")
    assert_same(checkpoint.load_ema(tmp_path / "run", exchanged=True), average)
    assert_same(checkpoint.load_ema(tmp_path / "run", exchanged=False), params)
    assert_same(checkpoint.load_ema(tmp_path / "run", layout={"ema": "params"}), average)


def test_adopt_takes_the_callers_word_too(tmp_path):
    ascent = optax.chain(optax.scale(-1), optax.adam(-1e-3))  # Its momentum has the other sign.
    params, state, average = jax_runs.train(ascent)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state, "ema": average})
    like = {"params": params, "opt_state": optax.chain(ascent, jax_ema.ema()).init(params)}
    with pytest.raises(CheckpointError, match="exchanged=False"):
        checkpoint.adopt(tmp_path / "run", like)
    adopted = checkpoint.adopt(tmp_path / "run", like, exchanged=False)
    assert_same(jax_ema.ema_params(adopted), average)
    with pytest.raises(CheckpointError, match="were exchanged"):
        checkpoint.adopt(tmp_path / "run", like, exchanged=True)


@pytest.mark.parametrize("is_debiased", [False, True])
def test_post_hoc_asks_whether_optaxs_form_is_debiased(tmp_path, is_debiased):
    path = 1 + np.random.default_rng(0).normal(scale=0.01, size=(201, 16, 16)).cumsum(0)
    link = optax.ema(0.99)
    state = link.init(jnp.zeros((16, 16)))
    for step in range(1, 201):
        debiased, state = link.update(jnp.asarray(path[step], "f4"), state)
        if step % 20 == 0:
            stored = {
                "count": state.count,
                "ema": {"kernel": debiased if is_debiased else state.ema},
            }
            tree = {"params": {"kernel": path[step].astype("f4")}, "ema_state": stored}
            checkpoint.save(tmp_path / str(step), tree | {"step": step})

    def debiasing(t):
        return 1 - 0.01 / (1 - 0.99 ** (t + 1))

    rule = debiasing if is_debiased else 0.99
    with pytest.raises(CheckpointError, match=r"may lack.*debias=True.*debias=False"):
        posthoc.read(tmp_path, decay=rule)
    run = posthoc.read(tmp_path, decay=rule, debias=not is_debiased)
    np.testing.assert_allclose(posthoc.weights(run, debiasing)["kernel"], debiased, atol=1e-4)
