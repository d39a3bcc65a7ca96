"""Finds the checkpoint that a path means. Imports neither JAX nor Orbax."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._storage import locations
from jax_ema._storage.locations import Location, absolute
from jax_ema._storage.spans import Span

TREE_FILE = "_METADATA"
_STEP_FILE = "_CHECKPOINT_METADATA"
_COMMIT_FILE = "commit_success.txt"
OLD_TREE_FILE = "checkpoint"  # In msgpack, from before Orbax 0.6.
_STEP = re.compile(
    r"(?!\.|.*orbax-checkpoint-tmp)(?P<prefix>.*_|(?:checkpoint|ckpt|step)-?|)"
    r"(?P<number>-?[0-9]{1,18}(?:\.[0-9]+)?(?:e[-+][0-9]{1,2})?)"
)
_OWN = re.compile(
    r"_[A-Z_]+|_sharding|_strings.json|commit_success.txt|d|.*ocdbt.*|array_metadatas|checkpoint"
    r"|descriptor|metrics|orbax\..*|\.DS_Store"
)
_SET_ASIDE = re.compile(r"\.(.+)\.replaced")


def set_aside(path: Path) -> Path:
    """Where a checkpoint waits while its replacement moves in."""
    return path.with_name(f".{path.name}.replaced")


def surviving(path: Path) -> Path:
    """The path, or its old contents if a process died while it replaced them.

    In a bucket, a move is a copy and a delete, so either of the two may be left in part.
    """
    if (
        not path.name
        or locations.scheme(path).startswith(("http", "hf"))
        or not set_aside(path).exists()
    ):
        return path
    aside = set_aside(path)
    is_lesser = not path.exists() or list_files(path) < list_files(aside) or not is_whole(path)
    return aside if is_lesser and (not path.exists() or is_whole(aside)) else path


def list_files(folder: Path) -> set[tuple[str, ...]]:
    return {file.parts[len(folder.parts) :] for file in folder.rglob("*") if file.is_file()}


def is_whole(path: Path) -> bool:
    from jax_ema._storage import stores

    try:
        found = items(path)
        is_finished = _is_finished(path)
    except CheckpointError:
        return False
    return is_finished and all(stores.is_whole(found.folder(name)) for name in found.trees)


def _is_msgpack(path: Path) -> bool:
    if not path.is_file():
        return False
    file = Span.of(path)
    head = file.read(0, min(file.size, 4)).tobytes()
    return bool(re.match(rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]", head, re.DOTALL))


def _is_tree(path: Path) -> bool:
    return (path / TREE_FILE).exists() or _is_msgpack(path / OLD_TREE_FILE)


def is_checkpoint(path: Path) -> bool:
    """Before Orbax 0.6, a step had nothing of its own but the folders of its items."""
    if not path.is_dir():
        return False
    if (path / _STEP_FILE).exists() or _is_tree(path):
        return True
    inside = [child for child in path.iterdir() if child.is_dir() and _is_tree(child)]
    is_item = [not (_STEP.fullmatch(c.name) or (c / _STEP_FILE).exists()) for c in inside]
    return bool(inside) and all(is_item)


def is_orbax(path: Location) -> bool:
    """Whether the path is one checkpoint or a folder of steps."""
    folder = surviving(absolute(path))
    return is_checkpoint(folder) or any(is_checkpoint(step) for _, step in _numbered(folder))


def is_run(path: Path) -> bool:
    """`is_orbax`, or a folder of the numbered msgpack files that Flax used to write."""
    return is_orbax(path) or any(_is_msgpack(step) for _, step in _numbered(path))


def step_record(path: Path) -> dict[str, Any]:
    """What Orbax wrote about a checkpoint as a whole."""
    file = path / _STEP_FILE
    if not file.exists():
        return {}
    try:
        record = json.loads(file.read_bytes())
        return dict(record)
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(path, f"{_STEP_FILE} is not a JSON object: {error}") from error


def our_record(path: Path) -> dict[str, Any]:
    """What this package added to a checkpoint's custom metadata."""
    custom = step_record(path).get("custom_metadata")
    record = custom.get("jax_ema") if isinstance(custom, dict) else None
    return record if isinstance(record, dict) else {}


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} is damaged: {str(cause)[:400]}\n"
        "Copy it again, or use an earlier step (step= or that step's folder)."
    )


def _finished(folder: Path) -> dict[Any, list[Path]]:
    found: dict[Any, list[Path]] = {}
    for number, path in _numbered(folder):
        if _is_finished(path):
            found.setdefault(number, []).append(path)
        elif path.is_dir():
            warn(f"{path} is not a finished Orbax checkpoint, so it is passed over.")
    return dict(sorted(found.items()))


def _is_finished(path: Path) -> bool:
    """Old versions only renamed a finished folder, and left a commit file only in a bucket."""
    if not path.is_dir():
        return _is_msgpack(path)
    if (path / _COMMIT_FILE).exists() or step_record(path).get("commit_timestamp_nsecs"):
        return True
    trees = [path, *(child for child in path.iterdir() if child.is_dir())]
    is_old = any(_is_msgpack(tree / OLD_TREE_FILE) for tree in trees)
    return is_old and not (path / _STEP_FILE).exists() and not str(path).startswith("gs://")


def steps(folder: Path) -> dict[int, Path]:
    """The finished steps in a manager's folder."""
    return {number: _only(number, paths) for number, paths in _finished(folder).items()}


def _only(number: Any, paths: list[Path]) -> Path:
    if paths[1:]:
        raise CheckpointError(
            f"Both {paths[0]} and {paths[1]} are step {number}. Pass the one that you want."
        )
    return paths[0]


def choose_step(path: Location, step: int | None) -> tuple[int | None, list[Path], list[Path]]:
    """A step's number, its folders or files, and the checkpoints beside it that are no steps of it.

    By default it is the latest. One step has several where they differ by a prefix.
    """
    folder = surviving(absolute(path))
    inside = {n: p for n, p in _numbered(folder) if (p / _STEP_FILE).exists()}
    if inside and step is None and (folder / _STEP_FILE).exists():
        warn(f"{folder} is read, and not the steps {list(inside)} inside it. Pass step= for those.")
    if is_checkpoint(folder) and step not in inside:
        match = _STEP.fullmatch(folder.name)
        number = _number(match) if match else None
        if step not in (None, number):
            raise CheckpointError(f"{folder} is one checkpoint and has no step {step}. Omit step=.")
        return number if isinstance(number, int) else None, [folder], []
    found = _finished(folder)
    if not found:
        raise CheckpointError(
            f"{folder} holds no finished Orbax checkpoint. Pass a checkpoint's own folder, or the "
            "one that holds the numbered steps."
            + listing("it holds", sorted(child.name for child in folder.iterdir())[:20])
        )
    if step is not None and step not in found:
        raise CheckpointError(f"{folder} has no finished step {step}. Pass one of {list(found)}.")
    number = max(found) if step is None else step
    series = {_prefix(path) for path in found[number]}
    others = (c for c in folder.iterdir() if _prefix(c) not in series and c.name[0] != ".")
    return (
        number if isinstance(number, int) else None,
        found[number],
        [c for c in others if is_orbax(c)],
    )


def locate(path: Location, step: int | None) -> Path:
    """The one checkpoint at the path, or the chosen step in it (by default the latest)."""
    folder = surviving(absolute(path))
    if not folder.is_dir():
        cause = "is a file, not an Orbax folder" if folder.exists() else "does not exist"
        raise CheckpointError(
            f"{folder} {cause}. Pass an Orbax checkpoint or a folder of steps; "
            "jax_ema.read opens other files."
        )
    return _only(*choose_step(folder, step)[:2])


@dataclasses.dataclass(frozen=True)
class Items:
    """The folders under `root` that make up the checkpoint at `path`. None is `root` itself."""

    path: Path
    root: Path
    trees: list[str | None]
    others: list[str]

    def folder(self, name: str | None) -> Path:
        return self.root / name if name else self.root


def items(path: Path) -> Items:
    if _is_tree(path):
        is_item = (path.parent / _STEP_FILE).exists() and not step_record(path)
        return (
            Items(path, path.parent, [path.name], []) if is_item else Items(path, path, [None], [])
        )
    children = sorted(child.name for child in path.iterdir() if child.is_dir())
    children = [name for name in children if not (path / name / _STEP_FILE).exists()] or children
    trees = [name for name in children if _is_tree(path / name)]
    handlers = step_record(path).get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        if name not in trees and any(word in str(handler) for word in ("PyTree", "Standard")):
            raise damaged(path, f"{name}/{TREE_FILE} is missing.")
    if not trees:
        raise damaged(path, "it holds no tree of arrays.")
    return Items(path, path, [*trees], [name for name in children if name not in trees])


def marks_finished(file: str) -> bool:
    return file.endswith((_STEP_FILE, _COMMIT_FILE))


def is_root(path: Path) -> bool:
    """Whether Orbax was told to save at exactly this path."""
    return path.is_dir() and ((path / _STEP_FILE).exists() or _is_tree(path))


def strangers(path: Path) -> list[str]:
    """What lies in a checkpoint's folder and is no part of it."""
    handlers = step_record(path).get("item_handlers")
    own = set(handlers) if isinstance(handlers, dict) else set()
    if _is_tree(path):  # Without OCDBT, each array is a folder.
        own |= {
            c.name for c in path.iterdir() if (c / ".zarray").exists() or (c / "zarr.json").exists()
        }
    return sorted(
        c.name for c in path.iterdir() if c.name not in own and not _OWN.fullmatch(c.name)
    )


def _numbered(folder: Path) -> list[tuple[Any, Path]]:
    children = folder.iterdir() if folder.is_dir() else ()
    names = {_SET_ASIDE.sub(r"\1", child.name) for child in children}
    matches = filter(None, map(_STEP.fullmatch, sorted(names)))
    return [(_number(match), surviving(folder / match[0])) for match in matches]


def _number(match: re.Match[str]) -> int | float:
    text = match["number"]
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _prefix(path: Path) -> str | None:
    match = _STEP.fullmatch(_SET_ASIDE.sub(r"\1", path.name))
    return match["prefix"] if match else None
