"""The folder of a diffusers pipeline, which has a subfolder for each component."""

from pathlib import Path

from jax_ema._files.storage import addresses, json_files

INDEX = "model_index.json"


def list_components(folder: Path) -> dict[str, str]:
    """Each component's class, by the name of its subfolder. It is empty for any other folder."""
    index = json_files.read_object(folder / INDEX) if addresses.is_file(folder / INDEX) else {}
    present = {child.name for child in folder.iterdir()} if index else set()
    pairs = {k: v for k, v in index.items() if isinstance(v, list) and len(v) == 2 and k in present}
    return {name: str(kind) for name, (_, kind) in pairs.items() if kind}
