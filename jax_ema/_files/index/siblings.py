"""The files that lie beside a checkpoint."""

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._files.formats import file_names, opening
from jax_ema._files.index.index import Index
from jax_ema._files.storage import addresses

_MOST_LISTED = 8


def open_sibling(index: Index, name: str, must_open: bool = True) -> Index | None:
    """The file of this name beside the index's own, or None if there is none.

    A damaged one raises, or counts as absent without `must_open`.
    """
    path = addresses.find_sibling(index.path, name)
    if path is None:
        return None
    for member in index.whole.members.values():
        if member.path == path:
            return member
    try:
        return Index.of(opening.open_path(path))
    except CheckpointError:
        if must_open:
            raise
        return None


def list_weight_files(index: Index) -> list[str]:
    """The names of the other files in a local file's folder that may hold weights."""
    if index.is_remote or index.path.is_dir():
        return []
    try:
        names = sorted(file.name for file in index.path.parent.iterdir())
    except OSError:  # A folder may let us read a file and not list its neighbours.
        return []
    return [n for n in names if n != index.path.name and file_names.WEIGHT_FILE.fullmatch(n)]


def list_averages(index: Index) -> list[str]:
    """The first few siblings of a file that are named as an average."""
    return list(filter(keywords.says_ema, list_weight_files(index)))[:_MOST_LISTED]
