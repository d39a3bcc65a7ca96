"""Replaces a folder on a disk as a whole, or not at all."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._files.storage import addresses, files, locks
from jax_ema._files.storage.atomic_write import refuse_to_replace
from jax_ema._files.storage.drafts import Writer


def set_aside(path: Path) -> Path:
    """Where a folder waits while its replacement moves in."""
    return path.with_name(f".{path.name}.replaced")


def replace_folder(target: Path, plan: Mapping[str, Writer], overwrite: bool) -> None:
    """`plan` has each file by its path in the folder. A folder with any other is left alone."""
    if addresses.is_remote(target):
        raise CheckpointError(
            f"A bucket cannot replace the folder {target} as a whole. Write to a disk, and upload."
        )
    path = addresses.absolute(target)
    draft, aside = path.with_name(f".{path.name}.incoming"), set_aside(path)
    try:
        with locks.hold(path):
            _finish_interrupted_swap(path, aside)
            _require_replaceable(path, plan, overwrite)
            try:
                _fill(draft, plan)
                _require_replaceable(path, plan, overwrite)
                _swap(draft, path, aside)
            finally:
                files.remove_folder(draft)
    except OSError as error:
        raise CheckpointError(
            f"Writing {target} failed, and the old or the new folder is whole: "
            f"{error.strerror or error}. Check the path, the permissions and the free space."
        ) from error


def _finish_interrupted_swap(path: Path, aside: Path) -> None:
    if aside.exists() and not path.exists():
        aside.rename(path)
    files.remove_folder(aside)


def _require_replaceable(path: Path, plan: Mapping[str, Writer], overwrite: bool) -> None:
    if path.is_file():
        raise CheckpointError(f"The run is a folder, and {path} is a file. Choose another path.")
    if strangers := sorted(files.list_below(path) - plan.keys()):
        raise CheckpointError(
            f"{path} has files that the new folder would lack, so it is left alone. Move them out, "
            f"or choose another path.{listing('the files', strangers)}"
        )
    if not overwrite and files.list_below(path):
        raise refuse_to_replace(path)


def _fill(draft: Path, plan: Mapping[str, Writer]) -> None:
    files.remove_folder(draft)
    for name, write in plan.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        with (draft / name).open("xb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())


def _swap(draft: Path, path: Path, aside: Path) -> None:
    if path.exists():
        shutil.copymode(path, draft)
        path.rename(aside)
    draft.rename(path)
    files.remove_folder(aside)
