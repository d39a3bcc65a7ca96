"""Makes any average from a run's snapshots."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ema import pytorch
from jax_ema._core import readers
from jax_ema._core.decay import Decay, as_schedule, whole
from jax_ema._errors import CheckpointError, warn
from jax_ema._orbax import averages
from jax_ema._summing import weighted_sums
from jax_ema.posthoc import _solver
from jax_ema.posthoc._profiles import History, Profile
from jax_ema.posthoc._runs import Run, StoredAverage, read
from jax_ema.posthoc._solver import Fit

Folder = str | os.PathLike[str] | Run
Target = Decay | str
POOR_FIT = 0.5


def fit(folder: Folder, decay: Target, *, count: int | None = None) -> Fit:
    """How well the snapshots give a target, without reading weights. See `reconstruct`."""
    return fits(opened(folder), [decay], count)[0]


def reconstruct(
    folder: Folder,
    decay: Target | Sequence[Target] | Mapping[Any, Target],
    *,
    like: Any = None,
    count: int | None = None,
) -> Any:
    """What `ema(decay)` would hold after `count` calls. Warns if the snapshots cannot give that.

    Args:
        folder: A folder of snapshots, or the result of `read`.
        decay: A number, any schedule, or a stored average's name. A list or dict of those gives a
            list or dict of averages, in one pass over the files.
        like: The weights, as in `ema_params`. Without it the result is nested dicts or, from
            PyTorch's snapshots, a state dict.
        count: By default the last snapshot's.
    """
    run = opened(folder)
    if isinstance(decay, Mapping):
        return dict(
            zip(decay, reconstruct(run, list(decay.values()), like=like, count=count), strict=True)
        )
    if not isinstance(decay, list | tuple):
        return reconstruct(run, [decay], like=like, count=count)[0]  # type: ignore[list-item]
    found = fits(run, decay, count)
    warn_of_poor(decay, found)
    trees = mixed(run, found, count)
    return [shaped(run, trees.pop(0), like) for _ in found]  # Each is freed once it has moved.


def opened(folder: Folder) -> Run:
    return folder if isinstance(folder, Run) else read(folder)


def fits(run: Run, targets: Sequence[Target], count: int | None) -> list[Fit]:
    last = run._stored[-1].count
    count = whole("count", last if count is None else count, 1)
    if count > last:
        raise CheckpointError(f"count={count} is after the last snapshot. Pass at most {last}.")
    if not targets:
        raise ValueError("Pass at least one decay.")
    wanted = [_profile(run, target, count) for target in targets]
    # Rounding to nearest is off by about a quarter of epsilon, relative to the value.
    return _solver.solve([stored.profile for stored in run._stored], wanted, run._epsilon / 4)


def _profile(run: Run, target: Target, count: int) -> Profile:
    if isinstance(target, str):
        if (count, target) not in run.averages:
            raise CheckpointError(
                f"No average {target!r} is stored at count {count}. There are {run.averages[-8:]}."
            )
        return run._stored[run.averages.index((count, target))].profile
    schedule = as_schedule(target)
    if run._scale and schedule._gamma is None:
        raise CheckpointError(
            "EDM2's snapshots count images, and this decay counts steps. Open them with "
            "posthoc.read(folder, batch_size=...) (--batch-size)."
        )
    return History(schedule).profile(count * (run._scale or 1))


def warn_of_poor(targets: Sequence[Target], found: Sequence[Fit]) -> None:
    poor = [
        f"{t!r} ({f.error:.0%})" for t, f in zip(targets, found, strict=True) if f.error > POOR_FIT
    ]
    if poor:
        warn(
            f"The snapshots cannot give {', '.join(poor)}. That is the expected error, as a share "
            "of the average's distance from the trained weights. Choose a wider average or a "
            "snapshot's own count, or save snapshots more often."
        )


def mixed(run: Run, found: Sequence[Fit], count: int | None) -> list[Any]:
    """Each fit's mixture, as a tree of NumPy arrays."""
    structures: list[Any] = []

    def load(stored: StoredAverage) -> dict[str, Any]:
        tree = stored.load()
        if run._from_pytorch:
            return dict(tree)
        structures[:] = [jax.tree.structure(tree)]
        return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}

    sources = [(stored.path, functools.partial(load, stored)) for stored in run._stored]
    base = max(
        (i for i, s in enumerate(run._stored) if count is None or s.count <= count), default=0
    )
    sums = weighted_sums(sources, np.stack([one.coefficients for one in found]), base)
    if run._from_pytorch:
        return sums
    return [structures[0].unflatten(total.values()) for total in sums]


def shaped(run: Run, tree: Any, like: Any) -> Any:
    if run._from_pytorch:
        return tree if like is None else pytorch.to_flax(tree, like)
    return averages.on_device(tree) if like is None else readers.fill(like, [tree])
