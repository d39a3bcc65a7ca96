"""The step counters in an Optax state."""

from typing import Any

from jax_ema._core import state as states
from jax_ema._trees import paths
from jax_ema._trees.paths import Path
from jax_ema.pytorch._runs import moments, torch_run

_COUNTERS = ("count", "gradient_step")


def locate(state: Any) -> dict[Path, bool]:
    """Each counter outside the average, and whether it corrects the bias of some moments."""
    ours, owners = states.find(state), moments.list_states(state)
    return {
        path: path[:-1] in owners
        for path, leaf in paths.named(state).items()
        if path[-1] in _COUNTERS
        and not torch_run.is_inexact(leaf)
        and paths.ancestor(path, ours) is None
    }


def count_updates(state: Any) -> int | None:
    """By the counter that corrects the moments' bias, if there is one."""
    own = [path for path, corrects in locate(state).items() if corrects]
    return int(paths.named(state)[own[0]]) if own else None


def needs_step(state: Any) -> bool:
    """Lion and Muon count their steps too, but hardly depend on that."""
    owners = moments.list_states(state)
    idle = ("ScaleByLionState", "MuonState")
    return any(type(owners.get(path[:-1])).__name__ not in idle for path in locate(state))
