"""Schedule-free optimizers, whose average is not stored but follows from what is.

They keep a sequence `z` and its average `x`, and train at `y = (1 - beta) * z + beta * x`. The
model holds `y`, or in evaluation mode `x`, and the optimizer holds `z`.
"""

from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor, cast
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Copies, Finding
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer

_UNKNOWN_MODE = (
    "its schedule-free optimizer stores neither its momentum nor whether it was in evaluation "
    "mode. If optimizer.eval() came before the save, the model's own weights are the average: "
    "take them with at= (--at)."
)


def find(index: Index) -> list[Finding]:
    if index.is_jax:
        states = (at for at in index.holders("weight_sum") if index.has(at, "z", "b1"))
        return [_read_optax(index, state) for state in states]
    if "z" not in index.by_leaf:
        return []
    found = optimizer_states.read_all(index)
    return [_read_torch(index, o) for o in found if any("z" in slot for slot in o.slots)]


def _read_optax(index: Index, state: str) -> Claim:
    beta, steps = index.value(state, "b1"), index.count(state, "step_count")
    copies = Copies(
        Candidate(index, join(state, "z")), derive=lambda y, z: _mix(y, z, _to_average(beta))
    )
    bookkeeping = Bookkeeping(steps and steps - 1)  # Optax counts from 1.
    return Claim(copies, join(state, "z"), bookkeeping, search="required")


def _read_torch(index: Index, optimizer: Optimizer) -> Claim:
    first = optimizer.groups[0]
    # A wrapper leaves its groups as its base optimizer made them, but for two counters.
    is_wrapper = first.settings.keys().isdisjoint({"warmup_steps", "train_mode"})
    # The forms that take a closure have no modes, and always leave the average in the model.
    copies = _describe_copies(index, optimizer, first.settings.get("train_mode", is_wrapper))
    return Claim(
        copies,
        copies.average.location,
        Bookkeeping(index.count(first.location, "k")),
        search="required",
        gap=_UNKNOWN_MODE if is_wrapper else None,
    )


def _describe_copies(index: Index, optimizer: Optimizer, is_training: bool) -> Copies:
    only, sizes = optimizer.list_field("z")
    betas = {
        optimizer.slots[position].get("z"): _read_beta(group)
        for group in optimizer.groups
        for position in group.positions
    }
    share = _to_average if is_training else _to_trained
    return Copies(
        Candidate(index, join(optimizer.location, "state"), only=only),
        naming="model" if optimizer.names else "position",
        is_exchanged=not is_training,
        derive=lambda weight, z: _mix(weight, z, share(betas[z])),
        group_sizes=sizes,
    )


def _read_beta(group: Group) -> float | None:
    betas = group.settings.get("betas")
    beta = betas[0] if isinstance(betas, tuple) and betas else group.settings.get("momentum")
    return beta if isinstance(beta, int | float) else None


def _to_average(beta: float | None) -> float:
    return 1 - 1 / _require_beta(beta)


def _to_trained(beta: float | None) -> float:
    return 1 - _require_beta(beta)


def _require_beta(beta: float | None) -> float:
    if not isinstance(beta, int | float) or not 0 < beta <= 1:
        raise CheckpointError(
            f"its schedule-free optimizer has the momentum {beta}, so its average cannot be worked "
            "out. Take the model's own weights with at= (--at)."
        )
    return beta


def _mix(weight: Tensor, z: Tensor, share: float) -> Tensor:
    """The weight, moved toward `z` by this share of the way."""
    if not dtypes.is_float(weight.dtype):
        return weight

    def load() -> np.ndarray:
        wide: np.dtype[Any] = np.dtype("float64" if weight.dtype.itemsize > 4 else "float32")
        own, toward = weight.load().astype(wide), z.load().astype(wide)
        toward -= own
        toward *= share
        return cast("a weight", np.asarray(own + toward), weight.dtype)

    return Tensor(weight.dtype, weight.shape, load)
