"""Whether outputs that agree prove a port. They do not if a wrong port would agree as well."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ema.pytorch._compare import fingerprints, outputs

_WIDEST = 0.5  # Under a wider tolerance, an output that is half of what it should be passes.
_CONSTANT = (
    "PyTorch's main output hardly depends on the inputs, as where a last layer starts at zero. "
    "Compare with trained or random weights."
)


def explain_lack(
    expected: outputs.Outputs,
    pairs: list[outputs.OutputPair],
    inputs: Sequence[Any],
    limit: float,
    tolerance: float | None,
) -> str | None:
    """Why the agreement proves nothing, if so. `limit` is the error that was allowed."""
    paired = {pair.position for pair in pairs}
    main = next((at for at in (outputs.find_main(expected), 0) if at in paired), None)
    if main is None:
        return (
            "The port lacks PyTorch's main output. Return that too, or wrap the PyTorch model in a "
            "module that returns only what the port does."
        )
    output = expected[main][1]
    if limit <= _WIDEST and not _is_constant(output, inputs, limit):
        return None
    if _is_constant(output, inputs, float(np.finfo(np.float32).eps)):
        return _CONSTANT
    if tolerance is not None:
        return "The tolerance is so wide that almost any output would pass. Pass a smaller one."
    if limit > _WIDEST:
        return "Rounding moves the outputs so far that almost any would pass. Compare in float32."
    return _CONSTANT


def _is_constant(output: np.ndarray, inputs: Sequence[Any], limit: float) -> bool:
    """Whether one number would pass for all of it, or one example's output for every other's."""
    if output.size < 2:
        return not output.any()
    guesses = [output.reshape(-1)[:1]]
    if len(output) > 1 and any(_has_distinct_examples(x, len(output)) for x in inputs):
        guesses.append(output[:1])
    filled = (np.broadcast_to(guess, output.shape) for guess in guesses)
    return any(fingerprints.measure_error(output, guess) <= limit for guess in filled)


def _has_distinct_examples(array: Any, count: int) -> bool:
    return tuple(getattr(array, "shape", ()))[:1] == (count,) and bool((array != array[:1]).any())
