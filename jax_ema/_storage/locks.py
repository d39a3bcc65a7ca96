"""One writer at a time for each path. A writer that dies does not block the next."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._storage import addresses, files

_HEARTBEAT_SECONDS = 2.0
_SILENT_BEATS = 8  # After so many, a lease's holder counts as dead.


@contextlib.contextmanager
def hold(path: Path, is_inside: bool = False) -> Iterator[None]:
    """Raises if another writer has the path.

    A folder that is filled, and not replaced, has its lock inside: its parent may be read-only.
    """
    file = path / ".jax_ema.lock" if is_inside else path.with_name(f".{path.name[:200]}.lock")
    with (_lease if addresses.is_remote(path) else _lock)(path, file):
        addresses.forget(path)
        yield


def _busy(path: Path, file: Path) -> CheckpointError:
    return CheckpointError(
        f"Another process is writing {path}, so this one wrote nothing. Save from one process "
        f"only, or give each a path of its own. If none is running, delete {file}."
    )


@contextlib.contextmanager
def _lock(path: Path, file: Path) -> Iterator[None]:
    import filelock

    file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file, timeout=0, thread_local=False)
    for _ in range(2):  # Without flock, the first try may only clear a dead writer's file.
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            break
    else:
        raise _busy(path, file)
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

    addresses.forget(file)
    if file.exists():
        with contextlib.suppress(FileNotFoundError):
            last = fs.cat_file(file.path)
            for _ in range(_SILENT_BEATS):
                time.sleep(_HEARTBEAT_SECONDS)
                if fs.cat_file(file.path) != last:
                    raise _busy(path, file)
            files.remove(file)
    try:
        beat("create")
    except FileExistsError:
        raise _busy(path, file) from None
    (heart := threading.Thread(target=keep_alive, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(Exception):
            files.remove(file)
