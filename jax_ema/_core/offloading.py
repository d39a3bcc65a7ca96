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

from jax_ema._base.errors import warn
from jax_ema._trees import placement
from jax_ema._trees.paths import Path
from jax_ema._trees.rounding import Window

# From a leaf's path, its stored arrays, its weight and its window to the new stored arrays.
Update = Callable[[Path, Any, jax.Array, Window | None], Any]
Cut = tuple[tuple[int, ...], int, int]
_PIECES = 48  # Of the model. One comes in while another goes out.
_FEWEST_ELEMENTS = 2**16  # A smaller transfer is mostly latency.
_TILE_ROWS, _TILE_COLUMNS = 16, 128


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`moves` is False on a CPU, whose host memory is its device memory."""

    moves: bool

    def run(
        self, update: Update, stored: dict[Path, Any], weights: dict[Path, Any], reads: bool = True
    ) -> dict[Path, Any]:
        """The stored arrays of every leaf, after the update.

        Unless it `reads`, the update looks only at their types, and nothing is fetched.
        """

        def move(path: Path, arrays: Any, weight: jax.Array, window: Window | None) -> Any:
            return self.send(update(path, self._fetch(arrays) if reads else arrays, weight, window))

        sizes = {path: weights[path].size for path in stored}
        piece = max(sum(sizes.values()) // _PIECES, _FEWEST_ELEMENTS)
        done: list[dict[Path, Any]] = []
        was_large = False
        for group in _group(sizes, piece):
            old = {path: stored[path] for path in group}
            is_large = sizes[group[0]] > piece
            # A group may come in while the one before it goes out, unless either is large. It
            # waits for the two before that, and so for all the earlier ones.
            awaited = slice(-3, None if is_large or was_large else -1)
            if done[awaited]:
                old, done[awaited] = lax.optimization_barrier((old, done[awaited]))
            done.append({p: _advance(move, p, old[p], weights[p], piece) for p in group})
            was_large = is_large
        return {path: arrays for group in done for path, arrays in group.items()}

    def send(self, arrays: Any) -> Any:
        return jax.tree.map(placement.to_host, arrays) if self.moves else arrays

    def _fetch(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: placement.to_device(array, self.moves), arrays)


def find_pipeline(
    offload: bool, stored: dict[Path, Any], weights: dict[Path, Any]
) -> Pipeline | None:
    """How an offloaded average is updated. None if it is on the device."""
    averages = [average for average, _ in stored.values()]
    if any(map(placement.on_host, averages)):
        return Pipeline(moves=True)
    if not offload:
        return None
    # Only on a mesh does a tracer say for sure where its array is.
    on_mesh = [x for x in averages if not jax.typeof(x).sharding.mesh.empty]
    if on_mesh and placement.has_host_memory(on_mesh):
        warn(
            "offload=True, but the average is on the device, and stays there. jax.eval_shape drops "
            "memory kinds, so restore with jax_ema.checkpoint.restore, or into a concrete state."
        )
        return None
    return Pipeline(moves=placement.has_host_memory(weights.values()))


def _advance(move: Update, path: Path, stored: Any, weight: jax.Array, piece: int) -> Any:
    """Moves one leaf's arrays, slice by slice if it is large."""
    cut = _choose_cut(weight, piece)
    if cut is None:
        return move(path, stored, weight, None)
    view, axis, width = cut

    def advance_slice(stored: Any, start: Any, size: int) -> Any:
        def take(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)

        def put(array: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(
                array, new, start, axis, allow_negative_indices=False
            )

        old, window = jax.tree.map(take, stored), Window(view, axis, start)
        return jax.tree.map(put, stored, move(path, old, take(weight.reshape(view)), window))

    whole, rest = divmod(view[axis], width)
    stored = jax.tree.map(lambda array: array.reshape(view), stored)
    stored = lax.fori_loop(0, whole, lambda i, s: advance_slice(s, i * width, width), stored)
    stored = advance_slice(stored, whole * width, rest) if rest else stored
    return jax.tree.map(lambda array: array.reshape(weight.shape), stored)


def _group(sizes: dict[Path, int], piece: int) -> list[list[Path]]:
    """Runs of leaves that together are no larger than a piece. A large leaf is alone in its own."""
    groups: list[list[Path]] = []
    total = 0
    for path, size in sizes.items():
        if not groups or total + size > piece:
            groups.append([])
            total = 0
        groups[-1].append(path)
        total += size
    return groups


def _choose_cut(weight: jax.Array, piece: int) -> Cut | None:
    """A shape to view the leaf in, the axis of it to slice, and the slices' width.

    Which axis is sharded is often unknown while tracing. So the axis is first split in as many
    parts as there could be shards, and each slice takes the same rows of every part.
    """
    if weight.size <= piece or placement.is_key(weight):
        return None
    options = filter(None, (_cut_along(weight, axis, piece) for axis in range(weight.ndim)))
    _, cut = min(options, key=lambda option: option[0], default=(0, None))
    return cut


def _cut_along(weight: jax.Array, axis: int, piece: int) -> tuple[int, Cut] | None:
    """The size of a slice along this axis, and its cut. None if the axis allows none."""
    parts = _count_possible_shards(weight, axis)
    rows, step = weight.shape[axis] // parts, _step_along(weight.shape, axis)
    width = max(rows * piece // weight.size // step, 1) * step
    if width >= rows or rows % step or (parts > 1 and axis == weight.ndim - 1):
        return None
    size = max(weight.size * width // rows, piece)
    if parts == 1:
        return size, (weight.shape, axis, width)
    return size, ((*weight.shape[:axis], parts, rows, *weight.shape[axis + 1 :]), axis + 1, width)


def _count_possible_shards(weight: jax.Array, axis: int) -> int:
    sharding, length = jax.typeof(weight).sharding, weight.shape[axis]
    parts = math.gcd(length, sharding.mesh.size) if sharding.mesh.auto_axes else 1
    if sharding.mesh.explicit_axes:
        parts *= length // sharding.shard_shape(weight.shape)[axis]
    return parts


def _step_along(shape: tuple[int, ...], axis: int) -> int:
    """A TPU stores two axes in tiles, which a slice must not cut.

    They are the last two where those fill their tiles, and may otherwise be any.
    """
    is_usual = len(shape) > 1 and shape[-1] % _TILE_COLUMNS == shape[-2] % _TILE_ROWS == 0
    if not is_usual or axis == len(shape) - 1:
        return _TILE_COLUMNS if len(shape) > 1 else _TILE_COLUMNS * _TILE_ROWS
    return _TILE_ROWS if axis == len(shape) - 2 else 1
