"""What there is to say about a checkpoint, from its index and a few of its values."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.names import NamesNeeded
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensors


def make(tree: Tree, layout: str, pairs: Mapping[str, Pair]) -> dict[str, Any]:
    copies: list[dict[str, Any]] = []
    warnings: list[str] = []
    needs_like = False
    for name, pair in pairs.items():
        try:
            warnings += _check(pair)
            needs_like |= bool(pair.copies.ema and pair.averaged.doubt)
            copies += _summaries(name, pair, pair.online or pair.averaged.tensors)
        except CheckpointError as error:
            warnings.append(str(error))
            needs_like |= isinstance(error, NamesNeeded)
            copies += _summaries(name, pair, None)
    preset = FAMILIES[layout].preset if layout in FAMILIES else None
    return {
        "path": str(tree.path),
        "container": tree.contents.container,
        "layout": layout,
        "names": [name for name, pair in pairs.items() if pair.copies.ema],
        "copies": copies,
        "preset": preset and f"jax_ema.presets.{preset}",
        "warnings": warnings,
        "needs_like": needs_like,
    }


def _check(pair: Pair) -> list[str]:
    if pair.copies.weights:
        return ["the file does not say whether its weights are averaged or trained."]
    if not pair.copies.ema:
        return []
    if pair.copies.online and not pair.copies.exchanged:
        pair.require_fit(pair.averaged.tensors, pair.online)
    return doubts(pair, pair.averaged.tensors)


def doubts(pair: Pair, average: Tensors) -> list[str]:
    """What to tell whoever takes the average."""
    return list(filter(None, (*pair.copies.doubts, pair.averaged.doubt, _stale(pair, average))))


def _stale(pair: Pair, average: Tensors) -> str | None:
    layers = (name.removesuffix("running_var") for name in average if name.endswith("running_var"))
    stale = [
        at for at in layers if _is_untouched(average, at) and not _is_untouched(pair.online, at)
    ]
    if not stale:
        return None
    remedy = "Estimate them again by running the model on training data"
    if pair.online:
        remedy = 'ema(buffers="online") (--buffers online) takes the trained ones'
    names = listing("layers", (layer.rstrip(".") for layer in stale))
    return f"the average's batch-norm statistics were never updated. {remedy}.{names}"


def _is_untouched(weights: Tensors, layer: str) -> bool:
    first = {layer + "running_mean": 0, layer + "running_var": 1}
    return all(name in weights and (weights[name].load() == v).all() for name, v in first.items())


def _summaries(name: str, pair: Pair, clean: Tensors | None) -> Iterator[dict[str, Any]]:
    copies, kept = pair.copies, _wrappers_in(clean or {})
    for role, place in (
        ("ema", copies.ema),
        ("online", copies.online),
        ("unlabelled", copies.weights),
    ):
        if place is None:
            continue
        tensors, tree = place.tensors.values(), place.tree
        at = str(place).removesuffix("/*") if tree.is_jax else str(place)
        is_apart = copies.ema and tree.path != copies.ema.tree.path
        yield {
            "role": role,
            "name": name if copies.ema else None,
            "at": f"{at} in {tree.path.name}" if is_apart else at,
            "file": str(tree.path),
            "tensors": len(tensors),
            "values": sum(tensor.size for tensor in tensors),
            "bytes": sum(tensor.nbytes for tensor in tensors),
            "dtypes": {str(k): n for k, n in collections.Counter(t.dtype for t in tensors).items()},
            "count": copies.count if role == "ema" else None,
            "wrappers": sorted(_wrappers_in(place.tensors) - kept) if clean else [],
            "settings": {k: _finite(v) for k, v in copies.settings.items() if role == "ema"},
        }


def _wrappers_in(names: Tensors) -> collections.Counter[str]:
    segments = (part for name in names if "mod" in name for part in name.split("."))
    return collections.Counter(s for s in segments if s in wrappers.CERTAIN + wrappers.DOUBTFUL)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
