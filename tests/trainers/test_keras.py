"""Keras validates its own average, ends with it, and saves it where `read` finds it."""

import numpy as np
import pytest
from pages import run_section

import jax_ema


def test_the_average_in_the_checkpoint_is_the_one_that_fit_ends_with(my_data):
    x, y = my_data.x, my_data.y = [np.random.default_rng(n).normal(size=(64, n)) for n in (4, 2)]
    model = run_section("trainers.md", "Keras")["model"]
    kernel, bias = model.get_weights()
    assert model.history.history["val_loss"][-1] == pytest.approx(
        ((x @ kernel + bias - y) ** 2).mean(), rel=1e-5
    )
    published, trained = jax_ema.read("keras_average").ema(), jax_ema.read("keras_run").online()
    for name, expected in (("sequential.head.kernel", kernel), ("sequential.head.bias", bias)):
        np.testing.assert_array_equal(published[name], expected)
        assert np.abs(trained[name] - expected).min() > 1e-4
