"""Asks a checkpoint's optimizer which of two near copies is ahead.

Trained weights are ahead of their average along the optimizer's last step, and ahead of any earlier
snapshot. That fails once the learning rate has fallen: the weights then settle toward the average.
benchmarks/evidence.py measures what the thresholds here decide.
"""

import collections
import enum
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jax_ema._base.weights import order, wrappers
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index import values
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, with_dots
from jax_ema._files.index.values import Copy
from jax_ema._files.optimizers import momenta, optimizer_states
from jax_ema._files.optimizers.momenta import Momentum, Motion
from jax_ema._files.optimizers.optimizer_states import Optimizer

_CLEAR_COSINE = 0.15
# Elements of each tensor, and the least cosine that counts: first a glance, then a close look.
_LOOKS = ((values.GLANCE, _CLEAR_COSINE), (2**13, 0.02))
_AGREEING = 0.6  # The share of the tensors that must point the same way.
_PLAIN_COSINE = 0.5  # No fall of the rate has turned a cosine this far the wrong way.
_RECENT_STEPS = 40  # Nor has one misled about a gap that so few steps at the present rate cover.
_STRAIGHTEST_PATH = 1 / 3  # At a level rate, the gap was at most this share of all the run's steps.


class Strength(enum.IntEnum):
    """How far a direction can be trusted."""

    FAINT = 1  # The rate no longer moves the weights. It only tells unnamed copies apart.
    PLAUSIBLE = 2  # The present rate may have opened the gap. It is worth a warning.
    FIRM = 3  # It may overrule a weak word.


class Lead(NamedTuple):
    """`sign` is 1 if the first copy is ahead, -1 if it is behind, and 0 if that is unknown."""

    sign: int = 0
    strength: Strength = Strength.FAINT

    def is_ahead(self, least: Strength = Strength.FAINT) -> bool:
        return self.sign > 0 and self.strength >= least

    def is_behind(self, least: Strength = Strength.FAINT) -> bool:
        return self.sign < 0 and self.strength >= least


def measure_lead(index: Index, a: Copy, b: Copy, holding: str = "") -> Lead:
    """Whether `a` is ahead of `b`, by the optimizers that have state for most of `a`.

    With `holding`, only the optimizer in which that location lies is asked.
    """
    motions = (momenta.read(index.whole, o) for o in _list_optimizers(index, holding))
    fits = [(motion, _match_slots(motion.momenta, a)) for motion in motions]
    most = max((len(slots) for _, slots in fits), default=0)
    leads = {_measure(m, slots, a, b) for m, slots in fits if slots and len(slots) == most}
    signs = {lead.sign for lead in leads} - {0}
    return max(lead for lead in leads if lead.sign) if len(signs) == 1 else Lead()


def _list_optimizers(index: Index, holding: str) -> list[Optimizer]:
    optimizers = optimizer_states.read_all(index.whole)
    return [o for o in optimizers if is_within(holding, o.location)] if holding else optimizers


def _measure(motion: Motion, slots: dict[str, Momentum], a: Copy, b: Copy) -> Lead:
    stepped = {name: tensor for name, tensor in a.items() if name in slots}
    if not values.are_near(stepped, b):
        return Lead()
    for count, least in _LOOKS:
        samples = values.list_differing(stepped, b, count)
        gaps = [sample.a - sample.b for sample in samples]
        steps = [_sample_step(slots[sample.name], count) for sample in samples]
        cosine = _find_common_cosine(gaps, steps, least)
        if cosine:
            distance = _measure_in_steps(gaps, steps, [slots[s.name].rate for s in samples])
            return Lead(1 if cosine > 0 else -1, _judge_strength(motion, abs(cosine), distance))
    return Lead()


def _sample_step(slot: Momentum, count: int) -> np.ndarray:
    """The last step, at a rate of 1."""
    step = slot.sign * values.take_finite(slot.first, count)
    if slot.second is None:
        return step
    return step / (np.sqrt(np.abs(values.take_finite(slot.second, count))) + 1e-12)


def _find_common_cosine(gaps: list[np.ndarray], steps: list[np.ndarray], least: float) -> float:
    """The mean cosine between gap and step, or 0 if chance could explain it."""
    cosines = np.array(list(map(values.cosine, gaps, steps)))
    sizes = np.where(cosines != 0, list(map(len, gaps)), 0)
    if not sizes.any():
        return 0.0
    mean = float(np.average(cosines, weights=sizes))
    agreeing = np.average(cosines * mean > 0, weights=np.sqrt(sizes))
    is_clear = abs(mean) > max(least, values.DEVIATIONS / math.sqrt(sizes.sum()))
    return mean if is_clear and agreeing > _AGREEING else 0.0


def _measure_in_steps(
    gaps: list[np.ndarray], steps: list[np.ndarray], rates: list[float | None]
) -> float | None:
    """How many steps like the last one would span the gap. None if the rate is not stored."""
    if None in rates:
        return None
    gap = np.linalg.norm(np.concatenate(gaps))
    step = np.linalg.norm(np.concatenate([s * (r or 0) for s, r in zip(steps, rates, strict=True)]))
    return float(gap / step) if step else math.inf


def _judge_strength(motion: Motion, cosine: float, distance: float | None) -> Strength:
    if motion.may_have_restarted and cosine < _CLEAR_COSINE:
        return Strength.FAINT
    if cosine > _PLAIN_COSINE or (distance is not None and distance < _RECENT_STEPS):
        return Strength.FIRM
    is_in_reach = distance is None or distance < _STRAIGHTEST_PATH * motion.steps
    return Strength.PLAUSIBLE if is_in_reach and not motion.may_have_fallen else Strength.FAINT


def _match_slots(slots: list[Momentum], weights: Copy) -> dict[str, Momentum]:
    """A wrong pairing gives noise, and so no verdict. It does not give the opposite one."""
    named = {slot.name: slot for slot in slots if slot.name}
    found = _match_by_name(named, weights) or _match_by_shape(slots, weights)
    return {name: slot for name, slot in found.items() if _fits(slot, weights[name])}


def _fits(slot: Momentum, weight: Tensor) -> bool:
    return slot.first.shape == (slot.second or slot.first).shape == weight.shape


def _match_by_name(slots: dict[str, Momentum], weights: Copy) -> dict[str, Momentum]:
    """Either side may have a prefix of one or two segments that the other lacks."""
    if not slots:
        return {}
    for ours, theirs in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2)):
        owners = _drop_segments(slots, theirs)
        shortened = _drop_segments(weights, ours).items()
        if found := {name: slots[owners[short]] for short, name in shortened if short in owners}:
            return found
    return {}


def _drop_segments(names: Iterable[str], count: int) -> dict[str, str]:
    """Each name, by what is left of it without its wrappers and its first segments."""
    split = ((wrappers.skeleton(with_dots(name)).split(".", count), name) for name in names)
    return {segments[count]: name for segments, name in split if len(segments) > count}


def _match_by_shape(slots: Iterable[Momentum], weights: Copy) -> dict[str, Momentum]:
    """However a script groups its parameters, those of one shape mostly keep their order."""
    names = order.possible_parameters(weights)
    if not order.judge(weights):
        names.sort(key=_pad_numbers)
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for name in names:
        ours[weights[name].shape].append(name)
    for slot in slots:
        theirs[slot.first.shape].append(slot)
    found: dict[str, Momentum] = {}
    for shape, group in theirs.items():
        chosen = ours[shape]
        if len(chosen) != len(group):
            chosen = list(filter(order.sounds_like_parameter, chosen))
        if len(chosen) == len(group):
            found.update(zip(chosen, group, strict=True))
    return found


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
