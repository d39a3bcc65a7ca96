"""Saves with Orbax so that a failure never costs the checkpoint that was there."""

import collections
import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from jax_ema._core import paths, placement
from jax_ema._errors import CheckpointError, listing
from jax_ema._orbax import streaming
from jax_ema._storage import folders
from jax_ema._weights.tensors import Tensor


def clashes(stored_paths: Iterable[paths.Path]) -> str:
    """Lists the leaves that Orbax keeps under one dotted name, each overwriting the other."""
    groups = collections.defaultdict(list)
    for path in stored_paths:
        groups[".".join(path)].append(str(list(path)))
    lines = (" and ".join(group) for group in groups.values() if len(group) > 1)
    return listing("Orbax stores these under one name; rename one of each pair", lines)


def begin_save(
    location: folders.Location, tree: Any, *, overwrite: bool, record: dict[str, Any] | None = None
) -> Callable[[], None]:
    """Starts a save in the background, and returns the function that waits for it and commits it.

    The arrays may be donated once this returns. Every process of a distributed run calls both.
    """
    path, (tree, _) = folders.absolute(location), paths.split_nnx(tree)
    _check(path, tree)
    replacing = _may_replace(path, overwrite)
    # Orbax's own overwrite deletes first. So write beside the old checkpoint, then swap.
    target = path.with_name(f".{path.name}.incoming") if replacing else path
    aside = folders.set_aside(path)

    def tidy() -> None:
        if folders.surviving(path) == aside:
            aside.rename(path)
        for leftover in (target, aside):
            shutil.rmtree(leftover, True)

    def swap() -> None:
        path.rename(aside)
        target.rename(path)
        shutil.rmtree(aside)

    if jax.process_count() > 1:
        tree = jax.tree.map(_host_copy_if_local, tree)
    with _explain_errors(path):
        _once(tidy)
        is_lazy = any(isinstance(leaf, Tensor) for leaf in jax.tree.leaves(tree))
        save = streaming.save if is_lazy else ocp.save_async
        pending = save(target, tree, custom_metadata=record and {"jax_ema": record})

    def finish() -> None:
        with _explain_errors(path):
            if pending is not None:
                pending.result()
        if replacing:
            _once(swap)

    return finish


def _check(path: Path, tree: Any) -> None:
    leaves = {paths.spell(key): leaf for key, leaf in jax.tree.leaves_with_path(tree)}
    if not leaves or () in leaves:
        raise CheckpointError(f"Cannot save {path}: pass a dict or another tree of arrays.")
    empty = [paths.show(p) for p, leaf in leaves.items() if 0 in getattr(leaf, "shape", ())]
    problems = clashes(leaves) + listing("Orbax cannot store empty arrays; leave these out", empty)
    if problems:
        raise CheckpointError(f"Cannot save {path}.{problems}")


def _may_replace(path: Path, overwrite: bool) -> bool:
    """Whether a checkpoint is there already. Raises if what is there must not be replaced."""
    old = folders.surviving(path)
    if not old.exists() or (old.is_dir() and not any(old.iterdir())):
        return False
    if not folders.is_checkpoint(old):
        raise CheckpointError(
            f"{path} exists and is not a single Orbax checkpoint, so it is left alone. "
            "Choose another path; in a folder of steps, save to a step's own subfolder."
        )
    if not overwrite:
        raise CheckpointError(f"{path} exists. Pass overwrite=True, or choose another path.")
    return True


def _host_copy_if_local(leaf: Any) -> Any:
    """Orbax refuses arrays that live in one process, such as the counters of an eager `init`."""
    local = isinstance(leaf, jax.Array) and leaf.is_fully_addressable
    return np.asarray(leaf) if local and not placement.is_key(leaf) else leaf


def _once(action: Callable[[], None]) -> None:
    """Runs the action in the first process, while the others wait."""
    if jax.process_count() == 1:
        return action()
    multihost_utils.sync_global_devices("jax_ema: before")
    if jax.process_index() == 0:
        action()
    multihost_utils.sync_global_devices("jax_ema: after")


@contextlib.contextmanager
def _explain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"Saving {path} failed, and what was there is unchanged: {str(error)[:400]}\n"
            "Check the free space and the permissions, and that every leaf is an array or a number."
        ) from error
