"""`read`: any checkpoint, of either framework."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterable, Iterator, Mapping

from jax_ema._formats import opening
from jax_ema._layouts import families, notes, review, search
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.names import Names
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._storage import spans


def read(
    path: str | os.PathLike[str],
    *,
    like: Iterable[str] | None = None,
    layout: str | Mapping[str, str] | None = None,
    at: str | None = None,
    step: int | None = None,
) -> Checkpoint:
    """Opens a PyTorch or JAX checkpoint, without PyTorch. No code from the file runs.

    Args:
        path: A file or a folder, recognised by its content: a local path, an fsspec URL, or
            `hf://owner/name[@revision][/subfolder]`.
        like: The model's own PyTorch names, as a state dict or a list. It settles what the file
            cannot: a real child called `module`, dot-free names, and nameless lists, for which it
            is the averaged parameters in their order.
        layout: A family's name, or the two locations, as in
            `{"ema": "teacher", "online": "student"}`. By default the family is recognised.
        at: The location of a part of the file to read in place of the whole.
        step: The step to take from a folder of Orbax steps; by default the latest finished one.
    """
    names = None if like is None else Names.of(like)
    with _pause_collector():
        tree = Tree.of(opening.open_location(path, step))
        tree = tree.within(tree.resolve(at)) if at else tree
        noted = notes.find(tree) if layout is None else None
        if noted:
            with spans.reading(noted.path):
                family, pair = notes.read(noted, names)
            if noted is not tree and pair.copies.ema and not pair.copies.online:
                trained = search.pair_up(tree, noted.base).online
                pair = dataclasses.replace(pair, copies=pair.copies.but(online=trained))
            return Checkpoint(tree, family, {"ema": pair})
        family, found = families.recognise(tree, layout)
        found = review.review(tree, family, found)
    is_named = len(found) > 1 or family == "training state"
    pairs = {name if is_named else "ema": Pair(copies, names) for name, copies in found.items()}
    return Checkpoint(tree, family, pairs)


@contextlib.contextmanager
def _pause_collector() -> Iterator[None]:
    """An index is many small objects that all survive, so collecting them only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
