"""What one Orbax checkpoint's folder holds."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.formats.orbax import tree_index
from jax_ema._files.storage import json_files, limits
from jax_ema._files.storage.spans import Span

STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
FINISHED_MARKS = (STEP_FILE, COMMIT_FILE)
OLD_TREE_FILE = "checkpoint"  # In msgpack, from before Orbax 0.6.


def is_msgpack(path: Path) -> bool:
    if not path.is_file():
        return False
    head = Span.of(path).read_head(4)
    return bool(re.match(rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]", head, re.DOTALL))


def is_tree(path: Path) -> bool:
    return (path / tree_index.FILE).exists() or is_msgpack(path / OLD_TREE_FILE)


def is_root(path: Path) -> bool:
    """Whether Orbax was told to save at exactly this path."""
    return path.is_dir() and ((path / STEP_FILE).exists() or is_tree(path))


def is_finished(path: Path) -> bool:
    """Old versions only renamed a finished folder, and left a commit file only in a bucket."""
    if not path.is_dir():
        return is_msgpack(path)
    if (path / COMMIT_FILE).exists() or read_step_metadata(path).get("commit_timestamp_nsecs"):
        return True
    trees = [path, *(child for child in path.iterdir() if child.is_dir())]
    is_old = any(is_msgpack(tree / OLD_TREE_FILE) for tree in trees)
    return is_old and not (path / STEP_FILE).exists() and not str(path).startswith("gs://")


def read_step_metadata(path: Path) -> dict[str, Any]:
    """What Orbax wrote about a checkpoint as a whole."""
    file = path / STEP_FILE
    if not file.exists():
        return {}
    try:
        metadata = json.loads(json_files.read_bytes(file))
        return dict(metadata)
    except (ValueError, TypeError, RecursionError, limits.Malformed) as error:
        raise damaged(path, f"{STEP_FILE} is not a JSON object: {error}") from error


def read_our_metadata(path: Path) -> dict[str, Any]:
    """What this package added to a checkpoint's custom metadata."""
    return find_our_metadata(read_step_metadata(path))


def find_our_metadata(step_metadata: dict[str, Any]) -> dict[str, Any]:
    custom = step_metadata.get("custom_metadata")
    metadata = custom.get("jax_ema") if isinstance(custom, dict) else None
    return metadata if isinstance(metadata, dict) else {}


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} is damaged: {str(cause)[:400]}\n"
        "Copy it again, or use an earlier step (step= or that step's folder)."
    )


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
    if is_tree(path):
        is_item = (path.parent / STEP_FILE).exists() and not read_step_metadata(path)
        return (
            Items(path, path.parent, [path.name], []) if is_item else Items(path, path, [None], [])
        )
    names = _list_item_folders(path)
    trees = [name for name in names if is_tree(path / name)]
    _require_trees(path, trees)
    return Items(path, path, [*trees], [name for name in names if name not in trees])


def _list_item_folders(path: Path) -> list[str]:
    """The subfolders, less any that are checkpoints of their own."""
    names = sorted(child.name for child in path.iterdir() if child.is_dir())
    return [name for name in names if not (path / name / STEP_FILE).exists()] or names


def list_handlers(path: Path) -> dict[str, Any]:
    """The class that saved each item, by the item's name."""
    handlers = read_step_metadata(path).get("item_handlers")
    return handlers if isinstance(handlers, dict) else {}


def _require_trees(path: Path, trees: list[str]) -> None:
    for name, handler in list_handlers(path).items():
        if name not in trees and re.search("PyTree|Standard", str(handler)):
            raise damaged(path, f"{name}/{tree_index.FILE} is missing.")
    if not trees:
        raise damaged(path, "it holds no tree of arrays.")


def find_witness(tree: Path) -> Span:
    """A file that every save of this tree writes anew."""
    return Span.of(tree / (tree_index.FILE if (tree / tree_index.FILE).exists() else OLD_TREE_FILE))
