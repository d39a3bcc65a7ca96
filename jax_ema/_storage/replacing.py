"""Writes files so that a failure leaves what was there before."""

import contextlib
import dataclasses
import io
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jax_ema._errors import CheckpointError
from jax_ema._storage import locations, locks

Writer = Callable[[BinaryIO], object]
SPARE = ".spare"
_ABANDONED_SECONDS = 24 * 3600
_ATOMIC_UPLOADS = ("s3", "s3a", "gs", "gcs", "abfs", "az")


class _Draft(io.BufferedWriter):
    """Sends large writes on to the disk at once, so that the final fsync has little to wait for."""

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if count > 2**22 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Files that are only of use together. `index` writes their list, given each one's name."""

    shards: dict[str, Writer]
    index: Callable[[Mapping[str, str]], Writer]


def replace_files(
    target: Path,
    files: Mapping[Path, Writer | Sharded],
    stale: Callable[[], Iterable[Path]] = tuple,
    overwrite: bool = True,
) -> None:
    """Writes every file beside its destination, and only then moves them into place.

    Args:
        target: The file or folder that they make up.
        files: By destination. That of a `Sharded` is its index.
        stale: What is there now. Whatever of that is not replaced is deleted at the end.
        overwrite: Whether anything may be there.
    """
    if locations.scheme(target).startswith(("hf", "http")):
        raise CheckpointError(f"{target} can only be read. Write to a disk, and upload that.")
    drafts: dict[Path, Path] = {}
    outcome = "what was there is unchanged"
    # In a bucket, one object is replaced whole or not at all.
    is_atomic = locations.is_remote(target) and list(files) == [target] and callable(files[target])
    try:
        with contextlib.ExitStack() as stack:
            if not is_atomic:
                stack.enter_context(locks.hold(locations.absolute(target)))
            if not overwrite and list(stale()):
                raise CheckpointError(
                    f"{target} exists. Pass overwrite=True (--force) to replace it."
                )
            stack.callback(_remove_all, drafts.values())
            scratch = locations.is_remote(target) and stack.enter_context(
                tempfile.TemporaryDirectory()
            )
            for path, write in _flatten(files):
                drafts[path] = _name_draft(path, scratch, drafts.values())
                _write_draft(drafts[path], path, write)
            for path, entry in files.items():
                if isinstance(entry, Sharded):
                    _publish_shards(path, entry, drafts, scratch)
                else:
                    _publish(drafts[path], path)
                outcome = "some of it is new"
            locations.forget(target)
            # An index goes before its shards, which a reader would otherwise miss.
            for path in sorted(set(stale()) - {*drafts, *files}, key=lambda p: p.suffix != ".json"):
                locations.remove(path)
    except Exception as error:
        if isinstance(error, CheckpointError) or not (
            isinstance(error, OSError) or locations.is_remote(target)
        ):
            raise
        outcome = getattr(error, "outcome", outcome)
        raise CheckpointError(
            f"Writing {target} failed, and {outcome}: {getattr(error, 'strerror', None) or error}. "
            "Check the path, the permissions and the free space."
        ) from error
    finally:
        locations.forget(target)


def _remove_all(paths: Iterable[Path]) -> None:
    for path in paths:
        locations.remove(path)


def _flatten(files: Mapping[Path, Writer | Sharded]) -> Iterator[tuple[Path, Writer]]:
    for path, entry in files.items():
        if isinstance(entry, Sharded):
            yield from ((path.with_name(name), write) for name, write in entry.shards.items())
        else:
            yield path, entry


def _name_draft(path: Path, scratch: Any, own: Collection[Path]) -> Path:
    """The caller holds the lock, so an earlier draft of the same file is a dead writer's."""
    if scratch:
        return Path(scratch, uuid.uuid4().hex)
    path = locations.absolute(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"-\d{5}-of-\d{5}|\.index\.json$", "", path.name)[:150]
    for old in path.parent.glob(".*.partial"):
        with contextlib.suppress(FileNotFoundError):
            is_ours = old.name.rsplit(".", 2)[0] == f".{stem}" and old not in own
            is_nameless = re.fullmatch(r"\.[0-9a-f]{32}\.partial", old.name)
            if is_ours or (is_nameless and time.time() - old.stat().st_mtime > _ABANDONED_SECONDS):
                old.unlink()
    return path.with_name(f".{stem}.{uuid.uuid4().hex[:8]}.partial")


def _write_draft(draft: Path, path: Path, write: Writer) -> None:
    with _Draft(io.FileIO(draft, "x")) as stream:
        if not locations.is_remote(path) and path.exists():
            shutil.copymode(path, draft)
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())


def _publish(draft: Path, path: Any) -> None:
    if not locations.is_remote(path):
        draft.replace(locations.absolute(path))
    elif locations.scheme(path) in _ATOMIC_UPLOADS:
        path.fs.put_file(str(draft), path.path)
    else:
        beside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.fs.put_file(str(draft), beside.path)
        path.fs.mv(beside.path, path.path)


def _publish_shards(index: Path, sharded: Sharded, drafts: dict[Path, Path], scratch: Any) -> None:
    """The old shards have the new ones' names. So an index first lists them under other names."""

    def publish_index(names: Mapping[str, str]) -> None:
        drafts[index] = _name_draft(index, scratch, drafts.values())
        _write_draft(drafts[index], index, sharded.index(names))
        _publish(drafts[index], index)

    spare = {name: f"{name}.{uuid.uuid4().hex[:8]}{SPARE}" for name in sharded.shards}
    spare = spare if index.exists() else {}
    for name in sharded.shards:
        _publish(drafts[index.with_name(name)], index.with_name(spare.get(name, name)))
    if spare:
        publish_index(spare)
    try:
        for name, other in spare.items():
            _duplicate(index.with_name(other), index.with_name(name))
        publish_index({name: name for name in sharded.shards})
    except OSError as error:
        if spare:
            error.outcome = "the new weights are whole under temporary names"  # type: ignore[attr-defined]
        raise


def _duplicate(source: Any, path: Any) -> None:
    if locations.is_remote(path):
        return path.fs.cp_file(source.path, path.path)
    if path.exists():
        shutil.copymode(path, source)
    path.unlink(missing_ok=True)
    try:
        os.link(source, path)
    except OSError:  # Some file systems have no links.
        shutil.copy(source, path)
