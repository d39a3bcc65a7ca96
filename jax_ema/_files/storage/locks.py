"""One writer at a time for each path. A writer that dies does not block the next."""

import contextlib
import errno
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import addresses, files

_HEARTBEAT_SECONDS = 2.0
_SILENT_BEATS = 8  # After so many, a lease's holder counts as dead.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As Lustre, NFS and FUSE may say.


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
    # Some versions' own fallback deletes the file of the writer that holds it.
    lock = filelock.FileLock(file, timeout=0, thread_local=False, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            lock.acquire()
        except filelock.Timeout:
            raise _busy(path, file) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            files.remove(file)
            stack.enter_context(_lease(path, file.with_suffix(".lease")))
        else:
            stack.callback(lock.release)
            stack.enter_context(_removing(file))
        yield


@contextlib.contextmanager
def _removing(file: Path) -> Iterator[None]:
    """A forked child inherits its parent's locks, and must leave them when it ends."""
    holder = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == holder:
            with contextlib.suppress(Exception):  # The next writer takes over a file that stays.
                files.remove(file)


@contextlib.contextmanager
def _lease(path: Path, file: Path) -> Iterator[None]:
    """For a store without locks, such as a bucket. The holder keeps changing a file."""
    done = threading.Event()

    def keep_alive() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                _beat(file, is_first=False)

    addresses.forget(file)
    if file.exists():
        with contextlib.suppress(FileNotFoundError):
            last = _listen(file)
            for _ in range(_SILENT_BEATS):
                time.sleep(_HEARTBEAT_SECONDS)
                if _listen(file) != last:
                    raise _busy(path, file)
            files.remove(file)
    try:
        _beat(file, is_first=True)
    except FileExistsError:
        raise _busy(path, file) from None
    (heart := threading.Thread(target=keep_alive, daemon=True)).start()
    with _removing(file):
        try:
            yield
        finally:
            done.set()
            heart.join()


def _beat(file: Any, is_first: bool) -> None:
    if addresses.is_remote(file):
        file.fs.pipe_file(file.path, uuid.uuid4().bytes, mode="create" if is_first else "overwrite")
    else:
        with file.open("xb" if is_first else "wb") as stream:
            stream.write(uuid.uuid4().bytes)


def _listen(file: Any) -> bytes:
    beat: bytes = file.fs.cat_file(file.path) if addresses.is_remote(file) else file.read_bytes()
    return beat
