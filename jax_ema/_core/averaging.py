"""Starts and advances the state: every option, over whole trees."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ema._core import blend, paths, placement, timing
from jax_ema._core.decay import Schedule
from jax_ema._core.paths import Path
from jax_ema._core.state import FRESH, OFFLOADED, WeightEmaState
from jax_ema._errors import listing

Leaves = dict[Path, Any]


@dataclasses.dataclass(frozen=True)
class Averaging:
    """Checked settings. `every` and `start` are tracers under `optax.inject_hyperparams`."""

    schedules: dict[str, Schedule]
    every: Any
    start: Any
    debias: bool
    mask: Any
    dtype: Any
    compensated: bool
    offload: bool

    def init(self, tree: Any) -> WeightEmaState:
        """A state whose averages are copies of the tree."""
        weights = {path: _as_array(leaf) for path, leaf in self._selected(tree).items()}
        absent = dict.fromkeys(paths.named(tree), optax.MaskedNode())

        def stored(leaves: Leaves) -> Any:
            if self.offload:
                leaves = {path: placement.to_host(leaf) for path, leaf in leaves.items()}
            return paths.replace(tree, absent | leaves)

        # Counters go where the weights are. Left uncommitted, they would compile the step twice,
        # and Orbax would restore them onto a single device.
        everywhere = placement.replicated(weights.values())

        def record(value: Any) -> Any:
            return jnp.array(value) if everywhere is None else jax.device_put(value, everywhere)

        averages, residuals = {}, {}
        for name in self.schedules:
            averages[name] = stored({p: self._copy(w) for p, w in weights.items()})
            if self.compensated:
                floats = {p: w for p, w in weights.items() if blend.is_averaged(w)}
                residuals[name] = stored({p: self._first_residual(w) for p, w in floats.items()})
        scalars = {
            "count": np.int32(0),
            **{
                field: dict.fromkeys(self.schedules, np.float32(value))
                for field, value in FRESH.items()
            },
            **self._settings(),
        }
        return WeightEmaState(
            weight_ema=averages, residual=residuals, **jax.tree.map(record, scalars)
        )

    def checked(self, tree: Any, state: WeightEmaState) -> Leaves:
        """The tree's leaves that the state averages. Raises if the two do not belong together."""
        if not isinstance(state, WeightEmaState):
            raise TypeError(
                f"Expected the WeightEmaState that init returned, not {type(state).__name__}. "
                "The order is update(tree, state); restore a checkpoint with a target to get "
                "the class back."
            )
        if set(state.weight_ema) != set(self.schedules) or bool(state.residual) != self.compensated:
            raise ValueError(
                f"The state holds {sorted(state.weight_ema)} with "
                f"compensated={bool(state.residual)}, but the link averages "
                f"{sorted(self.schedules)} with compensated={self.compensated}. {_REMEDY}"
            )
        average = paths.named(next(iter(state.weight_ema.values())))
        weights = self._selected(tree) | {
            p: w for p, w in paths.named(tree).items() if p in average
        }
        problems = paths.mismatch(weights, average, ("the weights", "the average"))
        if problems:
            raise ValueError(f"The weights do not match the average's state.{problems}\n{_REMEDY}")
        return weights

    def advance(self, weights: Leaves, state: WeightEmaState) -> WeightEmaState:
        """One call. The weights must be computed already: doing so in a branch copies the model."""
        count = optax.safe_increment(state.count)
        new: dict[str, Any] = {field: {} for field in ("weight_ema", "residual", *FRESH)}
        for name, schedule in self.schedules.items():
            rate = timing.rate_of_call(schedule, count, self.every, self.start)
            acts, values = rate > 0, {"last_decay": 1 - rate, "last_rate": rate}
            before = state.filled[name], state.filled_residual[name]
            after: list[Any]
            rate, *after = timing.debiased(rate, *before) if self.debias else (rate, 1.0, 0.0)
            for field, was, now in zip(("filled", "filled_residual"), before, after, strict=True):
                values[field] = jnp.where(count <= self.start, was, now)
            for field, value in values.items():
                last = getattr(state, field)[name]
                new[field][name] = jnp.where(acts, value.astype(jnp.float32), last)

            old = state.weight_ema[name], state.residual.get(name)
            average, residual = self._step(name, weights, old, rate, count)
            new["weight_ema"][name] = average
            if self.compensated:
                new["residual"][name] = residual
        settings: dict[str, Any] = {
            field: jnp.where(count > 0, value, getattr(state, field))  # Keeps the old placement.
            for field, value in self._settings().items()
        }
        return WeightEmaState(count=count, **new, **settings)

    def _step(
        self, name: str, weights: Leaves, old: tuple[Any, Any], rate: jax.Array, count: jax.Array
    ) -> tuple[Any, Any]:
        schedule = self.schedules[name]
        steady = isinstance(schedule._constant, float) and schedule._constant < 1
        never_copies = steady and timing.is_fixed(self.start, 0) and not self.debias

        def home(leaf: jax.Array, before: jax.Array) -> jax.Array:
            return placement.to_host(leaf) if self.offload or placement.on_host(before) else leaf

        def fetch(leaf: Any) -> Any:
            # An array that Orbax restored to the host traces as device memory, so always ask.
            if self.offload and leaf is not None:
                return jax.device_put(leaf, jax.memory.Space.Device)
            return placement.to_device(leaf)

        def act(old: tuple[Any, Any]) -> tuple[Any, Any]:
            averages, residuals = paths.named(old[0]), paths.named(old[1])
            exact = None if never_copies else rate == 1
            for path, average in averages.items():
                seed = _seed(name, path, count) if average.dtype == jnp.bfloat16 else None
                averages[path], lost = blend.blend(
                    fetch(average), fetch(residuals.get(path)), weights[path], rate, exact, seed
                )
                if lost is not None:
                    residuals[path] = lost
            new = paths.replace(old[0], averages), paths.replace(old[1], residuals)
            return jax.tree.map(home, new, old)

        if timing.is_fixed(self.every, 1) and not schedule._skips:
            return act(old)
        return jax.lax.cond(rate > 0, act, lambda old: jax.tree.map(home, old, old), old)

    def _settings(self) -> dict[str, Any]:
        values = {"every": self.every, "start": self.start}
        return {
            **{k: np.int32(v) if isinstance(v, int) else v.astype("i4") for k, v in values.items()},
            "debias": np.bool_(self.debias),
            "offload": OFFLOADED(1) if self.offload else np.False_,
        }

    def _selected(self, tree: Any) -> Leaves:
        leaves = {
            path: leaf
            for path, leaf in paths.named(tree).items()
            if placement.is_array(leaf) or isinstance(leaf, int | float | complex)
        }
        if self.mask is None or not leaves:
            return leaves
        # An Equinox model filled with booleans is callable, yet it is a mask already.
        is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
        flags = paths.covered(tree, self.mask(tree) if is_function else self.mask)
        uncovered = [paths.show(path) for path in leaves if paths.is_hole(flags.get(path))]
        if uncovered:
            raise ValueError(
                "The mask must give True or False for every weight, or for a subtree above it."
                + listing("not covered", uncovered)
            )
        return {path: leaf for path, leaf in leaves.items() if flags[path]}

    def _storage(self, weight: jax.Array) -> Any:
        if self.dtype is not None and jnp.issubdtype(weight.dtype, jnp.floating):
            return self.dtype
        return blend.working_dtype(weight.dtype)

    def _copy(self, weight: jax.Array) -> jax.Array:
        # jnp.copy keeps the sharding under jit, and never aliases a buffer that will be donated.
        if placement.is_key(weight):
            return jnp.copy(weight)
        dtype = self._storage(weight) if blend.is_averaged(weight) else weight.dtype
        return jnp.copy(weight).astype(dtype)

    def _first_residual(self, weight: jax.Array) -> jax.Array:
        storage = self._storage(weight)
        dtype = blend.working_dtype(storage)
        lost = weight.astype(dtype) - blend.widen(weight.astype(storage), dtype)
        return jnp.where(jnp.isfinite(lost), lost, 0).astype(blend.residual_dtype(storage))


_REMEDY = (
    "Make a new state with init (set_ema carries an average over), or restore the checkpoint "
    "with jax_ema.checkpoint.restore(..., init_ema_from=...)."
)


def _as_array(leaf: Any) -> jax.Array:
    if placement.is_abstract(leaf):
        raise TypeError(
            "An average starts as a copy of real weights. For an abstract state, "
            "use jax.eval_shape(tx.init, params)."
        )
    return jnp.asarray(leaf)


def _seed(name: str, path: Path, count: jax.Array) -> jax.Array:
    leaf = jnp.uint32(zlib.crc32("/".join((name, *path)).encode()))
    return blend.mix(blend.mix(count.astype(jnp.uint32)) ^ leaf)
