"""Makes any average from a run's snapshots."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema import pytorch, schedules
from jax_ema._core import readers
from jax_ema._core.decay import Decay, as_schedule, whole
from jax_ema._errors import CheckpointError, warn
from jax_ema._orbax import averages
from jax_ema._orbax.reading import adopt
from jax_ema._weights import dtypes, sums
from jax_ema._weights.tensors import cast_lazily
from jax_ema._weights.weights import Weights
from jax_ema.posthoc import _solver
from jax_ema.posthoc._profiles import History, Profile
from jax_ema.posthoc._runs import Run, read
from jax_ema.posthoc._solver import Fit

Folder = str | os.PathLike[str] | Run
Target = Decay | str
POOR_FIT = 0.25


class Width(float):
    """A `sigma_rel`. As a target, it is the power schedule of that width, and no decay."""


def fit(folder: Folder, decay: Target, *, count: int | None = None) -> Fit:
    """How well the snapshots give a target, without reading weights. See `reconstruct`."""
    return fits(as_run(folder), [decay], count)[0]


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
        decay: A number, any schedule, a stored average's name, or a sweep's `best`. A list or dict
            of those gives a list or dict of averages, in one pass over the files.
        like: The weights, as in `ema_params`. Without it the result is nested dicts or, from
            PyTorch's snapshots, a state dict.
        count: By default the last snapshot's.
    """
    run = as_run(folder)
    if isinstance(decay, Mapping):
        return dict(
            zip(decay, reconstruct(run, list(decay.values()), like=like, count=count), strict=True)
        )
    if not isinstance(decay, list | tuple):
        return reconstruct(run, [decay], like=like, count=count)[0]  # type: ignore[list-item]
    found = fits(run, decay, count)
    warn_of_poor(decay, found)
    return list(build(run, found, count, like))


def weights(folder: Folder, decay: Target, *, count: int | None = None) -> Weights:
    """As `reconstruct`, but worked out as each tensor is read, for `jax_ema.write`."""
    run = as_run(folder)
    found = fits(run, [decay], count)
    warn_of_poor([decay], found)
    sources, (shares,) = _sources(run, found, count)
    nest = sources[-1]._nest
    merged = sums.merge(sources, shares)
    if merged.framework == "jax":
        merged = dataclasses.replace(merged, _nest=lambda values: averages.unwrap_nnx(nest(values)))
    return dataclasses.replace(merged, count=count or run.averages[-1][0])


def as_run(folder: Folder) -> Run:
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
    schedule = (
        schedules.power(sigma_rel=target) if isinstance(target, Width) else as_schedule(target)
    )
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
    if any(type(target) is float and 0 < target < 0.29 for target in targets):
        warn("A number is a decay here. For a width, pass schedules.power(sigma_rel=...).")
    if poor:
        warn(
            f"The snapshots cannot give {', '.join(poor)}. That is the expected error, as a share "
            "of the average's distance from the trained weights. Choose a wider average or a "
            "snapshot's own count, or save snapshots more often."
        )


def _sources(run: Run, found: Sequence[Fit], count: int | None) -> tuple[list[Weights], np.ndarray]:
    """The stored averages that have a share, and those shares.

    The last is the latest one up to `count`. It gives the integers, and types of at least float32.
    """
    shares = np.stack([one.coefficients for one in found])
    reached = (i for i, stored in enumerate(run._stored) if count is None or stored.count <= count)
    base = max(reached, default=0)
    chosen = [*(int(i) for i in np.flatnonzero(shares.any(0)) if i != base), base]
    *others, last = sources = [run._stored[index].open() for index in chosen]
    sums.require_one_model(
        {run._stored[i].path: one for i, one in zip(chosen, sources, strict=True)}
    )
    narrow = {
        k: t for k, t in last.tensors.items() if dtypes.is_float(t.dtype) and t.dtype.itemsize < 4
    }
    wide = {name: cast_lazily(name, tensor, np.dtype("float32")) for name, tensor in narrow.items()}
    return [*others, dataclasses.replace(last, tensors={**last.tensors, **wide})], shares[:, chosen]


def build(run: Run, found: Sequence[Fit], count: int | None, like: Any) -> Iterator[Any]:
    """Each fit's average, from one pass over the files. Each leaves the host as it is yielded."""
    sources, shares = _sources(run, found, count)
    results: list[dict[str, Any]] = [{} for _ in found]
    for name, tensor in sources[-1].tensors.items():
        if dtypes.is_inexact(tensor.dtype):
            arrays = sums.weighted_sums(name, [one.tensors[name] for one in sources], shares)
        else:
            arrays = [tensor.load() for _ in found]
        for result, array in zip(results, arrays, strict=True):
            result[name] = array
    while results:
        yield _give_structure(results.pop(0), sources[-1], like)


def _give_structure(values: dict[str, Any], source: Weights, like: Any) -> Any:
    if source.framework != "jax":
        return values if like is None else pytorch.to_flax(values, like)
    if like is not None:
        average = source._nest(values)
        # Linen's variables, and an Equinox model with its State, hold more than was trained.
        if isinstance(like, Mapping) and "params" in like and "params" not in average:
            return type(like)({**like, "params": readers.fill(like["params"], [average], adopt)})  # type: ignore[call-arg]
        if type(like) is tuple and type(like[-1]).__name__ == "State" and isinstance(average, dict):
            return readers.fill(like[0], [average], adopt), *like[1:]
        return readers.fill(like, [average], adopt)
    moved = {name: averages.on_device(values.pop(name)) for name in list(values)}
    return averages.unwrap_nnx(source._nest(moved))
