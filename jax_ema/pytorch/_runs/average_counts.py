"""Between the count of a file's average and that of a link, which counts every step."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jax_ema._base import keywords
from jax_ema._core import state as states
from jax_ema._files.index.locations import join, parent
from jax_ema._files.optimizers import chain_source
from jax_ema._files.reading.result import Average
from jax_ema.pytorch._runs.changes import Difference

_LATEST = "latest_update_step"  # Lightning's callback updates when `global_step` has passed this.


def count_calls_per_update(average: Average) -> int:
    """By the file's own settings. Some averages count only the steps on which they act."""
    is_strided = average.layout.counts == "strides"
    return chain_source.find_stride(average.claim.bookkeeping.settings) if is_strided else 1


@dataclasses.dataclass(frozen=True)
class Counting:
    """The link's count is `start`, then `stride` for each update, then the steps since the last."""

    average: Average
    start: int
    stride: int

    @classmethod
    def of(cls, average: Average, fields: Mapping[str, Any], step: int | None) -> "Counting":
        """`AveragedModel` stores no start or stride. The link's serve, if they fit the step."""
        start, every = states.scalar(fields["start"]), states.scalar(fields["every"])
        updates = average.claim.bookkeeping.count
        if (
            average.layout.counts == "updates"
            and updates
            and start + (updates - 1) * every < (step or 0)
        ):
            return cls(average, start, every)
        return cls(average, 0, count_calls_per_update(average))

    def count_calls(self) -> int | None:
        """None if the file has no count."""
        if (updates := self.average.claim.bookkeeping.count) is None:
            return None
        return self.start + updates * self.stride + min(self._count_idle_steps(), self.stride - 1)

    def list_differences(self) -> Iterator[Difference]:
        if (idle := self._count_idle_steps()) >= self.stride:
            yield Difference(
                "decay",
                f"the file's average was last updated {idle} steps ago, so its n_averaged does not "
                "count steps; give the link every= the callback's update_every_n_steps",
            )

    def advance(self, calls: int, taken: int) -> dict[str, float]:
        """The file's new numbers, for a link that has this count after so many steps."""
        updates, idle = divmod(max(calls - self.start, 0), self.stride)
        index = self.average.copies.average.index
        step = (index.count("global_step") or 0) + taken
        numbers: dict[str, float] = dict.fromkeys(self._list_latest() if taken else (), step - idle)
        return numbers | dict.fromkeys(self._locate_counter(), updates)

    def _list_latest(self) -> list[str]:
        index = self.average.copies.average.index
        names = (join(at, _LATEST) for at in index.holders(_LATEST))
        return [name for name in names if index.count(name)]  # It stays 0 under updates by epoch.

    def _count_idle_steps(self) -> int:
        index = self.average.copies.average.index
        latest = (index.count(name) or 0 for name in self._list_latest())
        return min((max((index.count("global_step") or 0) - n, 0) for n in latest), default=0)

    def _locate_counter(self) -> list[str]:
        """The average's own counter, if it has one. That lies in it or beside it."""
        stored, old = self.average.copies.average, self.average.claim.bookkeeping.count
        at = stored.location
        holders = (
            at,
            join(at, "config.json"),
            parent(at),
            parent(parent(at)),
            "averaging_state",
            "ema_state_dict",
            *(parent(aside.candidate.location) for aside in self.average.claim.asides),
        )
        names = (join(holder, key) for holder in holders for key in keywords.COUNTERS)
        return [name for name in names if old is not None and stored.index.count(name) == old][:1]
