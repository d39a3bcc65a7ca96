"""Small models, really trained, with their weights after every step."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

STORED = (0.05, 0.10)  # The widths in snapshots.


def train(
    module: Any, model: nnx.Module, tx: Any, steps: int, batch: Any = None
) -> tuple[np.ndarray, Callable[[Any], nnx.Module]]:
    """The weights before training and after each step, and the model for any weights."""
    graph, params = nnx.split(model)
    first, unravel = ravel_pytree(params)

    def build(weights: Any) -> nnx.Module:
        return nnx.merge(graph, unravel(jnp.float32(weights)))

    def step(carry: Any, seed: jax.Array) -> Any:
        weights, state = carry
        grads = jax.grad(lambda w: module.loss(build(w), (batch or module.batch)(seed)))
        updates, state = tx.update(grads(weights), state, weights)
        return (weights + updates, state), weights + updates

    later = jax.lax.scan(step, (first, tx.init(first)), jnp.arange(steps))[1]
    return np.vstack([first, later]), build


def track_decay(history: np.ndarray, decay: float) -> np.ndarray:
    """In float64."""
    shares = (1 - decay) * decay ** np.arange(len(history) - 1, -1, -1.0)
    return np.append(decay ** (len(history) - 1), shares[1:]) @ history


def gamma(width: float) -> float:
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


def save_checkpoints(folder: Path, trained: np.ndarray, count: int, decay: float | None) -> Path:
    """As DiT's script saves them, with an average that PyTorch keeps in float32."""
    import torch

    folder.mkdir()
    average = torch.tensor(trained[0])
    for step, weights in enumerate(map(torch.tensor, trained[1:]), 1):
        average.lerp_(weights, 1 - (decay or 0))
        if step % (len(trained) // count) == 0:
            copies = {"model": weights} | ({"ema": average} if decay else {})
            torch.save({k: {"fc.weight": w} for k, w in copies.items()}, folder / f"{step:07}.pt")
    return folder
