"""Rounding error over long runs."""

import jax.numpy as jnp
import numpy as np
import pytest
from drift import drifting, error, ours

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
