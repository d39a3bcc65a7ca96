"""The claims that values alone make: large parts of a checkpoint that are near copies."""

import collections
import itertools
from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import holds_any, is_within_any, join, last
from jax_ema._files.layouts.claims import Claim, Copies, Ground
from jax_ema._files.optimizers import direction, optimizer_states
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.proposals import usual_weights

_DEPTH = 5  # A model lies no deeper than this.
_MOST_COPIES = 4  # Each is held against each other.


def list_claims(groups: list[list[Candidate]]) -> Iterator[Claim]:
    """In each group, the copy that is ahead of all the others was trained, and they trail it."""
    reason = "It trails a near copy along the optimizer's last step."
    for group in groups:
        trained = next((copy for copy in group if _leads(copy, group)), None)
        for copy in group:
            if trained is not None and copy is not trained:
                yield Claim(
                    Copies(copy, trained), copy.location, ground=Ground.DIRECTION, reason=reason
                )


def _leads(copy: Candidate, group: list[Candidate]) -> bool:
    others = (other for other in group if other is not copy)
    return all(direction.measure_lead(copy.index, copy.bare, o.bare).is_ahead() for o in others)


def list_groups(index: Index) -> list[list[Candidate]]:
    """The groups of near copies, less those that are called something else or repeat another."""
    groups, seen = [], list[str]()
    for part in _list_large_parts(index):
        if is_within_any(part.location, seen) or holds_any(part.location, seen):
            continue
        group = [part]
        for mirror in mirrors.find(part):
            if _is_near_copy(part, mirror):
                seen += [part.location, mirror.location]
                if not any(values.samples_agree(mirror.bare, copy.bare) for copy in group):
                    group.append(mirror)
        if len(group) > 1:
            groups.append(group[:_MOST_COPIES])
    return groups


def _is_near_copy(part: Candidate, mirror: Candidate) -> bool:
    if mirror.without or keywords.says_other(mirror.location) or _are_layers(part, mirror):
        return False
    return mirrors.covers(part, mirror) and values.are_near(part.bare, mirror.bare)


def _are_layers(a: Candidate, b: Candidate) -> bool:
    """Numbered blocks often start as copies of one."""
    differ_in_number = a.location.strip("0123456789") == b.location.strip("0123456789")
    return differ_in_number and not a.index.is_state_dict(a.location)


def _list_large_parts(index: Index) -> Iterator[Candidate]:
    """Outermost first."""
    states = optimizer_states.locate(index)
    sizes = _sum_sizes(index, tuple(state + "." for state in states))
    for location in sorted(filter(None, sizes), key=lambda at: at.count(".")):
        if sizes[location] <= usual_weights.MODEL_SHARE * sizes[""] or last(location).isdecimal():
            continue
        if not keywords.says_other(location) and not holds_any(location, states):
            yield Candidate(index, location)


def _sum_sizes(index: Index, skipped: tuple[str, ...]) -> collections.Counter[str]:
    sizes = collections.Counter[str]()
    for name, value in index.entries.items():
        if isinstance(value, Tensor) and not name.startswith(skipped):
            for location in itertools.accumulate(name.split(".", _DEPTH)[:-1], join, initial=""):
                sizes[location] += value.size
    return sizes
