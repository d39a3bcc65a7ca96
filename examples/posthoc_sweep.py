"""Trains on too little data until the model overfits, then finds the run's best weights.

Usage: python examples/posthoc_sweep.py [FOLDER]
"""

import sys
from pathlib import Path

import jax
import optax
from flax import nnx
from toy_flow import Flow, batch, held_out_loss, loss

import jax_ema
from jax_ema import checkpoint, posthoc

folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/posthoc")
model = Flow(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.chain(optax.adam(5e-3), jax_ema.ema(0.999)), wrt=nnx.Param)


@nnx.jit
def train_epoch(model: Flow, optimizer: nnx.Optimizer) -> None:
    def step(number: jax.Array, run: tuple[Flow, nnx.Optimizer]) -> tuple[Flow, nnx.Optimizer]:
        model, optimizer = run
        optimizer.update(model, nnx.grad(loss)(model, batch(number)))
        return run

    nnx.fori_loop(0, 50, step, (model, optimizer))


for epoch in range(1, 121):
    train_epoch(model, optimizer)
    if epoch % 10 == 0:
        run = {"model": model, "optimizer": optimizer}
        checkpoint.save(folder / "run" / str(50 * epoch), run, overwrite=True)

result = posthoc.sweep(folder / "run", held_out_loss, like=model)
print(result)
checkpoint.save(folder / "best", result.weights(), overwrite=True)
result.plot(folder / "sweep.png")
print(f"Wrote {folder / 'best'} and {folder / 'sweep.png'}")
