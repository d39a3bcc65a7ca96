"""Replaces a folder as a whole, or not at all. A whole one is readable at every moment."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._files.storage import addresses, files, locks
from jax_ema._files.storage.atomic_write import refuse_to_replace
from jax_ema._files.storage.drafts import Writer

_SET_ASIDE = re.compile(r"\.(.+)\.replaced")


def set_aside(path: Path) -> Path:
    """Where a folder waits while its replacement moves in."""
    return path.with_name(f".{path.name}.replaced")


def find_own_name(name: str) -> str:
    """The name that a folder had before it was set aside. Any other name stays as it is."""
    return _SET_ASIDE.sub(r"\1", name)


def swap(draft: Path, path: Path, marks: Collection[str] = ()) -> None:
    """Puts a whole draft in the place of the folder at the path, if there is one.

    If that fails on a disk, the old folder is put back. In a bucket, or if the process dies, it
    stays where it was set aside, and readers take it from there. `marks` are as in `move`.
    """
    aside, is_on_disk = set_aside(path), not addresses.is_remote(path)
    try:
        if path.exists():
            if is_on_disk:
                shutil.copymode(path, draft)
            files.remove_folder(aside)
            move(path, aside, marks)
        move(draft, path, marks)
    finally:
        if is_on_disk and aside.exists() and not path.exists():
            aside.rename(path)
    files.remove_folder(aside)


def move(source: Path, target: Path, marks: Collection[str] = ()) -> None:
    """Moves a folder to a path where there is nothing.

    A bucket copies file by file. `marks` are the names of those that call a folder finished, and so
    must come last.
    """
    if not addresses.is_remote(source):
        source.rename(target)
        return
    names = files.list_below(source)
    last = {name for name in names if name.rpartition("/")[2] in marks}
    files.copy_objects(source, target, names - last)
    files.copy_objects(source, target, last)
    files.remove_folder(source)


def replace_folder(target: Path, plan: Mapping[str, Writer], overwrite: bool) -> None:
    """`plan` has each file by its path in the folder. A folder with any other is left alone."""
    if addresses.is_remote(target):
        raise CheckpointError(
            f"A bucket cannot replace the folder {target} as a whole. Write to a disk, and upload."
        )
    path = addresses.absolute(target)
    draft = path.with_name(f".{path.name}.incoming")
    try:
        with locks.hold(path):
            _require_replaceable(path, plan, overwrite)
            try:
                _fill(draft, plan)
                _require_replaceable(path, plan, overwrite)
                swap(draft, path)
            finally:
                files.remove_folder(draft)
    except OSError as error:
        raise CheckpointError(
            f"Writing {target} failed, and the old or the new folder is whole: "
            f"{error.strerror or error}. Check the path, the permissions and the free space."
        ) from error


def _require_replaceable(path: Path, plan: Mapping[str, Writer], overwrite: bool) -> None:
    if path.is_file():
        raise CheckpointError(f"The run is a folder, and {path} is a file. Choose another path.")
    old = files.list_below(path if path.exists() else set_aside(path))
    if strangers := sorted(old - plan.keys()):
        raise CheckpointError(
            f"{path} has files that the new folder would lack, so it is left alone. Move them out, "
            f"or choose another path.{listing('the files', strangers)}"
        )
    if not overwrite and old:
        raise refuse_to_replace(path)


def _fill(draft: Path, plan: Mapping[str, Writer]) -> None:
    files.remove_folder(draft)
    for name, write in plan.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        with (draft / name).open("xb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
