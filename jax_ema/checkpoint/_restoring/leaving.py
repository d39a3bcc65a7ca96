"""`ema_into`: the stored leaves that put a link's average into a tree of the run's own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index.locations import join, with_dots
from jax_ema._files.saved_run import networks
from jax_ema._files.saved_run.description import SavedAverage
from jax_ema._files.saved_run.links import Piece
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import completing
from jax_ema.checkpoint._restoring.stored import Stored


def list_sources(
    stored: Stored,
    links: Iterable[Path],
    like: Any,
    into: str | Mapping[str, str],
    online: str | None,
) -> dict[Path, Path]:
    """By each leaf's path in `like`, the path of the leaf that `load_ema` would give it."""
    averages = stored.run.list_averages(filter(None, map(stored.find_link, links)))
    homes, stored_at = _name_homes(into, averages), stored.list_paths()
    found: dict[Path, Path] = {}
    for average in (average for average in averages if average.name in homes):
        _require_usable(stored, average)
        home, tree = _find_home(like, homes[average.name])
        locations = _locate(networks.settle(average.pieces, online), tree).items()
        found |= {(*home, *path): stored_at[at] for path, at in locations if at in stored_at}
    return found


def _locate(pieces: Sequence[Piece], tree: Any) -> dict[Path, str]:
    """Where the checkpoint has each leaf of a tree, and each averaged one that the tree lacks."""
    source, first = completing.from_pieces(pieces, tree), pieces[0]
    entries = completing.trim_names(first.average.index.whole.entries)
    locations = {tensor: name for name, tensor in entries.items() if isinstance(tensor, Tensor)}
    own = {".".join(path): path for path in paths.named(tree)}
    found = {own.get(name, (name,)): locations[t] for name, t in source.tensors.items()}
    for name, path in paths.without(own, source.tensors).items():
        if tensor := source.find_other(path):
            found[path] = locations[tensor]
        elif first.networks:  # A string is no tensor, and Equinox has some for leaves.
            found[path] = join(first.networks[0].location, with_dots(name))
    return found


def _name_homes(into: str | Mapping[str, str], averages: list[SavedAverage]) -> dict[str, str]:
    """The place in `like` for each of the checkpoint's averages that has one."""
    names = sorted({average.name for average in averages})
    if not names:
        raise CheckpointError("ema_into= needs a checkpoint of a run with jax_ema.ema. Omit it.")
    homes = dict.fromkeys(names, into) if isinstance(into, str) else dict(into)
    places = set(map(paths.with_dots, homes.values()))
    if len(places) < len(homes) or not homes.keys() <= set(names):
        raise CheckpointError(
            f"The checkpoint's averages are {names}. Pass ema_into= a dict that gives each one "
            f"that you keep a path of its own, as {{{names[0]!r}: 'ema_params'}}."
        )
    return homes


def _require_usable(stored: Stored, average: SavedAverage) -> None:
    if average.is_rivalled:
        raise CheckpointError(
            f"Several links hold an average named {average.name!r} of weights with the same names. "
            "Leave all but one out with ignore=, and take those with load_ema(at=...)."
        )
    if average.scalars.damage:
        raise average.scalars.damage
    if fault := average.fault:
        raise CheckpointError(
            f"{stored.path}: {fault.cause}\nTo take it all the same, use "
            f"load_ema(at={fault.location!r})."
        )


def _find_home(like: Any, location: str) -> tuple[Path, Any]:
    leaves = paths.named(like)
    home = paths.resolve(location, leaves)
    if not paths.below(leaves, home):
        raise CheckpointError(
            f"ema_into={location!r} leads to no weights in `like`. Pass the path that is to "
            "receive the average." + listing("the top level has", paths.list_children(like))
        )
    return home, paths.walk(like, home)[-1]
