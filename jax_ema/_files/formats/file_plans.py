"""Lays tensors out as one PyTorch or safetensors file, or as shards."""

import json
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.notes import Notes
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.formats import opening, safetensors_format
from jax_ema._files.formats.shards import INDEX_SUFFIX
from jax_ema._files.formats.torch import torch_writer
from jax_ema._files.storage import addresses
from jax_ema._files.storage.atomic_write import SPARE, Files, Sharded
from jax_ema._files.storage.drafts import Writer

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
# A folder's name may end in a version or a number, as `sd1.5` and `run.v2` do. These are files'.
_FILE_SUFFIX = re.compile(r"\.([a-z]+|h5|hdf[45]|h5py|pt2|t7|7z|bz2|lz4|nc4)", re.IGNORECASE)


def names_a_file(path: Path) -> bool:
    return bool(_FILE_SUFFIX.fullmatch(path.suffix))


def then_open(write: Writer) -> Writer:
    """A draft that cannot be read back must replace nothing."""

    def write_and_open(stream: BinaryIO) -> None:
        write(stream)
        stream.flush()
        try:
            opening.open_file(Path(stream.name))
        except CheckpointError as error:
            raise OSError(f"the new file cannot be read back ({error})") from error

    return write_and_open


def as_torch(path: Path, root: Any, metadata: dict[str, Any]) -> Files:
    return {path: then_open(lambda stream: torch_writer.write(stream, root, json.dumps(metadata)))}


def as_json(value: Any) -> Writer:
    return lambda stream: stream.write(json.dumps(value, indent=2).encode() + b"\n")


def as_safetensors(
    path: Path,
    entries: Mapping[str, Tensor],
    metadata: dict[str, Any],
    notes: Notes,
    shard_bytes: int,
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
        return then_open(
            lambda to: safetensors_format.write(to, shard, json.dumps(metadata), notes)
        )

    if len(shards) == 1:
        return {path: writer(shards[0])}
    metadata = metadata | {"save": uuid.uuid4().hex}  # A reader refuses a mixture of two saves.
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
    found = [path.with_name(file.name) for file in siblings if pattern.fullmatch(file.name)]
    return [file for file in found if addresses.is_file(file) or not file.is_dir()]
