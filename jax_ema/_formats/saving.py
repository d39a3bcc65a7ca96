"""Lays tensors out as one PyTorch or safetensors file, or as shards."""

import json
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_ema._formats import safetensors_format, torch_writer
from jax_ema._formats.shards import INDEX_SUFFIX
from jax_ema._storage.replacing import SPARE, Sharded, Writer
from jax_ema._weights.tensors import Tensor

Files = dict[Path, Writer | Sharded]


def as_torch(path: Path, root: Any, note: dict[str, Any]) -> Files:
    return {path: lambda stream: torch_writer.write(stream, root, json.dumps(note))}


def as_json(value: Any) -> Writer:
    return lambda stream: stream.write(json.dumps(value, indent=2).encode() + b"\n")


def as_safetensors(
    path: Path, entries: Mapping[str, Tensor], note: dict[str, Any], shard_bytes: int
) -> Files:
    """One file, or shards and an index as Hugging Face names them."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in entries.items():
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards, size = [*shards, {}], 0
        shards[-1][name] = tensor
        size += tensor.nbytes

    def writer(shard: dict[str, Tensor]) -> Writer:
        return lambda stream: safetensors_format.write(stream, shard, json.dumps(note))

    if len(shards) == 1:
        return {path: writer(shards[0])}
    note = note | {"save": uuid.uuid4().hex}  # A reader refuses a mixture of two saves.
    named = {
        f"{path.stem}-{number:05}-of-{len(shards):05}{path.suffix}": shard
        for number, shard in enumerate(shards, 1)
    }

    def index(files: Mapping[str, str]) -> Writer:
        homes = {key: files[name] for name, shard in named.items() for key in shard}
        total = sum(tensor.nbytes for tensor in entries.values())
        return as_json({"metadata": {"total_size": total}, "weight_map": homes})

    writers = {name: writer(shard) for name, shard in named.items()}
    return {path.with_name(path.name + INDEX_SUFFIX): Sharded(writers, index)}


def existing(path: Path) -> list[Path]:
    """The files that a write to this path would replace."""
    stem, suffix = re.escape(path.stem), re.escape(path.suffix)
    shard = rf"-\d{{5}}-of-\d{{5}}{suffix}(\.\w{{8}}\{SPARE})?"
    pattern = re.compile(rf"{stem}({suffix}|{shard}|{suffix}\.index\.json)")
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    return [path.with_name(file.name) for file in siblings if pattern.fullmatch(file.name)]
