"""Reads ranges of a remote file: small ones through a cache, large ones several at once."""

import collections
import copy
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import addresses, hub

Range = tuple[int, int]  # From the first byte to the one after the last.
PART_BYTES = 2**23
AT_ONCE = 6
_BLOCK_BYTES = 2**12
_KEPT_PARTS, _KEPT_BLOCKS = 2 * AT_ONCE + 2, 256
_TRIES = 4
_OPEN: "weakref.WeakSet[RemoteFile]" = weakref.WeakSet()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(AT_ONCE, "jax_ema")


def _start_anew_after_fork() -> None:
    """A child has none of its parent's threads, and fsspec's drivers refuse to serve it."""
    _pool.cache_clear()
    for file in _OPEN:
        file.start_anew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew_after_fork)


class Replaced(CheckpointError):
    """What was opened is no longer what is there."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} has changed since it was opened: it was replaced or removed. Read it again."
        )

    def __reduce__(self) -> Any:
        return CheckpointError, self.args


class RemoteFile:
    """It refuses data from a file that has changed since it was opened."""

    def __init__(self, path: Any) -> None:
        self.path, self._lock = path, threading.Lock()
        self._parts: collections.OrderedDict[Range, Future[bytes]] = collections.OrderedDict()
        self._blocks: collections.OrderedDict[Range, bytes] = collections.OrderedDict()
        with addresses.reaching(path):
            info = path.fs.info(path.path)
            self.size, self._stamp = info["size"], _stamp(info)
            self.local = hub.find_cached(path)
            if self.size is None:  # A web server need not say.
                self._blocks[0, 2**63] = data = path.fs.cat_file(path.path)
                self.size = len(data)
        self._has_tag = bool(_find_tag(info)) or addresses.scheme(path) == "hf"
        self._tail = b"" if self._has_tag else self._fetch_tail()
        _OPEN.add(self)

    def start_anew(self) -> None:
        self.path, self._lock = copy.copy(self.path), threading.Lock()  # A copy has a new driver.
        self._parts = collections.OrderedDict()

    def require_unchanged(self) -> None:
        if addresses.scheme(self.path) == "hf":  # There, a commit is named.
            return
        with addresses.reaching(self.path):
            addresses.forget(self.path)
            try:
                stamp = _stamp(self.path.fs.info(self.path.path))
            except FileNotFoundError as error:
                if getattr(error.__cause__, "status", 404) != 404:
                    raise
                stamp = ()
        if stamp != self._stamp or (not self._has_tag and self._fetch_tail() != self._tail):
            raise Replaced(self.path)

    def _fetch_tail(self) -> bytes:
        """Without a tag, a time is only good to a second, so the last bytes bear witness too."""
        return self._fetch(max(0, self.size - _BLOCK_BYTES), self.size) if self.size else b""

    def read(self, start: int, size: int) -> np.ndarray:
        if self.local:
            return np.fromfile(self.local, np.uint8, size, offset=start)
        buffer, at, end = np.empty(size, np.uint8), start, start + size
        while at < end:
            low, data = self._find(at) or self._get(at, end)
            count = min(end, low + len(data)) - at
            buffer[at - start : at - start + count] = np.frombuffer(data, np.uint8, count, at - low)
            at += count
        return buffer

    def request(self, parts: Iterable[Range]) -> None:
        """Starts fetching parts that will soon be read."""
        if self.local:
            return
        with self._lock:
            for part in parts:
                if part not in self._parts:
                    self._parts[part] = _pool().submit(self._fetch_part, *part)
                self._parts.move_to_end(part)
            while len(self._parts) > _KEPT_PARTS:
                self._parts.popitem(last=False)[1].cancel()

    def release(self) -> None:
        """Frees the parts that were fetched."""
        with self._lock:
            self._parts.clear()

    def _find(self, at: int) -> tuple[int, bytes] | None:
        with self._lock:
            held: list[tuple[Range, Any]] = [*self._parts.items(), *self._blocks.items()]
        for (low, high), data in held:
            if low <= at < high:
                return low, self._await(data, low, high) if isinstance(data, Future) else data
        return None

    def _await(self, part: Future[bytes], start: int, end: int) -> bytes:
        try:
            if part.exception() is not None:  # A later read may have better luck.
                self.release()
            return part.result()
        except CancelledError:  # Another thread's requests have pushed it out.
            return self._fetch_part(start, end)

    def _get(self, at: int, end: int) -> tuple[int, bytes]:
        if end - at > 16 * _BLOCK_BYTES:
            with self._lock:  # Stop short of what is already on its way.
                end = min([end, *(low for low, _ in self._parts if low > at)])
            starts = range(at, end, PART_BYTES)[:AT_ONCE]
            self.request((low, min(low + PART_BYTES, end)) for low in starts)
            return self._find(at) or (at, self._fetch_part(at, min(at + PART_BYTES, end)))
        # A zip file's directory is found backwards from its end.
        low = max(0, min(at, self.size - _BLOCK_BYTES))
        data = self._fetch(low, min(self.size, max(end, low + _BLOCK_BYTES)))
        with self._lock:
            self._blocks[low, low + len(data)] = data
            while len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)
        return low, data

    def _fetch_part(self, start: int, end: int) -> bytes:
        try:
            return self._fetch(start, end)
        finally:  # A replaced file may also be the cause of a failure.
            self.require_unchanged()

    def _fetch(self, start: int, end: int) -> bytes:
        with addresses.reaching(self.path):
            for tries_left in reversed(range(_TRIES)):
                try:
                    data: bytes = self.path.fs.cat_file(self.path.path, start=start, end=end)
                    if len(data) == self.size > end - start:  # The server ignores ranges.
                        with self._lock:
                            self._blocks[0, self.size] = data
                        return data[start:end]
                    if len(data) == end - start:
                        return data
                    raise ConnectionError(f"the connection gave {len(data)} of {end - start} bytes")
                except Exception as error:
                    if not tries_left or isinstance(error, FileNotFoundError | PermissionError):
                        raise
                    time.sleep(0.8 / 2**tries_left)
        raise AssertionError("The last try returns or raises.")


def _find_tag(info: dict[str, Any]) -> Any:
    """What the store changes with every new version of a file."""
    return next(filter(None, map(info.get, ("ETag", "etag", "generation"))), None)


def _stamp(info: dict[str, Any]) -> tuple[Any, ...]:
    times = map(info.get, ("Last-Modified", "mtime", "created"))
    return info["size"], _find_tag(info) or next(filter(None, times), None)
