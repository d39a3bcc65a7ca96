"""Trains a flow model with an average, resumes it from Orbax, and exports it for PyTorch.

Usage: python examples/quickstart.py [FOLDER]
"""

import sys
from pathlib import Path

import optax
from flax import nnx
from toy_flow import Flow, held_out_loss, train

import jax_ema
from jax_ema import checkpoint, pytorch

folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/quickstart")
print(f"Writing under {folder}")
tx = optax.chain(optax.adamw(5e-3), jax_ema.ema(0.998))


def new_run() -> dict:
    model = Flow(nnx.Rngs(0))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}


run = new_run()
train(**run, steps=2500)
checkpoint.save(folder / "halfway", run, overwrite=True)

run = checkpoint.restore(folder / "halfway", new_run())
print(f"Resumed at step {run['optimizer'].step[...]}")
train(**run, steps=2500)

averaged = jax_ema.ema_model(run["optimizer"], run["model"])
print(f"Held-out loss, trained weights:  {held_out_loss(run['model']):.4f}")
print(f"Held-out loss, averaged weights: {held_out_loss(averaged):.4f}")

pytorch.write(folder / "ema.pt", ema=pytorch.from_flax(averaged), overwrite=True)
again = pytorch.to_flax(pytorch.read(folder / "ema.pt").ema(), Flow(nnx.Rngs(1)))
print(f"Held-out loss, read from ema.pt: {held_out_loss(again):.4f}")
