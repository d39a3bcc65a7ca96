"""The settings of `ema` and `averager`, the first state, and whether a state fits them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_ema._base.state_fields import FRESH, NEW_MARK, OFFLOADED
from jax_ema._core import blend, decay, masks, splitting, timing
from jax_ema._core import state as states
from jax_ema._core.decay import Schedule, standard_promotion
from jax_ema._core.splitting import Axes, Split
from jax_ema._core.state import WeightEmaState
from jax_ema._trees import paths, placement, rounding
from jax_ema._trees.paths import Path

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
    shard_over: Axes

    @standard_promotion
    def init(self, tree: Any, is_link: bool = False) -> WeightEmaState:
        """A state whose averages are copies of the tree. A link's start again on its first call."""
        weights = {path: _as_array(leaf) for path, leaf in self._selected(tree).items()}
        if self.mask is not None and not weights:
            masks.require_excuse_for_none(self.mask, tree)
        if not any(isinstance(weight, jax.core.Tracer) for weight in weights.values()):
            for schedule in self.schedules.values():
                decay.check_ends(schedule)
        if self.shard_over:
            tree, weights = self._split(tree, weights)
        averages, residuals = {}, {}
        for name in self.schedules:
            averages[name] = self._store(tree, weights, self._copy)
            if self.compensated:
                floats = {path: w for path, w in weights.items() if blend.is_averaged(w)}
                residuals[name] = self._store(tree, floats, self._first_residual)
        return states.make_class(self.shard_over, not is_link)(
            weight_ema=averages, residual=residuals, **self._first_scalars(weights, is_link)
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
            leaves = {path: placement.to_host(leaf) for path, leaf in leaves.items()}
        return paths.replace(tree, dict.fromkeys(paths.named(tree), optax.MaskedNode()) | leaves)

    def _first_scalars(self, weights: Leaves, is_link: bool) -> Any:
        """Counters go where the weights are.

        Left uncommitted, they would compile the step twice, and Orbax would restore them onto a
        single device.
        """
        first = FRESH | {"filled_residual": NEW_MARK} if is_link else FRESH
        fresh = {field: dict.fromkeys(self.schedules, np.float32(v)) for field, v in first.items()}
        scalars = {"count": np.int32(0), **fresh, **self.list_settings()}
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
        return {path: placement.read_ref(weight) for path, weight in weights.items()}

    def skips_calls(self, name: str) -> bool:
        stride = self.schedules[name]._stride
        return not (timing.is_fixed(self.every, 1) and timing.is_fixed(stride, 1))

    def find_split(self, weights: Leaves, average: Leaves) -> Split | None:
        if not self.shard_over:
            return None
        return Split.find(self.shard_over, [*average.values(), *weights.values()])

    def slice_weights(self, weights: Leaves, average: Leaves) -> Leaves:
        """The weights, ready to meet an average that `shard_over` may have split."""
        split = self.find_split(weights, average)
        return split.slice_weights(weights, average) if split else weights

    def list_settings(self) -> dict[str, Any]:
        """The fields in which the state records them."""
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
        return rounding.working_dtype(weight.dtype)

    def _copy(self, weight: jax.Array) -> jax.Array:
        # jnp.copy keeps the sharding under jit, and never aliases a buffer that will be donated.
        if placement.is_key(weight):
            return jnp.copy(weight)
        dtype = self._storage(weight) if blend.is_averaged(weight) else weight.dtype
        return blend.copy(jnp.copy(weight), dtype)

    def _first_residual(self, weight: jax.Array) -> jax.Array:
        return blend.find_first_residual(weight, self._storage(weight))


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
    return jnp.asarray(placement.read_ref(leaf))
