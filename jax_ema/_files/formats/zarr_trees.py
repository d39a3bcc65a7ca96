"""A tree of folders with one Zarr array in each, as JAX's own serialisation and Levanter write."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_ema._files.formats.contents import NO_ORDER, Contents
from jax_ema._files.formats.file_names import STEP_FOLDER
from jax_ema._files.formats.orbax import folders
from jax_ema._files.storage import addresses, limits
from jax_ema._files.storage.spans import Span

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_MANIFEST = "manifest.ocdbt"  # The whole tree is then packed into one store.
_PROBES, _PROBE_DEPTH = 4, 24  # How many subfolders are followed down, and how far.


def is_tree(folder: Path, children: list[Path]) -> bool:
    """Whether the folder is one tree, and no folder of steps that each have one."""
    if folder / _MANIFEST in children:
        return True
    subfolders = _keep_folders(children)
    names = [child.name for child in subfolders]
    if "0" not in names and any(map(STEP_FOLDER.fullmatch, names)):
        return False
    return any(map(_leads_to_array, subfolders[:_PROBES]))


def _keep_folders(children: list[Path]) -> list[Path]:
    return [child for child in children if not child.name.startswith(".") and child.is_dir()]


def _leads_to_array(folder: Path) -> bool:
    for _ in range(_PROBE_DEPTH):
        children = addresses.list_folder(folder)
        if folders.is_root(folder):
            return False
        if any(child.name in _DRIVERS for child in children):
            return True
        if not (subfolders := _keep_folders(children)):
            return False
        folder = subfolders[0]
    return False


def read(folder: Path) -> Contents:
    from jax_ema._files.formats import zarr_arrays

    store, is_packed = zarr_arrays.open_store(folder), (folder / _MANIFEST).exists()
    manifest = Span.of(folder / _MANIFEST) if is_packed else None
    arrays = _list_arrays(store)
    pending = {}
    for name, files in arrays.items():
        header = next(file for file in files if file in _DRIVERS)
        # A new save over the old one may keep an array's header, so a chunk bears witness.
        witness = manifest or Span.of(folder / name / max(files, key=lambda file: file != header))
        with zarr_arrays.reading(folder, witness):
            if spec := _make_spec(store, name, header):
                pending[name] = (
                    witness,
                    zarr_arrays.begin_open(store / f"{name}/", spec, folder, witness),
                )
    root: dict[str, Any] = {}
    for name, (witness, finish) in pending.items():
        with zarr_arrays.reading(folder, witness):
            _insert(root, name.split("/"), finish)
    limits.require(root, "it holds no array")
    return Contents(root, folder, "Zarr tree", "jax", NO_ORDER)


def _list_arrays(store: Any) -> dict[str, list[str]]:
    """The files of each folder that has a header, by that folder's name."""
    keys = sorted(key.decode() for key in store.list().result())
    arrays: dict[str, list[str]] = {}
    for key in keys:
        name, _, file = key.rpartition("/")
        if file in _DRIVERS and name:
            arrays[name] = []
    limits.within(len(arrays), limits.FOLDERS, "arrays")
    for key in keys:
        prefixes = itertools.accumulate(key.split("/")[:-1], lambda a, b: f"{a}/{b}")
        if owners := [prefix for prefix in prefixes if prefix in arrays]:
            arrays[owners[-1]].append(key[len(owners[-1]) + 1 :])
    return arrays


def _make_spec(store: Any, name: str, header: str) -> dict[str, Any] | None:
    """None for one of Zarr's groups. Without a fill value, a chunk that is missing was lost."""
    stored = json.loads(store.read(f"{name}/{header}").result().value)
    if stored.get("node_type") == "group":
        return None
    has_fill_value = stored.get("fill_value") is not None
    return {"driver": _DRIVERS[header], "fill_missing_data_reads": has_fill_value}


def _insert(root: dict[str, Any], keys: list[str], finish: Callable[[], Any]) -> None:
    limits.within(len(keys), limits.NESTING, "levels of nesting")
    for key in keys[:-1]:
        root = root.setdefault(key, {})
    root[keys[-1]] = finish()
