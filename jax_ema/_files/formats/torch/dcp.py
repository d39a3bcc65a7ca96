"""Reads a `torch.distributed.checkpoint` folder: a pickled index of chunks in `.distcp` files."""

import collections
import functools
import math
import re
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Shape, Tensor, Unreadable
from jax_ema._files.formats import pieces, safetensors_format, shards, zips
from jax_ema._files.formats.torch import torch_reader
from jax_ema._files.formats.torch.unpickling import Instance, unpickle
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span, reading

FORMAT = "torch.distributed.checkpoint"
INDEX = ".metadata"
_INDEXES = re.compile(r"(__\d+)?\.metadata")  # Without collectives, each rank writes its own.
# A file, and the offset and length of a record in it.
Records = dict[tuple[str, Shape], tuple[Span, int, int]]


def is_folder(folder: Path, names: list[str]) -> bool:
    has_index = any(map(_INDEXES.fullmatch, names))
    if not has_index and any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{folder} lacks {INDEX}, the hidden index of its .distcp files. Copy that too."
        )
    return has_index


def list_indexes(folder: Path, names: list[str]) -> list[Path]:
    own = [INDEX] if INDEX in names else filter(_INDEXES.fullmatch, names)
    return [folder / name for name in own]


def read(folder: Path, names: list[str]) -> dict[str, Any]:
    """The saved dict, nested as it was before saving. `names` are the folder's files."""
    files = list_indexes(folder, names)
    file_of = functools.cache(lambda name: Span.of(shards.find(files[0], name)))
    stored: Records = {}
    entries = collections.defaultdict(list)
    keys: dict[str, Any] = {}
    for file in files:
        with reading(file), (index := Span.of(file)).open() as stream:
            metadata = unpickle(index, stream, {"torch.Size": _shape}).state
            keys |= metadata.get("planner_data") or {}
            for name, entry in metadata["state_dict_metadata"].items():
                entries[name].append(entry)
            for key, record in metadata["storage_data"].items():
                where = record.state
                limits.require(not where.get("transform_descriptors"), "its chunks are compressed")
                data = file_of(_text(where["relative_path"]))
                with reading(data.path):
                    data.part(where["offset"], where["length"])
                at = _text(key.state["fqn"]), _shape(key.state.get("offset") or ())
                stored[at] = data, where["offset"], where["length"]

    root: dict[str, Any] = {}
    blobs = functools.cache(_safetensors)
    with reading(files[0]):
        for name, ranks in entries.items():
            *parents, last = keys.get(name) or (name,)
            limits.within(len(parents), limits.NESTING, "levels of nesting")
            node = functools.reduce(lambda d, key: d.setdefault(_text(key), {}), parents, root)
            is_tensor = ranks[0].name == "TensorStorageMetadata"
            node[_text(last)] = (
                _tensor(name, ranks, stored, blobs) if is_tensor else _value(*stored[name, ()])
            )
    return root


def _text(value: Any) -> str:
    limits.require(isinstance(value, str | int), "its index is malformed")
    return str(value)


def _shape(values: Any) -> Shape:
    limits.require(all(type(n) is int and n >= 0 for n in values), "its index is malformed")
    return tuple(values)


def _value(file: Span, offset: int, length: int) -> Any:
    with reading(file.path):
        return torch_reader.read_zip(zips.list_members(file.part(offset, length)))[0]


def _safetensors(file: Span, offset: int) -> dict[str, Any] | None:
    """In the safetensors form, all of a file's tensors follow its other records as one block."""
    if file.read(offset, 4).tobytes() == zips.START:
        return None
    return safetensors_format.read(file.part(offset, file.size - offset))[0]


def _list_chunks(ranks: list[Instance]) -> dict[Shape, Shape]:
    """Each chunk's shape, by its corner."""
    chunks = [chunk.state for entry in ranks for chunk in entry.state["chunks"]]
    return {_shape(chunk["offsets"]): _shape(chunk["sizes"]) for chunk in chunks}


def _tensor(name: str, ranks: list[Instance], stored: Records, blobs: Any) -> Tensor | Unreadable:
    properties = ranks[0].state["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if kind.name not in dtypes.BY_NAME:
        return Unreadable("its element type has no NumPy equivalent")
    dtype, shape = dtypes.BY_NAME[kind.name], _shape(ranks[0].state["size"])
    sizes = _list_chunks(ranks)
    records = {at: stored[name, at] for at, size in sizes.items() if math.prod(size)}
    most = max(sum(length for *_, length in records.values()), limits.EXPANDED_BYTES)
    limits.within(math.prod(shape) * dtype.itemsize, most, "bytes in one tensor")

    def open_chunk(at: Shape) -> Tensor:
        file, offset, _ = records[at]
        with reading(file.path):
            blob = blobs(file, offset)
            chunk: Tensor = _value(*records[at]) if blob is None else blob[name]
            fits = isinstance(chunk, Tensor) and (chunk.dtype, chunk.shape) == (dtype, sizes[at])
            limits.require(fits, f"a chunk of {name!r} does not match the index")
        return chunk

    boxes = [pieces.Box(at, sizes[at], functools.partial(open_chunk, at)) for at in records]
    return pieces.from_boxes(name, dtype, shape, boxes)
