"""The models that a checkpoint keeps beside the chosen one, as a predictor beside its encoder.

One optimizer often trains them all. Together they are one model, with each key as a prefix.
"""

import dataclasses
from collections.abc import Collection, Mapping

from jax_ema._base import keywords
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Weights
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import is_within_any, last, parent
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.naming import name_recovery
from jax_ema._files.reading.result import Decision
from jax_ema.pytorch._runs import schedulers


def find(decision: Decision, model: Candidate) -> dict[str, Candidate]:
    """The model and its companions by their keys, in the file's order. Nothing, if it has none."""
    index = model.index
    if not model.location or not index.is_state_dict(model.location):
        return {}
    others = [*optimizer_states.locate(index), *schedulers.locate(index)]
    others += [average.copies.average.location for average in decision.averages.values()]
    found = {}
    for location in index.children(parent(model.location)):
        candidate = Candidate(index, location)
        if location == model.location:
            found[last(location)] = model
        elif _is_model(candidate) and not is_within_any(location, others):
            found[last(location)] = candidate
    return found if len(found) > 1 else {}


def _is_model(candidate: Candidate) -> bool:
    is_plain = len(candidate.tensors) == len(candidate.entries) and candidate.has_weights()
    is_named_average = keywords.says_ema(last(candidate.location))
    return candidate.index.is_state_dict(candidate.location) and is_plain and not is_named_average


def add_prefix(key: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{key}.{name}" if key else name: tensor for name, tensor in tensors.items()}


def join(models: Mapping[str, Candidate], own_key: str, own: Weights) -> Weights:
    """One state dict of them all. `own` are the weights at `own_key`."""
    tensors: Tensors = {}
    for key, model in models.items():
        part = own.tensors if key == own_key else name_recovery.remove_wrappers(model, None)
        tensors |= add_prefix(key, part)
    return dataclasses.replace(own, tensors=tensors, parameters=None, buffers=None)


def keep_named(
    models: Mapping[str, Candidate], own_key: str, own: Weights, names: Collection[str]
) -> dict[str, Candidate]:
    """Those whose keys are among `names`, if the model's own is and some other's."""
    children = {name.partition(".")[0] for name in own}
    kept = {key: model for key, model in models.items() if key in names and key not in children}
    return kept if own_key in kept and len(kept) > 1 else {}
