"""A decay, held as its rate `1 - d`: float32 keeps few digits of that when it stores `d`."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._base.errors import ArgumentError

Decay = float | jax.Array | Callable[[Any], Any]
DEFAULT_NAME = "ema"
BAD_DECAY = "a decay above 1, or NaN, which would freeze the average"
_HIGHEST_DECAY = 1 + 1e-6  # A schedule that ends at 1 may round to a little more.
_FAR_COUNTS = (10**9, 11 * 10**8)  # Beyond any run, where a schedule has levelled off if it does.


_Function = TypeVar("_Function", bound=Callable[..., Any])


def standard_promotion(function: _Function) -> _Function:
    """The rule mixes counts, rates and weights on purpose, also where the caller's code may not."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return cast(_Function, wrapped)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """A decay as a function of the count t = 0, 1, ... Call it like any Optax schedule."""

    _text: str
    # From (numpy or jax.numpy, integer counts) to rates. Training evaluates it with JAX, and
    # post-hoc averaging with NumPy in float64. The rate of a decay that is not allowed is NaN.
    _formula: Callable[[ModuleType, Any], Any]
    _stride: Any = 1  # It acts on one call in so many.
    _constant: Any = None
    _gamma: Any = None
    _least_rate: float = 0  # Of the calls on which it acts, as far as that is known.
    _has_own_switch: bool = False  # Its library has a `switch_every`, which counts calls from 0.
    _function: Callable[[Any], Any] | None = None  # The caller's own, if it wraps one.

    @standard_promotion
    def __call__(self, count: Any) -> jax.Array:
        return 1 - self.rate(count)

    @standard_promotion
    def rate(self, count: Any) -> jax.Array:
        """`1 - decay`, at full relative precision.

        Args:
            count: The calls before this one.

        Returns:
            An array shaped like `count`.
        """
        return jnp.asarray(self._formula(jnp, jnp.asarray(count)), jnp.result_type(float))

    def __repr__(self) -> str:
        return self._text


def rates64(schedule: Schedule, counts: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        rates = np.broadcast_to(np.asarray(schedule._formula(np, counts), np.float64), counts.shape)
    if np.isnan(rates).any():
        raise ArgumentError(f"At count {counts[np.isnan(rates)][0]}, {schedule} gives {BAD_DECAY}.")
    return rates


def find_stride(schedule: Schedule) -> Any:
    """The calls from one on which it acts to the next; 0 if the caller's own code decides that."""
    is_callers = schedule._function is not None or is_traced(schedule._constant)
    return 0 if is_callers else schedule._stride


def check_ends(schedule: Schedule) -> None:
    """Raises if the caller's own function starts at a bad decay, or levels off at one.

    One that only passes 1 may do so after the run's last step. Readers refuse it if it did not.
    """
    if schedule._function is None:
        return
    decays = [schedule._function(jnp.int32(count)) for count in (0, *_FAR_COUNTS)]
    if any(map(is_traced, decays)):
        return
    first, late, later = map(float, decays)
    for verb, decay in {"starts": first, "ends": late if late == later < math.inf else 1}.items():
        if not decay <= _HIGHEST_DECAY:
            raise ArgumentError(f"The schedule {verb} at {decay:.6g}: {BAD_DECAY}. Correct it.")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def unless_traced(rate: Any) -> float:
    """A lower bound on rates, for `Schedule`."""
    return 0 if is_traced(rate) else rate


def ramp(text: str, decay: Any, offset: Any) -> Schedule:
    """`min(decay, (t + 1) / (t + offset))`."""
    floor = 1 - decay
    return Schedule(
        text,
        lambda xp, t: xp.maximum(floor, (offset - 1) / (t + offset)),
        _least_rate=unless_traced(floor),
    )


DEFAULT = ramp("warmup(0.9999, offset=10.0)", 0.9999, 10.0)


def as_schedule(decay: Decay) -> Schedule:
    if isinstance(decay, Schedule):
        return decay
    if inspect.isfunction(decay) and decay.__module__ in ("jax_ema.schedules", "jax_ema.presets"):
        raise TypeError(f"{decay.__name__} makes a schedule. Call it: {decay.__name__}(...).")
    if callable(decay):
        return _from_callable(decay)
    if isinstance(decay, jax.Array) and jnp.issubdtype(decay.dtype, jnp.floating):
        _require_precision(decay)
    rate = _to_rate(decay) if is_traced(decay) else 1 - number("decay", decay, 0, 1)
    return Schedule(str(decay), lambda xp, t: rate, _constant=rate, _least_rate=unless_traced(rate))


def by_name(decay: Decay | Mapping[str, Decay]) -> dict[str, Schedule]:
    decays = decay if isinstance(decay, Mapping) else {DEFAULT_NAME: decay}
    if not decays or not all(isinstance(name, str) and name for name in decays):
        raise ArgumentError(
            f"A dict of decays needs at least one entry and strings for names, not {decay!r}."
        )
    return {name: as_schedule(value) for name, value in decays.items()}


def _from_callable(schedule: Callable[[Any], Any]) -> Schedule:
    def rate(count: jax.Array) -> jax.Array:
        decay = jnp.asarray(schedule(count))
        if jnp.issubdtype(decay.dtype, jnp.floating):
            _require_precision(decay)
        return _to_rate(decay)

    def formula(xp: ModuleType, t: Any) -> Any:
        return rate(t) if t.ndim == 0 else jax.vmap(rate)(t)

    return Schedule(repr(schedule), formula, _function=schedule)


@standard_promotion
def _to_rate(decay: Any) -> jax.Array:
    """A decay below 0, as `1 - 1 / t` gives at first, is a copy."""
    rate = 1 - decay.astype(jnp.result_type(float))
    return jnp.where(decay <= _HIGHEST_DECAY, jnp.where(rate < 0, 0, jnp.minimum(rate, 1)), jnp.nan)


def _require_precision(decay: jax.Array) -> None:
    if decay.dtype.itemsize < 4:
        raise ArgumentError(
            f"The decay arrived as {decay.dtype}, which is too coarse: bfloat16 turns 0.999 into "
            "1. Use float32; with optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )


def number(name: str, value: Any, low: float = 0, high: Any = math.inf) -> Any:
    """Checks an argument that must be a finite number in [low, high].

    A traced one cannot be checked yet. It becomes NaN where it is wrong, which readers refuse.
    """
    if is_traced(value) or is_traced(high):
        return _check_traced(value, low, high)
    dtype, value = getattr(value, "dtype", None), _scalar(value)
    is_narrow = isinstance(value, float) and getattr(dtype, "itemsize", 4) < 4
    if is_narrow and value == high == 1:
        raise ArgumentError(
            f"{name} arrived as {dtype}, which rounds it to 1, so the average would never move. "
            "Pass a Python float."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high or math.isinf(value):
        bounds = f"at least {low} and finite" if high == math.inf else f"in [{low}, {high}]"
        raise ArgumentError(f"{name} must be {bounds}, not {value!r}.")
    return float(value)


def _check_traced(value: Any, low: float, high: Any) -> jax.Array:
    is_decay = is_traced(high) or high == 1
    if is_decay and is_traced(value) and jnp.issubdtype(value.dtype, jnp.floating):
        _require_precision(value)
    value = jnp.asarray(value, jnp.result_type(float))
    return jnp.where((low <= value) & (value <= high) & jnp.isfinite(value), value, jnp.nan)


def positive(name: str, value: Any) -> Any:
    checked = number(name, value, -math.inf)
    if is_traced(checked):
        return jnp.where(checked > 0, checked, jnp.nan)
    if checked <= 0:
        raise ArgumentError(f"{name} must be above 0, not {value!r}.")
    return checked


def setting(name: str, value: Any, low: int) -> Any:
    """As `whole`, for an argument that `vmap` or `optax.inject_hyperparams` may trace."""
    return value if is_traced(value) else whole(name, value, low)


def whole(name: str, value: Any, low: int) -> int:
    """Checks an argument that must be an integer which the int32 counter can reach."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not low <= int(value) < 2**31:
        raise ArgumentError(f"{name} must be at least {low} and below 2**31, not {value!r}.")
    return int(value)


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
