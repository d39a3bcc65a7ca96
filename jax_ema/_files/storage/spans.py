"""Ranges of bytes that are read only on demand."""

import contextlib
import contextvars
import dataclasses
import io
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import addresses, failures
from jax_ema._files.storage.limits import Malformed, Unsupported, require, within
from jax_ema._files.storage.remote import RemoteFile, Replaced

Read = Callable[[int, int], np.ndarray]  # So many bytes of a file, from a start.
Mediator = Callable[[Read, int, int], np.ndarray]
_MEDIATOR: contextvars.ContextVar[Mediator | None] = contextvars.ContextVar("read", default=None)


@contextlib.contextmanager
def reading_through(mediator: Mediator) -> Iterator[None]:
    """In this thread, `Span.read` asks the mediator, which is given the plain way to read."""
    token = _MEDIATOR.set(mediator)
    try:
        yield
    finally:
        _MEDIATOR.reset(token)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports whatever goes wrong with a file's bytes as a `CheckpointError` that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}. {_advise(path)}") from error
    except Unsupported as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error
    except Exception as error:  # On damaged input, pickle, zipfile and zlib raise nearly any type.
        failures.raise_if_outside(path, error)
        cause = str(error) if isinstance(error, Malformed) else f"it is damaged ({error!r:.200})"
        raise CheckpointError(
            f"Cannot read {path}: {cause}. Download or save the checkpoint again."
        ) from error


def _advise(path: Path) -> str:
    is_id = len(path.parts) == 2 and not path.is_absolute() and not path.parent.exists()
    return f"For a model on the Hugging Face Hub, pass hf://{path}." if is_id else "Check the path."


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    """Part of a file. It holds no descriptor, and refuses a file that has changed since."""

    path: Path
    stamp: tuple[int, ...]
    start: int
    size: int
    data: bytes | None = None  # Stands in for the file, once the bytes are in memory.
    remote: RemoteFile | None = None

    @classmethod
    def of(cls, path: Path) -> "Span":
        if addresses.is_remote(path):
            remote = RemoteFile(path)
            return cls(path, (), 0, remote.size, None, remote)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(
                f"{path} is a folder, a pipe or a device, where a file is needed. Save the "
                "checkpoint to a file, and pass that."
            )
        return cls(path.absolute(), _stamp(status), 0, status.st_size)

    def holding(self, data: bytes) -> "Span":
        return Span(self.path, self.stamp, 0, len(data), data)

    def part(self, start: int, size: int) -> "Span":
        require(start >= 0 and size >= 0 and start + size <= self.size, "it is cut short")
        return Span(self.path, self.stamp, self.start + start, size, self.data, self.remote)

    def find_bytes(self, start: int, size: int) -> "Span":
        return self.part(start, size)

    def require_unchanged(self) -> None:
        """Raises if the file has been replaced or removed since it was opened."""
        if self.remote:
            self.remote.require_unchanged()
        else:
            self._whole_file().close()

    def open(self) -> BinaryIO:
        return io.BufferedReader(
            _SpanFile(self, None if self.remote else self._whole_file()),
            2**12 if self.remote else 2**13,
        )

    def read(self, start: int, size: int) -> np.ndarray:
        require(start >= 0 and size >= 0 and start + size <= self.size, "it is cut short")
        if self.data is None and (mediator := _MEDIATOR.get()):
            return mediator(self._read_file, self.start + start, size)
        return self._read_file(self.start + start, size)

    def _read_file(self, start: int, size: int) -> np.ndarray:
        if self.remote:
            return self.remote.read(start, size)
        buffer = np.empty(size, np.uint8)
        with self._whole_file() as file:
            file.seek(start)
            rest = buffer.data
            while rest:
                require(count := file.readinto(rest), "it is cut short")
                rest = rest[count:]
        return buffer

    def read_parts(self, start: int, size: int, step: int) -> Iterator[np.ndarray]:
        return (self.read(start + at, min(step, size - at)) for at in range(0, size, step))

    def read_head(self, most: int) -> bytes:
        """The first bytes, or all of a span that has fewer."""
        return self.read(0, min(self.size, most)).tobytes()

    def _whole_file(self) -> io.FileIO | io.BytesIO:
        if self.data is not None:
            return io.BytesIO(self.data)
        try:
            file = io.FileIO(self.path)
        except FileNotFoundError:
            raise Replaced(self.path) from None
        if _stamp(os.fstat(file.fileno())) != self.stamp:
            file.close()
            raise Replaced(self.path)
        return file


def read_whole(path: Path, limit: int, what: str) -> bytes:
    """All of a small file."""
    file = Span.of(path)
    within(file.size, limit, what)
    return file.read(0, file.size).tobytes()


class _SpanFile(io.RawIOBase):
    """A span as a file of its own."""

    def __init__(self, span: Span, file: io.FileIO | io.BytesIO | None) -> None:
        self._span, self._file, self._at = span, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._at, self._span.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._at = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._span.size - self._at)]
        if self._file is None:
            count = len(wanted)
            wanted[:] = self._span.read(self._at, count).data if count else b""
        else:
            self._file.seek(self._span.start + self._at)
            count = self._file.readinto(wanted)
        self._at += count
        return count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()
