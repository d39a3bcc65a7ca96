"""Orbax's `_METADATA`: the one place that parses its index of a tree's leaves."""

import dataclasses
import json
from pathlib import Path

from jax_ema._files.storage import json_files, limits

FILE = "_METADATA"
_SEQUENCE = 1  # Orbax's code for a key that is a position in a list.


@dataclasses.dataclass(frozen=True)
class IndexedLeaf:
    """One that is not stored is None or an empty state."""

    keys: tuple[str | int, ...]
    is_stored: bool
    is_text: bool

    @property
    def name(self) -> str:
        """What the store calls it."""
        return ".".join(map(str, self.keys))

    @property
    def is_array(self) -> bool:
        return self.is_stored and not self.is_text


@dataclasses.dataclass(frozen=True)
class TreeIndex:
    """With `stores_every_chunk`, a chunk that is missing was lost, and is not all zeros."""

    leaves: tuple[IndexedLeaf, ...] = ()
    driver: str = "zarr"
    stores_every_chunk: bool = False


def read(tree: Path) -> TreeIndex:
    """The index in a tree's folder. Before Orbax 0.6 there may be none, and it is then empty."""
    if not (tree / FILE).exists():
        return TreeIndex()
    stored = json.loads(json_files.read_bytes(tree / FILE))
    leaves = []
    for entry in stored["tree_metadata"].values():
        levels, kind = entry["key_metadata"], entry["value_metadata"]
        limits.within(len(levels), limits.NESTING, "levels of nesting")
        keys = tuple(int(k["key"]) if k["key_type"] == _SEQUENCE else str(k["key"]) for k in levels)
        leaves.append(
            IndexedLeaf(keys, not kind["skip_deserialize"], kind["value_type"] == "string")
        )
    driver = "zarr3" if stored.get("use_zarr3") else "zarr"
    return TreeIndex(
        tuple(leaves), driver, bool(stored.get("store_array_data_equal_to_fill_value"))
    )
