"""A folder of snapshots, from this package, from ema-pytorch or from EDM2."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import jax_ema
from jax_ema import presets, schedules
from jax_ema._core.decay import Schedule, whole
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._storage import folders, locations
from jax_ema._weights import dtypes
from jax_ema._weights.weights import Weights
from jax_ema.posthoc import _records
from jax_ema.posthoc._profiles import History, Profile

_EMA_PYTORCH = re.compile(r"(?P<which>\d+)\.(?P<step>\d+)\.pt")
_EDM2 = re.compile(r".*-(?P<step>\d+)-(?P<which>\d\.\d+)\.pkl")


@dataclasses.dataclass(frozen=True)
class StoredAverage:
    count: int
    name: str
    path: str
    profile: Profile
    open: Callable[[], Weights]


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A folder of snapshots, opened by `read`. It serves wherever a folder does."""

    _stored: list[StoredAverage]
    _epsilon: float
    _scale: int | None = None  # Steps for each unit of the count, where the true steps are unknown.

    @property
    def averages(self) -> list[tuple[int, str]]:
        """The count and the name of each stored average, in order of count."""
        return [(stored.count, stored.name) for stored in self._stored]

    def __repr__(self) -> str:
        return f"<Run of {len(self._stored)} stored averages, up to count {self._stored[-1].count}>"


def read(
    folder: str | os.PathLike[str],
    *,
    sigma_rels: Sequence[float] | None = None,
    gammas: Sequence[float] | None = None,
    update_every: int | None = None,
    batch_size: int | None = None,
) -> Run:
    """Opens a folder of snapshots. Only PyTorch's folders need more than the path.

    Args:
        folder: Written by `Snapshots`, by ema-pytorch's `PostHocEMA`, or by EDM2.
        sigma_rels: What `PostHocEMA` was given, since its files do not say; or else `gammas`.
        gammas: See `sigma_rels`.
        update_every: What `PostHocEMA` was given. Its default is 100.
        batch_size: For EDM2, the images in a step. Without it the count is in thousands of
            images, and only power profiles can be made.
    """
    if folders.is_orbax(folder):
        return _own(folder)
    path = locations.resolve(folder)
    names = sorted(child.name for child in path.iterdir()) if path.is_dir() else []
    if files := list(filter(None, map(_EMA_PYTORCH.fullmatch, names))):
        if (sigma_rels is None) == (gammas is None) or update_every is None:
            raise CheckpointError(
                f"{path} is ema-pytorch's, and its files do not say how they were averaged. Open "
                "it with posthoc.read(folder, sigma_rels=..., update_every=...) "
                "(--stored-sigma-rel, "
                "--update-every), as PostHocEMA was given them. Its update_every is 100 by default."
            )
        widths: list[Any] = [(s, None) for s in sigma_rels or ()]
        widths += [(None, g) for g in gammas or ()]
        rules = {str(i): presets.karras_ema(s, g, update_every) for i, (s, g) in enumerate(widths)}
        if set(rules) != (found := {file["which"] for file in files}):
            raise CheckpointError(
                f"{path} holds the averages {sorted(found)}, but {len(rules)} widths were given. "
                "Pass one for each, in PostHocEMA's order."
            )
        return _pytorch(path, files, rules, int)
    if files := list(filter(None, map(_EDM2.fullmatch, names))):
        rules = {f["which"]: schedules.power(sigma_rel=float(f["which"])) for f in files}
        if batch_size is not None:
            images = whole("batch_size", batch_size, 1)
            return _pytorch(path, files, rules, lambda kimg: round(kimg * 1000 / images))
        # A power profile is the same in any unit of time, if the unit is fine enough.
        scale = max(1, 2**16 // max(1, *(int(file["step"]) for file in files)))
        return _pytorch(path, files, rules, int, scale)
    raise CheckpointError(
        f"{path} holds no snapshots. Pass the folder that posthoc.Snapshots, ema-pytorch's "
        f"PostHocEMA or EDM2 wrote.{listing('it holds', names[:20])}"
    )


def _own(folder: str | os.PathLike[str]) -> Run:
    steps = folders.steps(locations.absolute(folder))
    if not steps:
        raise CheckpointError(
            f"{folder} holds no finished snapshots. Pass the folder of all of them."
        )
    found = {count: _records.read(path) for count, path in steps.items()}
    counts = _records.current({count: record for count, (record, _) in found.items()})
    if abandoned := sorted(set(found) - set(counts)):
        warn(
            f"The snapshots {abandoned} in {folder} are from before a restart that took another "
            "course, so they are left out. Delete them to silence this."
        )
    open_step = functools.lru_cache(1)(jax_ema.read)

    def load(count: int, name: str) -> Weights:
        return open_step(steps[count]).ema(name)

    stored = [
        StoredAverage(
            found[n][0].count, name, str(steps[n]), profile, functools.partial(load, n, name)
        )
        for n in counts
        for name, profile in found[n][1].items()
    ]
    return Run(stored, max(found[count][0].epsilon for count in counts))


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
    stored: list[StoredAverage] = []
    for file in files[::-1]:  # The longest first, so that each history is worked out once.
        count, path = to_count(int(file["step"])), folder / file[0]
        profile = histories[file["which"]].profile(count * (scale or 1))
        stored.insert(
            0,
            StoredAverage(count, file["which"], str(path), profile, functools.partial(load, path)),
        )
    sample = stored[-1].open().tensors.values()
    epsilons = (
        ml_dtypes.finfo(np.dtype(t.dtype)).eps for t in sample if dtypes.is_inexact(t.dtype)
    )
    return Run(stored, float(max(epsilons, default=0)), scale)
