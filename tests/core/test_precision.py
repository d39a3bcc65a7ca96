"""Rounding error over long runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from drift import drifting, error, ours
from support import bits, mesh_of, spread

import jax_ema
from jax_ema import schedules

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def history():
    return drifting()


@pytest.mark.parametrize(
    ("decay", "options", "bound"),
    [
        (0.9999, {}, 5e-6),
        (0.99999, {}, 3e-5),
        (0.9999, {"compensated": True}, 3e-7),
        (0.99999, {"compensated": True}, 3e-7),
        (0.9999, {"dtype": "bfloat16"}, 9e-3),
        (0.99999, {"dtype": "bfloat16"}, 9e-3),
        *((0.9999, {"dtype": "bfloat16", "every": every}, 9e-3) for every in (2, 8, 10, 34)),
        (0.9999, {"dtype": "bfloat16", "compensated": True}, 3e-3),
    ],
)
def test_error_after_200000_steps(history, decay, options, bound):
    assert error(ours(history, decay, **options), history, decay) < bound


def step_toward(target, dtype, steps=10_000):
    history = np.full((steps + 1, 4), target, dtype)
    history[0] = 1
    return history


def test_compensation_adds_up_steps_below_float32_resolution():
    found = ours(step_toward(1.0005, "f4"), 0.9999, compensated=True)
    np.testing.assert_allclose(found, 1.000316, atol=3e-7)


def test_bfloat16_weights_get_a_float32_average_that_moves():
    found = ours(step_toward(2, jnp.bfloat16, 1000), 0.9999)
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, 2 - 0.9999**1000, rtol=1e-5)


def test_debiasing_stays_exact_over_a_long_run(history):
    shares = 0.99999 ** np.arange(len(history) - 1)[::-1]
    exact = shares @ history[1:] / shares.sum()
    found = ours(history, 0.99999, debias=True, compensated=True)
    assert np.linalg.norm(found - exact) / np.linalg.norm(exact) < 3e-7


def follow(start, target, decay, count=0, steps=100_000, **options):
    """The average after so many calls toward fixed weights, with any residual added."""
    average = jax_ema.averager(decay, **options)
    state = jax_ema.set_ema(average.init(start), start, count=count)
    state = jax.lax.fori_loop(0, steps, lambda _, state: average.update(target, state), state)
    return sum(np.asarray(x, "c16") for x in (state.weight_ema["ema"], *state.residual.values()))


# The share of the way that each schedule covers in 100,000 calls, from a count.
SLOW = {
    "constant": (0.99999, 0, 1 - 0.99999**100_000),
    "power": (schedules.power(gamma=6.94), 10**7, 1 - 1.01**-7.94),
    "optax": (optax.constant_schedule(1 - 2**-20), 0, 1 - (1 - 2**-20) ** 100_000),
}


@pytest.mark.parametrize("options", [{}, {"every": 4}, {"offload": True}], ids="-".join)
@pytest.mark.parametrize("case", SLOW)
def test_float32_does_not_stall(case, options):
    decay, count, share = SLOW[case]
    # The spacing changes at a power of two. These lie on one, or cross one from either side.
    start = np.array([1, 1, -2, 0.9999, 1.0001, 0.3, -7e-9, 5e9], "f4")
    target = start * np.array([1.002, 0.998, 1.002, 1.002, 0.998, 1.002, 0.998, 1.002], "f4")
    found = follow(start, target, decay, count, **options)
    np.testing.assert_allclose((found - start) / (target - start), share, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nor_does_a_residual(dtype):
    """Each step is 2e-11, below the spacing of a residual that has grown to 6e-9 or to 2e-4."""
    start = np.ones(1, "f4")
    average = jax_ema.averager(1 - 1e-8, compensated=True, dtype=dtype)
    first = average.init(start + np.float32(2**-10))
    last = jax.lax.fori_loop(
        0, 100_000, lambda _, state: average.update(start + 0.003, state), first
    )
    before, after = (
        np.asarray(s.weight_ema["ema"], "f8") + np.asarray(s.residual["ema"], "f8")
        for s in (first, last)
    )
    np.testing.assert_allclose(after - before, 1e-3 * (0.003 - 2**-10), rtol=0.02)


def test_nor_do_complex_weights():
    start = np.array([1 + 3j], "c8")
    found = follow(start, start + np.complex64(0.002 - 0.004j), 0.99999)
    np.testing.assert_allclose(found - start, 0.632 * (0.002 - 0.004j), rtol=2e-3)


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"dtype": "bfloat16"}], ids=str)
def test_frozen_weights_hold_still_under_the_dither(options):
    frozen = np.array([1, -0.5, 0, 3, 2.0**127, -np.inf], "f4")
    assert follow(frozen, frozen, 1 - 1e-7, steps=2000, **options).tolist() == frozen.tolist()


@pytest.mark.usefixtures("on_cpu")
def test_the_dither_does_not_depend_on_the_device_count():
    start = np.linspace(0.5, 1.5, 64, dtype="f4")
    split = spread((start, 1.005 * start), mesh_of(8))
    found = follow(*split, 1 - 2**-20, steps=2000)
    assert (found != start).all()
    assert found.tolist() == follow(start, 1.005 * start, 1 - 2**-20, steps=2000).tolist()


@pytest.mark.usefixtures("on_cpu")
def test_decay_0_9999_is_not_dithered(history):
    """XLA fuses the product into the sum on some CPUs. Every bit must follow one of the two."""
    rate = np.float32(1 - 0.9999)
    separate = fused = history[0]
    for weight in history[1:2000]:
        separate = separate - rate * (separate - weight)
        fused = (fused - rate * (fused - weight).astype("f8")).astype("f4")
    assert bits(ours(history[:2000], 0.9999)) in (bits(separate), bits(fused))


@pytest.mark.parametrize("weight_type", ["float32", "float16"])
@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"start": 1}], ids="-".join)
def test_bfloat16_storage_keeps_the_extremes_finite(options, weight_type):
    extremes = jnp.array([np.finfo(weight_type).min, np.finfo(weight_type).max], weight_type)
    link = jax_ema.ema(0.9, dtype="bfloat16", **options)
    states = [link.init(extremes), jax_ema.set_ema(link.init(0 * extremes), extremes, count=3)]
    states += [link.update(0 * extremes, state, extremes)[1] for state in states]
    for state in states:
        for like in (None, extremes):
            found = np.asarray(jax_ema.ema_params(state, like), "f8")
            np.testing.assert_allclose(found, np.asarray(extremes, "f8"), rtol=2**-7)
