"""Settles where the batch statistics of a sweep's candidates come from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from jax_ema._base.errors import ArgumentError
from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights.tensors import Tensors
from jax_ema._core import statistics
from jax_ema._core.statistics import Forward
from jax_ema._files.reading.checks import batch_statistics
from jax_ema.posthoc import _torch_models
from jax_ema.posthoc._runs import Run, StoredAverage

Batches = Iterable[Any] | Literal[False] | None


def choose(run: Run, like: Any, batches: Batches, forward: Forward | None) -> Callable[[Any], Any]:
    """The function that readies a candidate for `evaluate`."""
    is_files_form = like is None or _torch_models.is_module_or_state_dict(like)
    if batches is None and (
        _has_statistics(run) if is_files_form else statistics.has_statistics(like)
    ):
        raise ArgumentError(
            "The model has batch-norm statistics, which suit the trained weights and so favour "
            "narrow averages. To estimate them for each candidate, pass training data as batches= "
            "(--batches), and the model as like= (--model). If your function does that itself, or "
            "they do not depend on the weights, pass batches=False (--keep-statistics)."
        )
    if batches is None or batches is False:
        return lambda model: model
    again = list(batches) if isinstance(batches, Iterator) else batches
    if is_torch(like, "Module"):
        return _torch_models.make_renewer(again, forward)
    if is_files_form:
        raise ArgumentError("batches needs the model that runs them. Pass it as like= (--model).")
    return lambda model: statistics.update_bn(model, again, forward)


def _has_statistics(run: Run) -> bool:
    """Those that stay the same throughout the run are frozen, and suit any of its averages."""
    last = run._stored[-1]
    first = next(one for one in run._stored if one.name == last.name)
    early, late = _list_variances(first), _list_variances(last)
    return any(name in early and not early[name].equals(late[name]) for name in late)


def _list_variances(stored: StoredAverage) -> Tensors:
    weights = stored.open()
    apart = {name: t for name, t in weights._origin.rest.items() if "batch_stats" in name}
    tensors = apart | dict(weights.tensors)
    return {name: tensors[name] for name in batch_statistics.list_layers(tensors)}
