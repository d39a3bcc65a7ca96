"""Finds the checkpoint that a path means. Imports neither JAX nor Orbax."""

import dataclasses
import json
import os
import re
from typing import Any

from etils import epath

from jax_ema._errors import CheckpointError, listing, warn

Location = str | os.PathLike[str]
TREE_FILE = "_METADATA"
_STEP_FILE = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
_STEP = re.compile(r"(?:[A-Za-z][\w-]*_)?([0-9]+)")
_SET_ASIDE = re.compile(r"\.(.+)\.replaced")


def absolute(path: Location) -> epath.Path:
    text = os.fspath(path)
    return epath.Path(text if "://" in text else os.path.realpath(os.path.expanduser(text)))


def set_aside(path: epath.Path) -> epath.Path:
    """Where a checkpoint waits while its replacement moves in."""
    return path.with_name(f".{path.name}.replaced")


def surviving(path: epath.Path) -> epath.Path:
    """The path, or its old contents if a process died between the two moves of an overwrite."""
    return set_aside(path) if not path.exists() and set_aside(path).exists() else path


def is_checkpoint(path: epath.Path) -> bool:
    return path.is_dir() and any((path / name).exists() for name in (_STEP_FILE, TREE_FILE))


def is_orbax(path: Location) -> bool:
    """Whether the path is one checkpoint or a folder of steps."""
    folder = surviving(absolute(path))
    return is_checkpoint(folder) or any(is_checkpoint(step) for _, step in _numbered(folder))


def step_record(path: epath.Path) -> dict[str, Any]:
    """What Orbax wrote about a checkpoint as a whole."""
    file = path / _STEP_FILE
    if not file.exists():
        return {}
    try:
        record = json.loads(file.read_bytes())
        return dict(record)
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(path, f"{_STEP_FILE} is not a JSON object: {error}") from error


def our_record(path: epath.Path) -> dict[str, Any]:
    """What this package added to a checkpoint's custom metadata."""
    custom = step_record(path).get("custom_metadata")
    record = custom.get("jax_ema") if isinstance(custom, dict) else None
    return record if isinstance(record, dict) else {}


def damaged(path: epath.Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} is damaged: {str(cause)[:400]}\n"
        "Copy it again, or use an earlier step (step= or that step's folder)."
    )


def steps(folder: epath.Path) -> dict[int, epath.Path]:
    """The finished steps in a manager's folder."""
    found: dict[int, epath.Path] = {}
    for number, path in _numbered(folder):
        if not (path / _COMMIT_FILE).exists() and not step_record(path).get(
            "commit_timestamp_nsecs"
        ):
            warn(f"{path} is not a finished Orbax checkpoint, so it is passed over.")
        elif found.setdefault(number, path) != path:
            raise CheckpointError(
                f"Both {found[number]} and {path} are step {number}. Pass the one that you want."
            )
    return dict(sorted(found.items()))


def locate(path: Location, step: int | None) -> epath.Path:
    """The one checkpoint at the path, or the chosen step in it (by default the latest)."""
    folder = surviving(absolute(path))
    if not folder.is_dir():
        cause = "is a file, not an Orbax folder" if folder.exists() else "does not exist"
        raise CheckpointError(
            f"{folder} {cause}. Pass an Orbax checkpoint or a folder of steps; "
            "jax_ema.read opens other files."
        )
    if is_checkpoint(folder):
        match = _STEP.fullmatch(folder.name)
        if step is not None and not (match and int(match[1]) == step):
            raise CheckpointError(f"{folder} is one checkpoint and has no step {step}. Omit step=.")
        return folder
    found = steps(folder)
    if not found:
        raise CheckpointError(
            f"{folder} holds no finished Orbax checkpoint. Pass a checkpoint's own folder, or the "
            "one that holds the numbered steps."
            + listing("it holds", sorted(child.name for child in folder.iterdir())[:20])
        )
    if step is not None and step not in found:
        raise CheckpointError(f"{folder} has no finished step {step}. Pass one of {list(found)}.")
    return found[max(found) if step is None else step]


@dataclasses.dataclass(frozen=True)
class Items:
    """The folders under `root` that make up the checkpoint at `path`. None is `root` itself."""

    path: epath.Path
    root: epath.Path
    trees: list[str | None]
    others: list[str]


def items(path: epath.Path) -> Items:
    if (path / TREE_FILE).exists():
        is_item = is_checkpoint(path.parent) and not step_record(path)
        return (
            Items(path, path.parent, [path.name], []) if is_item else Items(path, path, [None], [])
        )
    children = sorted(child.name for child in path.iterdir() if child.is_dir())
    trees = [name for name in children if (path / name / TREE_FILE).exists()]
    handlers = step_record(path).get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        if name not in trees and any(word in str(handler) for word in ("PyTree", "Standard")):
            raise damaged(path, f"{name}/{TREE_FILE} is missing.")
    if not trees:
        raise damaged(path, "it holds no tree of arrays.")
    return Items(path, path, [*trees], [name for name in children if name not in trees])


def _numbered(folder: epath.Path) -> list[tuple[int, epath.Path]]:
    children = folder.iterdir() if folder.is_dir() else ()
    names = {_SET_ASIDE.sub(r"\1", child.name) for child in children if child.is_dir()}
    matches = filter(None, map(_STEP.fullmatch, sorted(names)))
    return [(int(match[1]), surviving(folder / match[0])) for match in matches]
