"""Updates an average that lives in host memory, with little of it on the device at a time.

Left alone, XLA fetches every leaf at once. So small leaves go in groups that wait for one another,
and a large leaf goes slice by slice.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_ema._core import placement
from jax_ema._core.blend import Window
from jax_ema._core.paths import Path

# From a leaf's path, its stored arrays, its weight and its window to the new stored arrays.
Update = Callable[[Path, Any, jax.Array, Window | None], Any]
_PIECES = 48  # Of the model. Two come in while two go out.
_FEWEST_ELEMENTS = 2**16  # A smaller transfer is mostly latency.
_TILE_ROWS, _TILE_COLUMNS = 16, 128


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`moves` is False on a CPU, whose host memory is its device memory."""

    update: Update
    moves: bool

    def run(self, stored: dict[Path, Any], weights: dict[Path, Any]) -> dict[Path, Any]:
        piece = max(sum(weights[path].size for path in stored) // _PIECES, _FEWEST_ELEMENTS)
        groups: list[list[Path]] = [[]]
        size = 0
        for path in stored:
            if groups[-1] and size + weights[path].size > piece:
                groups, size = [*groups, []], 0
            groups[-1].append(path)
            size += weights[path].size
        done: list[dict[Path, Any]] = []
        was_large = False
        for group in groups:
            old = {path: stored[path] for path in group}
            is_large = weights[group[0]].size > piece if group else False
            wait = 1 if is_large or was_large else 2
            if len(done) >= wait:
                old, done[-wait:] = lax.optimization_barrier((old, done[-wait:]))
            done.append({p: self._advance(p, old[p], weights[p], piece) for p in group})
            was_large = is_large
        return {path: arrays for group in done for path, arrays in group.items()}

    def send(self, arrays: Any) -> Any:
        return jax.tree.map(placement.to_host, arrays) if self.moves else arrays

    def _fetch(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: placement.to_device(array, self.moves), arrays)

    def _advance(self, path: Path, stored: Any, weight: jax.Array, piece: int) -> Any:
        cut = _choose_cut(weight, piece)
        if cut is None:
            return self.send(self.update(path, self._fetch(stored), weight, None))
        view, axis, width = cut

        def advance_slice(stored: Any, start: Any, size: int) -> Any:
            def take(array: jax.Array) -> jax.Array:
                return lax.dynamic_slice_in_dim(
                    array, start, size, axis, allow_negative_indices=False
                )

            def put(array: jax.Array, new: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(
                    array, new, start, axis, allow_negative_indices=False
                )

            old, window = self._fetch(jax.tree.map(take, stored)), Window(view, axis, start)
            new = self.update(path, old, take(weight.reshape(view)), window)
            return jax.tree.map(put, stored, self.send(new))

        whole, rest = divmod(view[axis], width)
        stored = jax.tree.map(lambda array: array.reshape(view), stored)
        stored = lax.fori_loop(0, whole, lambda i, s: advance_slice(s, i * width, width), stored)
        stored = advance_slice(stored, whole * width, rest) if rest else stored
        return jax.tree.map(lambda array: array.reshape(weight.shape), stored)


def _choose_cut(weight: jax.Array, piece: int) -> tuple[tuple[int, ...], int, int] | None:
    """A shape to view the leaf in, the axis of it to slice, and the slices' width.

    Which axis is sharded is often unknown while tracing. So the axis is first split in as many
    parts as there could be shards, and each slice takes the same rows of every part.
    """
    if weight.size <= piece or placement.is_key(weight):
        return None
    sharding, options = jax.typeof(weight).sharding, []
    for axis, length in enumerate(weight.shape):
        parts = math.gcd(length, sharding.mesh.size) if sharding.mesh.auto_axes else 1
        parts *= (
            length // sharding.shard_shape(weight.shape)[axis] if sharding.mesh.explicit_axes else 1
        )
        rows, step = length // parts, _step_along(weight.shape, axis)
        width = max(rows * piece // weight.size // step, 1) * step
        if width < rows and rows % step == 0 and (parts == 1 or axis < weight.ndim - 1):
            split = (parts, rows) if parts > 1 else (rows,)
            view = (*weight.shape[:axis], *split, *weight.shape[axis + 1 :])
            size = max(weight.size * width // rows, piece)
            options.append((size, view, axis + (parts > 1), width))
    return min(options, key=lambda option: option[0])[1:] if options else None


def _step_along(shape: tuple[int, ...], axis: int) -> int:
    """A TPU stores two axes in tiles, which a slice must not cut.

    They are the last two where those fill their tiles, and may otherwise be any.
    """
    is_usual = len(shape) > 1 and shape[-1] % _TILE_COLUMNS == shape[-2] % _TILE_ROWS == 0
    if not is_usual or axis == len(shape) - 1:
        return _TILE_COLUMNS if len(shape) > 1 else _TILE_COLUMNS * _TILE_ROWS
    return _TILE_ROWS if axis == len(shape) - 2 else 1
