"""What their values say about two copies of a model. A sample proves difference, not equality."""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_ema._base.weights import dtypes, order
from jax_ema._base.weights.tensors import Tensor

Copy = Mapping[str, Tensor]
GLANCE = 2**9  # Elements of each tensor: one page of a disk.
_TENSORS, _TRIES = 32, 256  # How many differing tensors are enough, and how many are looked at.
_WHOLE_BYTES = 2**23  # For each copy, in tensors of which no part can be read alone.
_GOLDEN = 0.6180339887  # Multiples of it spread evenly over any number of tensors.
# Unrelated weights are 1 apart. The bound falls toward the floor as the sample gets small.
_NEAR, _NEAR_FLOOR = 0.8, 0.4
# Chance gives n values a cosine of about 1 / sqrt(n). A result must be thrice that.
DEVIATIONS = 3.0
_PARALLEL = 0.8  # The cosine of a copy that differs mostly by a factor.
_CORRELATED = 0.1  # An average that is still mostly its initial weights has more than this.
_SAME_SIZE = 3.0  # Two initialisations of one model differ in size by less than this factor.
_TELLING_VALUES = 64  # Fewer cannot tell the last three apart.
_FACTOR_TOLERANCE = 1e-5  # Some float32 roundings.
_HAS_MOVED = 0.01  # A step this large changes a float32 average of 1 at any decay up to 0.99999.
_STARTS_CONSTANT = ("weight", "bias", "scale", "offset", "kernel", "w", "b", "gamma", "beta")


class Likeness(enum.Enum):
    """How a supposed average compares with the trained weights."""

    NEAR = "much closer than two models that were initialised apart"
    SCALED = "the same but for a factor, as a young average of small initial weights is"
    RELATED = "far, but correlated, as a slow average early in its run is"
    UNRELATED = "of the same size, and no more alike than two initialisations"
    ALIEN = "unrelated and of another size, as gradients are"
    UNKNOWN = "there is nothing to compare, or too little"


STRANGERS = (Likeness.UNRELATED, Likeness.ALIEN)


class Sample(NamedTuple):
    name: str
    a: np.ndarray
    b: np.ndarray


def _list_samples(a: Copy, b: Copy, count: int) -> Iterator[Sample]:
    """Finite values of the parameters that both have, in an order that soon covers the model."""
    names, budget, tries = list(a), _WHOLE_BYTES, _TRIES
    for position in np.argsort(np.arange(len(names)) * _GOLDEN % 1):
        name = names[position]
        if not _is_comparable(name, a, b):
            continue
        cost = max(0 if tensor.stretch else tensor.nbytes for tensor in (a[name], b[name]))
        if cost <= budget:
            budget, tries = budget - cost, tries - 1
            yield Sample(name, take_finite(a[name], count), take_finite(b[name], count))
        if not tries:
            return


def _is_comparable(name: str, a: Copy, b: Copy) -> bool:
    if name not in b or a[name].shape != b[name].shape or not a[name].size:
        return False
    return dtypes.is_float(a[name].dtype) and not order.is_statistic(name)


def take_finite(tensor: Tensor, count: int) -> np.ndarray:
    return np.clip(np.nan_to_num(tensor.sample(count), posinf=0, neginf=0), -1e30, 1e30)


def list_differing(a: Copy, b: Copy, count: int = GLANCE) -> list[Sample]:
    """Samples of the tensors that differ. Frozen weights say nothing."""
    changed = (s for s in _list_samples(a, b, count) if not np.array_equal(s.a, s.b))
    return list(itertools.islice(changed, _TENSORS))


def samples_agree(a: Copy, b: Copy) -> bool:
    """Whether some values were compared, and none differed."""
    equal = (np.array_equal(sample.a, sample.b) for sample in _list_samples(a, b, 64))
    return next(equal, False) and all(equal)


def has_varied_values(a: Copy, b: Copy) -> bool:
    """Whether a tensor that both have is no constant in `b`."""
    return any(np.ptp(sample.b) for sample in _list_samples(a, b, 64))


def share_a_layer(a: Copy, b: Copy) -> bool:
    """Whether a layer's matrix is near in the two, as it never is by chance."""
    layers = {name: t for name, t in a.items() if len(t.shape) > 1 and order.is_layer_weight(name)}
    samples = (s for s in _list_samples(layers, b, GLANCE) if len(s.a) >= _TELLING_VALUES)
    return any(s.b.std() and _relative_distance(s) < _NEAR_FLOOR for s in samples)


def are_near(a: Copy, b: Copy) -> bool:
    return judge_likeness(a, b, list_differing(a, b)) is Likeness.NEAR


def judge_likeness(a: Copy, b: Copy, differing: list[Sample]) -> Likeness:
    """`differing` is what `list_differing` gives for the two."""
    if not differing:
        return Likeness.NEAR if samples_agree(a, b) else Likeness.UNKNOWN
    bound = max(_NEAR_FLOOR, _NEAR - DEVIATIONS / math.sqrt(_count_values(differing)))
    if _mean(map(_relative_distance, differing), differing) < bound:
        return Likeness.NEAR
    if _mean((cosine(s.a, s.b) for s in differing), differing) > _PARALLEL:
        return Likeness.SCALED
    return _judge_far([s for s in differing if s.b.std() and (s.a.std() or not s.a.any())])


def _judge_far(samples: list[Sample]) -> Likeness:
    count = _count_values(samples)
    if count < _TELLING_VALUES:
        return Likeness.UNKNOWN
    correlation = _mean((cosine(s.a - s.a.mean(), s.b - s.b.mean()) for s in samples), samples)
    if correlation > max(_CORRELATED, DEVIATIONS / math.sqrt(count)):
        return Likeness.RELATED
    size = _mean((float(np.linalg.norm(s.a) / np.linalg.norm(s.b)) for s in samples), samples)
    return Likeness.UNRELATED if 1 / _SAME_SIZE < size < _SAME_SIZE else Likeness.ALIEN


def _count_values(samples: list[Sample]) -> int:
    return sum(len(sample.a) for sample in samples)


def _mean(numbers: Iterable[float], samples: list[Sample]) -> float:
    """Each sample counts by its size."""
    return float(np.average(list(numbers), weights=[len(sample.a) for sample in samples]))


def _relative_distance(sample: Sample) -> float:
    """1 for unrelated values."""
    _, a, b = sample
    spread = (a.var() + b.var()) or np.mean(a**2 + b**2) / 4
    return float(min(np.mean((a - b) ** 2) / spread, 2))


def cosine(x: np.ndarray, y: np.ndarray) -> float:
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


def list_left_behind(differing: list[Sample], least: float = _HAS_MOVED) -> list[str]:
    """The parameters that are still all 0 or all 1 in `a`, though they have moved on in `b`."""
    if not any(sample.b.std() for sample in differing):
        return []  # Nothing but constants: no model was trained here.
    found = []
    for name, a, b in differing:
        if name.rpartition(".")[2] not in _STARTS_CONSTANT or len(a) < 2:
            continue
        if any((a == start).all() and abs(b - start).max() > least for start in (0, 1)):
            found.append(name)
    return found


def find_factor(a: Copy, b: Copy) -> float | None:
    """The factor by which `a` seems to be `b`, if a sample has one. `are_equal` proves it."""
    if samples_agree(a, b):
        return 1.0
    samples = list(itertools.islice(_list_samples(a, b, 64), _TENSORS))
    if _count_values(samples) < 8:
        return None
    x, y = np.concatenate([s.a for s in samples]), np.concatenate([s.b for s in samples])
    factor = float(x @ y / (y @ y)) if y.any() else 0.0
    return factor if factor > 0 and np.allclose(x, factor * y, _FACTOR_TOLERANCE, 0) else None


def are_equal(a: Copy, b: Copy, factor: float = 1.0) -> bool:
    """Whether every float of `a` is that of `b`, or that times the factor. It reads them all."""
    if a.keys() != b.keys():
        return False
    for name, tensor in a.items():
        if tensor.shape != b[name].shape:
            return False
        if not dtypes.is_inexact(tensor.dtype) or tensor.equals(b[name]):
            continue
        scaled = factor * b[name].load().astype(float)
        if factor == 1 or not np.allclose(
            tensor.load().astype(float), scaled, _FACTOR_TOLERANCE, 0
        ):
            return False
    return True


def name_by_sample(listed: Copy, named: Copy) -> dict[str, Tensor]:
    """The listed tensors under the names of those that they seem to repeat, or else nothing."""

    def mark(tensor: Tensor) -> tuple[object, ...]:
        return tensor.shape, tensor.sample(16).tobytes()

    if len(listed) != len(named):
        return {}
    ours = sorted((mark(tensor), name) for name, tensor in listed.items())
    theirs = sorted((mark(tensor), name) for name, tensor in named.items())
    pairs = list(zip(ours, theirs, strict=True))
    if any(our[0] != their[0] for our, their in pairs):
        return {}
    return {their[1]: listed[our[1]] for our, their in pairs}
