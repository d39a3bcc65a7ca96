"""What `jax-ema inspect` shows, as a view of the decision."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import wrappers
from jax_ema._files.index import siblings
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.layouts import table
from jax_ema._files.layouts.claims import Bookkeeping
from jax_ema._files.optimizers import chain_source, frozen_names, optimizer_states
from jax_ema._files.optimizers.optimizer_states import Optimizer
from jax_ema._files.reading.checks import batch_statistics, debiasing, refusals
from jax_ema._files.reading.naming import name_recovery
from jax_ema._files.reading.naming.model_names import NamesNeeded
from jax_ema._files.reading.result import Average, Decision
from jax_ema._files.reading.views import cautions, weight_facts
from jax_ema._files.reading.views.checkpoint import Checkpoint

_MECHANICS = ("foreach", "capturable", "differentiable", "fused")  # These change no result.


def make(ckpt: Checkpoint) -> dict[str, Any]:
    """As values that JSON can hold."""
    decision = ckpt._decision
    index, averages = decision.index, list(decision.averages.values())
    found: dict[str, Any] = {"copies": [], "warnings": [], "needs_like": False}
    for name, average in decision.averages.items():
        _add_average(found, decision, name, average)
    if not decision.without_layers().averages:
        _add_usual(found, decision)
    found["warnings"] += cautions.for_file(decision)
    found["warnings"] += [average.idle for average in decision.idle.values()]
    optimizers = optimizer_states.read_all(index.whole)
    main = decision.default or next(iter(averages), None)
    preset = (main and main.claim.bookkeeping.preset) or table.get(decision.layout).preset
    return found | {
        "path": str(index.path),
        "framework": ckpt.framework,
        "step": ckpt.step,
        "parts": list(map(dataclasses.asdict, ckpt.parts)),
        "container": index.contents.format,
        "layout": decision.layout,
        "names": list(decision.averages),
        "default": next((k for k, a in decision.averages.items() if a is decision.default), None),
        "preset": preset and f"jax_ema.presets.{preset}",
        "optimizers": list(map(_describe_optimizer, optimizers)),
        "chain": _write_chain(decision, optimizers, preset, main),
        "components": index.whole.contents.components,
        "is_tentative": decision.usual is not None and bool(decision.without_layers().averages),
    }


def _add_average(found: dict[str, Any], decision: Decision, name: str, average: Average) -> None:
    copies, names, clean = average.copies, average.names, None
    try:
        cause = refusals.for_average(decision, average) or refusals.for_trained(decision, average)
        found["warnings"] += [cause] if cause else []
        if copies.trained and not copies.is_exchanged:
            names.require_fit(names.averaged, names.trained)
        found["warnings"] += [*cautions.for_average(average), *cautions.for_probable(average)]
        clean = names.trained or names.averaged
        batch_statistics.choose(average, debiasing.correct(average, decision.stated.decay), None)
    except CheckpointError as error:
        found["warnings"].append(str(error))
        found["needs_like"] |= isinstance(error, NamesNeeded)
    stored = _describe_copy(copies.average, clean, average.claim.bookkeeping)
    found["copies"].append(stored | {"role": "ema", "name": name})
    if copies.trained:
        trained = _describe_copy(copies.trained, clean, Bookkeeping())
        if copies.trained.index.path != copies.average.index.path:
            trained["at"] += f" in {copies.trained.index.path.name}"
        found["copies"].append(trained | {"role": "online", "name": name})


def _add_usual(found: dict[str, Any], decision: Decision) -> None:
    usual, clean = decision.usual, None
    assert usual is not None
    if cause := refusals.for_usual(decision, usual):
        found["warnings"].append(cause)
    elif usual.role != "online":
        unsure = "the file does not say whether its weights are averaged or trained."
        found["warnings"] += cautions.for_rivals(usual) or [unsure]
    try:
        clean = weight_facts.name_sole(usual, decision.stated.like)
    except CheckpointError as error:
        found["warnings"].append(str(error))
    role = "online" if usual.role == "online" else "unlabelled"
    found["copies"].append(
        _describe_copy(usual.weights, clean, Bookkeeping()) | {"role": role, "name": None}
    )
    if beside := siblings.list_averages(decision.index):
        found["warnings"].append(f"by its name, an average lies beside it: {', '.join(beside)}.")


def _describe_copy(
    copy: Candidate, clean: Iterable[str] | None, stored: Bookkeeping
) -> dict[str, Any]:
    """`clean` are its model's names without wrappers, if they could be found."""
    tensors, index = copy.tensors.values(), copy.index
    at = index.show(copy.location)
    removed = _count_wrappers(copy.tensors) - _count_wrappers(clean) if clean else ()
    return {
        "at": at.removesuffix("/*") if index.is_jax else at,
        "file": str(index.path),
        "tensors": len(tensors),
        "values": sum(tensor.size for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "dtypes": {str(k): n for k, n in collections.Counter(t.dtype for t in tensors).items()},
        "count": stored.count,
        "wrappers": sorted(removed),
        "settings": {key: _for_json(value) for key, value in stored.settings.items()},
    }


def _count_wrappers(names: Iterable[str]) -> collections.Counter[str]:
    segments = (segment for name in names if "mod" in name for segment in name.split("."))
    return collections.Counter(s for s in segments if s in wrappers.CERTAIN + wrappers.DOUBTFUL)


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for group in optimizer.groups:  # A flattened optimizer repeats its settings for each parameter.
        settings = {k: _for_json(v) for k, v in group.settings.items() if k not in _MECHANICS}
        row = {"kind": group.kind, "settings": settings, "parameters": 0}
        groups.setdefault(repr(row), row)["parameters"] += len(group.positions)
    return {"at": optimizer.location, "groups": list(groups.values())}


def _write_chain(
    decision: Decision, optimizers: list[Optimizer], preset: str | None, average: Average | None
) -> str | None:
    if len(optimizers) != 1 and not optimizer_states.includes_muon(optimizers):
        return None  # Any other two optimizers are two models', and no one chain.
    settings = average.claim.bookkeeping.settings if average else None
    model = decision.first_model
    frozen = _list_frozen(optimizers, model)
    return chain_source.write(optimizers, model.tensors, frozen, preset, settings)


def _list_frozen(optimizers: list[Optimizer], model: Candidate) -> list[str]:
    """Nothing, unless the file settles which parameter is which."""
    try:
        weights = name_recovery.remove_wrappers(model, None)
        is_ordered = name_recovery.is_ordered(model) is not False
        return frozen_names.list_prefixes(optimizers, weights, is_ordered)
    except CheckpointError:
        return []


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, tuple):
        return list(map(_for_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
