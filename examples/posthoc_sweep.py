"""Trains once, then chooses the average's width and plots the sweep.

Usage: python examples/posthoc_sweep.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from toy_flow import Flow, held_out_loss, train

import jax_ema
from jax_ema import posthoc

folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/posthoc")
decays = posthoc.profiles()
model = Flow(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.chain(optax.adam(5e-3), jax_ema.ema(decays)), wrt=nnx.Param)

with posthoc.Snapshots(folder / "snapshots", decays) as snapshots:
    for _ in range(24):
        train(model, optimizer, steps=200)
        snapshots.save(optimizer)

result = posthoc.sweep(folder / "snapshots", held_out_loss, np.arange(2, 21) / 100, like=model)
print(result)
print(f"Without an average the loss is {held_out_loss(model):.5f}")
result.plot(folder / "sweep.png")
print(f"Wrote {folder / 'sweep.png'}")
