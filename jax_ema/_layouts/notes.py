"""The note that `write` leaves in a file, out of a loader's sight. It is a stored format."""

from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._layouts.builders import Export
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._storage import limits
from jax_ema._weights import names as _names

VERSION = 1


def make(export: Export, role: str) -> dict[str, Any]:
    """`role` says what the file's first copy is: "ema", "online" or "unlabelled"."""
    note = {
        "version": VERSION,
        "layout": export.layout,
        "weights": role,
        "count": export.count,
        "settings": export.settings,
        "listed": export.listed,
    }
    # A reader would take these for wrappers.
    names = list(export.online or export.ema)
    if any(part in _names.DOUBTFUL for name in names for part in name.split(".")):
        note["names"] = names
    return note


def pair(tree: Tree, like: Any) -> tuple[str, Pair]:
    """The layout and the copies of a file that has a note."""
    note = tree.contents.note
    if note["version"] != VERSION:
        raise CheckpointError(f"A later release of jax_ema wrote {tree.path}. Upgrade to read it.")
    layout, role = note["layout"], note["weights"]
    if layout == "plain":
        limits.require(role in ("ema", "online", "unlabelled"), "its note is damaged")
        copies = Copies(**{role: Place(tree, "")})  # type: ignore[arg-type]
    elif role == "online":
        copies = Copies(online=Place(tree, "model"))
    else:
        (copies,) = FAMILIES[layout].find(tree).values()
    copies.count = None if note["count"] is None else int(note["count"])
    copies.settings = copies.settings | note["settings"]
    names, listed = (_names.checked_names(note.get(key)) for key in ("names", "listed"))
    return layout, Pair(copies, names if like is None else like, listed)
