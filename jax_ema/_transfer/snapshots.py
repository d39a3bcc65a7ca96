"""A folder of post-hoc snapshots as a source of weights."""

import functools
from collections.abc import Callable
from typing import Any

from jax_ema._transfer.taken import Taken
from jax_ema._weights import tensors
from jax_ema.posthoc import Run, _reconstructing


def take(
    run: Run, target: Any, count: int | None, advance: Callable[[int], None]
) -> tuple[Taken, float]:
    """The reconstructed average, and the error of its fit."""
    fits = _reconstructing.fits(run, [target], count)
    _reconstructing.warn_of_poor([target], fits)
    (values,) = _reconstructing.mixed(run, fits, count, advance)
    taken = Taken(
        "ema",
        tensors.lazily(values),
        "PyTorch" if run._from_pytorch else "Flax",
        count or run.averages[-1][0],
        nest=functools.partial(_reconstructing.nested, run),
    )
    return taken, fits[0].error
