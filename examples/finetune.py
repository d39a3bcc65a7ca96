"""Starts from a finished run's average, gives it a new head, trains, and logs the average.

Usage: python examples/finetune.py [FOLDER]
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_ema
from jax_ema import checkpoint

folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/finetune")


class Classifier(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.body = nnx.Sequential(
            nnx.Linear(2, 64, rngs=rngs),
            nnx.BatchNorm(64, momentum=0.9, rngs=rngs),
            nnx.relu,
            nnx.Linear(64, 64, rngs=rngs),
            nnx.relu,
        )
        self.head = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.body(x))


def loss(model: Classifier, seed: int, size: int = 64) -> jax.Array:
    """A point's class is its sector of a spiral, which has as many arms as the head has outputs."""
    x, classes = jax.random.normal(jax.random.key(seed), (size, 2)), model.head.out_features
    turns = jnp.arctan2(x[:, 1], x[:, 0]) / (2 * jnp.pi) + jnp.linalg.norm(x, axis=1) / 2
    labels = jnp.floor(turns * classes).astype(int) % classes
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


@nnx.jit
def step(model: Classifier, optimizer: nnx.Optimizer, seed: int) -> dict[str, jax.Array]:
    optimizer.update(model, nnx.grad(loss)(model, seed))
    return jax_ema.ema_metrics(optimizer, model)


def train(model: Classifier, steps: int, log_every: int) -> nnx.Optimizer:
    tx = optax.chain(optax.adamw(5e-3), jax_ema.ema(0.97))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for seed in range(1, steps + 1):
        metrics = step(model, optimizer, seed)
        if seed % log_every == 0:
            print("  ".join(f"{key} {float(value):.4g}" for key, value in metrics.items()))
    return optimizer


def report(title: str, model: Classifier, optimizer: nnx.Optimizer) -> None:
    averaged = jax_ema.ema_model(optimizer, model)
    averaged.eval()
    print(f"{title}, held-out loss of the average: {loss(averaged, 0, 4096):.4f}")


print("Pretraining on 8 classes")
model = Classifier(8, nnx.Rngs(0))
optimizer = train(model, steps=1000, log_every=1000)
checkpoint.save(folder / "pretrained", {"model": model, "optimizer": optimizer}, overwrite=True)

print("Fine-tuning on 4 classes")
# The body and its batch statistics come from the checkpoint. The head keeps its new values.
tuned = checkpoint.load_ema(folder / "pretrained", Classifier(4, nnx.Rngs(1)), fresh="head")
report("Fine-tuned", tuned, train(tuned, steps=150, log_every=30))

print("Training on 4 classes from the start, for as long")
new = Classifier(4, nnx.Rngs(1))
report("Not pretrained", new, train(new, steps=150, log_every=150))
