"""Post-hoc averages against truly tracked ones on a real run, and what they cost.

Usage: python benchmarks/posthoc.py [accuracy] [checkpoints] [solve] [memory]
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import toy_transformer
from flax import nnx
from jax.flatten_util import ravel_pytree
from measure import interleaved, machine, processes, table

import jax_ema
from jax_ema import checkpoint, posthoc, presets, schedules

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import toy_flow

STEPS = 6400
STORED, WIDTHS = (0.05, 0.10), (0.03, 0.075, 0.15, 0.20, 0.25)
# The poor fits are measured too.
reconstruct = functools.partial(posthoc.reconstruct, max_error=np.inf)


def train(module: Any, model: nnx.Module, tx: Any) -> tuple[np.ndarray, Callable[[Any], float]]:
    """The weights before training and after each step, and the held-out loss of any weights."""
    graph, params = nnx.split(model)
    first, unravel = ravel_pytree(params)

    def step(carry: Any, seed: jax.Array) -> Any:
        weights, state = carry
        grads = jax.grad(lambda w: module.loss(nnx.merge(graph, unravel(w)), module.batch(seed)))
        updates, state = tx.update(grads(weights), state, weights)
        return (weights + updates, state), weights + updates

    def held_out_loss(weights: Any) -> float:
        return float(module.held_out_loss(nnx.merge(graph, unravel(np.float32(weights)))))

    later = jax.lax.scan(step, (first, tx.init(first)), jnp.arange(STEPS))[1]
    return np.vstack([first, later]), held_out_loss


def train_flow() -> tuple[np.ndarray, Callable[[Any], float]]:
    return train(toy_flow, toy_flow.Flow(nnx.Rngs(0), width=64), optax.adam(2e-3))


def train_transformer() -> tuple[np.ndarray, Callable[[Any], float]]:
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, 200, STEPS, 3e-4)
    return train(
        toy_transformer,
        toy_transformer.Transformer(nnx.Rngs(0)),
        optax.adamw(rate, weight_decay=0.1),
    )


def gamma(width: float) -> float:
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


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


def save_checkpoints(folder: Path, trained: np.ndarray, count: int, decay: float | None) -> Path:
    """As DiT's script saves them, with an average that PyTorch keeps in float32."""
    import torch

    folder.mkdir()
    average = torch.tensor(trained[0])
    for step, weights in enumerate(map(torch.tensor, trained[1:]), 1):
        average.lerp_(weights, 1 - (decay or 0))
        if step % (STEPS // count) == 0:
            copies = {"model": weights} | ({"ema": average} if decay else {})
            torch.save({k: {"fc.weight": w} for k, w in copies.items()}, folder / f"{step:07}.pt")
    return folder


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
                shares = (1 - decay) * decay ** np.arange(STEPS, -1, -1.0)
                true = np.append(decay**STEPS, shares[1:]) @ history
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


def write_snapshots(folder: Path, counts: np.ndarray, size: int) -> float:
    """Snapshots of a run that jumps from count to count. Returns the median seconds of a save."""
    decays = posthoc.profiles()
    average, seconds = jax_ema.averager(decays), []
    update = jax.jit(average.update, donate_argnums=1)
    weights = {str(i): jax.random.normal(jax.random.key(i), (size // 16,)) for i in range(16)}
    state = average.init(weights)
    with posthoc.Snapshots(folder, decays) as snapshots:
        for count in counts:
            state = jax.block_until_ready(
                update(weights, state._replace(count=jnp.int32(count - 1)))
            )
            snapshots.wait()
            began = time.perf_counter()
            snapshots.save(state)
            seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))


def write_walk(folder: Path, counts: np.ndarray, leaves: int = 1, size: int = 64) -> None:
    """Snapshots of weights that take a random stride just after each snapshot."""
    decays, random = posthoc.profiles(), np.random.default_rng(0)
    average = jax_ema.averager(decays)
    update, weights = jax.jit(average.update), np.zeros((leaves, size))
    averages = dict.fromkeys(decays, weights)
    gammas = dict(zip(decays, map(gamma, STORED), strict=True))

    def split(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {f"w{number}": np.float32(row) for number, row in enumerate(rows)}

    state = average.init(split(weights))
    with posthoc.Snapshots(folder, decays) as snapshots:
        for before, count in zip([0, *counts], counts, strict=False):
            weights = weights + random.normal(size=weights.shape)
            kept = {name: (before / (count - 1)) ** (g + 1) for name, g in gammas.items()}
            new = {n: split(weights + kept[n] * (averages[n] - weights)) for n in decays}
            state = state._replace(count=jnp.int32(count - 1), weight_ema=new)
            snapshots.save(state := update(split(weights), state))
            averages = {n: np.stack([state.weight_ema[n][k] for k in new[n]]) for n in decays}


def solve(folder: Path) -> None:
    scripts, errors, target = {}, {}, "schedules.power(sigma_rel=0.15)"
    for number in (1_000, 10_000):
        run, counts = folder / str(number), np.linspace(0, 10**7, number + 1).astype(int)[1:]
        write_walk(run, counts)
        scripts[f"{number:,}"] = (
            f"from jax_ema import posthoc, schedules; posthoc.fit('{run}', {target})"
        )
        errors[f"{number:,}"] = posthoc.fit(run, schedules.power(sigma_rel=0.15)).error
    results = processes(scripts, 1)
    seconds, peak = results["1,000"]
    rows = [(n, s, s / seconds, round(m), m / peak, errors[n]) for n, (s, m) in results.items()]
    table(["Snapshots of 10M steps", "Seconds", "Ratio", "Peak MiB", "Ratio", "Fit error"], rows)


def memory(folder: Path) -> None:
    start = "import jax; from jax_ema import posthoc, schedules; jax.numpy.zeros(1)\n"
    scripts = {"idle": start}
    for count, targets in ((4, 1), (16, 1), (16, 3)):
        if targets == 1:
            held = write_snapshots(folder / str(count), 100 * np.arange(1, count + 1), 2**25)
            print(f"A save of 256 MiB held training for {held:.3f} s")
        wanted = f"[schedules.power(gamma=g + 2) for g in range({targets})]"
        scripts[f"{count} snapshots, {targets} targets"] = (
            start + f"posthoc.reconstruct('{folder}/{count}', {wanted})"
        )
    results = processes(scripts, 1)
    idle = results.pop("idle")[1]
    rows = [(name, s, round(peak - idle)) for name, (s, peak) in results.items()]
    table(["Snapshots of 256 MiB, outputs of 128 MiB", "Seconds", "Added MiB"], rows)


def reconstruct_speed(folder: Path) -> None:
    """The script gets the shares for nothing, and snapshots that stock Orbax has saved."""
    import orbax.checkpoint as ocp

    write_walk(ours := folder / "ours", 100 * np.arange(1, 5), leaves=16, size=2**21)
    run, target = posthoc.read(ours), schedules.power(sigma_rel=0.15)
    shares = dict(zip(run.averages, posthoc.fit(run, target).coefficients.tolist(), strict=True))
    counts, checkpointer = sorted({count for count, _ in shares}), ocp.StandardCheckpointer()
    for count in counts:
        stored = {k: checkpoint.load_ema(ours, step=count, name=k) for k in posthoc.profiles()}
        checkpointer.save(folder / f"stock{count}", stored)
    checkpointer.wait_until_finished()
    like = jax.eval_shape(lambda: stored)

    def script(restore: Callable[[int], Any]) -> Any:
        total = jax.tree.map(jnp.zeros_like, like["sigma_0.1"])
        for count in counts:
            for name, average in restore(count).items():
                total = optax.tree.add_scale(total, shares[count, name], average)
        return jax.block_until_ready(total)

    def restore_ours(count: int) -> Any:
        tree = {"parts": [{"weight_ema": like}]}
        return checkpointer.restore(ours / f"{count}/state", tree)["parts"][0]["weight_ema"]

    cases = {
        "Orbax script": lambda: script(lambda n: checkpointer.restore(folder / f"stock{n}", like)),
        "The script, on our snapshots": lambda: script(restore_ours),
        "reconstruct": lambda: jax.block_until_ready(posthoc.reconstruct(ours, target)),
    }
    seconds = interleaved(cases, 7)
    rows = [(name, s, s / seconds["Orbax script"]) for name, s in seconds.items()]
    table(["1 GiB of snapshots", "Seconds", "Against the first"], rows)


def merge_speed(folder: Path) -> None:
    """Both run in this process, so neither pays for its imports."""
    import safetensors.torch
    import torch

    paths = [folder / f"{number}.pt" for number in range(4)]
    for path in paths:
        torch.save({f"layers.{i}.weight": torch.randn(2048, 4096) for i in range(8)}, path)

    def script() -> None:
        total = torch.load(paths[0])
        for path in paths[1:]:
            for name, tensor in torch.load(path, mmap=True).items():
                total[name] += tensor
        mean = {name: tensor.div_(len(paths)) for name, tensor in total.items()}
        safetensors.torch.save_file(mean, folder / "theirs.safetensors")

    def merge() -> None:
        merged = jax_ema.merge([jax_ema.read(path).weights() for path in paths])
        jax_ema.write(folder / "ours.safetensors", merged, overwrite=True)

    seconds = interleaved({"float32 torch script": script, "merge": merge}, 7)
    rows = [(name, s, s / seconds["float32 torch script"]) for name, s in seconds.items()]
    table(["Four files of 256 MiB", "Seconds", "Against the first"], rows)


if __name__ == "__main__":
    machine()
    parts = {"accuracy": accuracy, "checkpoints": checkpoints, "solve": solve, "memory": memory}
    parts |= {"reconstruct": reconstruct_speed, "merge": merge_speed}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
