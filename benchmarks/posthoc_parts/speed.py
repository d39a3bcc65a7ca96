"""The time and memory of making averages, beside the scripts that people write."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import interleaved, processes, table

import jax_ema
from jax_ema import checkpoint, posthoc, schedules
from posthoc_parts.runs import STORED, gamma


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
    for count, targets in ((4, 1), (16, 1), (32, 1), (16, 3)):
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
