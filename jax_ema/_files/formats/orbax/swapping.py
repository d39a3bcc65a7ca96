"""Whether an Orbax folder may be replaced, and the drafts that are written beside it."""

import re
import uuid
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._files.formats.orbax import folders, own_files, plain_paths, steps, stores
from jax_ema._files.storage import addresses, files, folder_swap
from jax_ema._files.storage.folder_swap import set_aside


def require_replaceable(path: Path, overwrite: bool) -> None:
    if folders.is_root(path.parent):
        raise CheckpointError(
            f"{path.parent} is a checkpoint, and would hide one inside it. Keep steps in a folder "
            "of their own."
        )
    old = steps.surviving(path)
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
    _require_no_strangers(path, "Move the rest out, or choose another path.")


def _require_no_strangers(path: Path, remedy: str) -> None:
    for folder in (path, set_aside(path)):
        if folder.is_dir() and (strangers := own_files.list_strangers(folder)):
            raise CheckpointError(
                f"{folder} holds more than a checkpoint, so it is left alone. {remedy}"
                + listing("the rest", strangers)
            )


def require_readable(draft: Path) -> None:
    """Orbax may report success for a folder that it cannot open."""
    items = folders.items(draft)
    if not all(stores.lists_every_array(items.folder(name)) for name in items.trees):
        raise OSError("Orbax reported success, but what it wrote cannot be opened.")


def _is_half_moved(path: Path) -> bool:
    """Whether all that is there is a part of a draft, from a first save into a bucket."""
    drafts = _drafts(path)
    if not drafts or set_aside(path).exists():
        return False
    own = files.list_below(path)
    return any(own < files.list_below(draft) for draft in drafts)


def _drafts(path: Path) -> list[Path]:
    stems = "|".join(map(re.escape, (path.name, plain_paths.without_patterns(path.name))))
    pattern = re.compile(rf"\.({stems})(\.[0-9a-f]{{8}})?\.incoming(\.orbax-checkpoint-tmp.*)?")
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    return [sibling for sibling in siblings if pattern.fullmatch(sibling.name)]


def name_draft(path: Path, token: int) -> Path:
    return path.with_name(f".{plain_paths.without_patterns(path.name)}.{token:08x}.incoming")


def new_token() -> int:
    return uuid.uuid4().int % 2**31


def drop_unfinished(path: Path) -> None:
    """A finished draft may be the only whole copy, so that stays until the next is in place."""
    for draft in _drafts(path):
        if not draft.name.endswith(".incoming"):
            files.remove_folder(draft)


def commit(draft: Path, path: Path) -> None:
    """Moves a whole draft into place, and removes what earlier saves left unfinished."""
    addresses.forget(path)
    # Files may have come while the save ran in the background.
    _require_no_strangers(path, f"The new checkpoint is whole at {draft}. Move the rest out.")
    if steps.surviving(path) != path or _is_half_moved(path):
        files.remove_folder(path)
    folder_swap.swap(draft, path, folders.FINISHED_MARKS)
    for leftover in _drafts(path):
        files.remove_folder(leftover)
