"""The note that `write` leaves in a checkpoint, out of a loader's sight. It is a stored format."""

from collections.abc import Mapping
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._layouts import facts
from jax_ema._layouts.builders import Export
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.names import Names
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._weights import ties, wrappers
from jax_ema._weights.tensors import Tensor
from jax_ema._weights.weights import Weights

VERSION = 1
_ROLES = {"ema": "ema", "online": "online", "unlabelled": "weights"}


def for_weights(weights: Weights) -> dict[str, Any]:
    """The facts, as every kind of checkpoint stores them."""
    return {
        "weights": "unlabelled" if weights.role == "weights" else weights.role,
        "count": weights.count,
        "settings": dict(weights.settings),
        "framework": facts.WORDS.get(weights.framework) if weights.framework else None,
        "ordered": weights.ordered,
        "parameters": weights.parameters,
        "all_parameters": weights.buffers is not None,
        "adapter": None if weights.adapter is None else dict(weights.adapter),
    }


def for_export(export: Export, weights: Weights) -> dict[str, Any]:
    note = {"version": VERSION, "layout": export.layout, "listed": export.listed}
    names = list(export.online or export.ema)
    if any(part in wrappers.DOUBTFUL for name in names for part in name.split(".")):
        note["names"] = names  # A reader would take these for wrappers.
    return note | for_weights(weights)


def for_ties(entries: Mapping[str, Tensor]) -> dict[str, Any]:
    """For a format that stores a tied tensor once for each name."""
    return {"twins": {name: first for first, *rest in ties.by_storage(entries) for name in rest}}


def find(tree: Tree) -> Tree | None:
    """The checkpoint if it has a note, or else the one member whose note says it is an average."""
    is_whole = not tree.base or tree.base in tree.whole.contents.members
    if is_whole and "weights" in tree.contents.note:
        return tree
    keys = [k for k, m in tree.contents.members.items() if m.note.get("weights") == "ema"]
    keys = [key for key in keys if key == tree.contents.main] or keys
    return tree.members[keys[0]] if len(keys) == 1 and not tree.base else None


def read(tree: Tree, like: Names | None) -> tuple[str, Pair]:
    """The layout and the copies of a checkpoint that has a note."""
    note = tree.contents.note
    if not tree.is_jax and note["version"] != VERSION:
        raise CheckpointError(f"A later release of jax_ema wrote {tree.path}. Upgrade to read it.")
    layout, role = "weights" if tree.is_jax else note["layout"], _ROLES[note["weights"]]
    if layout in ("plain", "weights") or role != "ema":
        copies = Copies().but(**{role: Place(tree, "model" if layout == "dit" else "")})
    else:
        (copies,) = FAMILIES[layout].find(tree).values()
    count = None if note["count"] is None else int(note["count"])
    copies = copies.but(count=count, settings=copies.settings | note.get("settings", {}))
    names, listed = (wrappers.checked_names(note.get(key)) for key in ("names", "listed"))
    own = None if names is None else Names(dict.fromkeys(names), False)
    copies = copies.but(reason="The note that jax_ema left in the file says so.")
    return layout, Pair(copies, like or own, listed)
