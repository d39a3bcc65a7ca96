"""One stored state of `ema` or `averager`, and the piece that it holds of each average."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from jax_ema._base import chains, state_fields
from jax_ema._base.state_fields import AVERAGES, SETTINGS
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index import nesting
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, join, list_prefixes, relative
from jax_ema._files.saved_run import facts


class SavedLink:
    """The state at `key` in an index. Each of its scalars is read when it is first needed.

    A snapshot has the averages alone, and its count in its metadata.
    """

    def __init__(self, index: Index, key: str) -> None:
        self.index, self.key, self.location = index, key, join(index.base, key)
        self.facts = facts.read(index.whole, self.location)
        self._scalars: dict[tuple[str, str], np.ndarray] = {}

    def list_averages(self) -> dict[str, Candidate]:
        names = nesting.find_subtree(self.index.whole.contents.root, join(self.location, AVERAGES))
        return {name: Candidate(self.index, join(self.key, AVERAGES, name)) for name in names}

    @functools.cached_property
    def count(self) -> int | None:
        snapshot = self.index.contents.metadata.get("snapshot")
        return snapshot.get("count") if snapshot else self.index.count(self.key, "count")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return self.index.settings(self.key, *SETTINGS)

    @functools.cached_property
    def is_misplaced(self) -> bool:
        """Whether something changed the updates after it, within the part that is being read."""
        if not self.key:
            return False
        if self.facts is None:
            return self._looks_misplaced()
        return self.facts.culprit is not None and is_within(self.facts.culprit, self.index.base)

    def _looks_misplaced(self) -> bool:
        index = self.index
        levels = ["", *(at for at in list_prefixes(self.key) if at in index.containers)]
        keys = [relative(inner, outer) for outer, inner in itertools.pairwise(levels)]
        nodes = [nesting.find_subtree(index.whole.contents.root, index.base)]
        for key in keys:
            nodes.append(nesting.find_subtree(nodes[-1], key))
        return chains.find_culprit(nodes, keys) is not None

    def is_new(self, name: str) -> bool:
        """Whether it has yet to be called, and so only holds the place of the trained weights."""
        if self.count:
            return False
        marks = state_fields.is_new(self._read("filled", name), self._read("filled_residual", name))
        return bool(marks.size and marks.all())

    def is_set(self, name: str) -> bool:
        """Whether it was given a value before its first call."""
        return not self.count and bool(self._read("filled", name).any())

    def is_frozen(self, name: str) -> bool:
        """Whether a decay above 1, or NaN, has reached the average."""
        return bool(np.isnan(self._read("last_decay", name)).any())

    def is_debiased(self, name: str) -> bool:
        """Setting an average ends its debiasing."""
        return bool(self.settings.get("debias")) and self._read_number("filled", name) != 1

    def read_last_decay(self, name: str) -> float | None:
        return None if self.is_frozen(name) else self._read_number("last_decay", name)

    def read_stride(self, name: str) -> int | None:
        """The calls from one on which the average's schedule acts to the next, if that is noted."""
        return state_fields.decode_stride(self._read_number("filled_residual", name) or 0)

    def read_remainder(self, name: str) -> float | None:
        """A number that each decay has shrunk, as it has the share of the average's start.

        None once it has faded away.
        """
        filled, residual = (
            self._read_number(field, name) for field in ("filled", "filled_residual")
        )
        remainder = 0 if filled is None or residual is None else (1 - filled) - residual
        return remainder if abs(remainder) >= state_fields.FADED else None

    def _read_number(self, field: str, name: str) -> float | None:
        """None unless all the runs that `vmap` or `pmap` has stacked have the same."""
        values = np.unique(self._read(field, name))
        return float(values[0]) if len(values) == 1 else None

    def _read(self, field: str, name: str) -> np.ndarray:
        """It is empty if the field is not stored."""
        if (field, name) not in self._scalars:
            entry = self.index.entries.get(join(self.key, field, name))
            if isinstance(entry, Tensor):
                entry = entry.load()
            is_number = isinstance(entry, np.ndarray | int | float)
            self._scalars[field, name] = np.asarray(entry if is_number else (), float)
        return self._scalars[field, name]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """What one state holds of an average.

    Attributes:
        average: Its tensors.
        is_new: The link has yet to be called, so they only hold the place of the trained weights.
        networks: The one that it has averaged, or all that it may have, if nothing says which.
        others: The networks of the same shape that it has not.
    """

    average: Candidate
    is_new: bool = False
    networks: tuple[Candidate, ...] = ()
    others: tuple[Candidate, ...] = ()

    @property
    def all_networks(self) -> tuple[Candidate, ...]:
        return self.networks + self.others
