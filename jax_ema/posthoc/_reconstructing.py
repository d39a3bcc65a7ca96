"""Makes any average from a run's snapshots."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema import pytorch, schedules
from jax_ema._base.errors import ArgumentError, CheckpointError, listing, warn
from jax_ema._base.frameworks import is_equinox
from jax_ema._base.weights.weights import Weights, as_weights
from jax_ema._core.decay import Decay, as_schedule, whole
from jax_ema._files.index import nesting
from jax_ema._trees import placement
from jax_ema.checkpoint._filling import completing, loading
from jax_ema.checkpoint._filling.matching import Source
from jax_ema.posthoc import _continuity, _solver, _torch_models
from jax_ema.posthoc._mixing import Mixture
from jax_ema.posthoc._opening import read
from jax_ema.posthoc._profiles import History, Profile
from jax_ema.posthoc._runs import TRAINED, Run
from jax_ema.posthoc._solver import Fit

Folder = str | os.PathLike[str] | Run
Target = Decay | str
MAX_ERROR = 0.25
_WIDEST = 0.29  # No sigma_rel is larger, and an average with a smaller decay is hardly one.
_TELLING_SHARE = 0.01


class Width(float):
    """A `sigma_rel`. As a target, it is the power schedule of that width, and no decay."""


@placement.transfers
def fit(folder: Folder, decay: Target, *, count: int | None = None) -> Fit:
    """How well the snapshots give a target. Of their weights, it reads only a sample.

    Args:
        folder: As in `reconstruct`.
        decay: One target, as in `reconstruct`.
        count: As in `reconstruct`.

    Returns:
        The shares, and the expected error.

    Raises:
        CheckpointError: The folder cannot be opened as one run, or `count` is past its end.
    """
    return fits(as_run(folder), [decay], count)[0]


@placement.transfers
def reconstruct(
    folder: Folder,
    decay: Target | Sequence[Target] | Mapping[Any, Target],
    *,
    like: Any = None,
    count: int | None = None,
    max_error: float = MAX_ERROR,
) -> Any:
    """What `ema(decay)` would hold after `count` calls.

    Args:
        folder: A folder of snapshots or checkpoints, or the result of `read`.
        decay: A number, any schedule, or a stored average's name. For a width, such as a sweep's
            `best`, pass `schedules.power(sigma_rel=width)`. A list or dict of those gives a list or
            dict of averages, in one pass over the files.
        like: The weights, as in `ema_params`; or a PyTorch module or state dict, of which the
            result is a copy, a module in evaluation mode. Without it the result is nested dicts
            or, from PyTorch's files, a state dict of NumPy arrays.
        count: By default the last snapshot's.
        max_error: The largest expected error to accept, as a share of the average's distance from
            the trained weights. `fit` gives that error.

    Returns:
        The average, or a list or dict of averages.

    Raises:
        CheckpointError: The folder cannot be opened as one run, `count` is past its end, or the
            snapshots cannot give the average within `max_error`.
        ValueError: A number is below 0.29, and so more likely a width than a decay.
    """
    run = as_run(folder)

    def make(targets: Sequence[Any]) -> list[Any]:
        found = fits(run, targets, count)
        require_good(run, targets, found, max_error)
        return list(build(run, found, count, like))

    if isinstance(decay, Mapping):
        return dict(zip(decay, make(list(decay.values())), strict=True))
    return make(decay) if isinstance(decay, list | tuple) else make([decay])[0]


@placement.transfers
def weights(
    folder: Folder, decay: Target, *, count: int | None = None, max_error: float = MAX_ERROR
) -> Weights:
    """As `reconstruct`, but worked out as each tensor is read, for `jax_ema.write`.

    Args:
        folder: As in `reconstruct`.
        decay: One target, as in `reconstruct`.
        count: As in `reconstruct`.
        max_error: As in `reconstruct`.

    Returns:
        The average, with its count.

    Raises:
        CheckpointError: As in `reconstruct`.
    """
    run = as_run(folder)
    found = fits(run, [decay], count)
    require_good(run, [decay], found, max_error)
    return build_lazily(run, found[0], decay, count)


def build_lazily(run: Run, found: Fit, target: Target, count: int | None) -> Weights:
    merged = Mixture.of(run, [found], count).add_up_lazily()
    if merged.framework == "jax":
        nest = merged._origin.nest
        origin = dataclasses.replace(
            merged._origin, nest=lambda v: nesting.unbox_nnx_state(nest(v))
        )
        merged = dataclasses.replace(merged, _origin=origin)
    if run._has_raw_copies and target == TRAINED:
        return dataclasses.replace(merged, role="online")
    settings = {"decay": target} if type(target) is float else {}
    return dataclasses.replace(merged, count=count or run.averages[-1][0], settings=settings)


def as_run(folder: Folder) -> Run:
    return folder if isinstance(folder, Run) else read(folder)


def check_count(run: Run, count: int | None) -> int:
    last = run._stored[-1].count
    count = whole("count", last if count is None else count, 1)
    if count > last:
        raise CheckpointError(f"count={count} is after the last snapshot. Pass at most {last}.")
    return count


def check_max_error(max_error: float) -> None:
    if not max_error >= 0:
        raise ArgumentError(f"max_error must be 0 or more, not {max_error!r}.")


def fits(run: Run, targets: Sequence[Target], count: int | None) -> list[Fit]:
    count = check_count(run, count)
    if not targets:
        raise ValueError("Pass at least one decay.")
    wanted = [_profile(run, target, count) for target in targets]
    counts = np.array([stored.count for stored in run._stored]) * (run._scale or 1)
    chosen = _solver.choose(counts, wanted)
    found = _solver.solve([run._stored[at] for at in chosen], wanted, run._pace, run._movement)
    shares = np.zeros((len(found), len(counts)))
    shares[:, chosen] = [fit.coefficients for fit in found]
    mixed = _list_mixed_counts(run, shares)
    if run._checks_snapshots and len(mixed) > 1:
        _continuity.require_one_run(run._stored, mixed)
    return [dataclasses.replace(fit, coefficients=shares[n]) for n, fit in enumerate(found)]


def _list_mixed_counts(run: Run, shares: np.ndarray) -> set[int]:
    """The counts of the stored averages that some row of `shares` adds to another."""
    is_mixture = np.count_nonzero(shares, axis=1) > 1
    return {run._stored[at].count for at in np.flatnonzero(shares[is_mixture].any(0))}


def _profile(run: Run, target: Target, count: int) -> Profile:
    if isinstance(target, str):
        if (count, target) not in run.averages:
            raise CheckpointError(
                f"No average {target!r} is stored at count {count}. There are {run.averages[-8:]}."
            )
        return run._stored[run.averages.index((count, target))].profile
    if (
        isinstance(target, float | np.floating)
        and not isinstance(target, Width)
        and 0 < target < _WIDEST
    ):
        raise ArgumentError(
            f"A number is a decay here, and {target} is too small for one. For a width, pass "
            f"schedules.power(sigma_rel={target}) (--sigma-rel). For that decay, pass a function."
        )
    schedule = (
        schedules.power(sigma_rel=target) if isinstance(target, Width) else as_schedule(target)
    )
    if run._scale and schedule._gamma is None:
        raise CheckpointError(
            "EDM2's snapshots count images, and this decay counts steps. Open them with "
            "posthoc.read(folder, batch_size=...) (--batch-size)."
        )
    return History(schedule).profile(count * (run._scale or 1))


def require_good(
    run: Run, targets: Sequence[Target], found: Sequence[Fit], max_error: float
) -> None:
    check_max_error(max_error)
    pairs = list(zip(targets, found, strict=True))
    if poor := [f"{t!r}: {fit.error:.1%}" for t, fit in pairs if not fit.error <= max_error]:
        raise CheckpointError(
            f"The snapshots cannot give this average within {max_error:.0%} of its distance from "
            "the trained weights. Choose a wider average or a snapshot's own count, or accept the "
            "error with max_error= (--max-error). A stored average is also given by its name."
            + listing("expected error", poor)
        )
    _warn_of_breaks(run, [fit for target, fit in pairs if not isinstance(target, str)])


def _warn_of_breaks(run: Run, mixed: Sequence[Fit]) -> None:
    shares = np.reshape([fit.coefficients for fit in mixed], (len(mixed), len(run._stored)))
    used = np.flatnonzero(shares.any(0))
    for cause in sorted({cause for at in used for cause in run._stored[at].unknown}):
        unknown = np.array([run._stored[at].unknown.get(cause, 0) for at in used])
        share = np.abs(shares[:, used] @ unknown).max()
        if share > _TELLING_SHARE:
            warn(
                f"Before count {cause.count}, the average {cause.name!r} had another decay or was "
                f"set, as by set_ema, adopt or resume. {share:.0%} of the result dates from then, "
                "and the fit's error allows for any history of that part. A narrower average "
                "needs less of it."
            )


def build(run: Run, found: Sequence[Fit], count: int | None, like: Any) -> Iterator[Any]:
    """Each fit's average, from one pass over the files. Each leaves the host as it is yielded."""
    mixture = Mixture.of(run, found, count)
    results = mixture.add_up()
    while results:
        yield _give_structure(results.pop(0), mixture.sources[-1], like, run._has_raw_copies)


def _give_structure(values: dict[str, Any], source: Weights, like: Any, is_whole: bool) -> Any:
    if _torch_models.is_module_or_state_dict(like):
        mixed = dataclasses.replace(source, tensors=as_weights(values).tensors)
        return _torch_models.fill_copy(like, mixed)
    if source.framework != "jax":
        return values if like is None else pytorch.to_flax(values, like)
    if like is None:
        moved = {name: loading.put_on_device(values.pop(name)) for name in list(values)}
        return nesting.unbox_nnx_state(source._origin.nest(moved))
    if not is_whole and type(like) is tuple and is_equinox(like[-1], "State", "equinox.nn"):
        return _give_structure(values, source, like[0], is_whole), *like[1:]
    mixed = dataclasses.replace(source, tensors=as_weights(values).tensors)

    def describe(tree: Any) -> Source:
        if pieces := source._origin.pieces:
            return completing.from_pieces(pieces, tree, mixed.tensors, is_trained=not is_whole)
        return completing.from_weights(mixed, tree)

    return loading.load_into(like, describe, None)
