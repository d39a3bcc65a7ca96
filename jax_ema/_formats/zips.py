"""The records of a zip file, read by their ranges of bytes."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_ema._storage import limits
from jax_ema._storage.spans import Span

_PADDING = 128  # PyTorch aligns each record's data, and follows it with a descriptor.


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
        # PyTorch can be told to write 0 in place of the checksum.
        if size == self.size and self.info.CRC and zlib.crc32(data.data) != self.info.CRC:
            raise limits.Malformed(f"the checksum of its record {self.info.filename!r} is wrong")
        return data

    def find_bytes(self, start: int, size: int) -> Span:
        """The whole record. Its header is not read for this, so the end is a close bound."""
        length = 30 + len(self.info.filename.encode()) + _PADDING + self.info.compress_size
        return self.archive.part(at := self.info.header_offset, min(length, self.archive.size - at))

    def _open(self, end: int) -> Span:
        """The record's data, at least up to `end`."""
        header = self.archive.read(self.info.header_offset, 30).tobytes()
        limits.require(header[:4] == b"PK\3\4", "a record of its zip archive is damaged")
        start = self.info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
        stored = self.archive.part(start, self.info.compress_size)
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
