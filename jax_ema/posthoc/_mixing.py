"""Chooses the stored averages that a fit needs, and the tensors that are not to be mixed."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jax_ema._base.weights import dtypes, order, progress, sums, tensor_sums
from jax_ema._base.weights.tensors import Tensor, Tensors, cast_lazily
from jax_ema._base.weights.weights import Weights
from jax_ema.posthoc._runs import TRAINED, Run, StoredAverage
from jax_ema.posthoc._solver import Fit

_GLANCE = 64


@dataclasses.dataclass(frozen=True)
class Mixture:
    """What to add up for some fits.

    Attributes:
        sources: The stored averages that have a share. The last is the latest up to the count, in
            types of at least float32.
        shares: A row for each fit, with a column for each source.
        unmixed: The tensors that are taken from the last source as they are.
    """

    sources: list[Weights]
    shares: np.ndarray
    unmixed: Tensors

    @classmethod
    def of(cls, run: Run, found: Sequence[Fit], count: int | None) -> "Mixture":
        shares = np.stack([one.coefficients for one in found])
        chosen = _choose_sources(run, shares, count)
        stored = [run._stored[index] for index in chosen]
        sources = [dataclasses.replace(one.open(), role="ema") for one in stored]
        sums.require_one_model({s.path: w for s, w in zip(stored, sources, strict=True)})
        last = _widen(sources.pop())
        is_mixed = (shares != 0).sum(1).max() > 1
        ends = Ends.of(run, stored) if run._has_raw_copies and is_mixed else None
        unmixed = {
            name: tensor
            for name, tensor in last.tensors.items()
            if not dtypes.is_inexact(tensor.dtype) or (ends and not ends.is_averaged(name))
        }
        return cls([*sources, last], shares[:, chosen], unmixed)

    def add_up_lazily(self) -> Weights:
        """The first fit's average, worked out as each tensor is read.

        A link averages an adapter's factors too, so their gap is no error here.
        """
        merged = sums.merge(self.sources, self.shares[0], max_gap=np.inf)
        return dataclasses.replace(merged, tensors={**merged.tensors, **self.unmixed})

    def add_up(self) -> list[dict[str, np.ndarray]]:
        """Each fit's average, from one pass over the files."""
        names = list(self.sources[-1].tensors)
        # Only Orbax's arrays are safe to read in threads. One is read while another is added up.
        is_safe = all(t.region for one in self.sources for t in one.tensors.values())
        with ThreadPoolExecutor(2) as pool:
            made = (pool.map if is_safe else map)(self._add_up_tensor, names)
            arrays = {name: next(made) for name in progress.track(names, "Averaging")}
        return [{name: arrays[name][row] for name in names} for row in range(len(self.shares))]

    def _add_up_tensor(self, name: str) -> list[np.ndarray]:
        if name in self.unmixed:
            return [self.unmixed[name].load() for _ in self.shares]
        terms = [one.tensors[name] for one in self.sources]
        return tensor_sums.weighted_sums(name, terms, self.shares)


def _widen(weights: Weights) -> Weights:
    tensors = dict(weights.tensors)
    for name, tensor in weights.tensors.items():
        if dtypes.is_float(tensor.dtype) and tensor.dtype.itemsize < 4:
            tensors[name] = cast_lazily(name, tensor, np.dtype("float32"))
    return dataclasses.replace(weights, tensors=tensors)


def _choose_sources(run: Run, shares: np.ndarray, count: int | None) -> list[int]:
    reached = (at for at, one in enumerate(run._stored) if count is None or one.count <= count)
    latest = max(reached, default=0)
    return [int(at) for at in np.flatnonzero(shares.any(0)) if at != latest] + [latest]


@dataclasses.dataclass(frozen=True)
class Ends:
    """Each copy of the weights, in the first and in the last checkpoint that has a share."""

    copies: dict[str, tuple[Weights, Weights]]
    are_apart: bool

    @classmethod
    def of(cls, run: Run, sources: list[StoredAverage]) -> "Ends":
        counts = [one.count for one in sources]
        first, last = (
            {one.name: one.open() for one in run._stored if one.count == count}
            for count in (min(counts), max(counts))
        )
        copies = {name: (first[name], last[name]) for name in first if name in last}
        return cls(copies, min(counts) < max(counts))

    def is_averaged(self, name: str) -> bool:
        """Not if the tensor is frozen, or if the run's average copies it or never updates it.

        Then it lacks the average's profile, and the large shares of both signs would ruin it.
        """
        tensors = {k: (a.tensors[name], b.tensors[name]) for k, (a, b) in self.copies.items()}
        if self.are_apart and any(_are_equal(*ends) for ends in tensors.values()):
            return False
        if (trained := tensors.pop(TRAINED, None)) is None:
            return not order.is_statistic(name)  # Nothing shows whether it was averaged.
        return not any(all(map(_are_equal, ends, trained)) for ends in tensors.values())


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Most tensors differ at a glance. An embedding may not, where its rows go unused."""
    if a.identity == b.identity:
        return True
    return np.array_equal(a.sample(_GLANCE), b.sample(_GLANCE), equal_nan=True) and a.equals(b)
