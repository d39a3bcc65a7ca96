"""Holds the decay of the link in tx against the one that the file's average would use next."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema import presets
from jax_ema._core import decay
from jax_ema._core import state as states
from jax_ema._files.optimizers.chain_source import AverageRule
from jax_ema._files.reading.result import Average
from jax_ema._trees.paths import Path
from jax_ema.pytorch._runs.changes import Difference
from jax_ema.pytorch._runs.tx_probe import Probe

_DIFFERS = 0.01  # Relative, of 1 - decay.
AFTER_ANY_WARM_UP = 10**8


def list_differences(
    probe: Probe,
    at: Path,
    fields: Mapping[str, Any],
    name: str,
    average: Average,
    count: int | None,
) -> Iterator[Difference]:
    """For one average of the link at a path, which is about to get this count."""
    rule = AverageRule.of(average.layout.preset, average.claim.bookkeeping.settings)
    if (schedule := make_schedule(rule)) is None:
        return
    # An unknown class may warm up in a way that it does not store.
    when = "next"
    if count is None or not rule.preset:
        count, when = AFTER_ANY_WARM_UP, "final"
    every, call = states.scalar(fields["every"]), _find_next_call(fields, count)
    ours = probe.measure_average_rate(at, name, call)
    theirs = 1 - np.prod(1 - decay.rates64(schedule, np.arange(call - every, call).clip(0)))
    if ours > 0 and not math.isclose(ours, theirs, rel_tol=_DIFFERS):
        yield Difference(
            "decay",
            f"the average's {when} decay is {1 - theirs:.7g} by the file's settings, and "
            f"{1 - ours:.7g} in tx",
        )


def needs_count(probe: Probe, at: Path, fields: Mapping[str, Any], name: str) -> bool:
    """Whether the link would treat the average otherwise if it took it for a new one."""
    first, late = (
        probe.measure_average_rate(at, name, _find_next_call(fields, count))
        for count in (0, AFTER_ANY_WARM_UP)
    )
    return bool(states.scalar(fields["start"])) or not math.isclose(first, late, rel_tol=_DIFFERS)


def _find_next_call(fields: Mapping[str, Any], count: int) -> int:
    """The first call after `count` on which the link acts."""
    every, start = states.scalar(fields["every"]), states.scalar(fields["start"])
    return int(count + 1 + -(count + 1 - start) % every)


def make_schedule(rule: AverageRule) -> decay.Schedule | None:
    if rule.decay is None:
        return None
    try:
        if rule.preset is None:
            return decay.as_schedule(rule.decay)
        return decay.as_schedule(getattr(presets, rule.preset)(rule.decay, **rule.options))
    except (TypeError, ValueError):  # The numbers are no decay's.
        return None
