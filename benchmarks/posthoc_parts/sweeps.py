"""What `sweep` finds, against the other ways to choose a run's weights."""

import functools
from pathlib import Path
from typing import Any

import jax
import optax
import toy_flow
import toy_transformer
from flax import nnx
from measure import table

from jax_ema import posthoc
from posthoc_parts.runs import save_checkpoints, track_decay, train

STEPS, SAVES, STORED = 4800, 16, 0.999
TRACKED = (0.9, 0.97, 0.99, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9997, 0.9999)


def list_runs() -> dict[str, tuple[Any, ...]]:
    """For each, its module, model, optimizer and batches, and two held-out sets."""
    text, flow = toy_transformer, toy_flow.Flow(nnx.Rngs(0), width=48)
    model, halves = text.Transformer(nnx.Rngs(0)), (text.HELD_OUT[::2], text.HELD_OUT[1::2])
    points = [toy_flow.batch(2**30 + number, 32_768) for number in range(2)]
    cosine = optax.adamw(optax.cosine_decay_schedule(6e-3, STEPS, 0.1))
    few = functools.partial(text.batch, windows=text.TRAINING[::12])
    return {
        "Flow": (toy_flow, flow, optax.adam(4e-3), None, points),
        "Text, constant rate": (text, model, optax.adamw(3e-3), None, halves),
        "Text, cosine rate": (text, model, cosine, None, halves),
        "Text, overfitted": (text, model, optax.adamw(3e-3), few, halves),
    }


def compare(folder: Path, module: Any, model: Any, tx: Any, batch: Any, held_out: Any) -> list[Any]:
    """Each way chooses on the first held-out set, and is scored on the second."""
    history, build = train(module, model, tx, STEPS, batch)
    loss = jax.jit(lambda weights, data: module.loss(build(weights), data))
    choose, score = (functools.partial(loss, data=data) for data in held_out)
    ends = range(STEPS // SAVES, STEPS + 1, STEPS // SAVES)
    stored = [track_decay(history[: end + 1], STORED) for end in ends]
    run = posthoc.read(save_checkpoints(folder, history, SAVES, STORED), decay=STORED)
    result = posthoc.sweep(run, lambda state: choose(state["fc.weight"]))
    chosen = (
        history[-1],
        stored[-1],
        min([*history[ends], *stored], key=choose),
        min((track_decay(history, decay) for decay in TRACKED), key=choose),
        result.weights()["fc.weight"],
    )
    losses = [float(score(weights)) for weights in chosen]
    change = losses[-1] / min(losses[2:4]) - 1
    return [*(f"{one:.4f}" for one in losses), f"{change:+.2%}", result.winner.label]


def sweeps(folder: Path) -> None:
    rows = [(title, *compare(folder / title, *run)) for title, run in list_runs().items()]
    header = ["Run", "Last weights", "Stored average", "Best checkpoint", "Best tracked decay"]
    table([*header, "`sweep`", "Against the better of those two", "Winner"], rows)
