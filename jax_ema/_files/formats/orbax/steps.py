"""Finds the checkpoint that a path means: itself, a step in it, or its copy that was set aside."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._files.formats import file_names
from jax_ema._files.formats.orbax import folders
from jax_ema._files.storage import addresses, files
from jax_ema._files.storage.addresses import Address, absolute
from jax_ema._files.storage.folder_swap import find_own_name, set_aside

_WORK_DEPTH = 3


def surviving(path: Path) -> Path:
    """The path, or its old contents if a process died while it replaced them.

    In a bucket, a move is a copy and a delete, so either of the two may be left in part.
    """
    if (
        not path.name
        or addresses.scheme(path).startswith(("http", "hf"))
        or not set_aside(path).exists()
    ):
        return path
    aside = set_aside(path)
    is_lesser = (
        not path.exists() or files.list_below(path) < files.list_below(aside) or not is_whole(path)
    )
    return aside if is_lesser and (not path.exists() or is_whole(aside)) else path


def is_whole(path: Path) -> bool:
    from jax_ema._files.formats.orbax import stores

    try:
        found, is_finished = folders.items(path), folders.is_finished(path)
    except CheckpointError:
        return False
    return is_finished and all(stores.is_whole(found.folder(name)) for name in found.trees)


def is_checkpoint(path: Path) -> bool:
    """Before Orbax 0.6, a step had nothing of its own but the folders of its items."""
    if not path.is_dir():
        return False
    if (path / folders.STEP_FILE).exists() or folders.is_tree(path):
        return True
    inside = [child for child in path.iterdir() if child.is_dir() and folders.is_tree(child)]
    is_item = [not (_match(c) or (c / folders.STEP_FILE).exists()) for c in inside]
    return bool(inside) and all(is_item)


def is_orbax(path: Address) -> bool:
    """Whether the path is one checkpoint or a folder of steps."""
    folder = surviving(absolute(path))
    return is_checkpoint(folder) or any(is_checkpoint(step) for _, step in _numbered(folder))


def is_run(path: Path) -> bool:
    """`is_orbax`, or a folder of the numbered msgpack files that Flax used to write."""
    return is_orbax(path) or any(folders.is_msgpack(step) for _, step in _numbered(path))


def find_run(folder: Path) -> Path:
    """The folder of steps inside a work folder that has no checkpoints itself; else the folder."""
    found = list(_find_runs(folder, _WORK_DEPTH))
    if len(found) > 1 and any(len(dict(_numbered(run))) > 1 for run in found):
        raise CheckpointError(
            f"{folder} holds several runs. Pass the folder of one."
            + listing("they are", map(str, found))
        )
    return found[0] if len(found) == 1 else folder


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    if not folder.is_dir() or is_checkpoint(folder):
        return
    if is_run(folder):
        yield folder
        return
    children = [folder / name for name in _list_names(folder)]
    if depth and not any(map(file_names.is_checkpoint_of_series, children)):
        for child in children:
            yield from _find_runs(child, depth - 1)


def _list_by_number(folder: Path) -> dict[Any, list[Path]]:
    """The finished steps. One has several folders or files where they differ by a prefix."""
    found: dict[Any, list[Path]] = {}
    for number, path in _numbered(folder):
        if folders.is_finished(path):
            found.setdefault(number, []).append(path)
        elif path.is_dir():
            warn(f"{path} is not a finished Orbax checkpoint, so it is passed over.")
    return dict(sorted(found.items()))


def list_unfinished(folder: Path) -> set[str]:
    """In a folder of Orbax steps, the names that look like steps and are none yet."""
    if not is_orbax(folder):
        return set()
    finished = {path for own in _list_by_number(folder).values() for path in own}
    return {find_own_name(path.name) for _, path in _numbered(folder) if path not in finished}


def list_finished(folder: Path) -> dict[int, Path]:
    """The finished steps in a manager's folder."""
    return {number: _only(number, paths) for number, paths in _list_by_number(folder).items()}


def _only(number: Any, paths: list[Path]) -> Path:
    if paths[1:]:
        raise CheckpointError(
            f"Both {paths[0]} and {paths[1]} are step {number}. Pass the one that you want."
        )
    return paths[0]


def choose(path: Address, step: int | None) -> tuple[int | None, list[Path], list[Path]]:
    """A step's number, its folders or files, and the checkpoints beside it that are no steps of it.

    By default it is the latest.
    """
    folder = surviving(absolute(path))
    inside = [number for number, child in _numbered(folder) if (child / folders.STEP_FILE).exists()]
    if inside and step is None and (folder / folders.STEP_FILE).exists():
        warn(f"{folder} is read, and not the steps {inside} inside it. Pass step= for those.")
    if is_checkpoint(folder) and step not in inside:
        return _read_own_number(folder, step), [folder], []
    found = _list_by_number(folder)
    number = _choose_number(folder, list(found), step)
    return (
        number if isinstance(number, int) else None,
        found[number],
        _list_others(folder, found[number]),
    )


def _read_own_number(folder: Path, wanted: int | None) -> int | None:
    match = _match(folder)
    number = _number(match) if match else None
    if wanted not in (None, number):
        raise CheckpointError(f"{folder} is one checkpoint and has no step {wanted}. Omit step=.")
    return number if isinstance(number, int) else None


def _choose_number(folder: Path, numbers: list[Any], wanted: int | None) -> Any:
    if not numbers:
        raise CheckpointError(
            f"{folder} holds no finished Orbax checkpoint. Pass a checkpoint's own folder, or the "
            "one that holds the numbered steps."
            + listing("it holds", sorted(child.name for child in folder.iterdir()))
        )
    if wanted is not None and wanted not in numbers:
        raise CheckpointError(f"{folder} has no finished step {wanted}. Pass one of {numbers}.")
    return max(numbers) if wanted is None else wanted


def _list_others(folder: Path, chosen: list[Path]) -> list[Path]:
    series = set(map(_prefix, chosen))
    visible = (child for child in folder.iterdir() if not child.name.startswith("."))
    return [child for child in visible if _prefix(child) not in series and is_orbax(child)]


def locate(path: Address, step: int | None) -> Path:
    """The one checkpoint at the path, or the chosen step in it (by default the latest)."""
    folder = surviving(absolute(path))
    if not folder.is_dir():
        cause = "is a file, not an Orbax folder" if folder.exists() else "does not exist"
        raise CheckpointError(
            f"{folder} {cause}. Pass an Orbax checkpoint or a folder of steps; "
            "jax_ema.read opens other files."
        )
    return _only(*choose(find_run(folder), step)[:2])


def _list_names(folder: Path) -> list[str]:
    return file_names.list_visible(c.name for c in folder.iterdir()) if folder.is_dir() else []


def _numbered(folder: Path) -> list[tuple[Any, Path]]:
    matches = filter(None, map(file_names.ORBAX_STEP.fullmatch, _list_names(folder)))
    return [(_number(match), surviving(folder / match[0])) for match in matches]


def _match(path: Path) -> re.Match[str] | None:
    names = file_names.list_visible([path.name])
    return file_names.ORBAX_STEP.fullmatch(names[0]) if names else None


def _number(match: re.Match[str]) -> int | float:
    text = match["number"]
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _prefix(path: Path) -> str | None:
    match = _match(path)
    return match["prefix"] if match else None
