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

Decay = float | jax.Array | Callable[[Any], Any]
DEFAULT_NAME = "ema"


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
    # post-hoc averaging with NumPy in float64.
    _formula: Callable[[ModuleType, Any], Any]
    _stride: int = 1  # It acts on one call in so many.
    _constant: Any = None
    _gamma: float | None = None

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
        return np.broadcast_to(np.asarray(schedule._formula(np, counts), np.float64), counts.shape)


def as_schedule(decay: Decay) -> Schedule:
    if isinstance(decay, Schedule):
        return decay
    if inspect.isfunction(decay) and decay.__module__ in ("jax_ema.schedules", "jax_ema.presets"):
        raise TypeError(f"{decay.__name__} makes a schedule. Call it: {decay.__name__}(...).")
    if callable(decay):
        return _from_callable(decay)
    if isinstance(decay, jax.Array) and jnp.issubdtype(decay.dtype, jnp.floating):
        _require_precision(decay)
    if isinstance(decay, jax.core.Tracer):
        rate: Any = 1 - decay.astype(jnp.result_type(float))
    else:
        rate = 1 - number("decay", decay, 0, 1)
    return Schedule(str(decay), lambda xp, t: rate, _constant=rate)


def by_name(decay: Decay | Mapping[str, Decay]) -> dict[str, Schedule]:
    decays = decay if isinstance(decay, Mapping) else {DEFAULT_NAME: decay}
    if not decays or not all(isinstance(name, str) and name for name in decays):
        raise ValueError(
            f"A dict of decays needs at least one entry and strings for names, not {decay!r}."
        )
    return {name: as_schedule(value) for name, value in decays.items()}


def _from_callable(schedule: Callable[[Any], Any]) -> Schedule:
    def rate(count: jax.Array) -> jax.Array:
        decay = jnp.asarray(schedule(count))
        if jnp.issubdtype(decay.dtype, jnp.floating):
            _require_precision(decay)
        return jnp.nan_to_num(jnp.clip(1.0 - decay, 0, 1))

    def formula(xp: ModuleType, t: Any) -> Any:
        return rate(t) if t.ndim == 0 else jax.vmap(rate)(t)

    return Schedule(repr(schedule), formula)


def _require_precision(decay: jax.Array) -> None:
    if decay.dtype.itemsize < 4:
        raise ValueError(
            f"The decay arrived as {decay.dtype}, which is too coarse: bfloat16 turns 0.999 into "
            "1. Use float32; with optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )


def number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Checks an argument that must be a finite number in [low, high]."""
    dtype, value = getattr(value, "dtype", None), _scalar(value)
    is_narrow = isinstance(value, float) and getattr(dtype, "itemsize", 4) < 4
    if is_narrow and value == high == 1:
        raise ValueError(
            f"{name} arrived as {dtype}, which rounds it to 1, so the average would never move. "
            "Pass a Python float."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high or math.isinf(value):
        bounds = f"at least {low} and finite" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be {bounds}, not {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value, -math.inf) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}.")
    return float(value)


def whole(name: str, value: Any, low: int) -> int:
    """Checks an argument that must be an integer which the int32 counter can reach."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not low <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {low} and below 2**31, not {value!r}.")
    return int(value)


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
