"""Where restored averages belong, if `jax.eval_shape` has dropped that from `like`."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._base.state_fields import OFFLOADED, TREES
from jax_ema._core import splitting
from jax_ema._core import state as states
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._restoring.changes import Leaves


def complete(wanted: Leaves, like: Any, links: list[Path]) -> Leaves:
    """The leaves of `like`, each with the placement that it must get."""
    wanted = wanted | _split_targets(wanted, like)
    return wanted | _host_targets(wanted, links)


def _split_targets(wanted: Leaves, like: Any) -> Leaves:
    """Targets for abstract averages under `shard_over`, whose split `jax.eval_shape` drops."""
    targets: Leaves = {}
    for at, axes in states.find_split(like).items():
        fields = {(*at, field) for field in TREES}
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
        if is_cpu or wanted[*at, "offload"].dtype != OFFLOADED:
            continue
        for field in TREES:
            for path, leaf in paths.below(wanted, (*at, field)).items():
                host = (placement.sharding_of(leaf) or anywhere).with_memory_kind(placement.HOST)
                targets[*at, field, *path] = jax.ShapeDtypeStruct(
                    leaf.shape, leaf.dtype, sharding=host
                )
    return targets
