"""Finds the trained weights in a checkpoint, which Orbax does not mark."""

from collections.abc import Mapping
from typing import Any

from jax_ema._core import paths, placement, readers
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._orbax.reading import Stored

USUAL_KEYS = ("params", "model")
# Optax fields that hold a tree shaped like the weights.
_OPTIMIZER_FIELDS = {"opt_state", "inner_state", "inner_states", "acc_grads", "mu", "nu", "trace"}


def outside_optimizers(stored: Stored) -> dict[Path, Any]:
    """The metadata of each array that is no part of an optimizer's state."""
    chains = {p[:-1] if p[1:] and p[-1].isdigit() else p for p in states.find(stored.tree)}
    return {
        path: leaf
        for path, leaf in paths.named(stored.tree).items()
        if placement.is_array(leaf)
        and paths.ancestor(path, chains) is None
        and _OPTIMIZER_FIELDS.isdisjoint(path[:-1])
    }


def locate(stored: Stored, parts: Mapping[Path, Any]) -> Path | None:
    """The subtree outside the optimizers that has an average's names and shapes.

    Of several, the one nearest to the state, as `params` is within one `TrainState`. None if that
    does not settle it.
    """
    outside, average = outside_optimizers(stored), readers.leaves_of(parts.values())
    first, state = next(iter(average), ()), next(iter(parts))

    def fits(at: Path) -> bool:
        found = (outside.get((*at, *path)) for path in average)
        pairs = zip(found, average.values(), strict=True)
        return all(ours is not None and ours.shape == theirs.shape for ours, theirs in pairs)

    def nearness(at: Path) -> tuple[int, bool]:
        shared = next((n for n, (a, b) in enumerate(zip(at, state, strict=False)) if a != b), 0)
        return shared, bool(at) and at[-1] in USUAL_KEYS

    starts = {p[: len(p) - len(first)] for p in outside if p[len(p) - len(first) :] == first}
    fitting = list(filter(fits, starts))
    best = [at for at in fitting if nearness(at) == max(map(nearness, fitting))]
    return best[0] if len(best) == 1 else None
