"""Opens a folder of snapshots, from this package or from PyTorch, or of checkpoints."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import jax_ema
from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._core.decay import Decay
from jax_ema._files.formats import file_names
from jax_ema._files.formats.orbax import folders
from jax_ema._files.formats.orbax import steps as orbax_steps
from jax_ema._files.reading.checks.batch_statistics import Buffers
from jax_ema._files.reading.runs import series
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.storage import addresses
from jax_ema.posthoc import _checkpoints, _courses, _foreign, _records
from jax_ema.posthoc._profiles import Pace, Profile
from jax_ema.posthoc._records import Snapshot
from jax_ema.posthoc._runs import ROUNDING, Run, StoredAverage

_KEPT_OPEN = 32  # Snapshots whose indexes stay in memory, for the next pass over them.


def read(
    folder: str | os.PathLike[str],
    *,
    sigma_rels: Sequence[float] | None = None,
    gammas: Sequence[float] | None = None,
    update_every: int | None = None,
    update_after_step: int | None = None,
    batch_size: int | None = None,
    decay: Decay | Mapping[str, Decay | None] | None = None,
    steps: Mapping[str, int] | None = None,
    like: Iterable[str] | None = None,
    layout: str | Mapping[str, str] | None = None,
    at: str | None = None,
    step: int | None = None,
    unreplicate: bool = True,
    exchanged: bool | None = None,
    buffers: Buffers = None,
    debias: bool | None = None,
    check_values: bool = True,
) -> Run:
    """Opens a folder of snapshots, or of a run's ordinary checkpoints.

    Args:
        folder: Written by `Snapshots`, by the `PostHocEMA` of ema-pytorch or pytorch-posthoc-ema,
            or by EDM2; or one run's checkpoints, of any kind that `jax_ema.read` opens.
        sigma_rels: What `PostHocEMA` was given, since its files do not say; or else `gammas`.
        gammas: See `sigma_rels`.
        update_every: What `PostHocEMA` was given. Its default is 100 in ema-pytorch, and 10 in
            pytorch-posthoc-ema.
        update_after_step: What pytorch-posthoc-ema was given. Its files say it, unless they round
            their counter to 16 bits.
        batch_size: For EDM2, the images in a step. Without it the count is in thousands of
            images, and only power profiles can be made.
        decay: For checkpoints that do not store it, the rule of their average: a number, a
            schedule or a preset. A dict by name chooses among several averages.
        steps: For checkpoints, the step of each by its name in the folder. Only those are used.
        like: For checkpoints, as in `jax_ema.read`.
        layout: Likewise.
        at: Likewise.
        step: The step at which the run is to end; by default its latest.
        unreplicate: For checkpoints, as in `jax_ema.read`.
        exchanged: Likewise.
        buffers: For checkpoints, as in `Checkpoint.ema`.
        debias: For an average in the form of `optax.ema`'s state: True if that made it, and False
            if it is debiased already.
        check_values: Whether to refuse weights that seem to be another run's, and a rule for
            checkpoints that a sample of the values contradicts.

    Returns:
        The run, for `reconstruct`, `fit`, `weights` and `sweep`.

    Raises:
        CheckpointError: The folder is not one run's, or its steps or its rule are unknown or
            contradicted.
    """
    path = addresses.resolve(folder)
    names = list(like) if isinstance(like, Iterator) else like  # Every checkpoint needs them.
    read_one = functools.partial(
        jax_ema.read, like=names, layout=layout, at=at, unreplicate=unreplicate, exchanged=exchanged
    )
    given = _checkpoints.Overrides(decay, check_values, debias, buffers)
    if steps is not None:
        kept = {name: own for name, own in steps.items() if step is None or own <= step}
        run, counts = _checkpoints.open_named(path, kept, read_one)
        return _checkpoints.make_run(run, given, counts)
    path = orbax_steps.find_run(path)
    children = sorted(child.name for child in path.iterdir()) if path.is_dir() else []
    if _has_own_snapshots(path):
        return _end_at(step, _own(addresses.absolute(path)), check_values)
    if files := list(filter(None, map(file_names.EMA_PYTORCH.fullmatch, children))):
        rules = _foreign.list_karras_rules(path, sigma_rels, gammas, update_every)
        found = _foreign.open_ema_pytorch(path, files, rules, update_after_step)
        return _end_at(step, found, check_values)
    if files := list(filter(None, map(file_names.EDM2.fullmatch, children))):
        return _end_at(step, _foreign.open_edm2(path, files, batch_size), check_values)
    if not orbax_steps.is_checkpoint(path) and (run := series.open_series(path, read_one, step)):
        return _checkpoints.make_run(run, given)
    raise CheckpointError(
        f"{path} holds no snapshots or checkpoints. Pass the folder that has all of a run's."
        + listing("it holds", children)
    )


def _end_at(step: int | None, snapshots: Run, is_checked: bool) -> Run:
    counts = sorted({stored.count for stored in snapshots._stored})
    if step is not None and step not in counts:
        raise CheckpointError(f"No snapshot has the step {step}. Pass one such as {counts[-8:]}.")
    kept = [one for one in snapshots._stored if step is None or one.count <= step]
    return dataclasses.replace(snapshots, _stored=kept, _checks_snapshots=is_checked)


def _has_own_snapshots(folder: Path) -> bool:
    inside = folder.iterdir() if folder.is_dir() else ()
    return any(
        child.is_dir()
        and folders.is_finished(child)
        and "snapshot" in folders.read_our_metadata(child)
        for child in inside
    )


def _own(folder: Path) -> Run:
    found = _courses.list_snapshots(folder)
    course = _courses.follow(found)
    if not course:
        raise CheckpointError(f"{folder} holds no whole snapshot. Pass a run's own folder.")
    counts = {snapshot.count for snapshot in found} | _courses.list_counts_set_aside(folder)
    if later := sorted(count for count in counts if count > course[-1].count):
        warn(
            f"The snapshots {later} in {folder} are from before a restart that took another "
            f"course, so the run now ends at {course[-1].count}. To silence this, delete them "
            f"there or in its subfolder {_courses.ABANDONED!r}."
        )
    stored = list(_list_averages(course))
    noise = max(one.noise for one in stored)
    stored = [dataclasses.replace(one, noise=noise) for one in stored]
    return Run(stored, Pace.assume(stored[-1].count))


def _list_averages(course: Iterable[Snapshot]) -> Iterator[StoredAverage]:
    @functools.lru_cache(_KEPT_OPEN)
    def open_snapshot(snapshot: Snapshot) -> Checkpoint:
        opened = jax_ema.read(snapshot.locate())
        snapshot.read()  # Refuses one that a restart has replaced.
        return opened

    read_profiles = functools.lru_cache(1)(Snapshot.read_profiles)
    latest: dict[str, Profile] = {}
    for snapshot in course:
        record, profiles = snapshot.read_profiles()
        for name, profile in profiles.items():
            share = record.unknown.get(name, 0)
            unknown = _records.find_unknown(name, profile, share, latest.get(name))
            latest[name] = dataclasses.replace(profile, unknown=unknown)
            yield StoredAverage(
                snapshot.count,
                name,
                str(snapshot.path),
                functools.partial(lambda s, n: read_profiles(s)[1][n], snapshot, name),
                functools.partial(lambda s, n: open_snapshot(s).ema(n), snapshot, name),
                record.epsilon * ROUNDING,
                unknown,
            )
