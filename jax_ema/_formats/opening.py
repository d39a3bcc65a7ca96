"""Recognises a file or folder by its content, and opens it."""

import functools
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._formats import dcp, safetensors_format, torch_reader
from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._storage import folders, json_files, limits
from jax_ema._storage.spans import Span, reading

INDEX_SUFFIX = ".index.json"

# How files that are no checkpoint begin, and what to tell their owner.
_IMPOSTORS = {
    rb"\Z": "is empty. Download or save it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "is an HTML or XML page, most likely from a failed download. Download it again from a "
        "direct link, signed in if the host asks for that"
    ),
    rb"\x1f\x8b\x08": "is compressed with gzip. Unpack it first",
    rb"GGUF": "is a GGUF file, which holds quantised weights. Use the model's PyTorch checkpoint",
    rb"\x89HDF": "is an HDF5 file. Use the model's PyTorch checkpoint",
}
# The files of a model folder, as accelerate, diffusers and transformers name them. Best first.
_MODEL_FILES = [
    stem + suffix + index
    for suffix in (".safetensors", ".bin")
    for stem in ("model", "diffusion_pytorch_model", "pytorch_model")
    for index in ("", INDEX_SUFFIX)
]
_STATE_FILE = re.compile(r"(optimizer|scheduler)(_\d+)?\.bin|custom_checkpoint_\d+\.pkl")
_MORE_MODELS = re.compile(r"(?:pytorch_)?(model_\d+)\.(safetensors|bin)")
_WEIGHT_FILE = re.compile(r"[^.].*\.(pt|pth|ckpt|bin|pkl|tar|safetensors)(\.index\.json)?")


def open_location(location: folders.Location, step: int | None) -> Contents:
    if folders.is_orbax(location):
        from jax_ema._formats import orbax_format

        return orbax_format.read(location, step)
    if step is not None:
        raise CheckpointError(f"{location} is not a folder of Orbax steps. Omit step= (--step).")
    return open_path(Path(location).expanduser())


def open_path(path: Path) -> Contents:
    index = path.with_name(path.name + INDEX_SUFFIX) if path.name else path
    if path.is_dir():
        with reading(path):
            return _open_folder(path)
    contents = _open_file(index if not path.exists() and index.exists() else path)
    for dropped, kept in contents.aliases.items():
        if kept in contents.root and dropped != "format":
            contents.root.setdefault(dropped, contents.root[kept])
    config = path.with_name("config.json")
    if path.name.startswith("diffusion_pytorch_model") and config.exists():
        contents.root[config.name] = json_files.read_object(config)
    return contents


def _open_file(path: Path, may_be_index: bool = True) -> Contents:
    with reading(path):
        file = Span.of(path)
        head = file.read(0, min(file.size, 256)).tobytes()
        if head[8:9] == b"{" and not any(head[4:8]):
            root, aliases, text = safetensors_format.read(file)
            note = json_files.parse_object(text or "{}")
            return Contents(
                root, path, "safetensors", None, frozenset() if note else NO_ORDER, note, aliases
            )
        if head[:4] == b"PK\3\4":
            root, data = torch_reader.read_zip(file)
            return Contents(
                root, path, "torch.save", "pytorch", note=json_files.parse_object(data or "{}")
            )
        for start, cause in _IMPOSTORS.items():
            if re.match(start, head):
                raise CheckpointError(f"{path} {cause}.")
        is_json = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()[:1] == b"{"
        if may_be_index and (is_json or path.name.endswith(INDEX_SUFFIX)):
            return _open_index(path)
        limits.require(
            re.match(rb"\x80[\2-\5]|\(d|\}[q(]|c[\w.]+\n", head),
            "it is cut short, or is not a PyTorch, pickle or safetensors file",
        )
        return Contents(torch_reader.read_pickle(file), path, "pickle")


def _shard(index: Path, name: Any) -> Path:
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


def _open_index(path: Path) -> Contents:
    homes = json_files.read_object(path).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise CheckpointError(
            f"{path} is JSON, but not an index of shards: it has no weight_map. "
            "Pass the file of weights, or its folder."
        )
    files = {name: _shard(path, name) for name in dict.fromkeys(map(str, homes.values()))}
    shards = {name: _open_file(file, may_be_index=False) for name, file in files.items()}
    first = next(iter(shards.values()))
    lost = [f"{key} in {home}" for key, home in homes.items() if key not in shards[home].root]
    if lost or any(shard.note != first.note for shard in shards.values()):
        raise CheckpointError(
            f"The shards of {path} are not all from one save. Download or save them again."
            + listing("not found", lost)
        )
    root = {key: shards[home].root[key] for key, home in homes.items()}
    for shard in shards.values():
        root |= {key: value for key, value in shard.root.items() if key not in root}
    aliases = {key: twin for shard in shards.values() for key, twin in shard.aliases.items()}
    kind, unordered = f"sharded {first.container}", frozenset() if first.note else NO_ORDER
    return Contents(root, path, kind, first.framework, unordered, first.note, aliases)


def _model_file(folder: Path) -> Path | None:
    return next((folder / name for name in _MODEL_FILES if (folder / name).exists()), None)


def _open_folder(folder: Path) -> Contents:
    if (folder / dcp.INDEX).is_file():
        root = dcp.read(folder, functools.partial(_shard, folder / dcp.INDEX))
        return Contents(root, folder, "torch.distributed.checkpoint", "pytorch", NO_ORDER)
    children = sorted(folder.iterdir())
    _refuse_other_kinds(folder, children)
    members = {"model": file} if (file := _model_file(folder)) else {}
    for child in children:
        if child.is_dir() and (file := _model_file(child)):
            members[child.name] = file
        elif match := _MORE_MODELS.fullmatch(child.name):
            members[match[1]] = child
        elif _STATE_FILE.fullmatch(child.name):
            members[child.stem] = child
    files = [child for child in children if _WEIGHT_FILE.fullmatch(child.name)]
    indexes = [file for file in files if file.name.endswith(INDEX_SUFFIX)]
    only = list(members.values()) or indexes or files
    if len(only) == 1:
        return open_path(only[0])
    if not members:
        raise CheckpointError(
            f"{folder} is not one checkpoint. Pass the file or subfolder that you want."
            + listing("it holds", [child.name for child in files or children][:50])
        )
    opened = {name: open_path(file) for name, file in members.items()}
    unordered = frozenset(
        name for name, contents in opened.items() if contents.unordered or contents.note
    )
    return Contents({k: c.root for k, c in opened.items()}, folder, "folder", None, unordered)


def _refuse_other_kinds(folder: Path, children: list[Path]) -> None:
    names = {child.name for child in children}
    if any(folder.glob("*_optim_states.pt")) or any(folder.glob("*/*_optim_states.pt")):
        raise CheckpointError(f"{folder} {DEEPSPEED}")
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{folder} lacks {dcp.INDEX}, the hidden index of its .distcp files. Copy that too."
        )


DEEPSPEED = (
    "holds DeepSpeed ZeRO shards, which are flat slices of the weights. Consolidate them with the "
    "script that DeepSpeed saved beside them, `python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT`, "
    "and read its output."
)
