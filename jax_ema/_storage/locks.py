"""One writer at a time for each path. A writer that dies does not block the next."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._storage import locations

_HEARTBEAT_SECONDS = 2.0
_SILENT_BEATS = 8  # After so many, a lease's holder counts as dead.


@contextlib.contextmanager
def hold(path: Path) -> Iterator[None]:
    """Raises at once if another writer has the path."""
    file = path.with_name(f".{path.name[:200]}.lock")
    with (_lease if locations.is_remote(path) else _lock)(path, file):
        locations.forget(path)
        yield


def _busy(path: Path) -> CheckpointError:
    return CheckpointError(
        f"Another process is writing {path}, so this one wrote nothing. Save from one process "
        "only, or give each a path of its own."
    )


@contextlib.contextmanager
def _lock(path: Path, file: Path) -> Iterator[None]:
    import filelock

    file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file, timeout=0, thread_local=False)
    with file.open("ab") as pinned:
        try:
            lock.acquire()
        except filelock.Timeout:
            raise _busy(path) from None
        # A writer deletes the file before it lets go, and a lock on a deleted file guards nothing.
        if not os.fstat(pinned.fileno()).st_nlink:
            lock.release()
            raise _busy(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()
        lock.release()


@contextlib.contextmanager
def _lease(path: Path, file: Any) -> Iterator[None]:
    """A bucket has no locks. The holder creates an object, and keeps changing it while it lives."""
    fs, done = file.fs, threading.Event()

    def beat(mode: str = "overwrite") -> None:
        fs.pipe_file(file.path, uuid.uuid4().bytes, mode=mode)

    def keep_alive() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                beat()

    locations.forget(file)
    if file.exists():
        with contextlib.suppress(FileNotFoundError):
            last = fs.cat_file(file.path)
            for _ in range(_SILENT_BEATS):
                time.sleep(_HEARTBEAT_SECONDS)
                if fs.cat_file(file.path) != last:
                    raise _busy(path)
            locations.remove(file)
    try:
        beat("create")
    except FileExistsError:
        raise _busy(path) from None
    (heart := threading.Thread(target=keep_alive, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(Exception):
            locations.remove(file)
