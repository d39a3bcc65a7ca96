"""Where one Optax state cannot treat each parameter as PyTorch's optimizer did."""

import collections
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.index import values
from jax_ema._files.optimizers import frozen_names, param_order
from jax_ema._files.optimizers.optimizer_states import Optimizer
from jax_ema.pytorch._runs.changes import Difference, show_names
from jax_ema.pytorch._runs.torch_run import Parameter, TorchRun
from jax_ema.pytorch._runs.tx_probe import Probe

_Copies = tuple[Tensor, Tensor, Tensor]  # A weight, its average and its momentum.
_SAME_CORRECTION = 0.01  # Relative, of Adam's step.
_MOST_ALIKE = 1024  # Each is held against each other.
# Chance gives n values a cosine of 1 / sqrt(n), and a large model has many pairs to try it on.
_CLEAR_DEVIATIONS, _CLEAR_FACTOR = 6.0, 3.0


def list_frozen(
    run: TorchRun, parameters: Mapping[str, Parameter], probe: Probe
) -> Iterator[Difference]:
    """The weights that tx trains, though PyTorch's optimizer lacks them or never updated them."""
    untrained, frozen = run.weights.keys() - _list_trained(parameters), list[str]()
    for unit, slot in run.plan.slots():
        names = untrained.intersection(run.plan.norms.get(slot.name, (slot.name,)))
        if names and any(probe.trains(leaf.key) for leaf in unit.leaves):
            frozen += sorted(names)
    if frozen:
        yield Difference(
            "frozen",
            f"PyTorch did not train {show_names(list(dict.fromkeys(frozen)))}, and tx does; freeze "
            "such weights with wrt=, or with optax.partition and optax.set_to_zero",
        )


def _list_trained(parameters: Mapping[str, Parameter]) -> list[str]:
    return frozen_names.list_trained({k: (own.group, own.slot) for k, own in parameters.items()})


def list_other_corrections(parameters: Mapping[str, Parameter]) -> Iterator[Difference]:
    """Adam corrects each parameter by its own count of steps, and Optax keeps one for all."""
    counts = {name: own.steps for name, own in parameters.items() if own.steps is not None}
    most = max(counts.values(), default=0)
    if behind := [
        k for k, count in counts.items() if _corrects_otherwise(parameters[k], count, most)
    ]:
        yield Difference(
            "steps",
            f"{show_names(behind)} took {counts[behind[0]]} steps where others took {most}, and "
            "Optax has one bias correction for all",
        )


def _corrects_otherwise(parameter: Parameter, own: int, most: int) -> bool:
    betas = parameter.group.settings.get("betas")
    if own == most or not isinstance(betas, tuple) or len(betas) != 2:
        return False
    ours, theirs = (
        math.sqrt(1 - betas[1] ** (n + 1)) / (1 - betas[0] ** (n + 1)) for n in (own, most)
    )
    return not math.isclose(ours, theirs, rel_tol=_SAME_CORRECTION)


def require_own_moments(
    run: TorchRun, found: list[Optimizer], parameters: Mapping[str, Parameter]
) -> None:
    """Holds an assumed order against the values: a weight leads its average along its momentum."""
    for group in _group_by_shape(run, parameters).values():
        if 1 < len(group) <= _MOST_ALIKE and (pair := _find_mix_up(group)):
            cause = f"the usual order would give {pair[0]} what looks like the state of {pair[1]}"
            raise param_order.ask_for_names(sum(len(o.slots) for o in found), cause)


def _group_by_shape(
    run: TorchRun, parameters: Mapping[str, Parameter]
) -> dict[Shape, dict[str, _Copies]]:
    if run.average is None or run.models or run.average.copies.derive:
        return {}
    try:
        averaged = run.average.names.averaged
    except CheckpointError:  # It is raised again if tx wants the average.
        return {}
    groups: dict[Shape, dict[str, _Copies]] = collections.defaultdict(dict)
    for name, average in averaged.items():
        parameter = parameters.get(run.names.get(name, ""))
        slot = parameter.slot if parameter else {}
        momentum = slot.get("exp_avg") or slot.get("momentum_buffer")
        if momentum and momentum.shape == average.shape:
            groups[average.shape][name] = (run.stored.tensors[name], average, momentum)
    return groups


def _find_mix_up(group: Mapping[str, _Copies]) -> tuple[str, str] | None:
    """A weight whose supposed momentum fits another weight, and neither's own fits itself."""
    weights, averages, moments = (
        np.array([values.take_finite(own[at], values.GLANCE) for own in group.values()])
        for at in range(3)
    )
    cosines = _normalize(-np.sign(moments)) @ _normalize(np.sign(weights - averages)).T
    names, own = list(group), np.abs(np.diag(cosines))
    chance = _CLEAR_DEVIATIONS / math.sqrt(weights.shape[1] or 1)
    mixed = np.argwhere(cosines > np.maximum(_CLEAR_FACTOR * np.maximum.outer(own, own), chance))
    return (names[mixed[0, 0]], names[mixed[0, 1]]) if len(mixed) else None


def _normalize(rows: np.ndarray) -> np.ndarray:
    scaled: np.ndarray = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return scaled
