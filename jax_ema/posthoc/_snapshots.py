"""Saves a run's averages now and then, each with the profile that it has."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ema import schedules
from jax_ema._core import blend, placement
from jax_ema._core import state as states
from jax_ema._core.decay import Decay, Schedule, by_name
from jax_ema._errors import CheckpointError
from jax_ema._orbax import writing
from jax_ema._storage import folders, locations
from jax_ema.posthoc import _records
from jax_ema.posthoc._profiles import History


def profiles(sigma_rels: Iterable[float] = (0.05, 0.10)) -> dict[str, Schedule]:
    """Power schedules by name, to pass to both `ema` and `Snapshots`.

    >>> from jax_ema import posthoc
    >>> list(posthoc.profiles())
    ['sigma_0.05', 'sigma_0.1']
    """
    return {f"sigma_{float(width)}": schedules.power(sigma_rel=width) for width in sigma_rels}


class Snapshots:
    """Saves snapshots for `reconstruct`, as Orbax checkpoints, in the background.

    Use it in a `with` block, or call `wait` at the end. A restarted run carries on in the same
    folder, and the steps that it repeats replace their snapshots.

    Args:
        folder: A folder for these snapshots alone.
        decays: What `ema` was given.
        dtype: The stored type. float16 can raise the error more than a hundredfold.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        decays: Decay | Mapping[str, Decay],
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating type, not {dtype!r}.")
        self._folder, self._dtype = locations.absolute(folder), jnp.dtype(dtype)
        writing.require_reachable(self._folder)
        self._schedules = by_name(decays)
        self._histories: dict[tuple[Any, ...], History] = {}
        self._records = {
            n: _records.read(path)[0] for n, path in folders.steps(self._folder).items()
        }
        self._pending: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def wait(self) -> None:
        """Waits until the last snapshot is on disk, and raises if saving it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending()

    def save(self, state: Any) -> None:
        """Starts saving the averages in `state`, which may be donated as soon as this returns."""
        found = states.find(state)
        if states.names_in(found) != sorted(self._schedules):
            raise CheckpointError(
                f"The state has the averages {states.names_in(found)}, but Snapshots was given "
                f"{sorted(self._schedules)}. Pass it the decays that ema was given."
            )
        for name in self._schedules:
            states.choose(state, name)  # Refuses two states over the same weights.
        clocks = {
            tuple(states.scalar(f[k]) for k in ("count", *states.SETTINGS)) for f in found.values()
        }
        if len(clocks) > 1:
            raise CheckpointError(
                "These states differ in their count or settings. Save each apart."
            )
        ((count, *settings),) = clocks
        histories = {
            name: self._history(name, settings, count, found.values()) for name in self._schedules
        }

        parts = [fields[states.AVERAGES] for fields in found.values()]
        floats = [x for x in jax.tree.leaves(parts) if jnp.issubdtype(x.dtype, jnp.floating)]
        epsilon = max(float(jnp.finfo(d).eps) for d in (self._dtype, *(x.dtype for x in floats)))
        parts = jax.tree.map(self._cast, parts)
        self.wait()
        record = _records.Record(
            count,
            {name: history.profile(count).encode() for name, history in histories.items()},
            epsilon,
            sum(map(int, map(_checksum, floats))),
            max((old.serial for old in self._records.values()), default=0) + 1,
        )
        if self._records.get(count) == record and count in _records.current(self._records):
            return  # The run repeats itself exactly, so the snapshots after this one still hold.
        tree = {"parts": [{states.AVERAGES: part} for part in parts]}
        finish = writing.begin_save(
            self._folder / str(count), tree, overwrite=True, record=record.encode()
        )

        def commit() -> None:
            finish()
            self._records[count] = record

        self._pending = commit

    def _history(self, name: str, settings: list[Any], count: int, parts: Iterable[Any]) -> History:
        schedule = self._schedules[name]
        history = self._histories.setdefault((name, *settings), History(schedule, *settings))
        expected = history.last_rate(count)
        # A decay that passed through float32 is known only to that precision.
        slack = 0 if schedule._gamma is not None else 1.2e-7 * history.every
        for fields in (part for part in parts if name in part[states.AVERAGES]):
            rate = states.scalar(fields["last_rate"][name])
            if not math.isclose(rate, expected, rel_tol=1e-3, abs_tol=slack):
                raise CheckpointError(
                    f"The average {name!r} was not kept with {schedule!r}: at count {count} its "
                    f"last decay was {1 - rate:.9g}, not {1 - expected:.9g}. Pass Snapshots the "
                    "decays that ema was given."
                )
        return history

    def _cast(self, leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.dtype == self._dtype:
            return leaf
        leaf = placement.to_device(leaf)
        cast = leaf.astype(self._dtype)
        if (jnp.isfinite(cast) != jnp.isfinite(leaf)).any():
            raise CheckpointError(f"A weight overflows {self._dtype}. Keep float32 snapshots.")
        return cast


@jax.jit
def _checksum(leaf: jax.Array) -> jax.Array:
    wide = placement.to_device(leaf).astype(jnp.float32)
    return blend.mix(jax.lax.bitcast_convert_type(wide, jnp.uint32)).sum(dtype=jnp.uint32)
