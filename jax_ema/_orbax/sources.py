"""Which stored leaf each leaf of a restored tree comes from, where a link has come or gone."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax_ema._core import paths
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing

Sources = dict[Path, Path]  # By a leaf's path in `like`, its path in the checkpoint.


def leave_out(sources: Sources, ignored: Collection[Path]) -> Sources:
    return {new: old for new, old in sources.items() if paths.ancestor(old, ignored) is None}


def parse_ignored(ignore: str | Iterable[str], held: Collection[Path]) -> set[Path]:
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


def make_room(sources: Sources, wanted: Collection[Path], new_links: Iterable[Path]) -> Sources:
    """`chain(tx, ema(...))` moves the old state of `tx` a level down."""
    for at in sorted(new_links):
        if at and at[-1].isdigit() and (*at, "count") not in sources:
            sources = _move_if_better(sources, wanted, at[:-1], (*at[:-1], "0"))
    return sources


def close_gaps(sources: Sources, wanted: Collection[Path], old_links: Iterable[Path]) -> Sources:
    """Without the link that ended a chain of two, the other's state may lie a level up."""
    for at in sorted(old_links, reverse=True):
        if at[-1:] == ("1",):
            sources = _move_if_better(sources, wanted, (*at[:-1], "0"), at[:-1])
    return sources


def _move_if_better(sources: Sources, wanted: Collection[Path], old: Path, new: Path) -> Sources:
    n = len(old)
    moved = {(*new, *p[n:]) if p[:n] == old else p: stored for p, stored in sources.items()}
    return max(sources, moved, key=lambda option: sum(path in wanted for path in option))


def name_homes(ema_into: str | Mapping[str, str], links: Mapping[Path, Any]) -> dict[str, Path]:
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


def find_average(held: Collection[Path], links: Iterable[Path], name: str) -> Sources:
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


def find_trained(restored: Collection[Path], leaves: Collection[Path]) -> Path | None:
    """The tree that has all these leaves. An optimizer's moments lie deeper than its weights."""
    first = next(iter(leaves))
    homes = (path[: -len(first)] for path in restored if path[-len(first) :] == first)
    whole = [home for home in homes if all((*home, *leaf) in restored for leaf in leaves)]
    nearest = [home for home in whole if len(home) == min(map(len, whole))]
    return nearest[0] if len(nearest) == 1 else None
