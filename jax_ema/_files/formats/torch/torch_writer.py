"""Writes the zip that `torch.load(weights_only=True)` reads, one tensor at a time."""

import itertools
import math
import pickle
import struct
import zipfile
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO

from jax_ema._base.weights import dtypes, tensors
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.versions import StateDict
from jax_ema._files.formats import views
from jax_ema._files.formats.torch.torch_reader import METADATA_FILE

_ALIGNMENT = 64  # What torch.load(mmap=True) expects of each record.


def write(stream: BinaryIO, root: Any, metadata: str) -> None:
    """The metadata goes in a record of its own, which PyTorch never opens."""
    storages: dict[Hashable, tuple[int, Tensor]] = {}
    pickled = pickle.PROTO + b"\2" + b"".join(_opcodes(root, storages)) + pickle.STOP
    data = tensors.stream(tensor for _, tensor in storages.values())
    records = itertools.chain(
        [("data.pkl", pickled), ("byteorder", b"little")],
        ((f"data/{key}", next(data)) for key in range(len(storages))),
        [("version", b"3\n"), (METADATA_FILE, metadata.encode())],
    )
    write_records(stream, records)


def write_records(stream: BinaryIO, records: Iterable[tuple[str, Any]]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in records:
            info = zipfile.ZipInfo(f"archive/{name}")
            large = len(data) >= 2**30
            header = 30 + len(info.filename.encode()) + 4 + (20 if large else 0)
            padding = -(stream.tell() + header) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as record:
                record.write(data)
            del data  # Before the next is read.


def _opcodes(node: Any, storages: dict[Hashable, tuple[int, Tensor]]) -> Iterator[bytes]:
    """The standard pickler would import torch to check the names that it writes."""
    if isinstance(node, dict):
        yield _new_ordered_dict() if isinstance(node, StateDict) else pickle.EMPTY_DICT
        for key, value in node.items():
            yield _atom(key)
            yield from _opcodes(value, storages)
            yield pickle.SETITEM
        if isinstance(node, StateDict):
            yield from _opcodes({"_metadata": node.versions}, storages)
            yield pickle.BUILD
    elif isinstance(node, list):
        yield pickle.EMPTY_LIST
        for value in node:
            yield from _opcodes(value, storages)
            yield pickle.APPEND
    elif isinstance(node, Tensor):
        yield _tensor(node, storages.setdefault(node.identity, (len(storages), node))[0])
    else:
        yield _atom(node)


def _tensor(tensor: Tensor, key: int) -> bytes:
    typed = dtypes.STORAGE_CLASS.get(tensor.dtype.name)
    kind = _global("torch", typed) if typed else _global("torch.storage", "UntypedStorage")
    size = math.prod(tensor.shape) if typed else tensor.nbytes
    storage = _tuple(_atom("storage"), kind, _atom(str(key)), _atom("cpu"), _atom(size))
    arguments = _tuple(
        storage + pickle.BINPERSID,
        _atom(0),
        _tuple(*map(_atom, tensor.shape)),
        _tuple(*map(_atom, views.row_major(tensor.shape))),
        _atom(False),
        _new_ordered_dict(),
        b"" if typed else _global("torch", tensor.dtype.name),
    )
    maker = "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3"
    return _global("torch._utils", maker) + arguments + pickle.REDUCE


def _new_ordered_dict() -> bytes:
    return _global("collections", "OrderedDict") + _tuple() + pickle.REDUCE


def _atom(value: str | int | float | None) -> bytes:
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    return pickle.dumps(value, 2)[2:-1]


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
