"""Which checkpoints a run's folder has. Orbax's own steps are listed by `orbax/steps.py`."""

from pathlib import Path

from jax_ema._files.formats import file_names, folder_format, shards
from jax_ema._files.formats.contents import Contents
from jax_ema._files.formats.orbax import folders, steps
from jax_ema._files.storage import addresses, hub, spans


def list_checkpoints(address: addresses.Address) -> list[Path]:
    """The weight files and the folders. Beside numbered ones, only numbered folders count."""
    folder = addresses.resolve(address)
    with spans.reading(folder), addresses.reaching(folder):
        folder = hub.pin(folder)
        if not addresses.is_folder(folder):
            return []
        folder = steps.find_run(folder)
        children = _list_children(folder)
        numbered = list(filter(file_names.has_number, children))
        files = [child for child in children if file_names.WEIGHT_FILE.fullmatch(child.name)]
        others = [child for child in numbered or children if child not in files]
        unfinished = steps.list_unfinished(folder)
        others = [child for child in others if child.name not in unfinished]
        return files + [c for c in others if steps.surviving(c).is_dir() or folders.is_msgpack(c)]


def has_series(address: addresses.Address, contents: Contents | None) -> bool:
    """Whether a path has several of a run's saves, given what it gave as one checkpoint, if any."""
    path = addresses.resolve(address)
    if contents and contents.path == path and not contents.unread and not contents.members:
        return False
    found = list_checkpoints(path)
    if len(found) < 2 or steps.is_checkpoint(path):
        return False
    if contents is None or contents.step is not None:
        return True
    kinds = (file_names.EMA_PYTORCH, file_names.EDM2)
    has_snapshots = any(kind.fullmatch(child.name) for kind in kinds for child in found)
    return has_snapshots or list(contents.unread.values()).count(folder_format.IN_SERIES) > 1


def _list_children(folder: Path) -> list[Path]:
    """Less unfinished saves, and the shards that an index stands for."""
    children = addresses.list_folder(folder)
    names = {child.name for child in children}
    return [
        folder / name
        for name in file_names.list_visible(child.name for child in children)
        if not shards.find_index(name, names)
    ]
