"""Refuses snapshots whose values cannot come from one run.

Each change of the weights moves each stored average by a share that its profile gives. So however
the learning rate went, a change that moved an average from one snapshot to the next has left a
trace elsewhere: between the two averages of one snapshot, or in the moves around it. Those other
differences are the move's witnesses. A move from one run to another has none.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Shape
from jax_ema._files.index import values
from jax_ema.posthoc._profiles import Profile
from jax_ema.posthoc._runs import StoredAverage

_OVERRULE = "If you know better, pass posthoc.read check_values=False (--no-check-values)."
_TENSORS, _FEWEST_VALUES = 8, 32
_MARGIN = 4.0  # Of squared distances. A steady drift may take 2 of it, and the rest is for chance.
_ROUNDINGS = 4.0  # A difference of so many rounding errors says nothing.
_KNOWN = 0.01  # With a larger unknown share, a profile cannot be relied on.
_UNRELATED, _LEAP = 0.1, 100.0  # A correlation, and a squared distance over the one before it.
# The witnesses of a lone average's move from snapshot 0 to 1. They show in turn a run that another
# continues, two runs that take turns, and one snapshot from elsewhere.
_AROUND = (((-1, 0), (1, 2)), ((-1, 1), (0, 2)), ((-1, 0), (0, 2), (2, 3)))


@dataclasses.dataclass(frozen=True)
class _SampledAverage:
    """Some values of one stored average, by tensor."""

    stored: StoredAverage
    profile: Profile
    tensors: dict[str, np.ndarray]


_Pair = tuple[_SampledAverage, _SampledAverage]
_Snapshot = dict[str, _SampledAverage]


def require_one_run(stored: Sequence[StoredAverage], counts: Collection[int]) -> None:
    """Reads a few values from the snapshots at these counts."""
    chosen = [one for one in stored if one.count in counts]
    shapes = _choose_tensors(chosen)
    by_count = itertools.groupby(chosen, lambda one: one.count) if shapes else iter(())
    snapshots = [dict(_take_samples(list(group), shapes)) for _, group in by_count]
    leaps = {
        f"{snapshots[at][name].stored.count} to {snapshots[at + 1][name].stored.count}": None
        for at in range(len(snapshots) - 1)
        for name in snapshots[at].keys() & snapshots[at + 1].keys()
        if _is_impossible(snapshots, at, name)
    }
    if leaps:
        raise CheckpointError(
            f"The averages leap between some snapshots, further than one run's should. Beside "
            f"{chosen[-1].path} may lie another run's: if so, move those away. {_OVERRULE}"
            + listing("from count", leaps)
        )


def _choose_tensors(stored: Sequence[StoredAverage]) -> dict[str, Shape]:
    """A few that change in the course of the run."""
    last = stored[-1]
    first = next(one for one in stored if one.name == last.name)
    if first is last:
        return {}
    before, after = first.open().tensors, last.open().tensors
    return {s.name: after[s.name].shape for s in values.list_differing(before, after)[:_TENSORS]}


def _take_samples(
    snapshot: Sequence[StoredAverage], shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, _SampledAverage]]:
    for one in snapshot:
        if sum(one.unknown.values()) > _KNOWN:
            continue
        tensors = one.open().tensors
        if all(name in tensors and tensors[name].shape == shape for name, shape in shapes.items()):
            found = {name: values.take_finite(tensors[name], values.GLANCE) for name in shapes}
            yield one.name, _SampledAverage(one, one.profile, found)


def _is_impossible(snapshots: Sequence[_Snapshot], at: int, name: str) -> bool:
    """Judges one average's move from the snapshot at this position to the next."""
    before, after = snapshots[at], snapshots[at + 1]
    others = sorted((before.keys() & after.keys()) - {name})
    if not others:
        near = {n: snapshots[at + n] for n in range(-1, 4) if 0 <= at + n < len(snapshots)}
        return _is_impossible_alone({n: one[name] for n, one in near.items() if name in one})
    move = before[name], after[name]
    inside = [(one[name], one[other]) for one in (before, after) for other in others]
    return _lacks_witness(move, inside) or _starts_anew(move, inside[0])


def _is_impossible_alone(samples: Mapping[int, _SampledAverage]) -> bool:
    """For a run that stores one average. The move is from sample 0 to sample 1."""
    move = samples[0], samples[1]
    for ends in _AROUND:
        is_known = samples.keys() >= set(itertools.chain(*ends))
        if is_known and _lacks_witness(move, [(samples[a], samples[b]) for a, b in ends]):
            return True
    return -1 in samples and _starts_anew(move, (samples[-1], samples[0]))


def _lacks_witness(move: _Pair, witnesses: Sequence[_Pair]) -> bool:
    """Whether the move is longer than any change of the weights could make it, beside these."""
    if not (names := _list_averaged(move, witnesses)):
        return False
    steps = np.concatenate([sample.profile.steps for sample in itertools.chain(*witnesses)])

    def effect(pair: _Pair) -> np.ndarray:
        return np.asarray((pair[0].profile.at(steps) - pair[1].profile.at(steps)) ** 2)

    # The profiles are not exact where their effects are as small as the floor.
    most = max(float(np.max(effect(move) / (sum(map(effect, witnesses)) + 1e-8))), 1)
    return _measure(move, names) > _MARGIN * most * sum(_allow(w, names) for w in witnesses)


def _starts_anew(move: _Pair, before: _Pair) -> bool:
    """Whether the later average is no more like the earlier than another initialisation would be.

    This shows where the snapshots are too far apart for witnesses. Early in a run it may be so.
    """
    names = _list_averaged(move, [before])
    if not names or move[1].stored.count > 2 * move[0].stored.count:
        return False
    a, b = (np.concatenate([s.tensors[n] - s.tensors[n].mean() for n in names]) for s in move)
    bound = max(_UNRELATED, values.DEVIATIONS / np.sqrt(len(a)))
    is_unrelated = a.any() and b.any() and abs(values.cosine(a, b)) < bound
    return bool(is_unrelated and _measure(move, names) > _LEAP * _allow(before, names))


def _list_averaged(move: _Pair, witnesses: Sequence[_Pair]) -> list[str]:
    """The tensors in which some witness differs, if they are enough. The rest may be copied."""
    tensors = move[0].tensors
    names = [name for name in tensors if any(_measure(pair, [name]) for pair in witnesses)]
    return names if sum(len(tensors[name]) for name in names) >= _FEWEST_VALUES else []


def _measure(pair: _Pair, names: Sequence[str]) -> float:
    """The squared distance."""
    return sum(float(np.sum((pair[0].tensors[n] - pair[1].tensors[n]) ** 2)) for n in names)


def _allow(pair: _Pair, names: Sequence[str]) -> float:
    """The squared distance, with what rounding may have hidden of it."""
    size = sum(float(np.sum(pair[0].tensors[name] ** 2)) for name in names)
    return _measure(pair, names) + (_ROUNDINGS * pair[0].stored.noise) ** 2 * size
