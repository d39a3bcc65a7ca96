"""Reads what `flax.serialization` writes. The msgpack library would load every array to do so."""

import re
import struct
from typing import Any, BinaryIO

from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._files.formats import opaque, pieces
from jax_ema._files.formats.views import view
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span

# A map whose first key is a string or a small number, or a list of maps or arrays.
START = re.compile(
    rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9\0]|[\x91-\x9f][\x80-\x9f\xc7-\xc9]", re.DOTALL
)
# A small integer is its own code.
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True} | {n % 256: n for n in range(-32, 128)}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# The first code of each kind that is followed by a size, and the formats of those sizes.
_SIZED = {
    first + offset: (kind, size)
    for kind, first, sizes in (
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    )
    for offset, size in enumerate(sizes)
}
# The codes that hold their own size.
_SHORT = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
}
_THREE_ITEMS = 0x93
_ARRAYS = (1, 3)  # Flax's extension types for an array and for a NumPy scalar.


def read(file: Span) -> Any:
    with file.open() as stream:
        root = _Parser(file, stream).parse(0)
        limits.require(stream.tell() == file.size, "more data follows its end")
    return root


class _Parser:
    def __init__(self, file: Span, stream: BinaryIO) -> None:
        self.file, self.stream, self.count = file, stream, 0

    def parse(self, depth: int) -> Any:
        self.count += 1
        limits.within(self.count, limits.OBJECTS, "objects")
        limits.within(depth, limits.NESTING, "levels of nesting")
        code = self._unpack("B")
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return self._unpack(_NUMBERS[code])
        limits.require(code in _SHORT or code in _SIZED, "its msgpack data is damaged")
        kind, size = _SHORT.get(code) or (_SIZED[code][0], self._unpack(_SIZED[code][1]))
        return self._parse_sized(kind, size, depth)

    def _parse_sized(self, kind: str, size: int, depth: int) -> Any:
        data = self.file.part(self.stream.tell(), size)
        if kind == "list":
            return [self._parse_value(depth + 1) for _ in range(size)]
        if kind == "map":
            return _unchunk(
                {str(self.parse(depth + 1)): self._parse_value(depth + 1) for _ in range(size)}
            )
        if kind == "text":
            return self.stream.read(size).decode("utf-8", "replace")
        if kind == "extension" and self._unpack("b") in _ARRAYS:
            return self._array(self.stream.tell() + size, depth)
        self.stream.seek(size, 1)
        return data

    def _parse_value(self, depth: int) -> Any:
        """Bytes that are no array's data are an object that we do not understand."""
        value = self.parse(depth)
        return opaque.describe("bytes", value) if isinstance(value, Span) else value

    def _unpack(self, code: str) -> Any:
        data = self.stream.read(struct.calcsize(">" + code))
        limits.require(len(data) == struct.calcsize(">" + code), "it is cut short")
        return struct.unpack(">" + code, data)[0]

    def _array(self, end: int, depth: int) -> Tensor | Unreadable:
        limits.require(self._unpack("B") == _THREE_ITEMS, "an array is malformed")
        shape, name, data = (self.parse(depth + 1) for _ in range(3))
        limits.require(self.stream.tell() == end, "an array is malformed")
        if name not in dtypes.BY_NAME:
            return Unreadable(f"its element type, {name}, is not supported")
        tensor = view(data, dtypes.BY_NAME[name], tuple(shape))
        limits.require(tensor.nbytes == data.size, "an array is malformed")
        return tensor


def _unchunk(node: dict[str, Any]) -> Any:
    """Flax cuts an array above 1 GiB into flat chunks."""
    if "__msgpack_chunked_array__" not in node:
        return node
    shape, chunks = ([node[k][str(i)] for i in range(len(node[k]))] for k in ("shape", "chunks"))
    stretches = [pieces.FlatStretch(chunk, 0, chunk.size) for chunk in chunks]
    return pieces.from_stretches("a chunked array", chunks[0].dtype, tuple(shape), stretches)
