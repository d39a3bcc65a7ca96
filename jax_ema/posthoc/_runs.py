"""The stored averages of one run, from which others are mixed."""

import dataclasses
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from jax_ema._base.weights import dtypes
from jax_ema._base.weights.weights import Weights
from jax_ema.posthoc._movement import Movement
from jax_ema.posthoc._profiles import Break, Pace, Profile

TRAINED = "online"  # The name of an ordinary checkpoint's trained weights.
ROUNDING = 1 / 4  # Rounding to nearest is off by about this much of epsilon.


@dataclasses.dataclass(frozen=True, slots=True)
class StoredAverage:
    """`noise` is its relative rounding error, and `unknown` is as in `Profile`.

    A profile takes up to 70 kB, so a long run's are not kept. `sample` has a few of its values, if
    the run has a `Movement`.
    """

    count: int
    name: str
    path: str
    make_profile: Callable[[], Profile]
    open: Callable[[], Weights]
    noise: float
    unknown: Mapping[Break, float] = dataclasses.field(default_factory=dict)
    sample: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0), compare=False)

    @property
    def profile(self) -> Profile:
        return dataclasses.replace(self.make_profile(), unknown=self.unknown)


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A folder of snapshots or checkpoints, opened by `read`. It serves wherever a folder does."""

    _stored: list[StoredAverage]
    _pace: Pace
    _scale: int | None = None  # Steps for each unit of the count, where the true steps are unknown.
    _has_raw_copies: bool = False  # Ordinary checkpoints, in which not every tensor is averaged.
    _checks_snapshots: bool = False  # Whether their values are held against one another.
    _movement: Movement | None = None  # Known only from the trained weights of several checkpoints.

    @property
    def averages(self) -> list[tuple[int, str]]:
        """The count and the name of each stored average, in order of count.

        The trained weights of an ordinary checkpoint are among them, as "online".
        """
        return [(stored.count, stored.name) for stored in self._stored]

    def __repr__(self) -> str:
        return f"<Run of {len(self._stored)} stored averages, up to count {self._stored[-1].count}>"


def find_epsilon(weights: Weights) -> float:
    """The machine epsilon of the narrowest floating type among the weights."""
    types = {tensor.dtype for tensor in weights.tensors.values() if dtypes.is_inexact(tensor.dtype)}
    return float(max((ml_dtypes.finfo(dtype).eps for dtype in types), default=0))
