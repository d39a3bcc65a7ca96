"""Starts and advances the state: every option, over whole trees."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ema._core import blend, branching, masks, paths, placement, splitting, timing
from jax_ema._core import state as states
from jax_ema._core.blend import Call, Window
from jax_ema._core.decay import Schedule, standard_promotion
from jax_ema._core.offloading import Pipeline
from jax_ema._core.paths import Path
from jax_ema._core.splitting import Axes, Split
from jax_ema._core.state import FRESH, OFFLOADED, WeightEmaState
from jax_ema._errors import warn

Leaves = dict[Path, Any]
_blend_leaf = jax.jit(blend.blend, inline=True)  # Traced once for each shape.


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
    shard_over: Axes

    @standard_promotion
    def init(self, tree: Any) -> WeightEmaState:
        """A state whose averages are copies of the tree."""
        weights = {path: _as_array(leaf) for path, leaf in self._selected(tree).items()}
        if masks.is_filter(self.mask) and not weights:
            raise ValueError(
                f"The mask {self.mask} matches no weight. A filter by type needs the Variables, as "
                "nnx.Optimizer and nnx.state give them, and `wrt` must include that type."
            )
        if self.shard_over:
            tree, weights = self._split(tree, weights)
        averages, residuals = {}, {}
        for name in self.schedules:
            averages[name] = self._store(tree, weights, self._copy)
            if self.compensated:
                floats = {path: w for path, w in weights.items() if blend.is_averaged(w)}
                residuals[name] = self._store(tree, floats, self._first_residual)
        return states.make_class(self.shard_over)(
            weight_ema=averages, residual=residuals, **self._first_scalars(weights)
        )

    def _split(self, tree: Any, weights: Leaves) -> tuple[Any, Leaves]:
        """The tree and its weights, annotated and placed as the average will be."""
        split = Split.find(self.shard_over, list(weights.values()))
        if split is None:
            splitting.require_mesh(self.shard_over, weights)
            return tree, weights
        return split.start(tree, weights)

    def _store(self, tree: Any, weights: Leaves, start: Callable[[jax.Array], jax.Array]) -> Any:
        """A tree with the first value for each of these weights, and holes for all others."""
        leaves = {path: start(weight) for path, weight in weights.items()}
        if self.offload and placement.has_host_memory(weights.values()):
            placement.require_host_memory()
            leaves = {path: placement.to_host(leaf) for path, leaf in leaves.items()}
        return paths.replace(tree, dict.fromkeys(paths.named(tree), optax.MaskedNode()) | leaves)

    def _first_scalars(self, weights: Leaves) -> Any:
        """Counters go where the weights are.

        Left uncommitted, they would compile the step twice, and Orbax would restore them onto a
        single device.
        """
        fresh = {field: dict.fromkeys(self.schedules, np.float32(v)) for field, v in FRESH.items()}
        scalars = {"count": np.int32(0), **fresh, **self._settings()}
        if (everywhere := placement.replicated(weights.values())) is None:
            return jax.tree.map(jnp.array, scalars)
        return jax.tree.map(lambda value: jax.device_put(value, everywhere), scalars)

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
        weights = {p: w for p, w in paths.named(tree).items() if p in average}
        if not masks.is_filter(self.mask):  # Only `init` is given the Variables that it looks at.
            weights = self._selected(tree) | weights
        problems = paths.mismatch(weights, average, ("the weights", "the average"))
        if problems:
            raise ValueError(f"The weights do not match the average's state.{problems}\n{_REMEDY}")
        return weights

    @standard_promotion
    def advance(self, weights: Leaves, state: WeightEmaState) -> WeightEmaState:
        """One call. The weights must be computed already: doing so in a branch copies the model."""
        count = optax.safe_increment(state.count)
        if split := self.find_split(weights, state):
            first = paths.named(next(iter(state.weight_ema.values())))
            weights = split.slice_weights(weights, first)
        new: dict[str, Any] = {field: {} for field in ("weight_ema", "residual", *FRESH)}
        for name, schedule in self.schedules.items():
            rate = timing.rate_of_call(schedule, count, self.every, self.start)
            acts, values = rate > 0, {"last_decay": 1 - rate, "last_rate": rate}
            before = state.filled[name], state.filled_residual[name]
            after: list[Any]
            rate, *after = (timing.debiased if self.debias else timing.undebiased)(rate, *before)
            at_start = before[0], jnp.minimum(before[1], 0)  # A copy leaves nothing of a set value.
            for field, was, now in zip(("filled", "filled_residual"), at_start, after, strict=True):
                values[field] = jnp.where(count <= self.start, was, now)
            for field, value in values.items():
                last = getattr(state, field)[name]
                new[field][name] = jnp.where(acts, value.astype(jnp.float32), last)

            old = state.weight_ema[name], state.residual.get(name)
            average, residual = self._step(
                name, weights, old, self._call(name, rate, count, before[0])
            )
            new["weight_ema"][name] = average
            if self.compensated:
                new["residual"][name] = residual
        settings: dict[str, Any] = {
            field: jnp.where(count > 0, value, getattr(state, field))  # Keeps the old placement.
            for field, value in self._settings().items()
        }
        return type(state)(count=count, **new, **settings)

    def find_split(self, weights: Leaves, state: WeightEmaState) -> Split | None:
        if not self.shard_over:
            return None
        return Split.find(self.shard_over, jax.tree.leaves((state.weight_ema, weights)))

    def _step(self, name: str, weights: Leaves, old: tuple[Any, Any], call: Call) -> Any:
        """One average and its residual, after the call."""
        averages, residuals = paths.named(old[0]), paths.named(old[1])
        stored = {path: (average, residuals.get(path)) for path, average in averages.items()}
        moves = any(map(placement.on_host, averages.values()))
        if moves or (self.offload and not _was_left_on_device(averages)):
            # A branch even if it is always taken, so that the gradients are freed before it begins.
            pipeline = Pipeline(moves or placement.has_host_memory(weights.values()))

            def run(stored: Leaves, weights: Leaves, call: Call) -> Leaves:
                return pipeline.run(functools.partial(_update_leaf, name, call), stored, weights)

            acts = _hide(call.rate > 0, call.turn)
            new = branching.run_if(acts, run, pipeline.send(stored), weights, call)
        else:
            new = self._update_on_device(name, stored, weights, call)
        return [paths.replace(old[i], {path: new[path][i] for path in new}) for i in (0, 1)]

    def _update_on_device(self, name: str, stored: Leaves, weights: Leaves, call: Call) -> Any:
        def act(stored: Leaves, weights: Leaves, call: Call) -> Leaves:
            return {
                path: _update_leaf(name, call, path, arrays, weights[path], None)
                for path, arrays in stored.items()
            }

        if timing.is_fixed(self.every, 1) and self.schedules[name]._stride == 1:
            return act(stored, weights, call)
        return branching.run_if(call.rate > 0, act, stored, weights, call)

    def _call(self, name: str, rate: jax.Array, count: jax.Array, filled: jax.Array) -> Call:
        schedule = self.schedules[name]
        steady = isinstance(schedule._constant, float) and schedule._constant < 1
        never_copies = steady and timing.is_fixed(self.start, 0) and not self.debias
        is_first = (filled == 0) & (rate > 0) & (count > self.start) if self.debias else None
        turn = (count - self.start) // jnp.maximum(self.every, schedule._stride)
        return Call(rate, None if never_copies else rate == 1, is_first, turn)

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
        return leaves if self.mask is None or not leaves else masks.select(self.mask, tree, leaves)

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


def _update_leaf(
    name: str, call: Call, path: Path, arrays: Any, weight: jax.Array, window: Window | None
) -> Any:
    average, residual = arrays
    seed = np.uint32(zlib.crc32("/".join((name, *path)).encode()))
    if window:
        return blend.blend(average, residual, weight, call, seed, window)
    return _blend_leaf(
        average, residual, weight, call, seed if average.dtype == jnp.bfloat16 else None
    )


def _as_array(leaf: Any) -> jax.Array:
    if placement.is_abstract(leaf):
        raise TypeError(
            "An average starts as a copy of real weights. For an abstract state, "
            "use jax.eval_shape(tx.init, params)."
        )
    return jnp.asarray(leaf)


def _was_left_on_device(averages: Leaves) -> bool:
    """Only on a mesh does a tracer say for sure where its array is."""
    on_mesh = [x for x in averages.values() if not jax.typeof(x).sharding.mesh.empty]
    if is_left := bool(on_mesh) and placement.has_host_memory(on_mesh):
        warn(
            "offload=True, but the average is on the device, and stays there. jax.eval_shape drops "
            "memory kinds, so restore with jax_ema.checkpoint.restore, or into a concrete state."
        )
    return is_left


def _hide(condition: jax.Array, turn: jax.Array) -> jax.Array:
    """The condition, in a form that XLA cannot work out while it compiles."""
    return condition & (turn > np.iinfo(np.int32).min)
