"""Which stored leaf each leaf of a restored tree comes from, where a link has come or gone."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._core import state as states
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._restoring.changes import Changes, Leaves
from jax_ema.checkpoint._restoring.stored import Stored

Sources = dict[Path, Path]  # By a leaf's path in `like`, its path in the checkpoint.


def list_all(
    stored: Stored, held: Leaves, wanted: Leaves, ours: list[Path], changes: Changes
) -> tuple[Sources, dict[Path, Path]]:
    """Where each stored leaf belongs, and the leaves that are copies of restored ones."""
    ignored = _list_ignored(stored, held, wanted, ours, changes)
    links = states.find(stored.tree)
    kept = {at: fields for at, fields in links.items() if paths.ancestor(at, ignored) is None}
    gone = set(links) if changes.ema_into is not None else links.keys() - kept.keys()

    source = _leave_out({path: path for path in held}, ignored | gone)
    source = _close_gaps(source, wanted, gone)
    if changes.starts_averages:
        source = _make_room(source, wanted, ours)
    if changes.ema_into is None:
        return source, {}
    if ours:
        raise CheckpointError("ema_into= is for a `like` without jax_ema.ema. Omit one of the two.")
    if misplaced := next(filter(stored.is_misplaced, kept), None):
        raise stored.explain_misplaced(
            f"To take its average all the same, use load_ema(at={paths.show(misplaced)!r})."
        )
    return _add_homes(stored, source, wanted, kept, changes.ema_into)


def _list_ignored(
    stored: Stored, held: Leaves, wanted: Leaves, ours: list[Path], changes: Changes
) -> set[Path]:
    """What the caller leaves out, and the leaves of an adopted average that `like` gives up."""
    ignored = _parse_ignored(changes.ignore, held)
    if changes.adoption:
        old = _list_leaves_at(stored, held, changes.adoption.location)
        ignored |= {path for path in old if path not in wanted or paths.ancestor(path, ours)}
    return ignored


def _add_homes(
    stored: Stored, source: Sources, wanted: Leaves, links: Leaves, into: str | Mapping[str, str]
) -> tuple[Sources, dict[Path, Path]]:
    """What a link left out of its average, such as a frozen weight, is the trained one.

    Before the link's first call, so is all the rest.
    """
    homes, copies, held = dict(source), dict[Path, Path](), paths.named(stored.tree)
    for name, home in _name_homes(into, links).items():
        average, own = _find_average(held, links, name), paths.below(wanted, home)
        is_new = own.keys() >= average.keys() and _is_new(stored, links, name)
        needs_trained = is_new or own.keys() > average.keys()
        trained = _find_trained(source, own) if needs_trained else None
        if trained is not None:
            average = {} if is_new else average
            copies |= {(*home, *path): (*trained, *path) for path in own.keys() - average.keys()}
        homes |= {(*home, *path): stored_at for path, stored_at in average.items()}
    return homes, copies


def _is_new(stored: Stored, links: Leaves, name: str) -> bool:
    at = next(at for at, fields in links.items() if name in fields[states.AVERAGES])
    marks = {field: paths.trim((*at, field, name)) for field in ("filled", "filled_residual")}
    values = stored.read(dict.fromkeys(marks.values(), np.zeros(())))
    return bool(states.is_new({f: {name: values[path]} for f, path in marks.items()}, name).all())


def _list_leaves_at(stored: Stored, held: Leaves, location: str) -> list[Path]:
    """`read` and `restore` differ in whether a lone item's name is a level."""
    item = next(iter(held))[0]
    for start in (location, f"{item}.{location}", location.partition(".")[2]):
        if found := [path for path in held if f"{'.'.join(path)}.".startswith(f"{start}.")]:
            return found
    raise CheckpointError(f"{stored.path} has no arrays at {location}. Pass at=.")


def _leave_out(sources: Sources, ignored: Collection[Path]) -> Sources:
    return {new: old for new, old in sources.items() if paths.ancestor(old, ignored) is None}


def _parse_ignored(ignore: str | Iterable[str], held: Collection[Path]) -> set[Path]:
    """A path that names nothing is a slip, which would hide the one that was meant."""
    ignored = set(map(paths.parse, [ignore] if isinstance(ignore, str) else ignore))
    used = {path[:n] for path in held for n in range(1, len(path) + 1)}
    if idle := sorted(map(paths.show, ignored - used)):
        raise CheckpointError(
            "ignore= takes paths of the checkpoint, with slashes between the levels."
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


def _name_homes(ema_into: str | Mapping[str, str], links: Mapping[Path, Any]) -> dict[str, Path]:
    """The path in `like` for each of the checkpoint's averages that has one."""
    names = states.names_in(links)
    if not names:
        raise CheckpointError("ema_into= needs a checkpoint of a run with jax_ema.ema. Omit it.")
    homes = dict.fromkeys(names, ema_into) if isinstance(ema_into, str) else dict(ema_into)
    if len(set(homes.values())) < len(homes) or not homes.keys() <= set(names):
        raise CheckpointError(
            f"The checkpoint's averages are {names}. Pass ema_into= a dict that gives each one "
            f"that you keep a path of its own, as {{{names[0]!r}: 'ema_params'}}."
        )
    return {name: paths.parse(home) for name, home in homes.items()}


def _find_average(held: Collection[Path], links: Iterable[Path], name: str) -> Sources:
    """The stored leaves of one average, by their paths within the weights."""
    found: Sources = {}
    for at in links:
        own = paths.below({path: path for path in held}, (*at, states.AVERAGES, name))
        if not found.keys().isdisjoint(own):
            raise CheckpointError(
                f"Several links hold an average named {name!r} of weights with the same names. "
                "Leave all but one out with ignore=, and take those with load_ema(at=...)."
            )
        found |= own
    return found


def _find_trained(restored: Collection[Path], leaves: Collection[Path]) -> Path | None:
    """The tree that has all these leaves. An optimizer's moments lie deeper than its weights."""
    first = next(iter(leaves))
    homes = (path[: -len(first)] for path in restored if path[-len(first) :] == first)
    whole = [home for home in homes if all((*home, *leaf) in restored for leaf in leaves)]
    nearest = [home for home in whole if len(home) == min(map(len, whole))]
    return nearest[0] if len(nearest) == 1 else None
