"""Replaces one Orbax folder with another. A whole one is readable at every moment."""

import re
import uuid
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._storage import folders, locations


def require_replaceable(path: Path, overwrite: bool) -> None:
    if folders.is_root(path.parent):
        raise CheckpointError(
            f"{path.parent} is a checkpoint, and would hide one inside it. Keep steps in a folder "
            "of their own."
        )
    old = folders.surviving(path)
    if not old.exists() or (old.is_dir() and not any(old.iterdir())) or _is_half_moved(path):
        return
    if not folders.is_root(old):
        raise CheckpointError(
            f"{path} exists and is not a single Orbax checkpoint, so it is left alone. "
            "Choose another path; in a folder of steps, save to a step's own subfolder."
        )
    if not overwrite:
        raise CheckpointError(
            f"{path} exists. Pass overwrite=True (--force), or choose another path."
        )
    if strangers := folders.strangers(old):
        raise CheckpointError(
            f"{path} holds more than a checkpoint, so it is left alone. Move the rest out, or "
            f"choose another path.{listing('the rest', strangers[:20])}"
        )


def _is_half_moved(path: Path) -> bool:
    """Whether all that is there is a part of a draft, from a first save into a bucket."""
    own = (
        folders.list_files(path) if _drafts(path) and not folders.set_aside(path).exists() else None
    )
    return own is not None and any(own < folders.list_files(draft) for draft in _drafts(path))


def _drafts(path: Path) -> list[Path]:
    pattern = re.compile(rf"\.{re.escape(path.name)}(\.[0-9a-f]{{8}})?\.incoming.*")
    return (
        [c for c in path.parent.iterdir() if pattern.fullmatch(c.name)]
        if path.parent.is_dir()
        else []
    )


def name_draft(path: Path, token: int) -> Path:
    return path.with_name(f".{path.name}.{token:08x}.incoming")


def new_token() -> int:
    return uuid.uuid4().int % 2**31


def drop_unfinished(path: Path) -> None:
    """A finished draft may be the only whole copy, so that stays until the next is in place."""
    for draft in _drafts(path):
        if not draft.name.endswith(".incoming"):
            locations.remove(draft)


def swap(draft: Path, path: Path) -> None:
    aside = folders.set_aside(path)
    locations.forget(path)
    if folders.surviving(path) == aside or _is_half_moved(path):
        locations.remove(path)
    elif path.exists():
        locations.remove(aside)
        _move(path, aside)
    _move(draft, path)
    for leftover in (aside, *_drafts(path)):
        locations.remove(leftover)


def _move(source: Any, target: Any) -> None:
    if not locations.is_remote(source):
        return source.rename(target)
    files = source.fs.find(source.path)
    # The files that call a folder finished come last.
    for batch in (
        [f for f in files if not folders.marks_finished(f)],
        list(filter(folders.marks_finished, files)),
    ):
        source.fs.copy(batch, [target.path + file[len(source.path) :] for file in batch])
    locations.forget(target)
    source.fs.rm(files)
    locations.forget(source)
