"""Orbax checkpoints of a run that keeps an average.

The state is plain arrays, so stock Orbax saves and restores it. These functions add what Orbax
lacks: an overwrite that cannot lose the old checkpoint, checks by name, and a read of the average
alone. In each, `path` is one checkpoint or a manager's folder of steps, from either Orbax API.
"""

import os
from typing import Any, TypeVar

from jax_ema._core import paths
from jax_ema._layouts.reading import read
from jax_ema._orbax import averages, restoring, writing
from jax_ema._orbax.reading import Stored
from jax_ema._porting import loading

__all__ = ["load_ema", "restore", "save"]

_Tree = TypeVar("_Tree")


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False) -> None:
    """Saves a pytree as one ordinary Orbax checkpoint, and waits for it.

    With `overwrite`, the old checkpoint stays until the new one is complete. Nothing other than a
    checkpoint is ever replaced.
    """
    writing.begin_save(path, tree, overwrite=overwrite)()


def restore(
    path: str | os.PathLike[str],
    like: _Tree,
    *,
    step: int | None = None,
    init_ema_from: str | None = None,
) -> _Tree:
    """Restores a checkpoint with the structure, dtypes and shardings of `like`.

    Leaves are matched by name before any is read. A missing, extra, reshaped or narrowed leaf
    raises `CheckpointError`. Where `like` is concrete, a change of `every`, `start` or `debias`
    warns.

    Args:
        path: One checkpoint, or a folder of steps.
        like: The tree, concrete or abstract. For several items, a dict of trees by item name.
        step: The step to take from a folder; by default the latest finished one.
        init_ema_from: The path of the trained weights in `like`, such as `"params"` or
            `"state/params"`. What the checkpoint lacks of an average starts as their copy.
    """
    like, join = paths.split_nnx(like)
    return join(restoring.restore(Stored(path, step), like, init_ema_from))


def load_ema(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    name: str | None = None,
    step: int | None = None,
    at: str | None = None,
) -> Any:
    """Reads only the averaged weights from a training checkpoint.

    Another project's average is found as by `jax_ema.read`, also in a msgpack or npz file.

    Args:
        path: One checkpoint, or a folder of steps.
        like: The weights, concrete or abstract, as in `ema_params`. An abstract leaf that is not
            averaged, such as a batch statistic, is read from the checkpoint's trained weights.
            Without `like` the result is nested dicts, less NNX's `value` levels.
        name: Which average, where there are several.
        step: The step to take from a folder; by default the latest finished one.
        at: The path of a subtree, such as `"generator"`, where there are several optimizers.
    """
    if not averages.is_ours(path, step):
        return loading.load_average(read(path, step=step, at=at).ema(name), like)
    stored, subtree = Stored(path, step), paths.parse(at or "")

    def find_trained() -> paths.Path | None:
        trained = read(stored.path, at=at)._pair(name).copies.online
        return paths.parse(str(trained).removesuffix("*")) if trained else None

    if like is None:
        return averages.on_device(averages.load(stored, None, name, subtree, find_trained))
    return averages.load(stored, like, name, subtree, find_trained)
