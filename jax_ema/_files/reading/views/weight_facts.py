"""Makes `Weights` of one copy, with its framework, its order, its parameters and its origin."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import adapters, dtypes, notes, order, versions
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Framework, Origin, Role, Weights
from jax_ema._files.formats import prefetching
from jax_ema._files.formats.contents import Contents
from jax_ema._files.index import nesting
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within_any, last, relative
from jax_ema._files.layouts import holders
from jax_ema._files.layouts.claims import Sole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.naming import name_recovery, nameless_lists
from jax_ema._files.reading.naming.model_names import Names
from jax_ema._files.reading.naming.name_recovery import NamedCopies
from jax_ema._files.reading.proposals import metadata
from jax_ema._files.reading.result import Average, Decision, read_stored_names
from jax_ema._files.reading.views import adapter_settings
from jax_ema._files.saved_run import run_step
from jax_ema._files.storage import addresses


class _Parameters(NamedTuple):
    """The names that are known to be parameters, and whether those are all."""

    names: Collection[str]
    are_all: bool


def of_sole(decision: Decision, sole: Sole) -> Weights:
    tensors = name_sole(sole, decision.stated.like)
    return _make(decision.index, tensors, sole.role, [sole.weights], decision.stated.like, None)


def name_sole(sole: Sole, like: Names | None) -> Tensors:
    like = like or read_stored_names(sole.weights.index)
    if (
        like
        and holders.is_list(sole.weights)
        and not sole.weights.tensors.keys() <= like.tensors.keys()
    ):
        return nameless_lists.name_list(sole.weights.require_whole(), Names({}, None), like)
    return name_recovery.remove_wrappers(sole.weights, like.tensors if like else None)


def of_pair(decision: Decision, average: Average, role: Role, tensors: Tensors) -> Weights:
    """The average or its trained weights, whichever `tensors` are."""
    copies, names = average.copies, average.names
    sources = [copies.average, copies.model] if role == "ema" else [copies.model]
    weights = _make(decision.index, tensors, role, sources, names.like, names)
    if saved := average.claim.saved:
        origin = dataclasses.replace(weights._origin, pieces=saved.pieces)
        weights = dataclasses.replace(weights, _origin=origin)
    if role != "ema":
        return weights
    stored = average.claim.bookkeeping
    own = set(names.averaged.values())
    borrowed = sum(tensor not in own for tensor in tensors.values())
    origin = dataclasses.replace(weights._origin, borrowed=borrowed)
    return dataclasses.replace(
        weights, count=stored.count, settings=dict(stored.settings), _origin=origin
    )


def _make(
    checkpoint: Index,
    tensors: Tensors,
    role: Role,
    sources: list[Candidate],
    like: Names | None,
    pair: NamedCopies | None,
) -> Weights:
    """`sources` run from the copy itself to the model that gives it its names."""
    model, like = sources[-1], like and like.unwrap(tensors)
    ordered = _is_ordered(model, pair)
    if like and like.ordered and not ordered and like.tensors.keys() >= tensors.keys():
        tensors, ordered = {name: tensors[name] for name in like.tensors if name in tensors}, True
    tensors = metadata.restore_ties(tensors, _find_file_index(sources[0]))
    parameters = _find_parameters(tensors, model, like) or _infer_parameters(
        tensors, model, ordered, pair
    )
    origin = _describe_origin(checkpoint, sources)
    weights = Weights(
        prefetching.plan(tensors) if model.index.is_remote else tensors,
        role,
        find_framework(model),
        ordered,
        adapter=_find_adapter_config(sources, origin) if adapters.is_adapter(tensors) else None,
        _origin=origin,
    )
    return _add_parameters(weights, parameters) if parameters else weights


def _add_parameters(weights: Weights, parameters: _Parameters) -> Weights:
    known = set(parameters.names)
    buffers = tuple(name for name in weights if name not in known) if parameters.are_all else None
    return dataclasses.replace(weights, parameters=tuple(parameters.names), buffers=buffers)


def _is_ordered(model: Candidate, pair: NamedCopies | None) -> bool | None:
    if pair and pair.copies.naming == "position" and not (pair.copies.trained or pair.listed):
        return True
    return name_recovery.is_ordered(model)


def _find_file_index(candidate: Candidate) -> Index:
    """The index of the file in a folder that holds a candidate, or else of the whole."""
    whole = candidate.index.whole
    return whole.members.get(candidate.full_location.partition(".")[0], whole)


def _find_file(candidate: Candidate) -> Contents:
    """The innermost file or folder that holds a candidate."""
    contents = candidate.index.contents
    for key in candidate.location.split("."):
        contents = contents.members.get(key, contents)
    return contents


def find_framework(candidate: Candidate) -> Framework | None:
    """By our metadata, by the format, or by the names that only one framework uses."""
    file = _find_file(candidate)
    if stored := metadata.FRAMEWORKS.get(str(file.metadata.get("framework"))):
        return stored
    if file.framework and file.metadata.keys().isdisjoint({"layout", "ordered"}):
        return file.framework
    if any(name.endswith("weight") for name in candidate.tensors):
        return None if file.metadata else "pytorch"  # Equinox has weights too.
    return "jax" if any(last(name) == "kernel" for name in candidate.tensors) else None


def _describe_origin(checkpoint: Index, sources: list[Candidate]) -> Origin:
    model, whole = sources[-1], sources[-1].index.whole
    paths = [_find_file(source).path for source in sources]
    folders = [path if addresses.is_folder(path) else path.parent for path in paths]
    if whole.members:
        folders.append(whole.path)
    title = last(model.full_location) or folders[0].name
    origin = Origin(
        tuple(dict.fromkeys(folders)),
        title,
        sources[0].describe(checkpoint.whole),
        find_step=functools.partial(run_step.find_step, whole),
        versions=next(filter(None, map(_find_versions, sources[::-1])), {}),
        notes=_read_notes(_find_file(sources[0])),
    )
    return _add_structure(origin, model) if model.index.is_jax else origin


def _read_notes(file: Contents) -> notes.Notes:
    """A header's ties are among the tensors by now. Other formats have notes in our metadata."""
    stored = file.metadata.get("notes")
    if not file.header and isinstance(stored, dict):
        return notes.keep_lasting({k: text for k, text in stored.items() if isinstance(text, str)})
    own = {
        k: text for k, text in file.header.items() if k not in file.root or text not in file.root
    }
    return notes.keep_lasting(own)


def _find_versions(candidate: Candidate) -> versions.Versions:
    whole = candidate.index.whole
    if whole.is_jax:
        return {}
    holder = whole.find_container(candidate.full_location)
    state_dict = nesting.find_subtree(whole.contents.root, holder)
    noted = getattr(state_dict, "versions", None) or {}
    return versions.take(noted, relative(candidate.full_location, holder))


def _add_structure(origin: Origin, model: Candidate) -> Origin:
    whole = model.index.whole
    own = [part.full_location for part in (model, *model.more)]
    nest = (
        nesting.nest_by_dots if model.is_renamed else nesting.make_nester(whole.contents.root, own)
    )
    return dataclasses.replace(
        origin,
        nest=nest,
        rest=list_rest(whole, lambda name: is_within_any(name, own)),
        home=model.full_location,
        has_joined_statistics=bool(model.more),
    )


def list_rest(whole: Index, is_taken: Callable[[str], bool]) -> Tensors:
    """The tensors outside the optimizers that are not taken, under their stored spelling."""
    states = optimizer_states.locate(whole)
    return {
        whole.spell("", name): tensor
        for name, tensor in whole.entries.items()
        if isinstance(tensor, Tensor) and not is_taken(name) and not is_within_any(name, states)
    }


def _find_adapter_config(sources: list[Candidate], origin: Origin) -> dict[str, Any] | None:
    files = list(map(_find_file, sources))
    return adapter_settings.find_stored(files, origin.folders, last(sources[0].full_location))


def _find_parameters(tensors: Tensors, model: Candidate, like: Names | None) -> _Parameters | None:
    """From the caller's list of names, or from the metadata."""
    is_list = like is not None and like.ordered and not any(like.tensors.values())
    if like and is_list and like.tensors.keys() < tensors.keys():
        return _Parameters(like.tensors, True)
    stored = model.index.contents.metadata
    names = stored.get("parameters")
    if isinstance(names, list) and set(map(str, names)) <= tensors.keys():
        return _Parameters(names, stored.get("all_parameters") is True)
    return None


def _infer_parameters(
    tensors: Tensors, model: Candidate, ordered: bool | None, pair: NamedCopies | None
) -> _Parameters | None:
    """From what the average or the optimizer lists."""
    if model.index.contents.metadata or model.index.is_jax:
        return None
    with contextlib.suppress(CheckpointError):
        if pair and pair.copies.naming == "position" and not pair.copies.derive:
            return _Parameters(pair.averaged, True)
        if ordered is not False and (optimized := _list_optimized(model, tensors)):
            return optimized
        if pair and _omits_floats(pair.averaged, tensors):
            return _Parameters(list(filter(pair.averaged.__contains__, tensors)), False)
    return None


def _omits_floats(averaged: Collection[str], tensors: Tensors) -> bool:
    """An average of every floating tensor says nothing about which are parameters."""
    floats = (name for name, tensor in tensors.items() if dtypes.is_inexact(tensor.dtype))
    return not all(name in averaged for name in floats)


def _list_optimized(model: Candidate, tensors: Tensors) -> _Parameters | None:
    """The parameters of the file's only optimizer. Any others are buffers, or are frozen."""
    optimizers = optimizer_states.read_all(model.index)
    if len(optimizers) != 1 or len(optimizer_states.locate(model.index)) != 1:
        return None
    shapes = optimizers[0].shapes()
    pool = order.possible_parameters(tensors)
    if len(shapes) == len(pool):
        return _Parameters(pool, True)
    if len(shapes) > len(pool):  # It also trains another model.
        return None
    fit = order.only_fit(shapes, [tensors[name].shape for name in pool]) or []
    stepped = [pool[i] for i, shape in zip(fit, shapes, strict=False) if shape is not None]
    return _Parameters(stepped, False)
