"""A run's ordinary checkpoints as snapshots.

Each has up to two kinds of stored average: its trained weights, whose profile is one step, and its
averages, whose profiles follow from their rules.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from jax_ema._base.errors import ArgumentError, CheckpointError, FlagsNeeded, listing, warn
from jax_ema._base.weights import order, sums
from jax_ema._base.weights.weights import Weights
from jax_ema._core.decay import Decay, whole
from jax_ema._files.index import values
from jax_ema._files.reading.checks import debiasing
from jax_ema._files.reading.checks.batch_statistics import Buffers
from jax_ema._files.reading.result import Average
from jax_ema._files.reading.runs import series
from jax_ema._files.reading.runs.series_steps import Series
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema.posthoc import _counting, _motion, _movement
from jax_ema.posthoc._mixing import Ends
from jax_ema.posthoc._motion import Move, Share
from jax_ema.posthoc._movement import Movement
from jax_ema.posthoc._profiles import Pace, Profile
from jax_ema.posthoc._rules import OVERRULE, Track
from jax_ema.posthoc._runs import ROUNDING, TRAINED, Run, StoredAverage, find_epsilon

Decays = Decay | Mapping[str, Decay | None] | None
ByPosition = dict[int, Weights]  # One copy of the weights, in each checkpoint that has it.


def open_named(
    folder: Path, steps: Mapping[str, int], read: Callable[[Path], Checkpoint]
) -> tuple[Series, list[int]]:
    """The checkpoints that the caller has named, and their steps, oldest first."""
    counts = {name: whole(f"The step of {name}", step, 0) for name, step in steps.items()}
    if not counts or len(set(counts.values())) < len(counts):
        raise ArgumentError(f"steps must give each checkpoint a step of its own, not {counts}.")
    paths = [folder / name for name in sorted(counts, key=counts.__getitem__)]
    run = {path: series.narrow_to_params(read(path)) for path in paths}
    return series.share_warnings(run), sorted(counts.values())


@dataclasses.dataclass(frozen=True)
class Overrides:
    """The arguments of `posthoc.read` that say what the checkpoints cannot."""

    decay: Decays
    is_checked: bool
    debias: bool | None
    buffers: Buffers


def make_run(run: Series, given: Overrides, counts: list[int] | None = None) -> Run:
    decay, is_checked = given.decay, given.is_checked
    rules, are_given = _name_rules(run, decay), counts is not None
    if counts is None:
        run = _keep_averaged(run, rules)
    averages = {name: [_get_average(ckpt, name) for ckpt in run.values()] for name in rules}
    counts = counts or _counting.find_counts(run, next(iter(averages.values()), []))
    paths = list(run)
    copies = _take_copies(run, rules, given)
    sums.require_one_model(
        {str(paths[n]): one for own in copies.values() for n, one in sorted(own.items())}
    )
    moves = _follow(counts, copies[TRAINED] or copies[next(iter(rules))])
    shares = {name: _measure_shares(copies[TRAINED], copies[name]) for name in rules}
    if is_checked:
        _require_no_jump(paths, moves, next(iter(shares.values()), {}))

    profiles: dict[str, Callable[[int], Profile]] = {}
    for name, rule in rules.items():
        track = Track(name, paths, counts, averages[name], shares[name], is_checked, are_given)
        profiles[name] = track.find_history(rule, bool(given.debias)).profile
    profiles[TRAINED] = Profile.of_weights

    gap = max((move.gap for move in moves.values()), default=1)
    stored = _list_stored(paths, counts, copies, profiles, gap)
    return _add_movement(
        Run(stored, _find_pace(stored, list(moves.values())), _has_raw_copies=True)
    )


def _list_stored(
    paths: list[Path],
    counts: list[int],
    copies: Mapping[str, ByPosition],
    profiles: Mapping[str, Callable[[int], Profile]],
    gap: float,
) -> list[StoredAverage]:
    """Each copy in each checkpoint, oldest first. `gap` is the most updates between two."""
    return [
        StoredAverage(
            count,
            name,
            str(paths[number]),
            functools.partial(profiles[name], count),
            functools.partial(copies[name].__getitem__, number),
            _find_rounding(copies[name][number], 1 if name == TRAINED else gap),
        )
        for number, count in enumerate(counts)
        for name in profiles
        if number in copies[name]
    ]


def _find_pace(stored: list[StoredAverage], moves: list[Move]) -> Pace:
    """The initial weights are not stored, but the first average's lag shows the pace up to it."""
    trained = [one for one in stored if one.name == TRAINED]
    if not trained:
        return Pace.assume(stored[-1].count)
    first, average = trained[0], next(one for one in stored if one.count == trained[0].count)
    profile = average.profile
    lag = float(np.trapezoid(profile.shares**2, profile.steps))
    start = Move.measure(average.open(), first.open(), lag) if lag > 1 else None
    return _motion.find_pace([one.count for one in trained], moves, start)


def _add_movement(run: Run) -> Run:
    """Samples each copy, in the tensors that change and that the run averaged.

    Layers' weights are preferred to other tensors, which may be buffers that move in other ways.
    """
    trained = [one.open().tensors for one in run._stored if one.name == TRAINED]
    changed = values.list_differing(trained[0], trained[-1]) if trained else []
    names = list(filter(Ends.of(run, run._stored).is_averaged, (s.name for s in changed)))
    names = list(filter(order.is_layer_weight, names)) or names
    if not names:
        return run
    stored = [
        dataclasses.replace(one, sample=_movement.take_sample(one.open(), names))
        for one in run._stored
    ]
    samples = {one.count: one.sample for one in stored if one.name == TRAINED}
    movement = Movement.measure(samples, run._pace)
    return dataclasses.replace(run, _stored=stored, _movement=movement)


def _name_rules(run: Series, decay: Decays) -> dict[str, Decay | None]:
    """The averages to use, each with the rule that the caller gave for it."""
    if isinstance(decay, Mapping):
        return dict(decay)
    path, last = next(reversed(run.items()))
    # A rule from the caller confirms a copy that is only likely to be an average.
    averaged = [c for c in run.values() if c.names and (decay is not None or series.has_average(c))]
    if averaged and (default := averaged[-1]._decision.default):
        return {default.name if default.layout.is_ours else "ema": decay}
    if averaged:
        raise FlagsNeeded.of(
            f"{path} has the averages {list(last.names)}. Open the folder with "
            "posthoc.read(folder, decay={name: rule, ...}) (--name), for those of one model.",
            *("--name", averaged[-1].names[0]),
        )
    if decay is not None:
        raise CheckpointError(
            f"A stored decay was given, and no average was found in {path}. Name its location with "
            "layout= (--ema-at), or omit decay= (--stored-decay) to use the weights alone."
        )
    return {}


def _keep_averaged(run: Series, rules: Mapping[str, Decay | None]) -> Series:
    kept = {path: ckpt for path, ckpt in run.items() if not rules or ckpt.names}
    if kept and len(kept) < len(run):
        warn(
            "Some checkpoints have no average, and are left out. If the average began late, pass "
            "decay= a schedule that is 0 until then."
            + listing("they are", (str(path) for path in run if path not in kept))
        )
    return kept or run


def _get_average(ckpt: Checkpoint, name: str) -> Average:
    average = ckpt._decision.get_average(name)
    assert average is not None  # A name that it lacks is an error.
    return average


def _take_average(ckpt: Checkpoint, name: str, rule: Decay | None, given: Overrides) -> Weights:
    """`jax_ema.read` debiases the state of `optax.ema` by a decay, and leaves it as it is for 0."""
    average = _get_average(ckpt, name)
    if given.debias and not (debiasing.has_optax_form(average) and isinstance(rule, float)):
        raise ArgumentError(
            "debias=True is for the state of optax.ema, and needs decay= its decay as a number."
        )
    if given.debias is None and debiasing.is_in_doubt(average):
        raise CheckpointError(
            f"{ckpt.path}: its average has the form of optax.ema's state, so it may lack the "
            "division by 1 - decay ** count. Pass debias=True (--debias) if optax.ema made it, or "
            "debias=False (--no-debias) if it is debiased already."
        )
    return ckpt._take_average(name, given.buffers, cast(float, rule) if given.debias else 0)


def _take_copies(
    run: Series, rules: Mapping[str, Decay | None], given: Overrides
) -> dict[str, ByPosition]:
    checkpoints, names = dict(enumerate(run.values())), list(rules)
    copies = {
        name: {n: _take_average(ckpt, name, rule, given) for n, ckpt in checkpoints.items()}
        for name, rule in rules.items()
    }
    if not names:
        return {TRAINED: {n: ckpt.weights() for n, ckpt in checkpoints.items()}}
    name, trained = names[0], ByPosition()
    for number, ckpt in checkpoints.items():
        if ckpt._decision.has_trained(name):
            weights = ckpt.online(name)
            is_overwritten = _get_average(ckpt, name).layout.overwrites_trained and (
                values.samples_agree(weights.tensors, copies[name][number].tensors)
            )
            trained |= {} if is_overwritten else {number: weights}
    return copies | {TRAINED: trained}


def _follow(counts: list[int], copies: ByPosition) -> dict[tuple[int, int], Move]:
    """The moves of one copy through the run, by the positions of their two ends."""
    pairs = itertools.pairwise(copies)
    return {(a, b): Move.measure(copies[a], copies[b], counts[b] - counts[a]) for a, b in pairs}


def _require_no_jump(
    paths: list[Path], moves: Mapping[tuple[int, int], Move], shares: Mapping[int, Share]
) -> None:
    """Refuses unrelated weights, unless an average carries on from the one to the other.

    A long move is no sign: a warm restart of the learning rate makes one.
    """
    jumps = (ends for ends, move in moves.items() if move.is_unrelated)
    if open_jumps := [(a, b) for a, b in jumps if b not in shares or not shares[b].is_carried_on]:
        raise CheckpointError(
            f"The weights jump to unrelated ones between some checkpoints in {paths[0].parent}. "
            f"They may be from another run: if so, move those away. {OVERRULE}"
            + listing("jumps", (f"{paths[a].name} to {paths[b].name}" for a, b in open_jumps))
        )


def _measure_shares(trained: ByPosition, averages: ByPosition) -> dict[int, Share]:
    shares = {
        n: Share.measure((trained[n - 1], trained[n]), (averages[n - 1], averages[n]))
        for n in trained
        if n - 1 in trained
    }
    return {number: share for number, share in shares.items() if share}


def _find_rounding(weights: Weights, updates: float) -> float:
    """Relative. A float32 average gathers a rounding with each update, and then one when saved."""
    return max(find_epsilon(weights), float(np.finfo("f4").eps) * math.sqrt(updates)) * ROUNDING
