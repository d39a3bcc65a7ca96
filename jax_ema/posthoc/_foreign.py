"""Opens the snapshots of ema-pytorch, pytorch-posthoc-ema and EDM2."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax_ema
from jax_ema import presets, schedules
from jax_ema._base.errors import CheckpointError, FlagsNeeded
from jax_ema._base.weights.weights import Weights
from jax_ema._core.decay import Schedule, whole
from jax_ema.posthoc._profiles import History, Pace
from jax_ema.posthoc._runs import ROUNDING, Run, StoredAverage, find_epsilon


def list_karras_rules(
    folder: Path,
    sigma_rels: Sequence[float] | None,
    gammas: Sequence[float] | None,
    every: int | None,
) -> list[Schedule]:
    if (sigma_rels is None) == (gammas is None) or every is None:
        raise FlagsNeeded.of(
            f"{folder} is a PostHocEMA's, and its files do not say how they were averaged. Open it "
            "with posthoc.read(folder, sigma_rels=..., update_every=...) (--stored-sigma-rel, "
            "--update-every), as PostHocEMA was given them. By default, update_every is 100 in "
            "ema-pytorch, and 10 in pytorch-posthoc-ema.",
            *("--stored-sigma-rel", "FIRST", "--stored-sigma-rel", "SECOND", "--update-every", "N"),
        )
    if sigma_rels is not None:
        return [presets.karras_ema(width, None, every) for width in sigma_rels]
    return [presets.karras_ema(None, gamma, every) for gamma in gammas or ()]


def open_ema_pytorch(
    folder: Path, files: list[re.Match[str]], rules: list[Schedule], after_step: int | None
) -> Run:
    by_number = {str(number): rule for number, rule in enumerate(rules)}
    if set(by_number) != (found := {file["which"] for file in files}):
        raise CheckpointError(
            f"{folder} holds the averages {sorted(found)}, but {len(rules)} widths were given. "
            "Pass one for each, in PostHocEMA's order."
        )
    first = min(files, key=lambda file: int(file["step"]))
    start = _count_skipped_calls(folder / first[0], int(first["step"]), after_step)
    return _pytorch(folder, files, by_number, int, start=start)


def _count_skipped_calls(path: Path, step: int, after_step: int | None) -> int:
    """pytorch-posthoc-ema names a file for all calls, and stores those that reached its average."""
    ckpt = jax_ema.read(path)
    if ckpt.layout != "pytorch-posthoc-ema":
        return 0
    if (count := ckpt.count()) is not None:
        return max(step - count, 0)
    if after_step is None:
        raise CheckpointError(
            f"{path} has rounded its counter, so the call at which its average began is unknown. "
            "Pass posthoc.read the update_after_step= (--update-after-step) that PostHocEMA was "
            "given. It is 100 by default."
        )
    return max(whole("update_after_step", after_step, 0) - 1, 0)


def open_edm2(folder: Path, files: list[re.Match[str]], batch_size: int | None) -> Run:
    rules = {file["which"]: schedules.power(sigma_rel=float(file["which"])) for file in files}
    if batch_size is not None:
        images = whole("batch_size", batch_size, 1)
        return _pytorch(folder, files, rules, lambda kimg: round(kimg * 1000 / images))
    # A power profile is the same in any unit of time, if the unit is fine enough.
    scale = max(1, 2**16 // max(1, *(int(file["step"]) for file in files)))
    return _pytorch(folder, files, rules, int, scale)


def _pytorch(
    folder: Path,
    files: list[re.Match[str]],
    rules: dict[str, Schedule],
    to_count: Callable[[int], int],
    scale: int | None = None,
    start: int = 0,
) -> Run:
    def load(path: Path) -> Weights:
        return jax_ema.read(path).ema()

    histories = {which: History(rule, start=start) for which, rule in rules.items()}
    files = sorted(files, key=lambda file: int(file["step"]))
    noise = find_epsilon(load(folder / files[-1][0])) * ROUNDING
    stored: list[StoredAverage] = []
    for file in files:
        count, path = to_count(int(file["step"])), folder / file[0]
        profile = functools.partial(histories[file["which"]].profile, count * (scale or 1))
        opener = functools.partial(load, path)
        stored.append(StoredAverage(count, file["which"], str(path), profile, opener, noise))
    for history in histories.values():
        history.profile(stored[-1].count * (scale or 1))  # At once is faster than piece by piece.
    return Run(stored, Pace.assume(stored[-1].count * (scale or 1)), scale)
