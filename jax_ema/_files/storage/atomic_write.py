"""Writes files so that a failure leaves what was there before."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import addresses, files, locks
from jax_ema._files.storage.drafts import Drafts, Writer

SPARE = ".spare"


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Files that are only of use together. `index` writes their list, given each one's name."""

    shards: dict[str, Writer]
    index: Callable[[Mapping[str, str]], Writer]


Files = dict[Path, Writer | Sharded]


@dataclasses.dataclass
class _WriteStage:
    """What a failure at this moment would leave at the destination."""

    outcome: str = "what was there is unchanged"


def refuse_to_replace(target: Path) -> CheckpointError:
    return CheckpointError(f"{target} exists. Pass overwrite=True (--force) to replace it.")


def replace_files(
    target: Path,
    plan: Files,
    stale: Callable[[], Iterable[Path]] = tuple,
    overwrite: bool = True,
) -> None:
    """Writes every file beside its destination, and only then moves them into place.

    Args:
        target: The file or folder that they make up.
        plan: By destination. That of a `Sharded` is its index.
        stale: The files that are there now. Those that are not replaced are deleted at the end.
        overwrite: Whether anything may be there.
    """
    if addresses.scheme(target).startswith(("hf", "http")):
        raise CheckpointError(f"{target} can only be read. Write to a disk, and upload that.")
    progress, writers = _WriteStage(), dict(_flatten(plan))
    kept = {*plan, *writers}
    with _explain_errors(target, progress), _hold(target, plan), _open_drafts(target) as drafts:
        if not overwrite and list(stale()):
            raise refuse_to_replace(target)
        for path in kept:
            _require_own_file(path, target)
        if target in writers:
            writers[_follow_link(target)] = writers.pop(target)
            plan = dict(writers)
            kept.update(plan)
        for path, writer in writers.items():
            drafts.write(path, writer)
        _publish(plan, drafts, progress)
        addresses.forget(target)
        # An index goes before its shards, which a reader would otherwise miss.
        for path in sorted(set(stale()) - kept, key=lambda old: old.suffix != ".json"):
            files.remove(path)


@contextlib.contextmanager
def _explain_errors(target: Path, progress: _WriteStage) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each driver has errors of its own.
        is_storage = isinstance(error, OSError) or addresses.is_remote(target)
        if isinstance(error, CheckpointError) or not is_storage:
            raise
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(
            f"Writing {target} failed, and {progress.outcome}: {cause}. "
            "Check the path, the permissions and the free space."
        ) from error
    finally:
        addresses.forget(target)


def _hold(target: Path, plan: Files) -> contextlib.AbstractContextManager[None]:
    if addresses.is_remote(target) and target in plan:
        return contextlib.nullcontext()  # In a bucket, one object is replaced whole or not at all.
    is_folder = all(target in path.parents for path in plan)
    return locks.hold(addresses.absolute(target) if is_folder else _follow_link(target), is_folder)


@contextlib.contextmanager
def _open_drafts(target: Path) -> Iterator[Drafts]:
    with contextlib.ExitStack() as stack:
        scratch = None
        if addresses.is_remote(target):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        drafts = Drafts(scratch)
        stack.callback(drafts.discard)
        yield drafts


def _flatten(plan: Files) -> Iterator[tuple[Path, Writer]]:
    for path, entry in plan.items():
        if isinstance(entry, Sharded):
            yield from ((path.with_name(name), write) for name, write in entry.shards.items())
        else:
            yield path, entry


def _require_own_file(path: Path, target: Path) -> None:
    """Replacing it must change nothing else."""
    if addresses.is_remote(path):
        return
    for place in (path, target) if target not in path.parents else (path,):
        if place.is_dir():
            raise CheckpointError(f"{place} is a folder, so it is left alone. Choose another name.")
    for folder in path.parents:
        if target in folder.parents and folder.is_symlink():
            raise CheckpointError(
                f"{folder} is a link, and writing into it would change {os.path.realpath(folder)}. "
                "Remove the link, or choose another folder."
            )


def _follow_link(target: Path) -> Path:
    """A link that the caller names stays, unless it leads to a blob of Hugging Face's cache.

    A link among a folder's files is replaced, since the caller did not name what it leads to.
    """
    real = addresses.absolute(target)
    if real.parent.name == "blobs" and not addresses.is_remote(target):
        return addresses.absolute(target.parent) / target.name
    return real


def _publish(plan: Files, drafts: Drafts, progress: _WriteStage) -> None:
    for path, entry in plan.items():
        if not isinstance(entry, Sharded):
            drafts.publish(path)
        elif path.exists():
            _replace_shards(path, entry, drafts, progress)
        else:
            for name in entry.shards:
                drafts.publish(path.with_name(name))
            _publish_index(path, entry, {name: name for name in entry.shards}, drafts)
        progress.outcome = "some of it is new"


def _replace_shards(index: Path, sharded: Sharded, drafts: Drafts, progress: _WriteStage) -> None:
    """The old shards have the new ones' names. So an index first lists them under other names."""
    spares = {name: f"{name}.{uuid.uuid4().hex[:8]}{SPARE}" for name in sharded.shards}
    for name, spare in spares.items():
        drafts.publish(index.with_name(name), under=index.with_name(spare))
    _publish_index(index, sharded, spares, drafts)
    progress.outcome = "the new weights are whole under temporary names"
    for name, spare in spares.items():
        _duplicate(index.with_name(spare), index.with_name(name))
    _publish_index(index, sharded, {name: name for name in sharded.shards}, drafts)


def _publish_index(index: Path, sharded: Sharded, names: Mapping[str, str], drafts: Drafts) -> None:
    drafts.write(index, sharded.index(names))
    drafts.publish(index)


def _duplicate(source: Any, path: Any) -> None:
    if addresses.is_remote(path):
        return path.fs.cp_file(source.path, path.path)
    path.unlink(missing_ok=True)
    try:
        os.link(source, path)
    except OSError:  # Some file systems have no links.
        shutil.copy(source, path)
