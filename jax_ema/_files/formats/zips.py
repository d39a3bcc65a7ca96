"""The records of a zip file, read by their ranges of bytes."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span

START = b"PK\3\4"
_PADDING = 128  # PyTorch aligns each record's data, and follows it with a descriptor.
_HEADER = 30  # The bytes of a record before its name.
_SMALL = 2**12  # Up to this size, copying a record costs less than a second read.


class Member(NamedTuple):
    """One record."""

    archive: Span
    info: zipfile.ZipInfo

    @property
    def path(self) -> Path:
        return self.archive.path

    @property
    def size(self) -> int:
        return self.info.file_size

    def read(self, start: int, size: int) -> np.ndarray:
        data = self._open(start + size).read(start, size)
        if self._has_checksum_for(size):
            self._require_checksum(zlib.crc32(data.data))
        return data

    def read_parts(self, start: int, size: int, step: int, head: int = 0) -> Iterator[np.ndarray]:
        """A wrong checksum is raised after the last part. It covers `head` bytes before them."""
        checksum = zlib.crc32(self.read(0, head).data) if head else 0
        for data in self._open(start + size).read_parts(start, size, step):
            checksum = zlib.crc32(data.data, checksum)
            yield data
        if self._has_checksum_for(head + size):
            self._require_checksum(checksum)

    def _has_checksum_for(self, size: int) -> bool:
        """PyTorch can be told to write 0 in place of the checksum."""
        return size == self.size and bool(self.info.CRC)

    def _require_checksum(self, found: int) -> None:
        if found != self.info.CRC:
            raise limits.Malformed(f"the checksum of its record {self.info.filename!r} is wrong")

    def find_bytes(self, start: int, size: int) -> Span:
        """The whole record. Its header is not read for this, so the end is a close bound."""
        return self.archive.part(self.info.header_offset, self._estimate_length())

    def _estimate_length(self) -> int:
        length = _HEADER + len(self.info.filename.encode()) + _PADDING + self.info.compress_size
        return min(length, self.archive.size - self.info.header_offset)

    def _find_stored(self) -> Span:
        """The data as the archive holds it. A small record's comes with the read of its header."""
        at, size = self.info.header_offset, self.info.compress_size
        wanted = self._estimate_length() if size <= _SMALL else _HEADER
        length = max(wanted, _HEADER)  # The read must fail if the archive ends inside the header.
        front = self.archive.read(at, length).tobytes()
        limits.require(front[:4] == START, "a record of its zip archive is damaged")
        start = _HEADER + sum(struct.unpack("<HH", front[26:_HEADER]))
        if start + size <= length:
            return self.archive.holding(front[start : start + size])
        return self.archive.part(at + start, size)

    def _open(self, end: int) -> Span:
        """The record's data, at least up to `end`."""
        stored = self._find_stored()
        if self.info.compress_type == zipfile.ZIP_STORED:
            return stored
        limits.require(
            self.info.compress_type == zipfile.ZIP_DEFLATED, "its compression is unknown"
        )
        packed = stored.read(0, min(stored.size, 2 * end + 2**12)).data
        return self.archive.holding(zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, end + 1))


def list_members(file: Span) -> list[Member]:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            return [Member(file, info) for info in archive.infolist()]
    except zipfile.BadZipFile as error:
        raise limits.Malformed("it is cut short, or its zip directory is damaged") from error
