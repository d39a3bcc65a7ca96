"""Lists, moves and deletes files by their exact names, on a disk or through fsspec.

fsspec's own `rm`, `mv`, `copy` and `glob` take `[`, `*` and `?` in a name for a pattern.
"""

import concurrent.futures
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jax_ema._files.storage import addresses

_REQUESTS_AT_ONCE = 16


def list_below(folder: Any) -> set[str]:
    """Every file and link below a folder, by its path from there, with forward slashes."""
    if addresses.is_remote(folder):
        return _list_objects(folder)
    names = set()
    for home, subfolders, own in os.walk(folder):
        links = [name for name in subfolders if Path(home, name).is_symlink()]
        names |= {Path(home, name).relative_to(folder).as_posix() for name in (*own, *links)}
    return names


def _list_objects(folder: Any) -> set[str]:
    """Less the empty objects that stand for folders."""
    prefix = folder.path.strip("/") + "/"
    found = (name.lstrip("/") for name in folder.fs.find(folder.path) if not name.endswith("/"))
    return {name.removeprefix(prefix) for name in found if name.startswith(prefix)}


def remove(file: Any) -> None:
    """One file or link, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if addresses.is_remote(file):
            file.fs.rm_file(file.path)
        else:
            file.unlink()


def remove_folder(folder: Any) -> None:
    """With all that it holds, if it is there."""
    if addresses.is_remote(folder):
        _for_each(lambda name: remove(folder / name), list_below(folder))
        addresses.forget(folder)
    elif folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(folder)
    else:
        remove(folder)


def copy_objects(source: Any, target: Any, names: Iterable[str]) -> None:
    """From one folder of a bucket to another."""
    _for_each(lambda name: source.fs.cp_file((source / name).path, (target / name).path), names)
    addresses.forget(target)


def move_remote(source: Any, target: Any) -> None:
    """A driver's own `mv` renames in one step. The one that it may inherit expands patterns."""
    from fsspec import AbstractFileSystem

    if type(source.fs).mv is AbstractFileSystem.mv:
        source.fs.cp_file(source.path, target.path)
        remove(source)
    else:
        source.fs.mv(source.path, target.path)


def _for_each(action: Callable[[str], None], names: Iterable[str]) -> None:
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(action, sorted(names)))
