"""Saves tensors as one PyTorch or safetensors file, or as shards."""

import json
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_ema._formats import safetensors_format, torch_writer
from jax_ema._formats.shards import INDEX_SUFFIX
from jax_ema._storage.replacing import Writer, replace_files
from jax_ema._weights.tensors import Tensor


def save_torch(path: Path, root: Any, note: dict[str, Any]) -> None:
    replace_files({path: lambda stream: torch_writer.write(stream, root, json.dumps(note))})


def save_safetensors(
    path: Path, entries: Mapping[str, Tensor], note: dict[str, Any], shard_bytes: int
) -> None:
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

    files = {path: writer(shards[0])}
    if len(shards) > 1:
        note = note | {"save": uuid.uuid4().hex}  # A reader refuses a mixture of two saves.
        names = [
            f"{path.stem}-{n:05}-of-{len(shards):05}{path.suffix}"
            for n in range(1, len(shards) + 1)
        ]
        homes = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        total = sum(tensor.nbytes for tensor in entries.values())
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2)
        files = {path.with_name(n): writer(s) for n, s in zip(names, shards, strict=True)}
        files[path.with_name(path.name + INDEX_SUFFIX)] = lambda stream: stream.write(
            index.encode()
        )
    replace_files(files)
    for stale in set(existing(path)) - set(files):
        stale.unlink()


def existing(path: Path) -> list[Path]:
    """The files that a write to this path would replace."""
    stem, suffix = re.escape(path.stem), re.escape(path.suffix)
    pattern = re.compile(rf"{stem}({suffix}|-\d{{5}}-of-\d{{5}}{suffix}|{suffix}\.index\.json)")
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    return [path.with_name(file.name) for file in siblings if pattern.fullmatch(file.name)]
