"""Restores a whole tree by name, after checking every leaf."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._core import blend, paths, placement, splitting
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, describe, listing, warn
from jax_ema._orbax import sources
from jax_ema._orbax.sources import Sources
from jax_ema._orbax.stored import Stored, as_leaf

Leaves = dict[Path, Any]
_NEW_STATE = {"count": 0, "every": 1, "start": 0, "debias": False, "offload": False}


@dataclasses.dataclass(frozen=True)
class Adoption:
    """An average that a run kept by itself, on its way into the links of `like`.

    Attributes:
        location: Its holder in the checkpoint, with dots between the levels.
        count: The calls that it has seen.
        load: Given the leaves of one average of a link and its name, gives their values.
    """

    location: str
    count: int
    load: Callable[[Leaves, str], Leaves]


@dataclasses.dataclass(frozen=True)
class Changes:
    """How `like` differs from the run that was saved. The first three are `restore`'s arguments.

    `find_other_average` gives the location of an average that the run kept by itself, if any.
    """

    init_ema_from: str | None = None
    ema_into: str | Mapping[str, str] | None = None
    ignore: str | Iterable[str] = ()
    adoption: Adoption | None = None
    find_other_average: Callable[[], str | None] = lambda: None

    @property
    def starts_averages(self) -> bool:
        return self.init_ema_from is not None or self.adoption is not None


def restore(stored: Stored, like: Any, changes: Changes) -> Any:
    if not stored.by_item and isinstance(like, Mapping) and set(like) <= stored.item_names:
        # `like` names the lone item, unless that item has such children of its own.
        stored.by_item = paths.named(like).keys().isdisjoint(paths.named(stored.tree))
    if not stored.by_item or not isinstance(like, Mapping):
        return _restore(stored, like, changes)
    others = {name: stored.read_other(name) for name in stored.other_items if name in like}
    trees = {name: tree for name, tree in like.items() if name not in others}
    return _restore(stored, trees, changes) | others


def _restore(stored: Stored, like: Any, changes: Changes) -> Any:
    # An Equinox model has its activation functions for leaves. They stay as they are.
    leaves = {path: leaf for path, leaf in paths.named(like).items() if not callable(leaf)}
    wanted = {path: placement.read_ref(leaf) for path, leaf in leaves.items()}
    held, ours = _list_held(stored), list(states.find(like))
    source, copies = _list_sources(stored, held, wanted, ours, changes)
    lacking = _list_lacking_state(wanted, source, ours)
    fresh = lacking if changes.starts_averages else {}
    needed = _without(wanted, fresh | copies)
    _check(stored, {p: held[s] for p, s in source.items()}, needed, bool(lacking), changes)
    if changes.init_ema_from is not None:
        copies |= _copies(stored, fresh, needed, paths.parse(changes.init_ema_from))
        _warn_of_other_average(stored, fresh, changes)

    wanted |= _split_targets(wanted, like)
    wanted |= _host_targets(wanted, ours)
    values = _adopt(changes.adoption, wanted, ours) if changes.adoption else {}
    loaded = stored.read({source[path]: wanted[path] for path in source})
    values |= {path: as_leaf(loaded.pop(source[path]), wanted[path]) for path in source}
    values |= {
        path: placement.place_weight(values[of], wanted[path]) for path, of in copies.items()
    }
    values |= _start_fresh(_without(fresh, values), wanted, values)
    for at in ours:
        _compare_settings(stored, at, wanted, values)
    return paths.replace(like, {p: placement.keep_ref(v, leaves[p]) for p, v in values.items()})


def _list_sources(
    stored: Stored, held: Leaves, wanted: Leaves, ours: list[Path], changes: Changes
) -> tuple[Sources, dict[Path, Path]]:
    """Where each stored leaf belongs, and the leaves that are copies of restored ones."""
    ignored = _list_ignored(stored, held, wanted, ours, changes)
    links = states.find(stored.tree)
    kept = {at: fields for at, fields in links.items() if paths.ancestor(at, ignored) is None}
    gone = set(links) if changes.ema_into is not None else links.keys() - kept.keys()

    source = sources.leave_out({path: path for path in held}, ignored | gone)
    source = sources.close_gaps(source, wanted, gone)
    if changes.starts_averages:
        source = sources.make_room(source, wanted, ours)
    if changes.ema_into is None:
        return source, {}
    if ours:
        raise CheckpointError("ema_into= is for a `like` without jax_ema.ema. Omit one of the two.")
    return _add_homes(stored, source, wanted, kept, changes.ema_into)


def _list_ignored(
    stored: Stored, held: Leaves, wanted: Leaves, ours: list[Path], changes: Changes
) -> set[Path]:
    """What the caller leaves out, and the leaves of an adopted average that `like` gives up."""
    ignored = sources.parse_ignored(changes.ignore, held)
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
    for name, home in sources.name_homes(into, links).items():
        average, own = sources.find_average(held, links, name), paths.below(wanted, home)
        is_new = own.keys() >= average.keys() and _is_new(stored, links, name)
        needs_trained = is_new or own.keys() > average.keys()
        trained = sources.find_trained(source, own) if needs_trained else None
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


def _adopt(adoption: Adoption, wanted: Leaves, ours: list[Path]) -> Leaves:
    """The leaves that make each average of each link the adopted one."""
    new: Leaves = {}
    for name in sorted({path[0] for at in ours for path in paths.below(wanted, (*at, "filled"))}):
        parts = {at: paths.below(wanted, (*at, states.AVERAGES, name)) for at in ours}
        whole = dict(collections.ChainMap(*parts.values()))
        if sum(map(len, parts.values())) > len(whole):
            raise CheckpointError(
                f"Several links in `like` average weights with the same names under {name!r}. "
                "Give each average a name of its own."
            )
        values = adoption.load(whole, name)
        for at, part in parts.items():
            new |= states.list_full_average(at, name, adoption.count, {p: values[p] for p in part})
    return {
        path: value if placement.is_array(value) else placement.place_like(value, wanted[path])
        for path, value in new.items()
        if path in wanted
    }


def _warn_of_other_average(stored: Stored, fresh: dict[Path, Path], changes: Changes) -> None:
    is_new_link = any(path[len(at) :] == ("count",) for path, at in fresh.items())
    if is_new_link and (location := changes.find_other_average()):
        warn(
            f"{stored.path} has an average at {location}, and init_ema_from= passes it over. To go "
            "on with that one and its count, use checkpoint.adopt."
        )


def _list_held(stored: Stored) -> Leaves:
    """The checkpoint's leaves. `offload` is given as a bool, since either of its types fits."""
    flags = {(*at, "offload"): np.False_ for at in states.find(stored.tree)}
    return paths.named(stored.tree) | flags


def _list_lacking_state(
    wanted: Leaves, source: Mapping[Path, Path], ours: list[Path]
) -> dict[Path, Path]:
    """The leaves of our states that the checkpoint lacks, each with its state's path."""
    owners = {path: paths.ancestor(path, ours) for path in wanted if path not in source}
    return {path: at for path, at in owners.items() if at is not None}


def _start_fresh(fresh: dict[Path, Path], wanted: Leaves, restored: Leaves) -> Leaves:
    """An average that joins a link in mid-run shares its count, so it is marked as set."""
    first = {path: _first_value(path[len(at) :], wanted[path]) for path, at in fresh.items()}
    for path, at in fresh.items():
        if path[len(at)] == "filled_residual" and (*at, "count") in restored:
            first[path] = states.SET_MARK
    return {path: placement.place_like(value, wanted[path]) for path, value in first.items()}


def _without(leaves: Leaves, dropped: Mapping[Path, Any]) -> Leaves:
    return {path: leaf for path, leaf in leaves.items() if path not in dropped}


def _check(
    stored: Stored, held: Leaves, wanted: Leaves, lacks_average: bool, changes: Changes
) -> None:
    wanted = {path: placement.describe_stored(leaf) for path, leaf in wanted.items()}
    narrowed = (
        f"{paths.show(path)}: {describe(held[path])} in the checkpoint, {describe(leaf)} in like"
        for path, leaf in wanted.items()
        if path in held and not _holds(leaf, held[path])
    )
    problems = paths.mismatch(wanted, held, ("like", "the checkpoint")) + listing(
        "types that would lose data", narrowed
    )
    if problems:
        remedy = "Build `like` with the model, optimizer and dtypes of the run that was saved."
        hints = _list_hints(stored, held.keys() - wanted.keys(), lacks_average, changes)
        raise CheckpointError(
            f"{stored.path} does not fit `like`.{problems}\n{' '.join((remedy, *hints))}"
        )


def _list_hints(
    stored: Stored, extra: set[Path], lacks_average: bool, changes: Changes
) -> Iterator[str]:
    if lacks_average and (location := changes.find_other_average()):
        yield f"To go on with the average at {location} in the link, use checkpoint.adopt."
    if lacks_average and not changes.starts_averages:
        yield (
            "To start an average that the checkpoint lacks, pass init_ema_from= the path of the "
            'trained weights, such as "params".'
        )
    if any(states.AVERAGES in path for path in extra):
        yield "To keep the average outside the link, pass ema_into= its path in `like`."
    if extra and not changes.adoption:
        yield "To leave something out on purpose, pass ignore=."


def _holds(like: Any, stored: Any) -> bool:
    """Whether the target's type can hold every value of the stored one."""
    if not placement.is_array(like):
        return True  # A Python number is replaced by what was stored.
    if not placement.is_array(stored):
        return not isinstance(stored, str) and (isinstance(stored, int) or blend.is_averaged(like))
    dtype = like.dtype if isinstance(like, np.ndarray | np.generic) else jnp.result_type(like.dtype)
    return blend.is_averaged(like) == blend.is_averaged(stored) and np.can_cast(stored.dtype, dtype)


def _copies(
    stored: Stored, fresh: dict[Path, Path], restored: Leaves, trained: Path
) -> dict[Path, Path]:
    """For each leaf of an average that the checkpoint lacks, the trained weight to copy."""
    copies = {
        path: paths.trim((*trained, *path[len(at) + 2 :]))
        for path, at in fresh.items()
        if path[len(at)] == states.AVERAGES
    }
    lacking = sorted({paths.show(path) for path in copies.values() if path not in restored})
    if lacking:
        raise CheckpointError(
            f"init_ema_from={paths.show(trained)!r} does not lead to the trained weights in "
            f"{stored.path}. Pass their path in `like`, with slashes between the levels."
            + listing("not found", lacking)
            + listing("the top level has", sorted({path[0] for path in restored if path}))
        )
    return copies


def _first_value(path: Path, like: Any) -> Any:
    field = path[0]
    if field == states.RESIDUALS:
        return np.zeros(like.shape, like.dtype)
    if field in (*states.SETTINGS, "offload") and not placement.is_abstract(like):
        return like
    return (states.FRESH | _NEW_STATE)[field]


def _split_targets(wanted: Leaves, like: Any) -> Leaves:
    """Targets for abstract averages under `shard_over`, whose split `jax.eval_shape` drops."""
    targets: Leaves = {}
    for at, axes in states.find_split(like).items():
        fields = {(*at, states.AVERAGES), (*at, states.RESIDUALS)}
        by_ending = _list_shardings_by_ending(wanted, at)
        anywhere = placement.replicated(wanted.values())
        for path, leaf in wanted.items():
            if not paths.ancestor(path, fields) or not placement.is_abstract(leaf):
                continue
            weights = by_ending.get((path[len(at) + 2 :], leaf.shape))
            sharding = placement.sharding_of(leaf) or weights or anywhere
            if isinstance(sharding, jax.NamedSharding):
                targets[path] = splitting.split_target(axes, path, leaf, sharding)
    return targets


def _list_shardings_by_ending(wanted: Leaves, link: Path) -> dict[tuple[Path, Any], Any]:
    """The shardings outside a link, by a path's end and a shape. The shortest path prevails."""
    found: dict[tuple[Path, Any], Any] = {}
    for path in sorted(wanted, key=len, reverse=True):
        if path[: len(link)] != link and (sharding := placement.sharding_of(wanted[path])):
            found |= {(path[n:], wanted[path].shape): sharding for n in range(len(path) + 1)}
    return found


def _host_targets(wanted: Leaves, ours: list[Path]) -> Leaves:
    """Host targets for offloaded averages, whose memory kind `jax.eval_shape` has dropped."""
    targets = {}
    for at in ours:
        anywhere = placement.replicated(wanted.values()) or jnp.zeros(()).sharding
        devices: Any = anywhere.device_set
        is_cpu = all(device.platform == "cpu" for device in devices)
        if is_cpu or wanted[*at, "offload"].dtype != states.OFFLOADED:
            continue
        for field in (states.AVERAGES, states.RESIDUALS):
            for path, leaf in paths.below(wanted, (*at, field)).items():
                host = (placement.sharding_of(leaf) or anywhere).with_memory_kind(placement.HOST)
                targets[*at, field, *path] = jax.ShapeDtypeStruct(
                    leaf.shape, leaf.dtype, sharding=host
                )
    return targets


def _compare_settings(stored: Stored, at: Path, wanted: Leaves, values: Leaves) -> None:
    changes = [
        f"{field}={was} in the checkpoint, {field}={now} now"
        for field in states.SETTINGS
        if not placement.is_abstract(wanted[*at, field])
        and (was := states.scalar(values[*at, field])) != (now := states.scalar(wanted[*at, field]))
    ]
    if changes:
        warn(
            f"The average in {stored.path} was kept under other settings: {'; '.join(changes)}. "
            "It goes on under the new ones."
        )
