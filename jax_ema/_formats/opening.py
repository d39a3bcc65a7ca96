"""Recognises a file or folder by its content, and opens it."""

import functools
import re
from pathlib import Path

from jax_ema._errors import CheckpointError
from jax_ema._formats import (
    dcp,
    members,
    msgpack_format,
    npz_format,
    pipelines,
    safetensors_format,
    shards,
    torch_reader,
    zero,
    zips,
)
from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._formats.shards import INDEX_SUFFIX
from jax_ema._storage import folders, hub, json_files, limits, locations
from jax_ema._storage.spans import Span, reading

_FOLDER_DEPTH = 3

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


def open_location(location: locations.Location, step: int | None) -> Contents:
    path = locations.resolve(location)
    with locations.reaching(path):
        path = hub.pin(path)
        if step is not None and not folders.is_run(path):
            raise CheckpointError(f"{location} is not a folder of steps. Omit step=.")
        return open_path(path, step)


def open_path(path: Path, step: int | None = None, depth: int = 0) -> Contents:
    if locations.is_folder(folders.surviving(path)):
        if folders.is_run(path):
            return _open_run(path, step)
        with reading(path):
            return _open_folder(path, depth)
    if zero.is_rank_file(path.name) and path.exists():
        return zero.read(path.parent, _open_file)
    index = path.with_name(path.name + INDEX_SUFFIX) if path.name else path
    contents = _open_file(index if not path.exists() and index.exists() else path, True)
    if shards.is_one_rank(contents):
        return shards.read_ranks(path.parent, _open_file)
    for dropped, kept in contents.aliases.items():
        if kept in contents.root and dropped != "format":
            contents.root.setdefault(dropped, contents.root[kept])
    config = path.parent / "config.json"  # diffusers' EMAModel leaves its settings there.
    if path.name.startswith("diffusion_pytorch_model") and config.exists():
        contents.root[config.name] = json_files.read_object(config)
    if (shard := shards.NUMBERED.fullmatch(path.name)) and int(shard[2]) > 1:
        return contents.but(doubts=("it is one shard of a model. Pass its index for the whole.",))
    return contents


def _open_run(path: Path, step: int | None) -> Contents:
    """One Orbax checkpoint, or one step of a folder of steps."""
    from jax_ema._formats import orbax_format

    def open_step(child: Path) -> Contents:
        return orbax_format.read(child) if child.is_dir() else _open_file(child)

    number, chosen, others = folders.choose_step(path, step)
    contents = open_step(chosen[0]) if len(chosen) == 1 else members.read(path, chosen, open_step)
    files = path.iterdir() if path.is_dir() else ()
    others += [file for file in files if members.WEIGHT_FILE.fullmatch(file.name)]
    unread = {child.name: "it is no part of this step; pass it by itself" for child in others}
    return contents.but(step=number, unread=contents.unread | unread)


def _open_file(path: Path, may_be_index: bool = False) -> Contents:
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
            return _open_zip(zips.list_members(file), path)
        for start, cause in _IMPOSTORS.items():
            if re.match(start, head):
                raise CheckpointError(f"{path} {cause}.")
        if msgpack_format.START.match(head):
            return Contents(msgpack_format.read(file), path, "Flax msgpack", "jax", NO_ORDER)
        is_json = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip()[:1] == b"{"
        if may_be_index and (is_json or path.name.endswith(INDEX_SUFFIX)):
            return shards.read_index(path, _open_file)
        limits.require(
            re.match(rb"\x80[\2-\5]|\(d|\}[q(]|c[\w.]+\n", head),
            "it is cut short, or is not a PyTorch, pickle, safetensors, msgpack or npz file",
        )
        root, is_jax = torch_reader.read_pickle(file)
        return Contents(root, path, "pickle", *(("jax", NO_ORDER) if is_jax else ()))


def _open_zip(records: list[zips.Member], path: Path) -> Contents:
    names = [record.info.filename for record in records]
    if names and all(name.endswith(".npy") for name in names):
        is_torch = any(name.endswith((".weight.npy", ".bias.npy")) for name in names)
        is_jax = not is_torch and any("/" in name or "kernel" in name for name in names)
        return Contents(npz_format.read(records), path, "npz", "jax" if is_jax else None)
    root, note = torch_reader.read_zip(records)
    return Contents(root, path, "torch.save", "pytorch", note=json_files.parse_object(note or "{}"))


def _open_folder(folder: Path, depth: int) -> Contents:
    if depth > _FOLDER_DEPTH:
        raise members.NothingThere(f"{folder} lies too deep.")
    children = sorted(folder.iterdir())
    names = [child.name for child in children]
    if indexes := dcp.indexes(children):
        root = dcp.read(indexes, functools.partial(shards.find, indexes[0]))
        return Contents(root, folder, "torch.distributed.checkpoint", "pytorch", NO_ORDER)
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"{folder} lacks {dcp.INDEX}, the hidden index of its .distcp files. Copy that too."
        )
    is_whole = set(names) & set(members.MODEL_FILES)
    if not is_whole and any(map(shards.RANK_FILE.fullmatch, names)):
        return shards.read_ranks(folder, _open_file)
    if any(map(zero.FILE.fullmatch, names)):
        sliced = zero.read(folder, _open_file)
        rest = [child for child in children if not zero.FILE.fullmatch(child.name)]
        rest = [child for child in rest if members.WEIGHT_FILE.fullmatch(child.name)]
        return _add_siblings(sliced, rest)
    if "latest" in names and not is_whole and (folder / "latest").is_file():
        tag = (folder / "latest").read_bytes()[:256].decode(errors="replace").strip()
        if tag in names:
            rest = [child for child in children if members.WEIGHT_FILE.fullmatch(child.name)]
            return _add_siblings(open_path(folder / tag, None, depth + 1), rest)
    found = members.read(folder, children, functools.partial(open_path, depth=depth + 1))
    return (
        found.but(components=pipelines.list_components(folder))
        if pipelines.INDEX in names
        else found
    )


def _add_siblings(sliced: Contents, files: list[Path]) -> Contents:
    """Training scripts keep their average in a file of their own, beside DeepSpeed's."""
    siblings = {file.name.partition(".")[0]: open_path(file) for file in files}
    root = {key: sibling.root for key, sibling in siblings.items()} | sliced.root
    return sliced.but(root=root, unordered=frozenset(k for k, s in siblings.items() if s.unordered))
