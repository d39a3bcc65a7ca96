"""The presets whose libraries are not installed here, against their published formulas."""

import math

import jax
import numpy as np
import pytest

from jax_ema import presets

# The preset, and the library's decay on call n = 1, 2, ...
CASES = {
    "lit_ema": (presets.lit_ema(), lambda n: min(0.9999, (n + 1) / (n + 10))),
    "lit_ema odd": (presets.lit_ema(0.9), lambda n: min(0.9, (n + 1) / (n + 10))),
    "lit_ema level": (presets.lit_ema(use_num_updates=False), lambda n: 1 - 1.0001659e-4),
    "mmengine": (presets.mmengine(), lambda n: 0 if n == 1 else 0.9998),
    "mmengine odd": (
        presets.mmengine(0.05, interval=3, gamma=7),
        lambda n: 0 if n == 1 else 1 if (n - 1) % 3 else 1 - max(0.05, 7 / (7 + n - 1)),
    ),
    "ultralytics": (presets.ultralytics(), lambda n: 0.9999 * (1 - math.exp(-n / 2000))),
    "ultralytics odd": (presets.ultralytics(0.99, 13), lambda n: 0.99 * (1 - math.exp(-n / 13))),
    "edm": (presets.edm(), lambda n: 0.5 ** (512 / max(1e-8, min(5e5, 0.05 * 512 * (n - 1))))),
    "edm odd": (
        presets.edm(32, 0.3, 0.1),
        lambda n: 0.5 ** (32 / max(1e-8, min(300, 3.2 * (n - 1)))),
    ),
    "stylegan3": (
        presets.stylegan3(32),
        lambda n: 0.5 ** (32 / max(1e-8, min(1e4, 1.6 * (n - 1)))),
    ),
    "mmdetection": (
        presets.mmdetection(0.01, gamma=50),
        lambda n: 0 if n == 1 else 1 - (0.99 * math.exp(-n / 50) + 0.01),
    ),
    "edm level": (presets.edm(32, 10, None), lambda n: 0.5 ** (32 / 10_000)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_preset_follows_its_formula(name):
    preset, formula = CASES[name]
    expected = [1 - formula(n) for n in range(1, 601)]
    np.testing.assert_allclose(jax.vmap(preset.rate)(np.arange(600)), expected, rtol=3e-6)
