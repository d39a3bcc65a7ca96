"""Files that are written under hidden names, and take their real ones only when they are whole."""

import contextlib
import io
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from jax_ema._files.storage import addresses, files

Writer = Callable[[BinaryIO], object]
_ABANDONED_SECONDS = 24 * 3600
_ATOMIC_UPLOADS = ("s3", "s3a", "gs", "gcs", "abfs", "az")
_NAMELESS = re.compile(r"\.[0-9a-f]{32}\.partial")  # As version 1 named its drafts.


class _Stream(io.BufferedWriter):
    """Sends large writes on to the disk at once, so that the final fsync has little to wait for."""

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if count > 2**22 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


class Drafts:
    """The drafts of one write. Those of remote files lie in `scratch`, a folder on this machine."""

    def __init__(self, scratch: Path | None) -> None:
        self._scratch = scratch
        self._by_destination: dict[Path, Path] = {}

    def write(self, path: Path, writer: Writer) -> None:
        draft = self._by_destination[path] = self._name(path)
        with _Stream(io.FileIO(draft, "x")) as stream:
            if not self._scratch and path.exists() and not path.is_symlink():
                shutil.copymode(path, draft)
            writer(stream)
            stream.flush()
            os.fsync(stream.fileno())

    def publish(self, path: Path, under: Path | None = None) -> None:
        """Moves the draft of `path` into place, or `under` another name."""
        draft = self._by_destination[path]
        if self._scratch:
            _upload(draft, under or path)
        else:
            draft.replace(under or path)

    def discard(self) -> None:
        for draft in self._by_destination.values():
            files.remove(draft)

    def _name(self, path: Path) -> Path:
        if self._scratch:
            return self._scratch / uuid.uuid4().hex
        path.parent.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"-\d{5}-of-\d{5}|\.index\.json$", "", path.name)[:150]
        for old in set(path.parent.glob(".*.partial")) - set(self._by_destination.values()):
            with contextlib.suppress(FileNotFoundError):
                if _is_abandoned(old, stem):
                    old.unlink()
        return path.with_name(f".{stem}.{uuid.uuid4().hex[:8]}.partial")


def _is_abandoned(draft: Path, stem: str) -> bool:
    """The caller holds the lock, so an earlier draft of the same file is a dead writer's."""
    if _NAMELESS.fullmatch(draft.name):
        return time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
    return bool(re.fullmatch(rf"\.{re.escape(stem)}\.[0-9a-f]{{8}}\.partial", draft.name))


def _upload(draft: Path, path: Any) -> None:
    if addresses.scheme(path) in _ATOMIC_UPLOADS:
        path.fs.put_file(str(draft), path.path)
        return
    beside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.fs.put_file(str(draft), beside.path)
    files.move_remote(beside, path)
