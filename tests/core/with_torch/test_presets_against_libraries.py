"""Each preset beside the real library, call for call."""

import jax
import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel
from ema_pytorch import EMA, KarrasEMA
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage
from torch_support import timm_ema

import jax_ema
from jax_ema import presets


def lucidrains(cls):
    def start(model, **arguments):
        average = cls(model, **arguments)
        return lambda n: average.update(), average.ema_model[0]

    return start


def diffusers(model, **arguments):
    average = EMAModel(model.parameters(), **arguments)
    return lambda n: average.step(model.parameters()), average.shadow_params[0]


def torch_ema(model, **arguments):
    average = ExponentialMovingAverage(model.parameters(), **arguments)
    return lambda n: average.update(), average.shadow_params[0]


def timm(model, **arguments):
    average = timm_ema()(model, **arguments)
    return lambda n: average.update(model, step=n), average.module[0]


def averaged_model(model, **arguments):
    plain = arguments == {"decay": None}
    average = AveragedModel(
        model, multi_avg_fn=None if plain else get_ema_multi_avg_fn(**arguments)
    )
    return lambda n: average.update_parameters(model), average.module[0]


ODD_RAMP = {"update_after_step": 7, "inv_gamma": 2.5, "power": 0.75}
CASES = [
    (presets.ema_pytorch, lucidrains(EMA), {}),
    (
        presets.ema_pytorch,
        lucidrains(EMA),
        {"beta": 0.95, "update_every": 3, "min_value": 0.6, **ODD_RAMP},
    ),
    (presets.ema_pytorch, lucidrains(EMA), {"beta": 0.5, "update_every": 1, "min_value": 0.6}),
    (presets.ema_pytorch, lucidrains(EMA), {"beta": 1.0, "update_after_step": 25}),
    (presets.karras_ema, lucidrains(KarrasEMA), {"sigma_rel": 0.1}),
    (presets.karras_ema, lucidrains(KarrasEMA), {"gamma": 2.5, "update_every": 1}),
    (presets.diffusers, diffusers, {}),
    (presets.diffusers, diffusers, {"decay": 0.9, "min_decay": 0.4, "update_after_step": 5}),
    (
        presets.diffusers,
        diffusers,
        {"decay": 0.95, "min_decay": 0.4, "use_ema_warmup": True, **ODD_RAMP},
    ),
    (presets.diffusers, diffusers, {"decay": 0.5, "min_decay": 0.8, "use_ema_warmup": True}),
    (presets.torch_ema, torch_ema, {"decay": 0.95}),
    (presets.torch_ema, torch_ema, {"decay": 0.95, "use_num_updates": False}),
    (presets.timm, timm, {}),
    (presets.timm, timm, {"decay": 0.5, "min_decay": 0.8, "update_after_step": 4}),
    (
        presets.timm,
        timm,
        {
            "decay": 0.95,
            "min_decay": 0.4,
            "use_warmup": True,
            "warmup_gamma": 3,
            "warmup_power": 0.8,
        },
    ),
    (presets.averaged_model, averaged_model, {}),
    (presets.averaged_model, averaged_model, {"decay": 0.7}),
    (presets.averaged_model, averaged_model, {"decay": None}),
]


@pytest.mark.parametrize(("preset", "library", "arguments"), CASES)
def test_a_preset_matches_its_library(preset, library, arguments):
    history = np.random.default_rng(0).normal(size=(421, 5)).astype("f4")
    model = torch.nn.ParameterList([torch.tensor(history[0], dtype=torch.float64)])
    update, theirs = library(model, **arguments)
    average = jax_ema.averager(preset(**arguments))

    def step(state, weight):
        state = average.update(weight, state)
        return state, jax_ema.ema_params(state)

    ours = np.asarray(jax.lax.scan(step, average.init(history[0]), history[1:])[1])
    for n, weight in enumerate(history[1:], 1):
        model[0].data.copy_(torch.tensor(weight))
        update(n)
        np.testing.assert_allclose(ours[n - 1], theirs.detach(), atol=3e-6, err_msg=f"call {n}")


@pytest.mark.parametrize(
    ("arguments", "period"),
    [
        ({}, 10),
        ({"update_after_step": 7, "update_every": 1}, 4),
        ({"update_after_step": 20, "update_every": 4}, 6),
        ({"update_after_step": 0, "update_every": 3, "beta": 0.7}, 1),
    ],
)
@pytest.mark.parametrize("share", [None, 0.25])
def test_switching_matches_ema_pytorch(arguments, period, share):
    steps = np.random.default_rng(0).normal(size=(150, 5)).astype("f4")
    model = torch.nn.ParameterList([torch.zeros(5, dtype=torch.float64)])
    switching = {
        "update_model_with_ema_every": period,
        "update_model_with_ema_beta": 1 - (share or 1),
    }
    theirs = EMA(model, **switching, **arguments)
    link = jax_ema.ema(presets.ema_pytorch(**arguments), switch_every=period, switch_share=share)

    def step(carry, update):
        update, state = link.update(update, carry[1], carry[0])
        return (carry[0] + update, state), (carry[0] + update, jax_ema.ema_params(state))

    first = np.zeros(5, "f4")
    ours = np.stack(jax.lax.scan(step, (first, link.init(first)), steps)[1], axis=1)
    for n, update in enumerate(steps):
        model[0].data += torch.tensor(update)
        theirs.update()
        both = model[0].detach(), theirs.ema_model[0]
        np.testing.assert_allclose(ours[n], np.stack(both), atol=2e-5, err_msg=f"call {n + 1}")
