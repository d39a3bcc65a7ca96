"""`compare`: whether a port computes what its PyTorch model does."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ema._base.weights.progress import show_progress
from jax_ema.pytorch._compare import (
    diagnosis,
    fingerprints,
    outputs,
    port_tracing,
    proof,
    torch_watching,
)
from jax_ema.pytorch._compare.activation_matching import Catalogue, Match
from jax_ema.pytorch._compare.comparison import Comparison
from jax_ema.pytorch._compare.diagnosis import Observations
from jax_ema.pytorch._compare.port_tracing import Trace
from jax_ema.pytorch._compare.torch_recording import Event, Recorder

_FLOAT32 = float(np.finfo(np.float32).eps)


def compare(
    torch_model: Any,
    flax_model: Any,
    *inputs: Any,
    flax_inputs: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Runs a PyTorch model and its port, and finds the first module where they part.

    It needs no names or rules, and changes neither model.

    Args:
        torch_model: The PyTorch module.
        flax_model: Any JAX callable, or Linen's `(module, variables)`.
        inputs: Arrays or tensors for the PyTorch model.
        flax_inputs: The port's arguments, if they are not the same.
        tolerance: For the outputs. By default, it is measured by disturbing PyTorch's arithmetic as
            rounding does. Given one, only the outputs decide.

    Returns:
        A `Comparison`, which is true if the port matches. It is false also where the outputs
        cannot show that, as when they are constant. Print it.

    Raises:
        TypeError: A model or `flax_inputs` is not of a kind that can be run.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    model = torch_watching.unwrap(torch_model)
    theirs = port_tracing.as_inputs(inputs if flax_inputs is None else flax_inputs)
    return compare_with(
        model, None, inputs, functools.partial(port_tracing.call, flax_model), theirs, tolerance
    )


def compare_with(
    model: Any,
    weights: Mapping[str, Any] | None,
    inputs: Any,
    port: Callable[..., Any],
    port_inputs: Any,
    tolerance: float | None = None,
) -> Comparison:
    """`compare`, with other `weights` in the PyTorch model."""
    with jax.default_matmul_precision("highest"):
        trace, remarks = _trace(port, port_inputs)
        runs = _run_both(model, weights, inputs, trace)
    pairs = outputs.pair(runs.expected, runs.actual)
    error, limit = _find_worst(pairs, runs, tolerance)
    remarks += _describe_outputs(runs.expected, runs.actual, pairs)
    verdict = Comparison(error <= limit, None, None, None, error, limit, (), tuple(remarks))
    if not trace.program.operations or (verdict.ok and tolerance is not None):
        verdict = dataclasses.replace(verdict, first=None if verdict.ok else "")
    else:
        found = runs.events, runs.catalogue, _match_events(runs)
        observed = Observations(model, weights or {}, inputs, trace, *found)
        verdict = diagnosis.locate(verdict, observed)
    cause = verdict.ok and proof.explain_lack(runs.expected, pairs, inputs, limit, tolerance)
    return dataclasses.replace(verdict, ok=False, cause=cause, _is_open=True) if cause else verdict


@dataclasses.dataclass(frozen=True)
class _Runs:
    """What PyTorch gave as it is and disturbed as by rounding, and what the port gave.

    `noise` is how far the disturbance moved each of the `expected` outputs.
    """

    expected: outputs.Outputs
    actual: outputs.Outputs
    noise: list[float]
    precision: float
    events: list[Event]
    disturbed_events: list[Event]
    catalogue: Catalogue


def _trace(port: Callable[..., Any], inputs: Any) -> tuple[Trace, list[str]]:
    try:
        return port_tracing.trace(port, *inputs), []
    except port_tracing.NEEDS_VALUES:
        result = port(*inputs)
        remark = "The port cannot be traced, so only its outputs were compared."
        return port_tracing.trace(lambda: result), [remark]


def _run_both(model: Any, weights: Mapping[str, Any] | None, inputs: Any, trace: Trace) -> _Runs:
    steps = len(trace.program.operations) + 2 * len(list(model.modules()))
    with show_progress("Comparing", steps) as advance:
        clean = Recorder(advance)
        expected = torch_watching.watch(model, inputs, clean, weights)
        coarsest = torch_watching.find_precision(model), trace.program.find_precision()
        precision = max(clean.precision, *coarsest) or _FLOAT32
        disturbed = Recorder(advance, precision)
        noise = _measure_noise(expected, torch_watching.watch(model, inputs, disturbed, weights))
        catalogue = Catalogue(clean.events)
        actual = list(zip(trace.keys, catalogue.fill(trace, advance), strict=True))
    return _Runs(expected, actual, noise, precision, clean.events, disturbed.events, catalogue)


def _find_worst(
    pairs: list[outputs.OutputPair], runs: _Runs, tolerance: float | None
) -> tuple[float, float]:
    """The error and the limit of the output that comes off worst."""
    judged = []
    for pair in pairs:
        measured = _allow(runs.noise[pair.position], runs.precision)
        judged.append((pair.error, measured if tolerance is None else tolerance))
    return max(judged, key=lambda one: one[0] / (one[1] or 1e-300), default=(math.inf, 0.0))


def _match_events(runs: _Runs) -> list[Match]:
    """The port's nearest value for each of PyTorch's, within that value's own noise."""
    is_aligned = [e.size for e in runs.events] == [e.size for e in runs.disturbed_events]
    matches = []
    for event, other in zip(
        runs.events, runs.disturbed_events if is_aligned else runs.events, strict=True
    ):
        noise = float(fingerprints.distance(event.fingerprint, other.fingerprint))
        matches.append(runs.catalogue.find(event, _allow(noise, runs.precision)))
    return matches


def _measure_noise(expected: outputs.Outputs, disturbed: outputs.Outputs) -> list[float]:
    if not expected:
        raise ValueError("The PyTorch model returned no tensor. Wrap it in a module that does.")
    others = dict(disturbed)
    return [outputs.measure(array, others.get(key, array)) or 0.0 for key, array in expected]


def _allow(noise: float, precision: float) -> float:
    """Libraries' float32 functions differ by several roundings. Narrow types round only once."""
    margin, least = (16, 64) if precision <= _FLOAT32 else (2, 2)
    return max(margin * noise if math.isfinite(noise) else 0, least * precision)


def _describe_outputs(
    expected: outputs.Outputs, actual: Any, pairs: list[outputs.OutputPair]
) -> list[str]:
    if not pairs or any(math.isinf(pair.error) for pair in pairs):
        return [_describe_side("PyTorch's", expected), _describe_side("The port's", actual)]
    paired, remarks = {pair.position for pair in pairs}, []
    if left := [output for position, output in enumerate(expected) if position not in paired]:
        remarks.append(f"The port has no counterpart of PyTorch's {_show_shapes(left)}.")
    if extra := len(actual) - len(pairs):
        remarks.append(f"PyTorch has no counterpart of {extra} of the port's outputs.")
    return remarks


def _describe_side(whose: str, side: outputs.Outputs) -> str:
    has_nan = any(np.isnan(array).any() for _, array in side)
    return f"{whose} outputs{' hold NaN' if has_nan else ''}: {_show_shapes(side)}"


def _show_shapes(side: outputs.Outputs) -> str:
    return ", ".join(f"{key} {list(array.shape)}".strip() for key, array in side[:4])
