"""Saves a run's averages now and then, each with the profile that it has."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ema import schedules
from jax_ema._base import state_fields
from jax_ema._base.errors import CheckpointError
from jax_ema._base.state_fields import AVERAGES, SETTINGS
from jax_ema._core import state as states
from jax_ema._core import taking
from jax_ema._core.decay import Decay, Schedule, by_name
from jax_ema._files.storage import addresses
from jax_ema._files.writing.orbax import interrupts, saving
from jax_ema._trees import placement, rounding
from jax_ema._trees.paths import Path
from jax_ema.posthoc import _own_rules, _records
from jax_ema.posthoc._keeper import Keeper
from jax_ema.posthoc._profiles import History, Profile

_NEGLIGIBLE = 1e-9


def profiles(sigma_rels: Iterable[float] = (0.05, 0.10)) -> dict[str, Schedule]:
    """Power schedules by name, to pass to both `ema` and `Snapshots`.

    >>> from jax_ema import posthoc
    >>> list(posthoc.profiles())
    ['sigma_0.05', 'sigma_0.1']

    Args:
        sigma_rels: Their widths, as shares of the run.

    Returns:
        A schedule for each, by name.

    Raises:
        ValueError: An argument is out of its range.
    """
    return {f"sigma_{float(width)}": schedules.power(sigma_rel=width) for width in sigma_rels}


class Snapshots:
    """Saves snapshots for `reconstruct`, as Orbax checkpoints, in the background.

    Use it in a `with` block, or call `wait` at the end. A restarted run carries on in the same
    folder. If it takes another course, the old one's snapshots move to the subfolder `abandoned`.

    Args:
        folder: A folder for these snapshots alone.
        decays: What `ema` was given. Of a dict, any part: only those averages are stored.
        dtype: The stored type. float16 can raise the error more than a hundredfold.
        restart_from: The state that the run has restored. Later snapshots then count as its own
            only if it repeats them, even where it saves at other counts than before.

    Raises:
        CheckpointError: The folder holds other checkpoints, or another run is saving to it.
    """

    @placement.transfers
    def __init__(
        self,
        folder: str | os.PathLike[str],
        decays: Decay | Mapping[str, Decay],
        *,
        dtype: DTypeLike = jnp.float32,
        restart_from: Any = None,
    ) -> None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating type, not {dtype!r}.")
        self._folder, self._dtype = addresses.absolute(folder), jnp.dtype(dtype)
        saving.require_reachable(self._folder)
        self._schedules = by_name(decays)
        self._histories: dict[tuple[Any, ...], History] = {}
        self._pending: tuple[int, Callable[[], None]] | None = None
        self._keeper, self._is_entered = Keeper(self._folder), False
        self._once(self._keeper.open)
        if restart_from is not None:
            links = self._find_states(restart_from)
            count, parts = _read_clock(list(links.values()))[0], self._take(restart_from, links)
            fingerprint = None if parts is None else self._describe_floats(parts)[1]
            self._once(lambda: self._keeper.restart_from(count, fingerprint))

    def __enter__(self) -> Self:
        self._is_entered, self._keeper.is_idle = True, False
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_entered = False
        try:
            self.wait()
        finally:
            self._keeper.release()

    @placement.transfers
    def wait(self) -> None:
        """Waits until the last snapshot is on disk, and raises if saving it failed."""
        pending, self._pending = self._pending, None
        try:
            if pending:
                count, finish = pending
                with interrupts.held_back(), self._noting_failure(count):
                    finish()
                    self._once(lambda: self._keeper.add(count))
        finally:
            self._keeper.is_idle = not self._is_entered

    @placement.transfers
    def save(self, state: Any) -> None:
        """Starts saving the averages in `state`, which may be donated as soon as this returns.

        Before a link's first call, its average is the `params` in `state`. Without those nothing is
        saved, since weights may have been loaded since `init`.

        Args:
            state: Any pytree that holds the averages, as in `ema_params`.

        Raises:
            CheckpointError: The state was not kept with these decays, the last save failed, or
                another run is saving to the folder.
            ValueError: The average is wrong, as in `ema_params`.
        """
        links = self._find_states(state)
        count, *settings = _read_clock(list(links.values()))
        with self._noting_failure(count):
            self._save(state, links, count, settings)

    @contextlib.contextmanager
    def _noting_failure(self, count: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._keeper.note_failure(count)
            raise

    def _save(
        self, state: Any, links: Mapping[Path, Mapping[str, Any]], count: int, settings: list[Any]
    ) -> None:
        found = list(links.values())
        histories = {name: self._history(name, settings, count, found) for name in self._schedules}
        profiles = {name: history.profile(count).encode() for name, history in histories.items()}
        if (parts := self._take(state, links)) is None:
            return
        epsilon, fingerprint = self._describe_floats(parts)
        tree = {"parts": [{AVERAGES: jax.tree.map(self._cast, part)} for part in parts]}
        self.wait()
        keeper = self._keeper
        self._once(keeper.claim)
        unknown = self._find_unknown_shares(found, histories, count)
        record = _records.Record(count, profiles, epsilon, fingerprint, keeper.serial + 1, unknown)
        if self._once(lambda: keeper.is_repeat(record)):
            return
        with interrupts.held_back():
            self._once(lambda: keeper.begin(count))
            finish = saving.begin_save(
                self._folder / str(count),
                tree,
                overwrite=True,
                metadata=record.encode(),
                before_swap=functools.partial(keeper.make_room, count),
                compress=False,  # It would save 8%, and take most of the time of every read.
            )
            self._pending, keeper.is_idle = (count, finish), False

    def _once(self, action: Callable[[], int | None]) -> int:
        """Only the first process knows the folder, and Orbax stores that one's metadata."""
        with saving.explain_errors(self._folder, "no snapshot is lost"):
            return saving.once(self._folder, action)

    def _find_states(self, state: Any) -> dict[Path, Mapping[str, Any]]:
        found = states.find(state)
        if not self._schedules.keys() <= set(states.names_in(found)):
            raise CheckpointError(
                f"The state has the averages {states.names_in(found)}, but Snapshots was given "
                f"{sorted(self._schedules)}. Pass it the decays that ema was given."
            )
        for name in self._schedules:
            taking.choose(state, name)  # Refuses a wrong average, and two of the same weights.
        names = self._schedules.keys()
        return {at: own for at, own in found.items() if names & own[AVERAGES].keys()}

    def _take(self, state: Any, links: Mapping[Path, Mapping[str, Any]]) -> list[Any] | None:
        parts = [self._take_averages(state, at, fields) for at, fields in links.items()]
        return None if any(part is None for part in parts) else parts

    def _take_averages(self, state: Any, at: Path, fields: Mapping[str, Any]) -> Any:
        """One state's averages by name, or None if it is a new link whose start is unknown."""
        averages = {}
        for name in self._schedules.keys() & fields[AVERAGES].keys():
            part = fields[AVERAGES][name]
            if states.is_new(fields, name) and not taking.find_params(state, at, part):
                return None
            part = taking.start_with_params(state, at, fields, name, part)
            averages[name] = jax.tree.map(placement.read_ref, part)
        return averages

    def _find_unknown_shares(
        self, found: list[Mapping[str, Any]], histories: Mapping[str, History], count: int
    ) -> dict[str, float]:
        """For each average that was set or had another rule, the share from before that."""
        shares = {
            name: max(states.find_set_share(found, name), self._find_stale_share(name, own, count))
            for name, own in histories.items()
        }
        return {name: share for name, share in shares.items() if share > _NEGLIGIBLE}

    def _find_stale_share(self, name: str, history: History, count: int) -> float:
        """The share of an average that the snapshots before show to have had another rule."""
        before = self._keeper.read_last_before(count, name)
        if before is None:
            return 0.0
        stored = Profile.decode(before.profiles[name])
        if not _records.continues(stored, history.profile(before.count)):
            return 1.0  # The rule changed at some call since then.
        return before.unknown.get(name, 0) * history.find_kept_share(before.count, count)

    def _describe_floats(self, parts: Any) -> tuple[float, int]:
        """The epsilon of the narrowest type that they pass through, and their checksum."""
        floats = [x for x in jax.tree.leaves(parts) if jnp.issubdtype(x.dtype, jnp.floating)]
        epsilon = max(float(jnp.finfo(d).eps) for d in (self._dtype, *(x.dtype for x in floats)))
        return epsilon, sum(map(int, map(_checksum, floats)))

    def _history(self, name: str, settings: list[Any], count: int, parts: Iterable[Any]) -> History:
        schedule, (every, start, debias) = self._schedules[name], settings
        parts = [part for part in parts if name in part[AVERAGES]]
        debias = debias and states.scalar(parts[0]["filled"][name]) < 1  # Setting it ends that.
        new = History(schedule, every, start, debias)
        history = self._histories.setdefault((name, every, start, debias), new)
        expected = history.last_rate(count)
        # A decay that passed through float32 is known only to that precision.
        slack = 0 if schedule._gamma is not None else 1.2e-7 * history.every
        for fields in parts:
            rate = states.scalar(fields["last_rate"][name])
            noted = state_fields.decode_stride(states.scalar(fields["filled_residual"][name]))
            cause = _own_rules.explain_stride(noted, schedule)
            if not math.isclose(rate, expected, rel_tol=1e-3, abs_tol=slack):
                cause = (
                    f"at count {count} its last decay was {1 - rate:.9g}, not {1 - expected:.9g}"
                )
            if cause:
                raise CheckpointError(
                    f"The average {name!r} was not kept with {schedule!r}: {cause}. Pass Snapshots "
                    "the decays that ema was given."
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


def _read_clock(found: list[Mapping[str, Any]]) -> tuple[Any, ...]:
    """The count and the settings, which all the states must share."""
    keys = ("count", *SETTINGS)
    clocks = {tuple(states.scalar(fields[key]) for key in keys) for fields in found}
    if len(clocks) > 1:
        raise CheckpointError("These states differ in their count or settings. Save each apart.")
    return clocks.pop()


@jax.jit
def _checksum(leaf: jax.Array) -> jax.Array:
    wide = placement.to_device(leaf).astype(jnp.float32)
    return rounding.mix(jax.lax.bitcast_convert_type(wide, jnp.uint32)).sum(dtype=jnp.uint32)
