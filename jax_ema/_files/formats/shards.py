"""Weights that are spread over several files."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.formats import pieces
from jax_ema._files.formats.contents import NO_ORDER, Contents
from jax_ema._files.storage import addresses, json_files
from jax_ema._files.storage.spans import reading

INDEX_SUFFIX = ".index.json"
# A variant such as `.fp16` stands before the numbers or, in older folders, after them.
NUMBERED = re.compile(
    r"(?P<stem>.+?)(?P<before>\.(fp|bf)\d+)?-\d{5}-of-(?P<total>\d{5})(?P<after>\.(fp|bf)\d+)?(?P<suffix>\.\w+)"
)
_NUMBERS = re.compile(r"-\d{5}-of-(\d{5})")
RANK_FILE = re.compile(r"shard-(\d+)-.*-of-\d+\.safetensors")
_CORNERS = "DCP_SHARDING_INFO"
_MAY_LACK_A_RANK = (
    "it has the shards of {} ranks, which do not say how many saved. If more did, "
    "these tensors are only pieces: check their shapes, or consolidate the shards in PyTorch."
)
Opener = Callable[[Path], Contents]


def name_index(name: str) -> str | None:
    """The usual name for the index of a numbered shard. None for any other file."""
    if (shard := NUMBERED.fullmatch(name)) is None:
        return None
    return f"{shard['stem']}{shard['suffix']}.index{shard['before'] or shard['after'] or ''}.json"


def find_index(name: str, names: Collection[str]) -> str | None:
    """Among a folder's names, the index of a numbered shard."""
    return next((index for index in _list_index_names(name) if index in names), None)


def _list_index_names(name: str) -> list[str]:
    if (usual := name_index(name)) is None:
        return []
    older = re.sub(r"\.index(\.\w+)\.json", r"\1.index.json", usual)
    return list(dict.fromkeys((usual, older, _NUMBERS.sub("", name) + INDEX_SUFFIX)))


def read_all_of(shard: Path, open_file: Opener) -> Contents:
    """The model of which a numbered shard is a part: by its index, or else by the numbers."""
    for name in _list_index_names(shard.name):
        if index := addresses.find_sibling(shard, name):
            return read_index(index, open_file)
    total = int(_NUMBERS.findall(shard.name)[-1])
    parts = []
    for number in range(1, total + 1):
        name = _NUMBERS.sub(f"-{number:05}-of-{total:05}", shard.name)
        if (file := addresses.find_sibling(shard, name)) is None:
            raise CheckpointError(
                f"{shard} is one shard of a model, and {name} is missing. Download that too."
            )
        parts.append(open_file(file))
    _require_one_save(shard, {}, {part.path.name: part for part in parts})
    root = functools.reduce(_merge, (part.root for part in parts))
    return dataclasses.replace(
        parts[0], root=root, path=shard, format=f"sharded {parts[0].format}", unordered=NO_ORDER
    )


def list_oddly_named(children: list[Path]) -> set[str]:
    """The shards in a folder that belong to an index though their names do not show it."""
    names = {child.name for child in children}
    usual = {find_index(name, names) for name in names}
    listed: set[str] = set()
    for index in children:
        if index.name.endswith(INDEX_SUFFIX) and index.name not in usual:
            with contextlib.suppress(CheckpointError, AttributeError):  # Opening it says why.
                owners = json_files.read_object(index).get("weight_map", {})
                listed.update(map(str, owners.values()))
    return listed


def find(index: Path, name: Any) -> Path:
    """A file that an index names. It may be a link, as in Hugging Face's cache."""
    parts = PureWindowsPath(name.replace("::", "_")) if isinstance(name, str) else None
    if parts is None or parts.anchor or ".." in parts.parts:
        raise CheckpointError(
            f"{index} names the shard {name!r}, which is outside its folder. "
            "Put the shards beside the index, and name them there without a path."
        )
    path = addresses.join(index.parent, name)
    if not addresses.is_file(path):
        raise CheckpointError(
            f"{index} needs the shard {name!r}, which is missing. Download it too."
        )
    return path


def read_index(path: Path, open_file: Opener) -> Contents:
    owners = json_files.read_object(path).get("weight_map")
    if not isinstance(owners, dict) or not owners:
        raise CheckpointError(
            f"{path} is JSON, but not an index of shards: it has no weight_map. "
            "Pass the file of weights, or its folder."
        )
    files = {name: find(path, name) for name in dict.fromkeys(map(str, owners.values()))}
    shards = {name: open_file(file) for name, file in files.items()}
    first = next(iter(shards.values()))
    root = functools.reduce(_merge, (shard.root for shard in shards.values()))
    # Flax's shards are nested, and their index has names that none of them has.
    listed = {} if first.framework == "jax" else owners
    _require_one_save(path, listed, shards)
    ordered = {key: shards[owner].root[key] for key, owner in listed.items()}
    return dataclasses.replace(
        first,
        root=ordered | root | ordered,
        path=path,
        format=f"sharded {first.format}",
        unordered=frozenset() if first.metadata else NO_ORDER,
        header=dict(collections.ChainMap(*(shard.header for shard in shards.values()))),
    )


def _require_one_save(index: Path, owners: dict[str, str], shards: dict[str, Contents]) -> None:
    lost = [f"{key} in {owner}" for key, owner in owners.items() if key not in shards[owner].root]
    first, *others = (shard.metadata for shard in shards.values())
    if lost or any(other != first for other in others):
        raise CheckpointError(
            f"The shards of {index} are not all from one save. Download or save them again."
            + listing("not found", lost)
        )


def _merge(left: Any, right: Any) -> Any:
    if not (isinstance(left, dict) and isinstance(right, dict)):
        return left
    return left | {
        key: _merge(left[key], new) if key in left else new for key, new in right.items()
    }


def is_one_rank(file: Contents) -> bool:
    """Whether `HuggingFaceStorageWriter` left only a piece of each tensor in this file."""
    if _CORNERS not in file.header:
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
    boxes = collections.defaultdict(list)
    for file in (open_file(folder / name) for name in names):
        for name, corner in _corners(file).items():
            boxes[name].append((corner, file.root.get(name)))
    with reading(folder):
        root = {name: _join_pieces(name, found) for name, found in boxes.items()}
        is_whole = any(map(_ends_short, boxes.values()))
    warnings = () if is_whole else (_MAY_LACK_A_RANK.format(len(ranks)),)
    return Contents(root, folder, "distributed safetensors", "pytorch", NO_ORDER, warnings=warnings)


def _join_pieces(name: str, found: list[tuple[Shape, Tensor]]) -> Tensor:
    boxes = [pieces.Box.holding(corner, tensor) for corner, tensor in found]
    ends = [map(sum, zip(box.corner, box.shape, strict=True)) for box in boxes]
    return pieces.from_boxes(
        name, found[0][1].dtype, tuple(map(max, zip(*ends, strict=True))), boxes
    )


def _ends_short(found: list[tuple[Shape, Tensor]]) -> bool:
    """Only a tensor's last piece is smaller than its first, and nothing else shows its end."""
    return found[-1][1].size < found[0][1].size


def _corners(file: Contents) -> dict[str, tuple[int, ...]]:
    with reading(file.path):
        entries = json_files.parse_object(file.header[_CORNERS])
        return {name: tuple(entry["saved_offsets"]) for name, entry in entries.items()}
