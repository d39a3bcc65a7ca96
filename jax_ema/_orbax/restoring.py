"""Restores a whole tree by name, after checking every leaf."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._core import blend, paths, placement
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, describe, listing, warn
from jax_ema._orbax.reading import Stored, adopt

Leaves = dict[Path, Any]
_NEW_STATE = {"count": 0, "every": 1, "start": 0, "debias": False, "offload": False}


def restore(stored: Stored, like: Any, init_ema_from: str | None) -> Any:
    if not stored.by_item and isinstance(like, Mapping) and set(like) <= stored.item_names:
        # `like` names the lone item, unless that item has such children of its own.
        stored.by_item = paths.named(like).keys().isdisjoint(paths.named(stored.tree))
    if not stored.by_item or not isinstance(like, Mapping):
        return _restore(stored, like, init_ema_from)
    others = {name: stored.read_other(name) for name in stored.other_items if name in like}
    trees = {name: tree for name, tree in like.items() if name not in others}
    return _restore(stored, trees, init_ema_from) | others


def _restore(stored: Stored, like: Any, init_ema_from: str | None) -> Any:
    # An Equinox model has its activation functions for leaves. They stay as they are.
    wanted = {path: leaf for path, leaf in paths.named(like).items() if not callable(leaf)}
    held = paths.named(stored.tree)
    ours = list(states.find(like))
    held |= {(*at, "offload"): np.False_ for at in states.find(stored.tree)}  # Either dtype fits.
    source = _sources(held, wanted, ours if init_ema_from is not None else [])
    new = {p: at for p in wanted if p not in source and (at := paths.ancestor(p, ours)) is not None}
    fresh = new if init_ema_from is not None else {}
    _check(stored, {p: held[s] for p, s in source.items()}, _without(wanted, fresh), bool(new))
    copies = _copies(stored, fresh, _without(wanted, fresh), paths.parse(init_ema_from or ""))

    wanted |= _host_targets(wanted, ours)
    loaded = stored.read({source[path]: wanted[path] for path in source})
    values = {path: adopt(loaded.pop(source[path]), wanted[path]) for path in source}
    for path, at in fresh.items():
        start = (
            values[copies[path]] if path in copies else _first_value(path[len(at) :], wanted[path])
        )
        values[path] = placement.place_like(start, wanted[path])
    for at in ours:
        _compare_settings(stored, at, wanted, values)
    return paths.replace(like, values)


def _without(leaves: Leaves, dropped: Mapping[Path, Any]) -> Leaves:
    return {path: leaf for path, leaf in leaves.items() if path not in dropped}


def _sources(held: Leaves, wanted: Leaves, new_links: list[Path]) -> dict[Path, Path]:
    """Where each stored leaf belongs. `chain(tx, ema(...))` moves the old state a level down."""
    source = {path: path for path in held}
    for at in sorted(new_links):
        chain = at[:-1]
        if at and at[-1].isdigit() and (*at, "count") not in source:
            n = len(chain)
            moved = {(*chain, "0", *p[n:]) if p[:n] == chain else p: s for p, s in source.items()}
            source = max(source, moved, key=lambda names: len(names.keys() & wanted.keys()))
    return source


def _check(stored: Stored, held: Leaves, wanted: Leaves, lacks_average: bool) -> None:
    wanted = {
        path: jax.eval_shape(jax.random.key_data, leaf) if placement.is_key(leaf) else leaf
        for path, leaf in wanted.items()
    }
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
        if lacks_average:
            remedy += (
                " To start an average that the checkpoint lacks, pass init_ema_from= the path of "
                'the trained weights, such as "params".'
            )
        raise CheckpointError(f"{stored.path} does not fit `like`.{problems}\n{remedy}")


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
