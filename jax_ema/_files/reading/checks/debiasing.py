"""An average that started at zero, as `optax.ema`'s does, lacks a share `decay ** count`."""

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor, Tensors, apply
from jax_ema._files.index.locations import last, parent
from jax_ema._files.layouts.claims import Ground
from jax_ema._files.reading.result import Average
from jax_ema._files.saved_run import run_step

_FULL = 1e-3  # An average whose size is this close to its weights' lacks no more than that.
_LONG_RUN = 100_000  # By then, the start has faded to 5e-5 at any decay up to 0.9999.
_LONG_RUN_SIZE = 0.99  # A slower one is still smaller than its weights.
_FITS = 0.25  # Relative. The weights' own size drifts, so the values give the factor only roughly.
_PASS_DECAY = (
    "Pass decay= (--stored-decay): the run's decay if optax.ema made it, or 0 if it is debiased "
    "already, as axlearn's usually is."
)


def correct(average: Average, decay: float | None) -> Tensors:
    """The completed average. Raises if it needs a decay that was not given."""
    tensors = average.names.completed
    factor = find_factor(average, decay)
    if factor == 1:
        return tensors
    divided = {t: _divide(t, factor) for t in average.names.averaged.values()}
    return {name: divided.get(tensor, tensor) for name, tensor in tensors.items()}


def is_in_doubt(average: Average) -> bool:
    """Whether it may lack a share that matters."""
    if not has_optax_form(average):
        return False
    return not _has_forgotten_start(_find_count(average), _measure_size(average))


def find_factor(average: Average, decay: float | None) -> float:
    """The share of the average's size that is there."""
    if decay == 0 or not has_optax_form(average):
        return 1.0
    count, size = _find_count(average), _measure_size(average)
    if decay is None:
        if _has_forgotten_start(count, size):
            return 1.0
        raise CheckpointError(
            f"its average at {average.copies.average} has the form of optax.ema's state, so it may "
            f"lack the division by 1 - decay ** count. {_PASS_DECAY}"
        )
    factor = 1 - decay**count if count else 0.0
    if not factor:
        raise CheckpointError(
            "its average may start at zero, and no count says how far it has come. Pass decay=0 "
            "(--stored-decay) for the values as they are stored."
        )
    if size is not None and abs(size / factor - 1) > _FITS:
        raise CheckpointError(
            f"its average has {size:.3g} of the trained weights' size, and {count} updates at a "
            f"decay of {decay} would give {factor:.3g}. {_PASS_DECAY}"
        )
    return factor


def has_optax_form(average: Average) -> bool:
    """Only this form is suspected. By its values alone, a young average of a new head would be."""
    stored = average.copies.average
    whole, location = stored.index.whole, stored.full_location
    if average.claim.ground is Ground.OPTAX_EMA:
        return True
    is_field = whole.is_jax and last(location) == "ema"
    return is_field and whole.groups[parent(location)].keys() == {"count", "ema"}


def _find_count(average: Average) -> int | None:
    stored = average.copies.average
    own = (
        average.claim.bookkeeping.count,
        stored.index.whole.count(parent(stored.full_location), "count"),
    )
    count = next((n for n in own if n is not None), None)
    return run_step.find_step(stored.index.whole) if count is None else count


def _measure_size(average: Average) -> float | None:
    """The trained weights are the average over this factor, plus noise."""
    if average.copies.trained is None:
        return None
    if not (samples := average.checked.differing):
        return 1.0
    ours, theirs = np.concatenate([s.a for s in samples]), np.concatenate([s.b for s in samples])
    return float(ours @ ours / (ours @ theirs or np.inf))


def _has_forgotten_start(count: int | None, size: float | None) -> bool:
    if (count or 0) >= _LONG_RUN:
        return size is None or size > _LONG_RUN_SIZE
    return size is not None and abs(size - 1) < _FULL


def _divide(tensor: Tensor, factor: float) -> Tensor:
    if not dtypes.is_inexact(tensor.dtype):
        return tensor
    return apply(lambda x: (x / np.float64(factor)).astype(x.dtype), tensor)
