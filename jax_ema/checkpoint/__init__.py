"""Orbax checkpoints of a run that keeps an average.

The state is plain arrays, so stock Orbax saves and restores it. These functions add what Orbax
lacks: an overwrite that cannot lose the old checkpoint, checks by name, and a read of the average
alone. In each, `path` is one checkpoint or a manager's folder of steps, from either Orbax API.
A path within a tree has dots or slashes between its levels.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from jax_ema._core import state as states
from jax_ema._files.reading.checks.batch_statistics import Buffers
from jax_ema._files.reading.reading import read
from jax_ema._trees import paths, placement
from jax_ema.checkpoint import _saving
from jax_ema.checkpoint._evaluating import evaluating
from jax_ema.checkpoint._filling import selecting
from jax_ema.checkpoint._filling.matching import Edits
from jax_ema.checkpoint._restoring import adopting, restoring
from jax_ema.checkpoint._restoring.changes import Changes
from jax_ema.checkpoint._restoring.stored import Stored

__all__ = ["adopt", "load_ema", "restore", "save"]

_Tree = TypeVar("_Tree")


@placement.transfers
def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    online: str | Iterable[str] = (),
) -> None:
    """Saves a pytree as one ordinary Orbax checkpoint, and waits for it.

    With `overwrite`, the old checkpoint stays until the new one is complete. Nothing other than a
    checkpoint is ever replaced.

    Args:
        path: The checkpoint's folder, on a disk or at `gs://`.
        tree: Any pytree. A live NNX object is stored as its `nnx.state`, and an Equinox model
            without its functions.
        overwrite: Whether to replace a checkpoint that is there.
        online: The path of the network that was averaged, or of each such network, if the tree has
            others of the same shapes. The checkpoint notes it for every reader.

    Raises:
        CheckpointError: The folder exists, holds other files, or is being written; or a leaf
            cannot be stored.
    """
    _saving.save(path, tree, overwrite, selecting.parse("online", online))


@placement.transfers
def restore(
    path: str | os.PathLike[str],
    like: _Tree,
    *,
    step: int | None = None,
    init_ema_from: str | None = None,
    ema_into: str | Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    fresh: str | Iterable[str] = (),
    resized: str | Iterable[str] = (),
    optimizer: bool = True,
    online: str | None = None,
) -> _Tree:
    """Restores a checkpoint with the structure, dtypes and shardings of `like`.

    Leaves are matched by name before any is read. A missing, extra, reshaped or narrowed leaf
    raises `CheckpointError`, with the arguments that would settle it. The chain may gain or lose
    links without state, such as a clip. Where `like` is concrete, a change of `every`, `start` or
    `debias` warns.

    Args:
        path: One checkpoint, or a folder of steps.
        like: The tree, concrete or abstract. For several items, a dict of trees by item name.
        step: The step to take from a folder; by default the latest finished one.
        init_ema_from: The path of the trained weights in `like`, such as `"params"` or
            `"state/params"`. What the checkpoint lacks of an average starts as their copy.
        ema_into: For a `like` without the link, the path in it that receives the link's average.
            For several averages, a dict of such paths by name.
        ignore: Paths in the checkpoint that `like` leaves out on purpose.
        fresh: Weights that keep `like`'s values, whatever the checkpoint has or lacks under their
            names. Their moments and averages do too. Each is a dotted name in the model, the start
            of one, or an `fnmatch` pattern.
        resized: Weights, named likewise, that take the stored values where the shapes overlap and
            `like`'s elsewhere. Their moments and averages do too.
        optimizer: False keeps `like`'s optimizer state, which may be another optimizer's. The
            weights, the averages and their count are restored.
        online: With `ema_into`, as in `load_ema`.

    Returns:
        A tree like `like`, with the stored values.

    Raises:
        CheckpointError: The checkpoint is missing or damaged, or does not fit `like`.
    """
    like, join = paths.split_nnx(like)
    find_other = functools.partial(adopting.find_other_average, path, step)
    if not isinstance(optimizer, bool):
        raise TypeError(f"optimizer must be True or False, not {type(optimizer).__name__}.")
    if online is not None and ema_into is None:
        raise ValueError("online= says what completes the average for ema_into=. Omit it.")
    changes = Changes(
        init_ema_from,
        ema_into,
        ignore,
        fresh=selecting.parse("fresh", fresh),
        resized=selecting.parse("resized", resized),
        optimizer=optimizer,
        online=online,
        find_other_average=find_other,
    )
    return join(restoring.restore(Stored(path, step), like, changes))


@placement.transfers
def adopt(
    path: str | os.PathLike[str],
    like: _Tree,
    *,
    at: str | None = None,
    count: int | None = None,
    step: int | None = None,
    decay: float | None = None,
    layout: str | Mapping[str, str] | None = None,
    exchanged: bool | None = None,
) -> _Tree:
    """Restores a run that kept an average of its own into one whose chain ends in `ema`.

    The old average goes into the link as a full average, with its count, and `like` need not have
    its old leaves.

    Args:
        path: One checkpoint, or a folder of steps.
        like: As in `restore`.
        at: The old average's location. By default it is found as by `jax_ema.read`.
        count: The updates that it has had. By default its own counter, or else the run's step.
        step: The step to take from a folder; by default the latest finished one.
        decay: As in `jax_ema.read`, for the state of `optax.ema`.
        layout: As in `jax_ema.read`, in place of `at`.
        exchanged: False takes the copies as they are named, where their values speak against that.

    Returns:
        A tree like `like`, with the stored values.

    Raises:
        CheckpointError: No single average or count is found, or the leaves do not fit `like`.
    """
    like, join = paths.split_nnx(like)
    if not states.find(like):
        raise ValueError("`like` has no average to adopt into. End its chain in jax_ema.ema(...).")
    if at is not None and layout is not None:
        raise ValueError("at= and layout= both say where the average is. Pass one of them.")
    stored, wanted = Stored(path, step), layout if at is None else {"ema": at}
    ckpt = read(stored.path, layout=wanted, unreplicate=False, decay=decay, exchanged=exchanged)
    changes = Changes(adoption=adopting.describe(ckpt, count))
    return join(restoring.restore(stored, like, changes))


@placement.transfers
def load_ema(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    name: str | None = None,
    step: int | None = None,
    at: str | None = None,
    unreplicate: bool = True,
    fresh: str | Iterable[str] = (),
    resized: str | Iterable[str] = (),
    online: str | None = None,
    decay: float | None = None,
    layout: str | Mapping[str, str] | None = None,
    exchanged: bool | None = None,
    buffers: Buffers = None,
) -> Any:
    """Reads the averaged model from a training checkpoint, and none of the optimizer's moments.

    What the average does not cover, such as batch statistics and frozen weights, comes from the
    checkpoint's trained network. Another project's average is found as by `jax_ema.read`, also in a
    msgpack or npz file.

    Args:
        path: One checkpoint, or a folder of steps.
        like: The model, its weights or Linen's variables, concrete or abstract. Its own values
            serve only for what the run did not train or store, such as a LoRA's base. Without
            `like` the result is nested dicts, less NNX's `value` levels and random streams.
        name: Which average, where there are several.
        step: The step to take from a folder; by default the latest finished one.
        at: The path of a subtree, such as `"generator"`, where there are several optimizers.
            A link's own path gives its average wherever it stood in the chain.
        unreplicate: Whether to drop the device axis that `pmap` left on every leaf. It stays if
            `like` has it too.
        fresh: Weights that keep `like`'s values, as in `restore`.
        resized: Weights that take the stored values where the shapes overlap, as in `restore`.
        online: The location of the trained network, if the checkpoint has several and neither their
            keys nor their values say which one was averaged.
        decay: As in `jax_ema.read`, for the state of `optax.ema`.
        layout: As in `jax_ema.read`, for another project's average.
        exchanged: Likewise.
        buffers: As in `Checkpoint.ema`, for another project's average.

    Returns:
        The average, in the form of `like`.

    Raises:
        CheckpointError: The checkpoint has no such average, or it does not fit `like`; or it is
            wrong, as in `ema_params`.
    """
    edits = Edits(selecting.parse("fresh", fresh), selecting.parse("resized", resized))
    if like is None and edits != Edits():
        raise ValueError("fresh= and resized= keep values of `like`. Pass the new model as like=.")
    open_checkpoint = functools.partial(
        read,
        path,
        step=step,
        at=at,
        unreplicate=unreplicate,
        decay=decay,
        layout=layout,
        exchanged=exchanged,
    )
    like, join = paths.split_nnx(like)
    return join(evaluating.load(open_checkpoint, like, name, online, edits, buffers))
