"""A folder of post-hoc snapshots as a source of weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jax_ema._core import paths, placement
from jax_ema._transfer.taken import Taken
from jax_ema.posthoc import Run, _reconstructing
from jax_ema.posthoc._runs import StoredAverage
from jax_ema.pytorch._containers import tensors


def take(
    run: Run, target: Any, count: int | None, advance: Callable[[int], None]
) -> tuple[Taken, float]:
    """The reconstructed average, and the error of its fit."""

    def watched(stored: StoredAverage) -> StoredAverage:
        def load() -> Any:
            advance(1)
            return stored.load()

        return dataclasses.replace(stored, load=load)

    run = dataclasses.replace(run, _stored=list(map(watched, run._stored)))
    fits = _reconstructing.fits(run, [target], count)
    _reconstructing.warn_of_poor([target], fits)
    (tree,) = _reconstructing.mixed(run, fits, count)
    count = count or run.averages[-1][0]
    if run._from_pytorch:
        return Taken("ema", tensors.lazily(tree), "PyTorch", count), fits[0].error
    leaves = paths.named(
        jax.tree.map(lambda x: jax.random.key_data(x) if placement.is_key(x) else x, tree)
    )
    found = tensors.lazily({".".join(path): leaf for path, leaf in leaves.items()})

    def nest(values: Any) -> Any:
        return paths.replaced(tree, {path: values[".".join(path)] for path in leaves})

    return Taken("ema", found, "Flax", count, nest=nest), fits[0].error
