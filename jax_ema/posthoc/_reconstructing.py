"""Makes any average from a run's snapshots."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema import pytorch
from jax_ema._core import paths, readers
from jax_ema._core.decay import Decay, as_schedule, whole
from jax_ema._errors import CheckpointError, warn
from jax_ema._orbax import averages
from jax_ema._orbax.reading import adopt
from jax_ema._weights.sums import weighted_sums
from jax_ema._weights.tensors import Tensor
from jax_ema.posthoc import _solver
from jax_ema.posthoc._profiles import History, Profile
from jax_ema.posthoc._runs import Run, StoredAverage, read
from jax_ema.posthoc._solver import Fit

Folder = str | os.PathLike[str] | Run
Target = Decay | str
POOR_FIT = 0.25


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


def mixed(
    run: Run,
    found: Sequence[Fit],
    count: int | None,
    advance: Callable[[int], None] = lambda done: None,
) -> list[dict[str, np.ndarray]]:
    """Each fit's mixture under dotted names. `advance` hears of each stored average."""

    def tensors(stored: StoredAverage) -> dict[str, Tensor]:
        advance(1)
        return stored.open()[0]

    sources = [(stored.path, functools.partial(tensors, stored)) for stored in run._stored]
    reached = (i for i, stored in enumerate(run._stored) if count is None or stored.count <= count)
    return weighted_sums(
        sources, np.stack([f.coefficients for f in found]), max(reached, default=0)
    )


def nested(run: Run, values: Mapping[str, Any]) -> Any:
    """Values under dotted names, in the structure of the stored averages."""
    tree = run._stored[-1].open()[1]
    if tree is None:
        return dict(values)
    return paths.replaced(tree, {path: values[".".join(path)] for path in paths.named(tree)})


def shaped(run: Run, values: dict[str, Any], like: Any) -> Any:
    """Takes `values` over, and frees each as it moves to its device."""
    if run._from_pytorch:
        return values if like is None else pytorch.to_flax(values, like)
    if like is not None:
        return readers.fill(like, [nested(run, values)], adopt)
    return nested(run, {name: averages.on_device(values.pop(name)) for name in list(values)})
