"""`compare`: whether a port computes what its PyTorch model does."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ema._comparing import fingerprints, locating, outputs, ports, watching
from jax_ema._comparing.locating import Evidence
from jax_ema._comparing.matching import Catalogue
from jax_ema._comparing.progress import show_progress
from jax_ema._comparing.recording import Recorder
from jax_ema._comparing.reports import Comparison
from jax_ema._errors import warn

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
        tolerance: For the outputs. By default, it is measured by disturbing PyTorch's arithmetic
            as rounding does. Given one, only the outputs decide.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    model = watching.unwrap(torch_model)
    theirs = ports.as_inputs(inputs if flax_inputs is None else flax_inputs)
    return compare_with(
        model, None, inputs, functools.partial(ports.call, flax_model), theirs, tolerance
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
        notes = []
        try:
            trace = ports.trace(port, *port_inputs)
        except ports.NEEDS_VALUES:
            result = port(*port_inputs)
            trace = ports.trace(lambda: result)
            notes.append("The port cannot be traced, so only its outputs were compared.")
        steps = len(trace.program.operations) + 2 * sum(1 for _ in model.modules())
        with show_progress("Comparing", steps) as advance:
            clean = Recorder(advance)
            expected = watching.watch(model, inputs, clean, weights)
            coarsest = watching.find_precision(model), trace.program.find_precision()
            precision = max(clean.precision, *coarsest) or _FLOAT32
            disturbed = Recorder(advance, precision)
            noise = _measure_noise(expected, watching.watch(model, inputs, disturbed, weights))
            catalogue = Catalogue(clean.events)
            actual = list(zip(trace.keys, catalogue.fill(trace, advance), strict=True))
    pairs = outputs.pair(expected, actual)
    limits = [
        _allow(noise[p.position], precision) if tolerance is None else tolerance for p in pairs
    ]
    judged = [(pair.error, limit) for pair, limit in zip(pairs, limits, strict=True)]
    error, limit = max(judged, key=lambda j: j[0] / (j[1] or 1e-300), default=(math.inf, 0.0))
    notes += _describe_outputs(expected, actual, pairs)
    verdict = Comparison(error <= limit, None, None, None, error, limit, (), tuple(notes))
    if verdict.ok:
        _warn_if_blind([expected[pair.position][1] for pair in pairs], limit, tolerance)
    if not trace.program.operations or (verdict.ok and tolerance is not None):
        return dataclasses.replace(verdict, first=None if verdict.ok else "")
    is_aligned = [e.size for e in clean.events] == [e.size for e in disturbed.events]
    matches = [
        catalogue.find(
            a, _allow(float(fingerprints.distance(a.fingerprint, b.fingerprint)), precision)
        )
        for a, b in zip(clean.events, (disturbed if is_aligned else clean).events, strict=True)
    ]
    evidence = Evidence(
        model, weights or {}, inputs, trace.program, clean.events, catalogue, matches
    )
    return locating.locate(verdict, evidence)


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
    expected: outputs.Outputs, actual: Any, pairs: list[outputs.Pair]
) -> list[str]:
    def shapes(side: Any) -> str:
        return ", ".join(f"{key} {list(array.shape)}".strip() for key, array in side[:4])

    if not pairs or any(math.isinf(pair.error) for pair in pairs):
        sides = {"PyTorch's": expected, "The port's": actual}
        broken = {k: " hold NaN" * any(np.isnan(x).any() for _, x in v) for k, v in sides.items()}
        return [f"{whose} outputs{broken[whose]}: {shapes(side)}" for whose, side in sides.items()]
    left = [out for at, out in enumerate(expected) if all(p.position != at for p in pairs)]
    notes = [f"The port has no counterpart of PyTorch's {shapes(left)}."] * bool(left)
    extra = len(actual) - len(pairs)
    return notes + [f"PyTorch has no counterpart of {extra} of the port's outputs."] * bool(extra)


def _warn_if_blind(compared: list[np.ndarray], limit: float, tolerance: float | None) -> None:
    if all(x.size > 1 and (x == x.flat[0]).all() for x in compared):
        warn("The outputs are constant, so they prove little. Compare with trained weights.")
    elif tolerance is None and limit > 0.5:
        warn("Rounding moves these outputs so far that they prove little. Compare in float32.")
