"""Opens a folder of snapshots, from this package, ema-pytorch or EDM2, or of checkpoints."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jax_ema
from jax_ema import presets, schedules
from jax_ema._core.decay import Decay, Schedule, whole
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._formats.orbax import folders
from jax_ema._formats.orbax import steps as orbax_steps
from jax_ema._read import series
from jax_ema._storage import addresses
from jax_ema._weights.weights import Weights
from jax_ema.posthoc import _checkpoints, _records
from jax_ema.posthoc._profiles import History, Pace
from jax_ema.posthoc._runs import ROUNDING, Run, StoredAverage, find_epsilon

_EMA_PYTORCH = re.compile(r"(?P<which>\d+)\.(?P<step>\d+)\.pt")
_EDM2 = re.compile(r".*-(?P<step>\d+)-(?P<which>\d\.\d+)\.pkl")


def read(
    folder: str | os.PathLike[str],
    *,
    sigma_rels: Sequence[float] | None = None,
    gammas: Sequence[float] | None = None,
    update_every: int | None = None,
    batch_size: int | None = None,
    decay: Decay | Mapping[str, Decay | None] | None = None,
    steps: Mapping[str, int] | None = None,
    like: Iterable[str] | None = None,
    layout: str | Mapping[str, str] | None = None,
    at: str | None = None,
    step: int | None = None,
    unreplicate: bool = True,
    exchanged: bool | None = None,
    check_values: bool = True,
) -> Run:
    """Opens a folder of snapshots, or of a run's ordinary checkpoints.

    Args:
        folder: Written by `Snapshots`, by ema-pytorch's `PostHocEMA` or by EDM2; or one run's
            checkpoints, of any kind that `jax_ema.read` opens.
        sigma_rels: What `PostHocEMA` was given, since its files do not say; or else `gammas`.
        gammas: See `sigma_rels`.
        update_every: What `PostHocEMA` was given. Its default is 100.
        batch_size: For EDM2, the images in a step. Without it the count is in thousands of
            images, and only power profiles can be made.
        decay: For checkpoints that do not store it, the rule of their average: a number, a
            schedule or a preset. A dict by name chooses among several averages.
        steps: For checkpoints, the step of each by its name in the folder. Only those are used.
        like: For checkpoints, as in `jax_ema.read`.
        layout: Likewise.
        at: Likewise.
        step: The step at which the run is to end; by default its latest.
        unreplicate: For checkpoints, as in `jax_ema.read`.
        exchanged: Likewise.
        check_values: For checkpoints, whether to refuse a rule that a sample of the values
            contradicts, and weights that jump as if to another run's.

    Returns:
        The run, for `reconstruct`, `fit`, `weights` and `sweep`.

    Raises:
        CheckpointError: The folder is not one run's, or its steps or its rule are unknown or
            contradicted.
    """
    path = addresses.resolve(folder)
    names = list(like) if isinstance(like, Iterator) else like  # Every checkpoint needs them.
    read_one = functools.partial(
        jax_ema.read, like=names, layout=layout, at=at, unreplicate=unreplicate, exchanged=exchanged
    )
    if steps is not None:
        kept = {name: own for name, own in steps.items() if step is None or own <= step}
        run, counts = _checkpoints.open_named(path, kept, read_one)
        return _checkpoints.make_run(run, decay, check_values, counts)
    if _has_own_snapshots(path):
        return _end_at(step, _own(folder))
    children = sorted(child.name for child in path.iterdir()) if path.is_dir() else []
    if files := list(filter(None, map(_EMA_PYTORCH.fullmatch, children))):
        rules = _list_karras_rules(path, sigma_rels, gammas, update_every)
        return _end_at(step, _ema_pytorch(path, files, rules))
    if files := list(filter(None, map(_EDM2.fullmatch, children))):
        return _end_at(step, _edm2(path, files, batch_size))
    if not orbax_steps.is_checkpoint(path) and (run := series.open_series(path, read_one, step)):
        return _checkpoints.make_run(run, decay, check_values)
    raise CheckpointError(
        f"{path} holds no snapshots or checkpoints. Pass the folder that has all of a run's."
        + listing("it holds", children)
    )


def _end_at(step: int | None, run: Run) -> Run:
    if step is None:
        return run
    if step not in (counts := sorted({stored.count for stored in run._stored})):
        raise CheckpointError(f"No snapshot has the step {step}. Pass one such as {counts[-8:]}.")
    return dataclasses.replace(run, _stored=[one for one in run._stored if one.count <= step])


def _has_own_snapshots(folder: Path) -> bool:
    inside = folder.iterdir() if folder.is_dir() else ()
    return any(
        child.is_dir()
        and folders.is_finished(child)
        and "snapshot" in folders.read_our_metadata(child)
        for child in inside
    )


def _list_karras_rules(
    folder: Path,
    sigma_rels: Sequence[float] | None,
    gammas: Sequence[float] | None,
    every: int | None,
) -> list[Schedule]:
    if (sigma_rels is None) == (gammas is None) or every is None:
        raise CheckpointError(
            f"{folder} is ema-pytorch's, and its files do not say how they were averaged. Open it "
            "with posthoc.read(folder, sigma_rels=..., update_every=...) (--stored-sigma-rel, "
            "--update-every), as PostHocEMA was given them. Its update_every is 100 by default."
        )
    if sigma_rels is not None:
        return [presets.karras_ema(width, None, every) for width in sigma_rels]
    return [presets.karras_ema(None, gamma, every) for gamma in gammas or ()]


def _ema_pytorch(folder: Path, files: list[re.Match[str]], rules: list[Schedule]) -> Run:
    by_number = {str(number): rule for number, rule in enumerate(rules)}
    if set(by_number) != (found := {file["which"] for file in files}):
        raise CheckpointError(
            f"{folder} holds the averages {sorted(found)}, but {len(rules)} widths were given. "
            "Pass one for each, in PostHocEMA's order."
        )
    return _pytorch(folder, files, by_number, int)


def _edm2(folder: Path, files: list[re.Match[str]], batch_size: int | None) -> Run:
    rules = {file["which"]: schedules.power(sigma_rel=float(file["which"])) for file in files}
    if batch_size is not None:
        images = whole("batch_size", batch_size, 1)
        return _pytorch(folder, files, rules, lambda kimg: round(kimg * 1000 / images))
    # A power profile is the same in any unit of time, if the unit is fine enough.
    scale = max(1, 2**16 // max(1, *(int(file["step"]) for file in files)))
    return _pytorch(folder, files, rules, int, scale)


def _own(folder: str | os.PathLike[str]) -> Run:
    paths = orbax_steps.list_finished(addresses.absolute(folder))
    found = {count: _records.read(path) for count, path in paths.items()}
    counts = _records.current({count: record for count, (record, _) in found.items()})
    if abandoned := sorted(set(found) - set(counts)):
        warn(
            f"The snapshots {abandoned} in {folder} are from before a restart that took another "
            "course, so they are left out. Delete them to silence this."
        )
    open_step = functools.lru_cache(1)(jax_ema.read)

    def load(count: int, name: str) -> Weights:
        return open_step(paths[count]).ema(name)

    noise = max(found[count][0].epsilon for count in counts) * ROUNDING
    profiles = _records.mark_unknown({count: found[count] for count in counts})
    stored = [
        StoredAverage(
            profile.count, name, str(paths[n]), profile, functools.partial(load, n, name), noise
        )
        for n in counts
        for name, profile in profiles[n].items()
    ]
    return Run(stored, Pace.assume(stored[-1].count))


def _pytorch(
    folder: Path,
    files: list[re.Match[str]],
    rules: dict[str, Schedule],
    to_count: Callable[[int], int],
    scale: int | None = None,
) -> Run:
    def load(path: Path) -> Weights:
        return jax_ema.read(path).ema()

    histories = {which: History(rule) for which, rule in rules.items()}
    files = sorted(files, key=lambda file: int(file["step"]))
    noise = find_epsilon(load(folder / files[-1][0])) * ROUNDING
    stored: list[StoredAverage] = []
    for file in files[::-1]:  # The longest first, so that each history is worked out once.
        count, path = to_count(int(file["step"])), folder / file[0]
        profile = histories[file["which"]].profile(count * (scale or 1))
        opener = functools.partial(load, path)
        stored.insert(0, StoredAverage(count, file["which"], str(path), profile, opener, noise))
    return Run(stored, Pace.assume(stored[-1].profile.count), scale)
