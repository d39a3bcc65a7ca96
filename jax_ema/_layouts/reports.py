"""What there is to say about a checkpoint, from its index and a few of its values."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._formats import members
from jax_ema._layouts import chains, optimizers, review, values, words
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.names import NamesNeeded
from jax_ema._layouts.optimizers import Optimizer
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.parts import locate
from jax_ema._layouts.tree import Tree
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensors

_MECHANICS = ("foreach", "capturable", "differentiable", "fused")  # These change no result.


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
    presets = (pair.copies.preset for pair in pairs.values())
    preset = next(filter(None, presets), FAMILIES[layout].preset if layout in FAMILIES else None)
    has_average = any(pair.copies.ema for pair in pairs.values())
    warnings += file_doubts(tree, has_average)
    if beside := [] if has_average else averages_beside(tree):
        warnings.append(f"by its name, an average lies beside it: {', '.join(beside)}.")
    found = read_optimizers(tree.whole)
    # Any other two optimizers are two models', and no one chain.
    stepping = found if len(found) == 1 or optimizers.includes_muon(found) else []
    weights = next(iter(pairs.values())).copies.model.tensors if stepping else {}
    averages = (pair.copies.settings for pair in pairs.values() if pair.copies.ema)
    return {
        "path": str(tree.path),
        "container": tree.contents.container,
        "layout": layout,
        "names": [name for name, pair in pairs.items() if pair.copies.ema],
        "copies": copies,
        "preset": preset and f"jax_ema.presets.{preset}",
        "optimizers": list(map(_describe, found)),
        "chain": chains.write(stepping, weights, preset, next(averages, None)),
        "components": tree.whole.contents.components,
        "is_tentative": any(pair.copies.tentative for pair in pairs.values()),
        "warnings": warnings,
        "needs_like": needs_like,
    }


def _check(pair: Pair) -> list[str]:
    if pair.copies.weights:
        unsure = "the file does not say whether its weights are averaged or trained."
        return rival_doubts(pair.copies) or [unsure]
    if not pair.copies.ema:
        return []
    if pair.copies.online and not pair.copies.exchanged:
        pair.require_fit(pair.averaged.tensors, pair.online)
    return doubts(pair, pair.averaged.tensors)


def doubts(pair: Pair, average: Tensors) -> list[str]:
    """What to tell whoever takes the average."""
    copies = pair.copies
    found = (*copies.doubts, pair.averaged.doubt, _stale(pair, average), _misled(pair))
    return list(filter(None, found))


def _misled(pair: Pair) -> str | None:
    average, trained = pair.copies.ema, pair.copies.online
    if not (average and trained) or average.tree.holders(optimizers.AVERAGES):
        return None
    if average.tree.is_remote or not review.is_ahead(pair):
        return None
    return (
        f"the names may mislead. By the optimizer's last step, {locate(average)} is ahead of "
        f"{locate(trained)}, and an average trails. To exchange them, pass "
        + _flags(trained, average)
    )


def _flags(average: Place, trained: Place) -> str:
    layout = {"ema": locate(average), "online": locate(trained)}
    return f"layout={layout} (--ema-at {layout['ema']!r} --online-at {layout['online']!r})."


def rival_doubts(copies: Copies) -> list[str]:
    if not (copies.weights and copies.rivals):
        return []
    if copies.refusal and not values.are_near(copies.weights.tensors, copies.rivals[0].tensors):
        return [copies.refusal]
    places = " and ".join(map(locate, (copies.weights, *copies.rivals)))
    return [
        f"{places} are near copies of one model, and nothing says which is an average. If it is "
        f"{locate(copies.rivals[0])}, pass {_flags(copies.rivals[0], copies.weights)}"
    ]


def file_doubts(tree: Tree, has_average: bool) -> list[str]:
    """What lies in the folder unread, and might have been the average."""
    contents = tree.whole.contents
    missed = [
        f"{name} was not opened, because {why}"
        for name, why in contents.unread.items()
        if why.startswith(members.UNREADABLE) or words.says_ema(name)
    ]
    return [*contents.doubts, *([] if has_average else missed)]


def averages_beside(tree: Tree) -> list[str]:
    """The siblings of a file that are named as an average."""
    with contextlib.suppress(OSError):
        siblings = (
            [] if tree.is_remote or tree.path.is_dir() else sorted(tree.path.parent.iterdir())
        )
        names = (file.name for file in siblings if file != tree.path and words.says_ema(file.name))
        return list(filter(members.WEIGHT_FILE.fullmatch, names))[:8]
    return []


def read_optimizers(tree: Tree) -> list[Optimizer]:
    """Those that can be read."""
    found = []
    for at in optimizers.locations(tree):
        with contextlib.suppress(CheckpointError):
            found.append(optimizers.read(tree, at))
    return found


def _describe(optimizer: Optimizer) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for group in optimizer.groups:  # A flattened optimizer repeats its settings for each parameter.
        settings = {k: _finite(v) for k, v in group.settings.items() if k not in _MECHANICS}
        row = {"kind": group.kind, "settings": settings, "parameters": 0}
        groups.setdefault(repr(row), row)["parameters"] += len(group.positions)
    return {"at": optimizer.location, "groups": list(groups.values())}


def _stale(pair: Pair, average: Tensors) -> str | None:
    layers = [name.removesuffix("running_var") for name in average if name.endswith("running_var")]
    layers = layers[:2] if pair.copies.model.tree.is_remote else layers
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
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
