"""Tells the files that Orbax wrote from those that somebody put beside them."""

import posixpath
import re
from pathlib import Path

from jax_ema._files.formats.orbax import folders
from jax_ema._files.storage import files

_OF_ANY_FOLDER = r"commit_success\.txt|\.DS_Store"
_OF_A_STEP = re.compile(rf"_CHECKPOINT_METADATA|orbax\.checkpoint|metrics/metrics|{_OF_ANY_FOLDER}")
_OF_A_TREE = re.compile(
    rf"_METADATA|_sharding|_strings\.json|descriptor/descriptor\.pbtxt|{_OF_ANY_FOLDER}"
    r"|(ocdbt\.(process|replica)_\w+/)*(manifest(\.\w+)?\.ocdbt|(d|ocdbt_data)/[0-9a-f]{32})"
    r"|array_metadatas/process_\w+"
)
_OF_JSON = re.compile(rf"metadata|data\.json|{_OF_ANY_FOLDER}")
_ARRAY_INDEXES = (".zarray", "zarr.json")
_CHUNK = re.compile(r"(?P<array>.+?)/(\.zarray|\.zattrs|zarr\.json|c([/.]\d+)*|\d+(\.\d+)*)")


def list_strangers(path: Path) -> list[str]:
    """The files below a checkpoint's folder that are not known to be its own."""
    names = files.list_below(path)
    arrays = {posixpath.dirname(name) for name in names if name.endswith(_ARRAY_INDEXES)}
    handlers = _find_handlers(path, names)
    rest = (name for name in names if not _OF_A_STEP.fullmatch(name))
    return sorted(name for name in rest if not _is_of_an_item(path, name, handlers, arrays))


def _find_handlers(path: Path, names: set[str]) -> dict[str, str]:
    """By each item's folder. A tree that is saved by itself is the item "".

    An old checkpoint, or a part of one, does not list its items.
    """
    if handlers := folders.list_handlers(path):
        return {f"{item}/": str(handler) for item, handler in handlers.items()}
    if folders.STEP_FILE in names or folders.is_tree(path):
        return {"": "PyTree"}
    return {f"{name.partition('/')[0]}/": "PyTree" for name in names} | {"": "PyTree"}


def _is_of_an_item(path: Path, name: str, handlers: dict[str, str], arrays: set[str]) -> bool:
    item = next((item for item in handlers if name.startswith(item)), None)
    if item is None:
        return False
    inside, chunk = name.removeprefix(item), _CHUNK.fullmatch(name)
    if "Json" in handlers[item]:
        return bool(_OF_JSON.fullmatch(inside))
    if not re.search("PyTree|Standard|Array", handlers[item]):
        return True  # Only its handler knows an item's files, and the folder is that item's.
    if inside == folders.OLD_TREE_FILE:
        return folders.is_msgpack(path / name)
    return bool(_OF_A_TREE.fullmatch(inside) or (chunk and chunk["array"] in arrays))
