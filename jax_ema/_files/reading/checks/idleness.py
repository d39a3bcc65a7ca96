"""Whether what is stored as an average has never acted, and so is none."""

import contextlib

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import order
from jax_ema._files.index import values
from jax_ema._files.layouts.claims import Ground
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.checks import advice
from jax_ema._files.reading.proposals import usual_weights
from jax_ema._files.reading.result import Average
from jax_ema._files.saved_run import run_step

_VOUCHED_FOR = (Ground.CALLER, Ground.METADATA)
_NEAR_ONE = 0.25  # Values that all lie so near to 1 are a norm's scale, which started at 1.


def explain(average: Average) -> str | None:
    """Why it is no average, and how to take it all the same. None if it is one."""
    if average.claim.ground in _VOUCHED_FOR or average.claim.fault or average.claim.gap:
        return None
    cause, details = None, ""
    with contextlib.suppress(CheckpointError):  # Whoever takes a damaged copy is told.
        if _covers_no_weight(average):
            return _explain_lack_of_weights(average)
        if average.claim.bookkeeping.count == 0 and _should_have_acted(average):
            cause = "was never updated: its count is 0"
        elif (left := list_left_behind(average)) and not _may_have_moved(average, left):
            cause = "may be one that was never updated: it has initial values"
            details = listing("still all 0 or all 1", left)
    layout = advice.write_layout(ema=average.copies.average)
    return cause and f"its average {cause}. To take it all the same, pass {layout}.{details}"


def _covers_no_weight(average: Average) -> bool:
    stored, trained = average.copies.average, average.copies.trained
    if average.layout.is_ours:  # It may average nothing but batch statistics, on purpose.
        return all(value is None for value in stored.entries.values())
    if trained is None or average.copies.is_exchanged or len(stored.tensors) < len(stored.entries):
        return False
    if not order.has_parameters(stored.tensors):
        return order.has_parameters(trained.tensors)
    # A buffer such as a version number is averaged too, and never changes.
    is_few = average.copies.naming == "model" and usual_weights.is_few_numbers(stored, trained)
    return is_few and not average.checked.differing


def _explain_lack_of_weights(average: Average) -> str:
    cause = "its average covers no weight. weights() gives the trained ones."
    if not order.has_parameters(average.copies.average.tensors):
        return cause
    layout = advice.write_layout(ema=average.copies.average, online=average.copies.trained)
    return f"{cause} Its few numbers may be constants. If they are weights, pass {layout}."


def list_left_behind(average: Average) -> list[str]:
    """Its parameters that are still all 0 or all 1, though the trained ones have moved on."""
    if not can_check_values(average) or average.copies.is_exchanged:
        return []
    left = values.list_left_behind(average.checked.differing)
    if left and average.claim.bookkeeping.count and not has_stepped(average):
        return []  # Only a run can belie its count.
    return left


def _may_have_moved(average: Average, left: list[str]) -> bool:
    """An average may leave out some layers. And near 1, a 16-bit float is too coarse to move."""
    samples = average.checked.differing
    if any(
        s.name not in left and np.allclose(s.a, 1, atol=_NEAR_ONE) and s.a.std() for s in samples
    ):
        return True
    stuck = (sample for sample in samples if sample.name in left)
    return all(s.a.any() and average.checked.average[s.name].dtype.itemsize < 4 for s in stuck)


def can_check_values(average: Average) -> bool:
    copies = average.copies
    return not copies.derive and copies.trained is not None and not average.layout.is_ours


def _should_have_acted(average: Average) -> bool:
    if average.copies.derive or average.copies.is_exchanged:
        return False
    if average.layout.is_unset_at_zero:
        return True
    if (saved := average.claim.saved) is None:
        return has_stepped(average)
    # This package can start an average in the middle of a run, as a copy of the weights.
    is_set = bool(saved.scalars.new) or any(link.is_set(saved.name) for link in saved.parts)
    return not is_set and has_stepped(average) and bool(average.checked.differing)


def has_stepped(average: Average) -> bool:
    """Whether the checkpoint shows that the average's model was trained."""
    index, own = average.copies.model.index, average.claim.bookkeeping.optimizer
    if own is None:
        return bool(run_step.find_step(index.whole))
    return any(any(o.steps) for o in optimizer_states.read_all(index) if o.location == own)
