"""Which stored leaf each leaf of a restored tree comes from, where a link has come or gone."""

from collections.abc import Collection, Iterable
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._core import state as states
from jax_ema._files.index.locations import is_within
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._restoring import leaving
from jax_ema.checkpoint._restoring.changes import Changes, Leaves
from jax_ema.checkpoint._restoring.stored import Stored

Sources = dict[Path, Path]  # By a leaf's path in `like`, its path in the checkpoint.


def list_all(
    stored: Stored, held: Leaves, like: Any, wanted: Leaves, ours: list[Path], changes: Changes
) -> Sources:
    """Where each stored leaf belongs. `ours` are the paths of the links in `like`."""
    links = states.find(stored.tree)
    ignored = _list_ignored(stored, held, wanted, ours, changes)
    kept = [at for at in links if paths.ancestor(at, ignored) is None]
    gone = set(links) if changes.ema_into is not None else links.keys() - kept

    source = _leave_out({path: path for path in held}, ignored | gone)
    source = _close_gaps(source, wanted, gone)
    if changes.starts_averages:
        source = _make_room(source, wanted, ours)
    if changes.ema_into is None:
        return source
    if ours:
        raise CheckpointError("ema_into= is for a `like` without jax_ema.ema. Omit one of the two.")
    return source | leaving.list_sources(stored, kept, like, changes.ema_into, changes.online)


def _list_ignored(
    stored: Stored, held: Leaves, wanted: Leaves, ours: list[Path], changes: Changes
) -> set[Path]:
    """What the caller leaves out, and the leaves of an adopted average that `like` gives up."""
    ignored = _parse_ignored(changes.ignore, held)
    if changes.adoption:
        old = (path for path in held if is_within(stored.locate(path), changes.adoption.location))
        ignored |= {path for path in old if path not in wanted or paths.ancestor(path, ours)}
    return ignored


def _leave_out(sources: Sources, ignored: Collection[Path]) -> Sources:
    return {new: old for new, old in sources.items() if paths.ancestor(old, ignored) is None}


def _parse_ignored(ignore: str | Iterable[str], held: Collection[Path]) -> set[Path]:
    """A path that names nothing is a slip, which would hide the one that was meant."""
    ignored = {paths.resolve(at, held) for at in ([ignore] if isinstance(ignore, str) else ignore)}
    used = {path[:n] for path in held for n in range(1, len(path) + 1)}
    if idle := sorted(map(paths.show, ignored - used)):
        raise CheckpointError(
            "ignore= takes paths of the checkpoint, with dots or slashes between the levels."
            + listing("not found", idle)
            + listing("the top level has", sorted({path[0] for path in held}))
        )
    return ignored


def _make_room(sources: Sources, wanted: Collection[Path], new_links: Iterable[Path]) -> Sources:
    """`chain(tx, ema(...))` moves the old state of `tx` a level down."""
    for at in sorted(new_links):
        if at and at[-1].isdigit() and (*at, "count") not in sources:
            sources = _move_if_better(sources, wanted, at[:-1], (*at[:-1], "0"))
    return sources


def _close_gaps(sources: Sources, wanted: Collection[Path], old_links: Iterable[Path]) -> Sources:
    """Without the link that ended a chain of two, the other's state may lie a level up."""
    for at in sorted(old_links, reverse=True):
        if at[-1:] == ("1",):
            sources = _move_if_better(sources, wanted, (*at[:-1], "0"), at[:-1])
    return sources


def _move_if_better(sources: Sources, wanted: Collection[Path], old: Path, new: Path) -> Sources:
    n = len(old)
    moved = {(*new, *p[n:]) if p[:n] == old else p: stored for p, stored in sources.items()}
    return max(sources, moved, key=lambda option: sum(path in wanted for path in option))
