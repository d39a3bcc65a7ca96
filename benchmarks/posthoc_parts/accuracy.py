"""Post-hoc averages against truly tracked ones, and the error that the fit expects."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import toy_flow
import toy_transformer
from flax import nnx
from measure import table

import jax_ema
from jax_ema import checkpoint, posthoc, presets, schedules
from posthoc_parts.runs import STORED, gamma, save_checkpoints, track_decay, train

STEPS = 6400
WIDTHS = (0.03, 0.075, 0.15, 0.20, 0.25)
# The poor fits are measured too.
reconstruct = functools.partial(posthoc.reconstruct, max_error=np.inf)


def train_flow() -> tuple[np.ndarray, Callable[[Any], float]]:
    history, build = train(toy_flow, toy_flow.Flow(nnx.Rngs(0), width=64), optax.adam(2e-3), STEPS)
    return history, lambda weights: float(toy_flow.held_out_loss(build(weights)))


def train_transformer() -> tuple[np.ndarray, Callable[[Any], float]]:
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, 200, STEPS, 3e-4)
    model, tx = toy_transformer.Transformer(nnx.Rngs(0)), optax.adamw(rate, weight_decay=0.1)
    history, build = train(toy_transformer, model, tx, STEPS)
    return history, lambda weights: float(toy_transformer.held_out_loss(build(weights)))


def tracked(history: np.ndarray, width: float, lead: int = 0) -> np.ndarray:
    """In float64. ema-pytorch's schedule leads the paper's by one call."""
    reached = ((np.arange(STEPS + 1) + lead) / (STEPS + lead)) ** (gamma(width) + 1)
    reached[0] = 0
    return np.diff(reached) @ history[1:].astype(np.float64)


def papers_solver(times: np.ndarray, gammas: np.ndarray, wanted: float) -> np.ndarray:
    """Least squares on the profiles `(g + 1) * s**g / t**(g + 1)`, scaled to add up to 1."""

    def inner(t: Any, g: Any, u: Any, h: Any) -> Any:
        end = np.minimum(t, u)
        return (g + 1) * (h + 1) / (g + h + 1) * (end / t) ** (g + 1) * (end / u) ** (h + 1) / end

    gram = inner(times[:, None], gammas[:, None], times, gammas)
    shares = np.linalg.solve(gram, inner(times, gammas, STEPS, wanted))
    return shares / shares.sum()


def lucidrains(history: np.ndarray, interval: int, folder: Path) -> Any:
    import torch
    from ema_pytorch import PostHocEMA

    model = torch.nn.ParameterDict({"w": torch.tensor(history[0])})
    average = PostHocEMA(
        model,
        sigma_rels=STORED,
        update_every=1,
        checkpoint_every_num_steps=interval,
        checkpoint_folder=folder,
        checkpoint_dtype=torch.float32,
    )
    for weights in history[1:]:
        model["w"].data.copy_(torch.tensor(weights))
        average.update()
    return lambda width: average.synthesize_ema_model(sigma_rel=width).ema_model["w"].numpy()


def accuracy(folder: Path) -> None:
    history, decays, rows = train_flow()[0], posthoc.profiles(STORED), []
    average = jax_ema.averager(decays)
    advance = jax.jit(
        lambda s, ws: jax.lax.scan(lambda s, w: (average.update({"w": w}, s), None), s, ws)[0]
    )

    def miss(found: Any, width: float, lead: int = 0) -> float:
        true = tracked(history, width, lead)
        return float(np.linalg.norm(found - true) / np.linalg.norm(history[-1] - true))

    for count in (8, 32):
        state, ours = average.init({"w": history[0]}), folder / f"ours{count}"
        with posthoc.Snapshots(ours, decays) as snapshots:
            for chunk in np.split(history[1:], count):
                snapshots.save(state := advance(state, chunk))
        run = posthoc.read(ours)
        stored = np.array(
            [checkpoint.load_ema(ours, step=n, name=k)["w"] for n, k in run.averages], float
        )
        times = np.array([n for n, _ in run.averages], float)
        gammas = np.array([gamma(float(name.removeprefix("sigma_"))) for _, name in run.averages])
        theirs = lucidrains(history, STEPS // count, folder / f"theirs{count}")
        their_files = posthoc.read(folder / f"theirs{count}", sigma_rels=STORED, update_every=1)
        for width in WIDTHS:
            error = miss(reconstruct(run, schedules.power(sigma_rel=width))["w"], width)
            paper = miss(papers_solver(times, gammas, gamma(width)) @ stored, width)
            reread = reconstruct(their_files, presets.karras_ema(width, update_every=1))["w"]
            rows.append(
                (
                    count,
                    width,
                    error,
                    paper,
                    error / paper,
                    miss(theirs(width), width, 1),
                    miss(reread, width, 1),
                )
            )
    header = [
        "Snapshot times",
        "sigma_rel",
        "jax_ema",
        "Paper",
        "Ratio",
        "PostHocEMA",
        "jax_ema on its files",
    ]
    table(header, rows)


def checkpoints(folder: Path) -> None:
    """Merging gets the best shares for the trained weights alone: a run with no average."""
    for title, (history, loss) in {
        "Flow": train_flow(),
        "Transformer": train_transformer(),
    }.items():
        rows = []
        for count, stored in ((8, 0.9999), (32, 0.9999), (8, 0.999), (32, 0.999), (32, 0.99)):
            name = f"{title}-{count}-{stored}"
            both = posthoc.read(
                save_checkpoints(folder / name, history, count, stored), decay=stored
            )
            alone = posthoc.read(save_checkpoints(folder / f"{name}-alone", history, count, None))
            for decay in {0.997, 0.999, 0.9995} - {stored}:
                true = track_decay(history, decay)
                made = [reconstruct(run, decay)["fc.weight"] for run in (alone, both)]
                spread = np.linalg.norm(history[-1] - true)
                merged, ours = (float(np.linalg.norm(one - true) / spread) for one in made)
                losses = ", ".join(f"{loss(one):.4f}" for one in (*made, true))
                claimed = posthoc.fit(both, decay).error
                rows.append(
                    (count, f"{stored}", f"{decay}", merged, ours, ours / merged, claimed, losses)
                )
        print(f"{title}: the trained weights' held-out loss is {loss(history[-1]):.4f}")
        header = ["Checkpoints", "Stored", "Wanted", "Merge", "Both copies", "Ratio", "Claimed"]
        table([*header, "Loss: merge, both, tracked"], sorted(rows))


def claims(folder: Path) -> None:
    """On the PyTorch runs of `healthy.py`, for each decay that they track and do not store."""
    import torch
    from healthy_inputs import torch_runs, training

    torch.set_num_threads(1)
    found: dict[float | None, list[tuple[float, float]]] = {None: [], 0.9: [], 0.99: []}
    for setup in torch_runs.SETUPS:
        moments = training.train(*setup)
        for stored, pairs in found.items():
            torch_runs.save_run(folder, moments, stored)
            run = posthoc.read(folder, decay=stored)
            for decay in set(training.DECAYS) - {stored}:
                true = torch_runs.measure_error(reconstruct(run, decay), moments[-1], decay)
                pairs.append((posthoc.fit(run, decay).error, true))
    rows = []
    for stored, pairs in found.items():
        claimed, true = np.transpose(pairs)
        ratios, worst = claimed / true, float(true[claimed <= 0.25].max())
        counts = int((ratios < 0.5).sum()), int((ratios > 2).sum())
        rows.append((f"{stored}", len(pairs), *np.quantile(ratios, [0, 0.5, 1]), *counts, worst))
    header = ["Stored decay", "Fits", "Claimed over true: least", "Median", "Most"]
    table([*header, "Below 0.5", "Above 2", "Largest true error that passes 25%"], rows)
