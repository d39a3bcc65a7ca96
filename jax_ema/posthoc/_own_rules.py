"""What this package's own states say of the rule by which a run kept its average."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jax_ema import presets
from jax_ema._base.errors import CheckpointError
from jax_ema._core.decay import DEFAULT, Schedule, as_schedule, find_stride
from jax_ema._files.saved_run.description import SavedAverage
from jax_ema.posthoc._profiles import History

_SAME_FADING = 0.25  # Relative. An average that skips every second call is off by a half.


@dataclasses.dataclass(frozen=True)
class StoredRule:
    """One average through a run's checkpoints, each with its count."""

    averages: Sequence[SavedAverage]
    counts: Sequence[int]

    def make_history(self, schedule: Schedule) -> History:
        first = self.averages[0]
        settings, debias = first.link.settings, first.link.is_debiased(first.name)
        return History(schedule, settings.get("every", 1), settings.get("start", 0), debias)

    def find_schedule(self, assumed_stride: int = 1) -> Schedule | None:
        """The one that has the same decay at every checkpoint, if they agree on that; or else
        `ema`'s default, if each has the decay that it gives there.

        `assumed_stride` counts where no state has noted its own.
        """
        decays = [average.scalars.settings.get("last_decay") for average in self.averages]
        acted: list[Any] = [decay for decay in decays if decay != 1]
        if len(acted) < 2 or None in acted or len(self._strides) > 1:
            return None
        if len(set(acted)) > 1:
            return None if self._find_misfit(self.make_history(DEFAULT)) else DEFAULT
        every = self.averages[-1].link.settings.get("every", 1)
        if not self._strides or self._strides == {1}:
            return as_schedule(acted[0] ** (1 / (every * assumed_stride)))
        # All the presets that skip calls act on the same ones. `every` would join those unevenly.
        return presets.mmengine(1 - acted[0], *self._strides) if every == 1 else None

    @property
    def _strides(self) -> set[int]:
        return {stride for one in self.averages if (stride := one.link.read_stride(one.name))}

    def confirms(self, history: History) -> bool:
        """Whether the states show for how many calls the last decay stands.

        They note it once the average has forgotten its start. Until then, that fades at this pace.
        """
        if self._strides:
            return True
        plain = History(history.schedule, history.every, history.start)
        remainders = (one.link.read_remainder(one.name) for one in self.averages)
        known = [(n, left) for n, left in zip(self.counts, remainders, strict=True) if left]
        shares = [
            (later / earlier, plain.find_kept_share(before, count))
            for (before, earlier), (count, later) in itertools.pairwise(known)
        ]
        return bool(shares) and all(
            min(pair) > 0 and math.isclose(*map(math.log, pair), rel_tol=_SAME_FADING)
            for pair in shares
        )

    def check(self, history: History) -> None:
        if misfit := self._find_misfit(history):
            raise CheckpointError(
                f"{misfit}. Pass decay= what ema was given; if that changed, one schedule for the "
                "whole run."
            )

    def _find_misfit(self, history: History) -> str | None:
        """Each state has the decay of its last update, to float32's precision."""
        for average, count in zip(self.averages, self.counts, strict=True):
            last, expected = average.scalars.settings.get("last_decay"), history.last_rate(count)
            cause = explain_stride(average.link.read_stride(average.name), history.schedule)
            slack = 1.2e-7 * history.every
            if last is not None and not math.isclose(
                1 - last, expected, rel_tol=1e-3, abs_tol=slack
            ):
                cause = f"its last decay was {last:.7g}, not {1 - expected:.7g}"
            if cause:
                return (
                    f"The average {average.name!r} in {average.link.index.path} was not kept with "
                    f"{history.schedule!r}: {cause}"
                )
        return None


def explain_stride(noted: int | None, schedule: Schedule) -> str | None:
    """How the stride that a state has noted contradicts a schedule, if it does."""
    own = find_stride(schedule)
    if noted is None or own in (0, noted):
        return None
    return f"it acted on one call in {noted}, and not on one in {own}"
