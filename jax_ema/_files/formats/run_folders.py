"""Which checkpoints a run's folder has. Orbax's own steps are listed by `orbax/steps.py`."""

from pathlib import Path

from jax_ema._files.formats import file_names, shards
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


def _list_children(folder: Path) -> list[Path]:
    """Less unfinished saves, and the shards that an index stands for."""
    children = addresses.list_folder(folder)
    names = {child.name for child in children}
    return [
        folder / name
        for name in file_names.list_visible(child.name for child in children)
        if not shards.find_index(name, names)
    ]
