"""Reads a `torch.distributed.checkpoint` folder: a pickled index of chunks in `.distcp` files."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._formats import torch_reader
from jax_ema._formats.unpickling import Instance, unpickle
from jax_ema._storage import limits
from jax_ema._storage.spans import Span, reading
from jax_ema._weights import dtypes
from jax_ema._weights.tensors import Tensor, Unreadable

INDEX = ".metadata"
Shape = tuple[int, ...]


def read(folder: Path, shard: Callable[[str], Path]) -> dict[str, Any]:
    """The saved dict, nested as it was before saving. `shard` finds a file that the index names."""
    with reading(folder / INDEX):
        index = Span.of(folder / INDEX)
        with index.open() as stream:
            metadata = unpickle(index, stream, {"torch.Size": _shape}).state
        file_of = functools.cache(lambda name: Span.of(shard(name)))
        places = {}
        for key, place in metadata["storage_data"].items():
            where = place.state
            limits.require(not where.get("transform_descriptors"), "its chunks are compressed")
            file = file_of(_text(where["relative_path"]))
            with reading(file.path):
                span = file.part(where["offset"], where["length"])
            places[_text(key.state["fqn"]), _shape(key.state.get("offset") or ())] = span

        root: dict[str, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            *parents, last = (metadata.get("planner_data") or {}).get(name) or (name,)
            limits.within(len(parents), limits.NESTING, "levels of nesting")
            node = functools.reduce(lambda d, key: d.setdefault(_text(key), {}), parents, root)
            is_tensor = entry.name == "TensorStorageMetadata"
            node[_text(last)] = (
                _tensor(name, entry, places) if is_tensor else _value(places[name, ()])
            )
        return root


def _text(value: Any) -> str:
    limits.require(isinstance(value, str | int), "its index is malformed")
    return str(value)


def _shape(values: Any) -> Shape:
    limits.require(all(type(n) is int and n >= 0 for n in values), "its index is malformed")
    return tuple(values)


def _value(span: Span) -> Any:
    with reading(span.path):
        return torch_reader.read_zip(span)[0]


def _tensor(
    name: str, entry: Instance, places: dict[tuple[str, Shape], Span]
) -> Tensor | Unreadable:
    properties = entry.state["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if kind.name not in dtypes.BY_NAME:
        return Unreadable("its element type has no NumPy equivalent")
    dtype, shape = dtypes.BY_NAME[kind.name], _shape(entry.state["size"])
    boxes = {_shape(c.state["offsets"]): _shape(c.state["sizes"]) for c in entry.state["chunks"]}
    chunks = [(at, size, places[name, at]) for at, size in boxes.items() if math.prod(size)]
    inside = all(
        a + n <= m for at, size, _ in chunks for a, n, m in zip(at, size, shape, strict=True)
    )
    whole = sum(math.prod(size) for _, size, _ in chunks) == math.prod(shape)
    limits.require(inside and whole, f"the chunks of {name!r} do not add up to its shape")
    stored = sum(span.size for *_, span in chunks)
    limits.within(
        math.prod(shape) * dtype.itemsize, max(stored, limits.EXPANDED_BYTES), "bytes in one tensor"
    )

    def load() -> np.ndarray:
        array = np.zeros(shape, dtype)
        for at, size, span in chunks:
            chunk = _value(span)
            with reading(span.path):
                fits = isinstance(chunk, Tensor) and (chunk.dtype, chunk.shape) == (dtype, size)
                limits.require(fits, f"a chunk of {name!r} does not match the index")
            array[tuple(slice(a, a + n) for a, n in zip(at, size, strict=True))] = chunk.load()
        return array

    return Tensor(dtype, shape, load)
