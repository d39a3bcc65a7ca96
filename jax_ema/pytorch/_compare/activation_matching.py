"""Looks for each of PyTorch's values among those of the port."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ema.pytorch._compare import fingerprints, programs
from jax_ema.pytorch._compare.port_tracing import Trace
from jax_ema.pytorch._compare.torch_recording import Event

_NEAR = 2e-3  # Unrelated values are seldom so alike: the port forms this one, but not exactly.


@dataclasses.dataclass(frozen=True)
class Match:
    """The port's nearest value. `at` is the operation that made it, or -1 for an input."""

    at: int
    distance: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.distance <= self.tolerance

    @property
    def is_near(self) -> bool:
        return self.distance <= max(_NEAR, self.tolerance)


class Catalogue:
    """The fingerprints of the port's values that have the size of some event."""

    def __init__(self, events: list[Event]) -> None:
        pieces = (size for event in events for form in event.pieces for size, _ in form)
        sizes = (*(event.size for event in events), *pieces)
        self._seen: dict[int, list[tuple[int, np.ndarray]]] = {size: [] for size in sizes}
        self._tables: dict[int, np.ndarray] = {}

    def fill(self, trace: Trace, advance: Callable[[], object]) -> list[Any]:
        """Runs the port, and returns its results."""

        def see(at: int, values: list[Any]) -> None:
            advance()
            if at < 0 or trace.program.operations[at].name not in programs.MOVES:
                for value in values:
                    if value.size in self._seen and jnp.issubdtype(value.dtype, jnp.floating):
                        self._seen[value.size].append((at, fingerprints.take(value)))

        see(-1, trace.arguments)
        results = trace.program.run(trace.arguments, see)
        self._tables = {k: np.array([f for _, f in seen]) for k, seen in self._seen.items() if seen}
        return results

    def find(self, event: Event, tolerance: float) -> Match:
        forms = ([(event.size, event.fingerprint)], *event.pieces)
        worst = (
            max((self._find(f, size, tolerance) for size, f in form), key=_distance)
            for form in forms
        )
        return min(worst, key=_distance)

    def _find(self, fingerprint: np.ndarray, size: int, tolerance: float) -> Match:
        if size not in self._tables:
            return Match(-1, math.inf, tolerance)
        distances = fingerprints.distance(fingerprint, self._tables[size])
        best = int(distances.argmin())
        return Match(self._seen[size][best][0], float(distances[best]), tolerance)


def _distance(match: Match) -> float:
    return match.distance


def find_first(events: list[Event], matches: list[Match]) -> int | None:
    """The first event that the port lacks, unless it has a later one that was made from it."""
    excused = 0
    for event, match in zip(events, matches, strict=True):
        if match.agrees and not fingerprints.is_constant(event.fingerprint):
            excused |= event.ancestors
    for number, (event, match) in enumerate(zip(events, matches, strict=True)):
        if not match.agrees and not event.is_side and (match.is_near or not excused >> number & 1):
            return number
    return None
