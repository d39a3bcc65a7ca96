"""The update rule and its options, against float64 NumPy and arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    allow_float64,
    assert_close,
    assert_same,
    gradients,
    reference,
    repeat,
    stepper,
    train,
    weights,
)

import jax_ema
from jax_ema import schedules

pytestmark = pytest.mark.optimized
DECAYS = {
    "zero": (0.0, 0.0),
    "one": (1.0, 1.0),
    "constant": (0.9, 0.9),
    "warmup": (schedules.warmup(0.8), lambda t: min(0.8, (t + 1) / (t + 10))),
    "uniform": (schedules.uniform(), lambda t: t / (t + 1)),
    "optax": (optax.linear_schedule(0.5, 0.95, 9), lambda t: 0.5 + 0.05 * min(t, 9)),
}


def averaged(history, *args, **options):
    average = jax_ema.averager(*args, **options)
    state = average.init(history[0])
    for tree in history[1:]:
        state = average.update(tree, state)
    return jax_ema.ema_params(state)


@settings(max_examples=40)
@given(
    names=st.lists(st.sampled_from(list(DECAYS)), min_size=1, max_size=2, unique=True),
    timing=st.fixed_dictionaries(
        {"every": st.integers(1, 4), "start": st.integers(0, 5), "debias": st.booleans()}
    ),
    compensated=st.booleans(),
    offload=st.booleans(),
    dtype=st.sampled_from([None, "float32", "bfloat16"]),
    masked=st.booleans(),
)
def test_any_options_match_float64_at_every_call(
    names, timing, compensated, offload, dtype, masked
):
    history = np.random.default_rng(0).normal(size=(15, 6)).astype("f4")
    average = jax_ema.averager(
        {name: DECAYS[name][0] for name in names},
        mask={"w": True, "other": not masked},
        compensated=compensated,
        offload=offload,
        dtype=dtype,
        **timing,
    )
    state = average.init({"w": history[0], "other": history[0]})
    for n, weight in enumerate(history[1:], 1):
        state = average.update({"w": weight, "other": weight}, state)
        assert state.count == n
        for name in names:
            found = jax_ema.ema_params(state, name=name)
            expected = reference(history[: n + 1], DECAYS[name][1], **timing)
            assert_close(found["w"], expected, 3e-2 if dtype == "bfloat16" else 3e-6)
            assert (found["other"] is None) == masked


def test_the_link_averages_the_new_weights_and_passes_updates_through():
    plain, tx = optax.adamw(0.1), optax.chain(optax.adamw(0.1), jax_ema.ema(0.8))
    step, carry, history = stepper(plain), (weights(), plain.init(weights())), []
    for _ in range(7):
        history.append(np.array(carry[0]["scale"]))
        last, carry = jax.tree.map(jnp.copy, carry[0]), step(carry)
    params, state = train(tx, weights(), 6)
    assert_same(params, last)
    assert_close(jax_ema.ema_params(state)["scale"], reference(history, 0.8))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("plain", [optax.adam(0.1), optax.sgd(0.1, 0.9)], ids=["adam", "sgd"])
def test_the_link_changes_no_bit_of_a_weight_of_any_size(plain):
    """Small leaves get kernels of another kind, in which a fused multiply-add is easily lost."""

    def first():
        return [
            jnp.sin(jnp.arange(1.0, size + 1) + n) for n, size in enumerate([1, 1, 1, 2, 7, 99])
        ]

    assert_same(
        train(optax.chain(plain, jax_ema.ema()), first(), 20)[0], train(plain, first(), 20)[0]
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_decay_zero_copies_the_rounded_weights_exactly(dtype):
    params, state = train(optax.chain(optax.sgd(0.37), jax_ema.ema(0.0)), weights(dtype), 3)
    assert_same(jax_ema.ema_params(state), jax.tree.map(lambda p: p.astype("f4"), params))


@pytest.mark.parametrize(
    "options", [{}, {"every": 3}, {"debias": True}, {"compensated": True}, {"dtype": "bfloat16"}]
)
def test_a_constant_leaf_stays_bit_identical(options):
    leaf = jnp.append(weights()["dense"]["kernel"], jnp.array([-0.0, -jnp.inf]))
    assert_same(averaged([leaf] * 200, 0.9, **options), leaf.astype(options.get("dtype", "f4")))


@pytest.mark.parametrize(
    "options", [{}, {"start": 9}, {"compensated": True}, {"dtype": "bfloat16"}]
)
def test_a_non_finite_element_never_enters(options):
    bad = jnp.array([jnp.nan, jnp.inf, -jnp.inf, 3.0])
    found = averaged([jnp.ones(4), bad], 0.5, **options)
    assert found.tolist() == [1, 1, 1, 3 if "start" in options else 2]


def test_integers_booleans_and_keys_are_copied_and_complex_is_averaged():
    def tree(n):
        key = jax.random.key(n)
        return {"i": jnp.int32(n), "b": jnp.array(n > 0), "k": key, "c": jnp.array(n * (1 + 2j))}

    found = averaged([tree(0), tree(4)], 0.5, dtype="bfloat16", compensated=True)
    assert found.pop("c") == 2 + 4j
    assert_same(found, {name: tree(4)[name] for name in "ibk"})


def test_float64_weights_keep_float64_precision():
    with allow_float64():
        history = np.random.default_rng(0).normal(size=(20, 3))
        found = averaged(history, 0.9, every=2, debias=True)
        assert_close(found, reference(history, 0.9, every=2, debias=True), 1e-12)


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"offload": True}], ids=str)
@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_partial_switch_starts_from_the_weights_after_the_step(options, share):
    make = optax.inject_hyperparams(jax_ema.ema) if share else jax_ema.ema
    link, params = make(0.5, switch_every=2, switch_share=float(share), **options), jnp.zeros(2)
    state, update = link.init(params), jax.jit(link.update)
    for _ in range(2):
        updates, state = update(jnp.full(2, 8.0), state, params)
        params += updates
    average = 12 if "every" in options else 10
    assert_close(jax_ema.ema_params(state), average)
    assert_close(params, 16 + share * (average - 16))


def test_switch_every_moves_the_weights_onto_the_average():
    tx = optax.chain(optax.sgd(1.0), jax_ema.ema(0.5, switch_every=2))
    params = jnp.array(8.0)
    state, seen = tx.init(params), []
    for _ in range(4):
        updates, state = tx.update(jnp.array(2.0), state, params)
        params = params + updates
        seen.append((float(params), float(jax_ema.ema_params(state))))
    assert seen == [(6, 7), (5.5, 5.5), (3.5, 4.5), (3, 3)]


def test_set_ema_ends_debiasing_and_clears_the_carried_error():
    average = jax_ema.averager(
        {"a": 0.5, "b": 0.5}, debias=True, compensated=True, dtype="bfloat16"
    )
    before = average.init(jnp.array(1.001))
    state = jax_ema.set_ema(before, jnp.array(4.0), count=7, name="a")
    assert (state.residual["a"], before.count) == (0, 0)
    assert before.residual["a"] != 0
    state = average.update(jnp.array(2.0), state)
    assert (state.count, state.weight_ema["a"], state.weight_ema["b"]) == (8, 3, 2)


def test_the_state_records_its_settings_and_last_decay():
    _, state = train(jax_ema.ema(0.5, every=2, start=1, debias=True), weights(), 4)
    assert (state.every, state.start, state.debias, state.last_decay["ema"]) == (2, 1, True, 0.25)


def test_the_result_survives_a_later_donating_step():
    tx = jax_ema.ema(0.5, mask={"dense": True, "scale": False})
    carry = train(tx, weights(), 1)
    results = jax_ema.ema_params(carry[1]), jax_ema.ema_params(carry[1], carry[0])
    before = jax.tree.map(np.array, results)
    repeat(stepper(tx), carry, 2)
    assert_same(results, before)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"decay": 1.5}, ValueError, r"decay must be in \[0, 1\]"),
        ({"decay": float("nan")}, ValueError, "decay"),
        ({"decay": "0.9"}, TypeError, "number"),
        ({"decay": schedules.uniform}, TypeError, r"uniform\(\.\.\.\)"),
        ({"decay": {}}, ValueError, "at least one"),
        ({"every": 0}, ValueError, "every"),
        ({"every": 2.5}, TypeError, "integer"),
        ({"start": -1}, ValueError, "start"),
        ({"debias": "no"}, TypeError, "True or False"),
        ({"dtype": "float16"}, ValueError, "bfloat16"),
        ({"dtype": "float64"}, ValueError, "x64"),
        ({"every": 2, "switch_every": 3}, ValueError, "multiple"),
        ({"switch_share": 0.5}, ValueError, "needs switch_every"),
        ({"switch_every": 1, "switch_share": 1.5}, ValueError, r"switch_share must be in \[0, 1\]"),
        ({"decay": {"a": 0.1, "b": 0.2}, "switch_every": 3}, ValueError, "single"),
    ],
)
def test_a_wrong_argument_raises_when_the_link_is_built(arguments, error, text):
    with pytest.raises(error, match=text):
        jax_ema.ema(**arguments)


def test_a_tree_that_does_not_match_names_the_leaves():
    link, params = jax_ema.ema(), weights()
    state = link.init(params)
    grown = params | {"encoder": jnp.ones(3), "scale": jnp.ones(9)}
    for call in (
        lambda: link.update(gradients(grown), state, grown),
        lambda: jax_ema.ema_params(state, grown),
        lambda: jax_ema.set_ema(state, grown, count=0),
    ):
        with pytest.raises(ValueError, match=r"(?s)encoder float32\[3\].*scale: float32\[9\]"):
            call()
    with pytest.raises(ValueError, match="opt_state, params"):
        link.update(params, state)


def test_a_wider_mask_does_not_pass_silently_over_an_old_state():
    state = jax_ema.ema(mask={"dense": True, "scale": False}).init(weights())
    with pytest.raises(ValueError, match="scale"):
        jax_ema.ema().update(weights(), state, weights())


T = np.array([0, 1, 2, 9, 100, 5000, 10**7])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.warmup(0.9999, 7), np.minimum(0.9999, (T + 1) / (T + 7))),
        (schedules.inverse(0.9999, 2, 0.75, 0.3), np.clip(1 - (1 + T / 2) ** -0.75, 0.3, 0.9999)),
        (schedules.power(gamma=3.5), (T / (T + 1)) ** 4.5),
        (schedules.power(sigma_rel=0.05), (T / (T + 1)) ** 17.9722),
        (schedules.power(sigma_rel=0.10), (T / (T + 1)) ** 7.9372),
        (schedules.half_life(1e5), np.full(7, 0.5**1e-5)),
        (schedules.half_life(300, 0.1), 0.5 ** (1 / np.clip(0.1 * T, 1e-9, 300))),
        (schedules.cosine(0.9, 1, 200), 1 - 0.05 * (1 + np.cos(np.pi * np.minimum(T, 200) / 200))),
        (schedules.uniform(), T / (T + 1)),
    ],
    ids=lambda value: repr(value) if callable(value) else "",
)
def test_schedules_give_the_decay_and_its_complement_precisely(schedule, expected):
    np.testing.assert_allclose([schedule(int(t)) for t in T], expected, atol=2e-6)
    np.testing.assert_allclose(jax.jit(schedule.rate)(T), 1 - expected, rtol=1e-5)


def test_a_width_beyond_the_plain_mean_is_refused():
    with pytest.raises(ValueError, match=r"0\.2887"):
        schedules.power(sigma_rel=0.3)
