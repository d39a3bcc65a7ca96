"""The share that `merge` gives to each of its sources, oldest first."""

import itertools
import math
from collections.abc import Callable
from typing import Literal

import typer

Cooldown = Literal["sqrt", "linear", "cosine"]
# The learning rate as a share of the run's, once this much of the cooldown has passed.
_RATES: dict[Cooldown, Callable[[float], float]] = {
    "sqrt": lambda passed: 1 - math.sqrt(passed),
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


def choose(
    text: str | None, decay: float | None, cooldown: Cooldown | None, count: int
) -> list[float]:
    if sum(flag is not None for flag in (text, decay, cooldown)) > 1:
        raise typer.BadParameter("Pass either --decay, --shares or --cooldown, and only one.")
    if cooldown is not None:
        return _for_cooldown(cooldown, count)
    if decay is not None:
        return _for_decay(decay, count)
    return [1 / count] * count if text is None else _parse(text, count)


def _for_cooldown(cooldown: Cooldown, count: int) -> list[float]:
    """WSM (arXiv 2507.17634): the first source, plus each later stretch times the rate there."""
    rates = [_RATES[cooldown](number / count) for number in range(count)]
    return [rate - later for rate, later in itertools.pairwise([*rates, 0])]


def _for_decay(decay: float, count: int) -> list[float]:
    """Those of an average that starts as the first source."""
    return [decay ** (count - 1), *((1 - decay) * decay**age for age in reversed(range(count - 1)))]


def _parse(text: str, count: int) -> list[float]:
    try:
        shares = list(map(float, text.split(",")))
    except ValueError:
        shares = []
    if len(shares) != count or not 0 < sum(shares) < math.inf:
        raise typer.BadParameter(f"Pass --shares with {count} numbers that have a positive sum.")
    return [share / sum(shares) for share in shares]
