"""Weights that are spread over several files."""

import collections
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._formats import pieces
from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._storage import json_files
from jax_ema._storage.spans import reading

INDEX_SUFFIX = ".index.json"
NUMBERED = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.\w+)")
RANK_FILE = re.compile(r"shard-(\d+)-.*-of-\d+\.safetensors")
_CORNERS = "DCP_SHARDING_INFO"
Opener = Callable[[Path], Contents]


def find(index: Path, name: Any) -> Path:
    """A file that an index names. It may be a link, as in Hugging Face's cache."""
    parts = PureWindowsPath(name) if isinstance(name, str) else None
    if parts is None or parts.anchor or ".." in parts.parts:
        raise CheckpointError(
            f"{index} names the shard {name!r}, which is outside its folder. "
            "Put the shards beside the index, and name them there without a path."
        )
    path = index.parent / name
    if not path.is_file():
        raise CheckpointError(
            f"{index} needs the shard {name!r}, which is missing. Download it too."
        )
    return path


def read_index(path: Path, open_file: Opener) -> Contents:
    homes = json_files.read_object(path).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(
            f"{path} is JSON, but not an index of shards: it has no weight_map. "
            "Pass the file of weights, or its folder."
        )
    files = {name: find(path, name) for name in dict.fromkeys(map(str, homes.values()))}
    shards = {name: open_file(file) for name, file in files.items()}
    first = next(iter(shards.values()))
    root: dict[str, Any] = {}
    for shard in shards.values():
        root = _merge(root, shard.root)
    is_flat = first.framework != "jax"
    lost = [f"{k} in {home}" for k, home in homes.items() if is_flat and k not in shards[home].root]
    if lost or any(shard.note != first.note for shard in shards.values()):
        raise CheckpointError(
            f"The shards of {path} are not all from one save. Download or save them again."
            + listing("not found", lost)
        )
    if is_flat:
        listed = {key: shards[home].root[key] for key, home in homes.items()}
        root = listed | root | listed
    aliases = {key: twin for shard in shards.values() for key, twin in shard.aliases.items()}
    kind, unordered = f"sharded {first.container}", frozenset() if first.note else NO_ORDER
    return Contents(root, path, kind, first.framework, unordered, first.note, aliases)


def _merge(left: Any, right: Any) -> Any:
    if not (isinstance(left, dict) and isinstance(right, dict)):
        return left
    return left | {
        key: _merge(left[key], new) if key in left else new for key, new in right.items()
    }


def is_one_rank(file: Contents) -> bool:
    """Whether `HuggingFaceStorageWriter` left only a piece of each tensor in this file."""
    if _CORNERS not in file.aliases:
        return False
    return bool(RANK_FILE.fullmatch(file.path.name)) or any(map(any, _corners(file).values()))


def read_ranks(folder: Path, open_file: Opener) -> Contents:
    names = sorted(filter(RANK_FILE.fullmatch, (child.name for child in folder.iterdir())))
    ranks = {int(name.split("-")[1]) for name in names}
    if not ranks or ranks != set(range(1, len(ranks) + 1)):
        raise CheckpointError(
            f"Each shard in {folder} holds a piece of each tensor, and some are missing. Put all "
            f"the shard-*.safetensors files there, under their own names.{listing('found', names)}"
        )
    parts, root = collections.defaultdict(list), {}
    for file in (open_file(folder / name) for name in names):
        for name, corner in _corners(file).items():
            parts[name].append((corner, file.root.get(name)))
    with reading(folder):
        for name, found in parts.items():
            boxes = [pieces.Box(at, t.shape, lambda t=t: t) for at, t in found]  # type: ignore[misc]
            ends = [map(sum, zip(box.corner, box.shape, strict=True)) for box in boxes]
            shape = tuple(map(max, zip(*ends, strict=True)))
            root[name] = pieces.from_boxes(name, found[0][1].dtype, shape, boxes)
    alone = "it has one rank's shards. If more ranks saved, these tensors are only pieces."
    doubts = (alone,) * (len(ranks) == 1)
    return Contents(root, folder, "distributed safetensors", "pytorch", NO_ORDER, doubts=doubts)


def _corners(file: Contents) -> dict[str, tuple[int, ...]]:
    with reading(file.path):
        entries = json_files.parse_object(file.aliases[_CORNERS])
        return {name: tuple(entry["saved_offsets"]) for name, entry in entries.items()}
