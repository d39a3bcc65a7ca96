"""Recognises a file or folder by its content, and opens it."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.formats import (
    file_names,
    folder_format,
    msgpack_format,
    npz_format,
    pipelines,
    safetensors_format,
    shards,
    zarr_trees,
    zips,
)
from jax_ema._files.formats.contents import NO_ORDER, Contents
from jax_ema._files.formats.orbax import steps
from jax_ema._files.formats.shards import INDEX_SUFFIX
from jax_ema._files.formats.torch import dcp, torch_reader, zero
from jax_ema._files.storage import addresses, hub, json_files, limits
from jax_ema._files.storage.spans import Span, reading

_FOLDER_DEPTH = 3
_HEAD_BYTES = 256
_PICKLE = re.compile(rb"\x80[\2-\5]|\(d|\}[q(]|c[\w.]+\n")
_FROM_KERAS = (
    "which is not supported. For a Keras model, save a checkpoint with "
    "keras.callbacks.OrbaxCheckpoint, or its variables with numpy.savez"
)
# How files that are no checkpoint of ours begin, and what to tell their owner.
_OTHER_FILES = {
    rb"\Z": "is empty. Download or save it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": (
        "is an HTML or XML page, most likely from a failed download. Download it again from a "
        "direct link, signed in if the host asks for that"
    ),
    rb"\x1f\x8b\x08": "is compressed with gzip. Unpack it first",
    rb"BZh[1-9]|\xfd7zXZ|\]\x00\x00|\x04\x22\x4d\x18|\x28\xb5\x2f\xfd|x[\x01\x5e\x9c\xda]|ZF0x": (
        "is compressed. Unpack it first or, if joblib wrote it, dump it again with compress=0"
    ),
    rb"\x93NUMPY": (
        "holds NumPy arrays without names, as numpy.save and Equinox's tree_serialise_leaves write "
        "them. Save the weights with numpy.savez, or the model with checkpoint.save"
    ),
    rb"GGUF": "is a GGUF file, which holds quantised weights. Use the model's PyTorch checkpoint",
    rb"\x89HDF": f"is an HDF5 file, {_FROM_KERAS}",
}


def open_address(address: addresses.Address, step: int | None) -> Contents:
    path = addresses.resolve(address)
    with reading(path), addresses.reaching(path):
        path = hub.pin(path)
        if step is not None and not steps.is_run(path := steps.find_run(path)):
            raise CheckpointError(f"{path} is not a folder of steps. Omit step=.")
        return open_path(path, step)


def open_path(path: Path, step: int | None = None, depth: int = 0) -> Contents:
    # A file is asked for first, since credentials that may read one need not list its folder.
    if addresses.is_file(path):
        is_rank = zero.is_rank_file(path.name)
        return zero.read(path.parent, open_file) if is_rank else _open_model_file(path)
    if path.name and addresses.is_file(index := path.with_name(path.name + INDEX_SUFFIX)):
        return _open_model_file(index)
    if not addresses.is_folder(steps.surviving(path)):
        return open_file(path)  # It says why there is nothing to read.
    if steps.is_run(path):
        return _open_run(path, step)
    with reading(path), addresses.reaching(path):
        return _open_folder(steps.surviving(path), depth)


def _open_model_file(path: Path) -> Contents:
    """A file, with the files beside it that belong to it."""
    contents = open_file(path, may_be_index=True)
    if shards.is_one_rank(contents):
        return shards.read_ranks(path.parent, open_file)
    if (shard := shards.NUMBERED.fullmatch(path.name)) and int(shard["total"]) > 1:
        contents = shards.read_all_of(path, open_file)
    for dropped, kept in safetensors_format.list_ties(contents.root, contents.header).items():
        contents.root[dropped] = contents.root[kept]
    is_diffusers = path.name.startswith("diffusion_pytorch_model")
    if is_diffusers and (config := addresses.find_sibling(path, "config.json")):
        contents.root[config.name] = json_files.read_object(config)  # EMAModel's settings.
    return contents


def _open_run(path: Path, step: int | None) -> Contents:
    """One Orbax checkpoint, or one step of a folder of steps."""
    from jax_ema._files.formats.orbax import orbax_reader

    def open_step(child: Path) -> Contents:
        return orbax_reader.read(child) if child.is_dir() else open_file(child)

    number, chosen, others = steps.choose(path, step)
    contents = (
        open_step(chosen[0]) if len(chosen) == 1 else folder_format.read(path, chosen, open_step)
    )
    if path.is_dir():
        others += _keep_weight_files(addresses.list_folder(path))
    unread = {child.name: "it is no part of this step; pass it by itself" for child in others}
    return dataclasses.replace(contents, step=number, unread=contents.unread | unread)


def _keep_weight_files(files: list[Path]) -> list[Path]:
    return [file for file in files if file_names.WEIGHT_FILE.fullmatch(file.name)]


def open_file(path: Path, may_be_index: bool = False) -> Contents:
    with reading(path):
        file = Span.of(path)
        head = file.read_head(_HEAD_BYTES)
        if head[8:9] == b"{" and not any(head[4:8]):
            return _open_safetensors(file, path)
        if head.startswith(zips.START):
            return _open_zip(zips.list_members(file), path)
        _refuse_other_file(head, path)
        if msgpack_format.START.match(head):
            return Contents(msgpack_format.read(file), path, "Flax msgpack", "jax", NO_ORDER)
        if may_be_index and _is_index(head, path):
            return shards.read_index(path, open_file)
        return _open_pickle(file, head, path)


def _refuse_other_file(head: bytes, path: Path) -> None:
    for start, cause in _OTHER_FILES.items():
        if re.match(start, head):
            raise CheckpointError(f"{path} {cause}.")


def _is_index(head: bytes, path: Path) -> bool:
    is_json = head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{")
    return is_json or path.name.endswith(INDEX_SUFFIX)


def _open_safetensors(file: Span, path: Path) -> Contents:
    root, header, text = safetensors_format.read(file)
    metadata = json_files.parse_object(text or "{}")
    unordered = frozenset() if metadata else NO_ORDER
    return Contents(root, path, "safetensors", None, unordered, metadata, header)


def _open_pickle(file: Span, head: bytes, path: Path) -> Contents:
    limits.require(
        _PICKLE.match(head),
        "it is cut short, or is not a PyTorch, pickle, safetensors, msgpack or npz file",
    )
    root, is_jax = torch_reader.read_pickle(file)
    return (
        Contents(root, path, "pickle", "jax", NO_ORDER)
        if is_jax
        else Contents(root, path, "pickle")
    )


def _open_zip(records: list[zips.Member], path: Path) -> Contents:
    names = [record.info.filename for record in records]
    if names and all(name.endswith(".npy") for name in names):
        return Contents(npz_format.read(records), path, "npz", npz_format.find_framework(names))
    if {"config.json", "metadata.json"} <= set(names):
        raise CheckpointError(f"{path} is a .keras archive, {_FROM_KERAS}.")
    root, text = torch_reader.read_zip(records)
    metadata = json_files.parse_object(text or "{}")
    return Contents(root, path, "torch.save", "pytorch", metadata=metadata)


def _open_folder(folder: Path, depth: int) -> Contents:
    if depth > _FOLDER_DEPTH:
        raise folder_format.NothingThere(f"{folder} lies too deep.")
    children = addresses.list_folder(folder)
    if contents := _open_distributed(folder, children, depth):
        return contents
    if not _keep_weight_files(children) and zarr_trees.is_tree(folder, children):
        return zarr_trees.read(folder)
    found = folder_format.read(folder, children, functools.partial(open_path, depth=depth + 1))
    return dataclasses.replace(found, components=pipelines.list_components(folder))


def _open_distributed(folder: Path, children: list[Path], depth: int) -> Contents | None:
    """A folder into which several ranks have saved one checkpoint, if it is one."""
    names = [child.name for child in children]
    if dcp.is_folder(folder, names):
        return Contents(dcp.read(folder, names), folder, dcp.FORMAT, "pytorch", NO_ORDER)
    if any(map(zero.FILE.fullmatch, names)):
        rest = [child for child in children if not zero.FILE.fullmatch(child.name)]
        return _add_siblings(zero.read(folder, open_file), rest)
    if folder_format.find_model_file(names):
        return None
    if any(map(shards.RANK_FILE.fullmatch, names)):
        return shards.read_ranks(folder, open_file)
    if (tag := zero.read_latest_tag(folder, names)) is not None:
        return _add_siblings(open_path(folder / tag, None, depth + 1), children)
    return None


def _add_siblings(sliced: Contents, files: list[Path]) -> Contents:
    """Training scripts keep their average in a file of their own, beside DeepSpeed's."""
    siblings = {file.name.partition(".")[0]: open_path(file) for file in _keep_weight_files(files)}
    root: dict[str, Any] = {key: sibling.root for key, sibling in siblings.items()} | sliced.root
    unordered = frozenset(key for key, sibling in siblings.items() if sibling.unordered)
    return dataclasses.replace(sliced, root=root, unordered=unordered)
