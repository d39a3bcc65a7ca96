"""Reads and writes safetensors, single or sharded.

The library opens only whole, local files. Its NumPy side also has no float8, holds a whole file in
memory to write it, and scrambles transposed views.
"""

import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

from jax_ema._base.errors import CheckpointError, printable
from jax_ema._base.weights import dtypes, tensors
from jax_ema._base.weights.notes import Notes
from jax_ema._base.weights.order import sounds_like_parameter
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._files.formats.views import View
from jax_ema._files.storage import json_files, limits
from jax_ema._files.storage.spans import Span

_OUR_KEY = "jax_ema"
_NOTE = re.compile(r"modelspec\..*|ss_\w*|format|name|title|description|notes?|comment|type")
_UNFIT_NAME = re.compile(r"\A__metadata__\Z|[\ud800-\udfff]")  # UTF-8 has no surrogates.
_BY_CODE = {code: dtypes.BY_NAME[name] for name, code in dtypes.SAFETENSORS_CODE.items()}


def read(file: Span) -> tuple[dict[str, Tensor | Unreadable], dict[str, str], str | None]:
    """The tensors, the other metadata, and this package's own if it has any."""
    header, first = _read_header(file)
    metadata = header.pop("__metadata__", None) or {}
    limits.require(all(isinstance(v, str) for v in metadata.values()), "its header is damaged")
    data = file.part(first, file.size - first)
    _require_covered(data, sorted(entry["data_offsets"] for entry in header.values()))
    found = {name: _make_tensor(entry, data) for name, entry in header.items()}
    ours = metadata.pop(_OUR_KEY, None)
    return found, metadata, ours


def list_ties(names: Collection[str], metadata: Mapping[str, str]) -> dict[str, str]:
    """The names that `save_model` dropped, each with the one that it kept of that tensor.

    It notes them among the user's own metadata. Any entry whose text is a tensor's name counts,
    unless `save_model` could not have written it or its key is a usual one for a note.
    """
    pairs = {key: kept for key, kept in metadata.items() if kept in names and key not in names}
    return {key: kept for key, kept in pairs.items() if _is_weights_name(key, kept)}


def _is_weights_name(key: str, kept: str) -> bool:
    """`save_model` keeps the name that is first in the alphabet. huggingface_hub may keep any."""
    is_like_kept = key.rpartition(".")[2] == kept.rpartition(".")[2]
    return not _NOTE.fullmatch(key) and (key > kept or is_like_kept or sounds_like_parameter(key))


def list_ranges(file: Span) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start and stop, in a file that `read` has accepted."""
    header, first = _read_header(file)
    header.pop("__metadata__", None)
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (first + start, first + stop) for name, (start, stop) in offsets.items()}


def _read_header(file: Span) -> tuple[dict[str, Any], int]:
    """The header, and the first byte of the data that follows it."""
    length = int.from_bytes(file.read(0, 8).tobytes(), "little")
    limits.require(length <= file.size - 8, "it is cut short")
    limits.within(length, limits.JSON_BYTES, "bytes of JSON")
    return json_files.parse_object(file.read(8, length).tobytes()), 8 + length


def _require_covered(data: Span, ranges: list[list[int]]) -> None:
    """The tensors must lie end to end, and fill the file."""
    end = 0
    for start, stop in ranges:
        limits.require(start == end <= stop and type(start) is int, "its header is damaged")
        end = stop
    limits.require(end == data.size, "it is cut short, or its header is damaged")


def _make_tensor(entry: dict[str, Any], data: Span) -> Tensor | Unreadable:
    dtype = _BY_CODE.get(entry["dtype"])
    if dtype is None:
        return Unreadable(f"its element type, {entry['dtype']}, has no NumPy equivalent")
    (start, stop), (shape, size) = entry["data_offsets"], _check_shape(*entry["shape"])
    if size * dtype.itemsize != stop - start:
        raise limits.Malformed("its header is damaged")
    return View(data, start, dtype, shape).tensor(object())


@functools.lru_cache(maxsize=256, typed=True)
def _check_shape(*shape: int) -> tuple[tuple[int, ...], int]:
    """The shape and its number of elements. A model has many tensors and few shapes."""
    limits.require(all(type(n) is int and 0 <= n < 2**63 for n in shape), "its header is damaged")
    return shape, math.prod(shape)


def write(stream: BinaryIO, entries: Mapping[str, Tensor], metadata: str, notes: Notes) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **notes, _OUR_KEY: metadata}}
    # The header keeps the caller's order. The data goes widest first, so every tensor is aligned.
    order, end = sorted(entries, key=lambda name: -entries[name].dtype.itemsize), 0
    header |= dict.fromkeys(entries)
    for name in order:
        tensor = entries[name]
        if tensor.dtype.name not in dtypes.SAFETENSORS_CODE or _UNFIT_NAME.search(name):
            raise CheckpointError(
                f"safetensors cannot hold {printable(name)} ({tensor.dtype}). Write a .pt file."
            )
        header[name] = {
            "dtype": dtypes.SAFETENSORS_CODE[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": (end, end := end + tensor.nbytes),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for data in tensors.stream(entries[name] for name in order):
        stream.write(data)
        del data  # Before the next is read.
