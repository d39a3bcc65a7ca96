"""The metadata that `write` leaves in a checkpoint, out of a loader's sight: a stored format."""

from collections.abc import Mapping
from typing import Any

from jax_ema._base.weights import ties, wrappers
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights
from jax_ema._files.layouts.builders import Export
from jax_ema._files.reading.proposals.metadata import FRAMEWORKS, ROLES, VERSION

_ROLE_WORDS = {role: word for word, role in ROLES.items()}
_FRAMEWORK_WORDS = {framework: word for word, framework in FRAMEWORKS.items()}


def for_weights(weights: Weights) -> dict[str, Any]:
    """The facts, as every format stores them."""
    return {
        "weights": _ROLE_WORDS[weights.role],
        "count": weights.count,
        "settings": dict(weights.settings),
        "framework": _FRAMEWORK_WORDS[weights.framework] if weights.framework else None,
        "ordered": weights.ordered,
        "parameters": weights.parameters,
        "all_parameters": weights.buffers is not None,
        "adapter": None if weights.adapter is None else dict(weights.adapter),
    }


def for_export(export: Export, weights: Weights) -> dict[str, Any]:
    metadata = {"version": VERSION, "layout": export.layout, "listed": export.listed}
    names = list(export.online or export.ema)
    if any(part in wrappers.DOUBTFUL for name in names for part in name.split(".")):
        metadata["names"] = names  # A reader would take these for wrappers.
    return metadata | for_weights(weights)


def for_notes(weights: Weights) -> dict[str, Any]:
    """For a format that has no header for them."""
    return {"notes": dict(weights._origin.notes)} if weights._origin.notes else {}


def for_ties(entries: Mapping[str, Tensor]) -> dict[str, Any]:
    """For a format that stores a tied tensor once for each name."""
    return {"twins": {name: first for first, *rest in ties.by_storage(entries) for name in rest}}
