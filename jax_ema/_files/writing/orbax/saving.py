"""Saves with Orbax so that a failure never costs the checkpoint that was there."""

import collections
import concurrent.futures
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from jax_ema._base.errors import CheckpointError, describe, listing
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.formats import zarr_arrays
from jax_ema._files.formats.orbax import empty_arrays, plain_paths, swapping
from jax_ema._files.storage import addresses, files, locks
from jax_ema._files.writing.orbax import interrupts, streaming
from jax_ema._trees import paths, placement

_UNCHANGED = "what was there is unchanged"


def clashes(stored_paths: Iterable[paths.Path]) -> str:
    """Lists the leaves that Orbax keeps under one dotted name, each overwriting the other."""
    groups = collections.defaultdict(list)
    for path in stored_paths:
        groups[".".join(path).removesuffix("/")].append(str(list(path)))
    lines = (" and ".join(group) for group in groups.values() if len(group) > 1)
    return listing("Orbax stores these under one name; rename one of each pair", lines)


def save(
    address: addresses.Address, tree: Any, *, overwrite: bool, metadata: dict[str, Any] | None
) -> None:
    """`begin_save`, and the wait for it."""
    with interrupts.held_back():
        begin_save(address, tree, overwrite=overwrite, metadata=metadata)()


def begin_save(
    address: addresses.Address,
    tree: Any,
    *,
    overwrite: bool,
    metadata: dict[str, Any] | None = None,
    before_swap: Callable[[], None] = lambda: None,
    compress: bool = True,
) -> Callable[[], None]:
    """Starts a save that commits itself in the background. Returns the function that waits for it.

    The arrays may be donated once this returns. Every process of a distributed run calls both. The
    first also runs `before_swap`, when the new checkpoint is whole and has yet to move into place.
    """
    path, (tree, _) = addresses.absolute(address), paths.split_nnx(tree)
    require_reachable(path)
    zarr_arrays.require_no_fork(path)
    _require_plain_path(path)
    _check(path, tree)
    tree = jax.tree.map(lambda leaf: _array_if_numpy_scalar(placement.read_ref(leaf)), tree)
    if jax.process_count() > 1:
        tree = jax.tree.map(_host_copy_if_local, tree)
    tree, empty = _take_empty_arrays(tree)
    metadata = (metadata or {}) | empty_arrays.describe(empty)
    is_first = jax.process_index() == 0

    with contextlib.ExitStack() as stack, explain_errors(path, _UNCHANGED):

        def prepare() -> int:
            stack.enter_context(locks.hold(path))
            swapping.require_replaceable(path, overwrite)
            swapping.drop_unfinished(path)
            return swapping.new_token()

        # Orbax's own overwrite deletes first. So write beside the old checkpoint, then swap.
        draft, home = swapping.name_draft(path, once(path, prepare)), path.parent
        if jax.process_count() == 1:
            home = stack.enter_context(plain_paths.reach(home))
        with _discarding_on_error(draft, path, is_first):
            is_lazy = any(isinstance(leaf, Tensor) for leaf in jax.tree.leaves(tree))
            write = streaming.save if is_lazy else ocp.save_async
            custom = {"jax_ema": metadata} if metadata else None
            with contextlib.nullcontext() if compress else _without_compression():
                writing = write(str(home / draft.name), tree, custom_metadata=custom)
        held, written = stack.pop_all(), threading.Event()

    def commit() -> None:
        """Training has the devices by now, so this must not use them to talk to other processes."""
        with held:
            with explain_errors(path, _UNCHANGED), _discarding_on_error(draft, path, is_first):
                if writing is not None:
                    writing.result()
                written.set()
                if not is_first:
                    return
                swapping.require_readable(draft)
                if not overwrite:  # A writer that takes no lock may have come since.
                    swapping.require_replaceable(path, overwrite)
            with explain_errors(path, "the old or the new checkpoint is whole there"):
                before_swap()
                swapping.commit(draft, path)

    worker = concurrent.futures.ThreadPoolExecutor(1, "jax_ema")
    committed = worker.submit(commit)
    worker.shutdown(wait=False)
    interrupts.finish_before_exit(committed)
    return functools.partial(_wait, path, committed, written)


def _without_compression() -> ocp.Context:
    context = ocp.Context()
    context.array.saving.use_compression = False
    return context


def _wait(path: Path, committed: concurrent.futures.Future[None], written: threading.Event) -> None:
    """If this process could not write, the others wait inside Orbax, and would never answer."""
    concurrent.futures.wait([committed])
    if written.is_set():
        once(path, committed.result)
    committed.result()


@contextlib.contextmanager
def _discarding_on_error(draft: Path, path: Path, is_first: bool) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if is_first:
            with contextlib.suppress(OSError):  # The first error says more.
                swapping.drop_unfinished(path)
                files.remove_folder(draft)
        raise


def require_reachable(path: Path) -> None:
    if addresses.scheme(path) not in ("", "gs"):
        raise CheckpointError(
            f"Orbax saves and restores only on a disk or at gs://, so it cannot use {path}. Use a "
            "local folder and copy it, or write a .safetensors file, which any URL can hold."
        )


def _require_plain_path(path: Path) -> None:
    """A link leads Orbax past brackets, but a bucket has none, and processes do not share one."""
    is_linkable = not addresses.is_remote(path) and jax.process_count() == 1
    if not is_linkable and re.search(r"\[.+\]", str(path.parent)):
        raise CheckpointError(
            f"Orbax takes the brackets in {path} for a pattern, and would leave a checkpoint that "
            "cannot be read. Nothing was written. Choose a folder without [ and ]."
        )


def _array_if_numpy_scalar(leaf: Any) -> Any:
    """Orbax stores Python's numbers, which `np.float64` is one of, but not NumPy's others."""
    is_refused = isinstance(leaf, np.generic) and not isinstance(leaf, float | str | bytes)
    return np.asarray(leaf) if is_refused else leaf


def _check(path: Path, tree: Any) -> None:
    leaves = {paths.spell(key): leaf for key, leaf in jax.tree.leaves_with_path(tree)}
    if not leaves or () in leaves:
        raise CheckpointError(f"Cannot save {path}: pass a dict or another tree of arrays.")
    if ("/",) in leaves or ("",) in leaves:
        raise CheckpointError(
            f"Cannot save {path}: Orbax cannot store the key '/' or ''. Rename it."
        )
    unfit = (f"{paths.show(p)}: {describe(x)}" for p, x in leaves.items() if not _is_storable(x))
    problems = clashes(leaves) + listing("Orbax cannot store these; make them plain arrays", unfit)
    functions = (paths.show(path) for path, leaf in leaves.items() if callable(leaf))
    problems += listing("these are functions; leave them out, as eqx.filter does", functions)
    if problems:
        raise CheckpointError(f"Cannot save {path}.{problems}")


def _is_storable(leaf: Any) -> bool:
    """Orbax refuses other objects at once. It drops a mask, and finds a lacking dtype too late."""
    if isinstance(leaf, str) or placement.is_key(leaf):
        return True
    if isinstance(leaf, np.ma.MaskedArray):
        return False
    if isinstance(leaf, int | bytes):
        leaf = np.asarray(leaf)
    if not placement.is_stored_array(leaf):
        return True
    return hasattr(tensorstore, getattr(leaf.dtype, "name", "?"))


def _take_empty_arrays(tree: Any) -> tuple[Any, dict[str, Any]]:
    """The tree with None in their places, and those arrays by their dotted names."""
    empty = {
        ".".join(paths.spell(key)): placement.describe_stored(leaf)
        for key, leaf in jax.tree.leaves_with_path(tree)
        if empty_arrays.is_empty(leaf)
    }
    return jax.tree.map(lambda leaf: None if empty_arrays.is_empty(leaf) else leaf, tree), empty


def _host_copy_if_local(leaf: Any) -> Any:
    """Orbax refuses arrays that live in one process, such as the counters of an eager `init`."""
    local = isinstance(leaf, jax.Array) and leaf.is_fully_addressable
    return np.asarray(leaf) if local and not placement.is_key(leaf) else leaf


def once(path: Path, action: Callable[[], int | None]) -> int:
    """Runs the action in the first process. All get its number, or all raise."""
    if jax.process_count() == 1:
        return action() or 0
    multihost_utils.sync_global_devices("jax_ema")
    result = -1
    try:
        result = action() or 0 if jax.process_index() == 0 else 0
    finally:
        result = int(multihost_utils.broadcast_one_to_all(np.int32(result)))
    if result < 0:
        raise CheckpointError(f"Saving {path} failed. The first process has the cause.")
    return result


@contextlib.contextmanager
def explain_errors(path: Path, outcome: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"Saving {path} failed, and {outcome}: {str(error)[:400]}\n"
            "Check the free space and the permissions, and that every leaf is an array or a number."
        ) from error
