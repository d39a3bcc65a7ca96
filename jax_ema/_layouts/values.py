"""What a bounded sample of their values says about two copies of a model."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_ema._weights import dtypes, order
from jax_ema._weights.tensors import Tensor, Tensors

Copy = Mapping[str, Tensor]
_TENSORS, _TRIES = 32, 256
_WHOLE_BYTES = 2**23  # For each copy, in tensors of which no part can be read alone.
_GLANCE, _CLOSE_LOOK = 2**9, 2**13  # Elements of each tensor.
# benchmarks/evidence.py measures what these decide.
_COSINE, _CLEAR_COSINE, _DEVIATIONS, _AGREEING = 0.02, 0.15, 3.0, 0.6


class Sample(NamedTuple):
    name: str
    a: np.ndarray
    b: np.ndarray


def _samples(a: Copy, b: Copy, count: int) -> Iterator[Sample]:
    """Finite values of the parameters that both have, in an order that soon covers the model."""
    names = [
        name
        for name, tensor in a.items()
        if name in b and tensor.shape == b[name].shape and dtypes.is_float(tensor.dtype)
    ]
    spread = sorted(range(len(names)), key=lambda index: index * 0.6180339887 % 1)
    budget, tries = _WHOLE_BYTES, _TRIES
    for name in (names[index] for index in spread):
        cost = max(0 if t.stretch else t.nbytes for t in (a[name], b[name]))
        if a[name].size and cost <= budget and not order.is_statistic(name):
            budget, tries = budget - cost, tries - 1
            yield Sample(name, *(_finite(copy[name].sample(count)) for copy in (a, b)))
        if not tries:
            return


def _finite(values: np.ndarray) -> np.ndarray:
    return np.clip(np.nan_to_num(values, posinf=0, neginf=0), -1e30, 1e30)


def _differing(a: Copy, b: Copy, count: int) -> list[Sample]:
    """Frozen weights say nothing."""
    changed = (s for s in _samples(a, b, count) if not np.array_equal(s.a, s.b))
    return list(itertools.islice(changed, _TENSORS))


def are_same(a: Copy, b: Copy) -> bool:
    """Whether no sampled value differs."""
    equal = (np.array_equal(s.a, s.b) for s in _samples(a, b, 64))
    return next(equal, False) and all(equal)


def are_near(a: Copy, b: Copy) -> bool:
    """Whether they are much closer than two models that were initialised apart."""
    samples = _differing(a, b, _GLANCE)
    if not samples:
        return are_same(a, b)
    sizes = [len(sample.a) for sample in samples]
    apart = np.average(list(map(_relative_distance, samples)), weights=sizes)
    return bool(apart < max(0.4, 0.8 - 3 / math.sqrt(sum(sizes))))


def _relative_distance(sample: Sample) -> float:
    """1 for unrelated values."""
    _, a, b = sample
    gap = np.mean((a - b) ** 2)
    return float(min(gap / ((a.var() + b.var()) or np.mean(a**2 + b**2) / 4), 2))


def are_alike(a: Copy, b: Copy) -> bool:
    """`are_near`, whatever their scales."""
    samples = list(itertools.islice(_samples(a, b, _GLANCE), _TENSORS))
    cosines = [_cosine(sample.a, sample.b) for sample in samples]
    return bool(samples and np.average(cosines, weights=[len(s.a) for s in samples]) > 0.8)


def scale(a: Copy, b: Copy) -> float | None:
    """The factor by which `a` is `b`, if there is one."""
    samples = list(itertools.islice(_samples(a, b, 64), _TENSORS))
    x, y = (np.concatenate([[0], *(sample[side] for sample in samples)]) for side in (1, 2))
    factor = float(x @ y / (y @ y)) if y.any() else 0.0
    return factor if len(x) > 8 and factor > 0 and np.allclose(x, factor * y, 1e-5, 0) else None


def lead(a: Copy, b: Copy, moments: Mapping[str, Tensors]) -> int:
    """1 if `a` is ahead of `b` along the optimizer's last step, -1 if it is behind, 0 if unsure.

    Trained weights are ahead of their average. They are also ahead of any earlier snapshot.
    """
    stepped = {name: tensor for name, tensor in a.items() if name in moments}
    if not are_near(stepped, b):
        return 0
    for count, least in ((_GLANCE, _CLEAR_COSINE), (_CLOSE_LOOK, _COSINE)):
        samples = _differing(stepped, b, count)
        cosines = np.array([_cosine(s.a - s.b, _step(moments[s.name], count)) for s in samples])
        sizes = np.array([len(sample.a) for sample in samples]) * (cosines != 0)
        if not sizes.any():
            return 0
        cosine = np.average(cosines, weights=sizes)
        agreeing = np.average(cosines * cosine > 0, weights=np.sqrt(sizes))
        if abs(cosine) > max(least, _DEVIATIONS / math.sqrt(sizes.sum())) and agreeing > _AGREEING:
            return int(np.sign(cosine))
    return 0


def _step(slot: Tensors, count: int) -> np.ndarray:
    step = -_finite(slot["first"].sample(count))
    if "second" not in slot:
        return step
    return step / (np.sqrt(np.abs(_finite(slot["second"].sample(count)))) + 1e-12)


def _cosine(x: np.ndarray, y: np.ndarray) -> float:
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))
