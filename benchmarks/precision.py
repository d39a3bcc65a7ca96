"""Relative error against float64 after 200,000 steps of drifting weights, beside the peers.

Usage: python benchmarks/precision.py
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from diffusers.training_utils import EMAModel
from drift import drifting, error, ours
from ema_pytorch import EMA
from flax import nnx
from measure import machine, table
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage

import jax_ema

Start = Callable[[torch.nn.Module, float], tuple[Callable[[], object], torch.Tensor]]


def flax_peer(history: np.ndarray, decay: float) -> jax.Array:
    def step(average: nnx.EMA, weight: jax.Array) -> tuple[nnx.EMA, None]:
        average.update({"w": nnx.Param(weight)})
        return average, None

    average = nnx.EMA({"w": nnx.Param(jnp.asarray(history[0]))}, decay)
    return jax.tree.leaves(jax.lax.scan(step, average, history[1:])[0])[0]


def lucidrains(model: Any, decay: float) -> Any:
    average = EMA(model, beta=decay, min_value=decay, update_every=1, update_after_step=0)
    return average.update, average.ema_model[0]


def diffusers(model: Any, decay: float) -> Any:
    average = EMAModel(list(model), decay, min_decay=decay)
    return lambda: average.step(list(model)), average.shadow_params[0]


def torch_ema(model: Any, decay: float) -> Any:
    average = ExponentialMovingAverage(list(model), decay, use_num_updates=False)
    return average.update, average.shadow_params[0]


def averaged_model(model: Any, decay: float) -> Any:
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    return lambda: average.update_parameters(model), average.module[0]


def torch_peer(start: Start, dtype: torch.dtype = torch.float32) -> Callable[..., Any]:
    def run(history: np.ndarray, decay: float) -> Any:
        weights = torch.tensor(history).to(dtype)
        model = torch.nn.ParameterList([weights[0].clone()])
        update, average = start(model, decay)
        for weight in weights:  # The first call only copies, or changes nothing.
            model[0].data.copy_(weight)
            update()
        return average.detach().double().numpy()

    return run


if __name__ == "__main__":
    machine()
    history, decays = drifting(), (0.9999, 0.99999)
    cases = {
        "jax_ema": ours,
        "jax_ema, compensated": lambda *run: ours(*run, compensated=True),
        "jax_ema, bfloat16 storage": lambda *run: ours(*run, dtype="bfloat16"),
        "jax_ema, bfloat16, every=10": lambda *run: ours(*run, dtype="bfloat16", every=10),
        "nnx.EMA": flax_peer,
        "ema-pytorch": torch_peer(lucidrains),
        "diffusers EMAModel": torch_peer(diffusers),
        "torch-ema": torch_peer(torch_ema),
        "AveragedModel": torch_peer(averaged_model),
        "AveragedModel in bfloat16": torch_peer(averaged_model, torch.bfloat16),
    }
    rows = [
        (n, *(f"{error(run(history, d), history, d):.1e}" for d in decays))
        for n, run in cases.items()
    ]
    table(["Average", *(f"Decay {decay}" for decay in decays)], rows)

    late, exact = 10**7, 1 - (1 - 1 / (10**7 + 1)) ** 7.9372
    found = float(jax_ema.schedules.power(gamma=6.9372).rate(late))
    print(f"\nA power schedule's 1 - d at step {late:,} is off by {abs(found / exact - 1):.1e}")
