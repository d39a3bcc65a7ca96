"""What a checkpoint shows of its weights: their framework, their order and their parameters."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._formats import prefetching
from jax_ema._formats.contents import Contents
from jax_ema._layouts import nesting, optimizers, pairing
from jax_ema._layouts.copies import Place
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import is_within, join, last
from jax_ema._storage import json_files, locations, spans
from jax_ema._weights import adapters, order
from jax_ema._weights.tensors import Tensor, Tensors
from jax_ema._weights.weights import Framework, Role, Weights

ADAPTER_CONFIG = "adapter_config.json"
# Orbax folders have always recorded the framework in these words.
_RECORDED: dict[str, Framework] = {"PyTorch": "pytorch", "Flax": "jax"}
WORDS = {framework: word for word, framework in _RECORDED.items()}


def gather(pair: Pair, role: Role, tensors: Tensors) -> Weights:
    """One copy's tensors, with all that the checkpoint knows of them."""
    copies, place = pair.copies, pair.copies.model
    ordered, like = pairing.ordering(place), pair.like and pair.like.unwrap(tensors)
    if copies.naming == "position" and not (copies.online or pair.listed):
        ordered = None if pair.averaged.doubt else True
    if like and like.ordered and not ordered and like.tensors.keys() >= tensors.keys():
        tensors, ordered = {name: tensors[name] for name in like.tensors if name in tensors}, True
    parameters, complete = _parameters(pair, tensors, ordered)
    known = set(parameters or ())
    files = [_find_file(at) for at in (copies.ema if role == "ema" else None, place) if at]
    folders = [file.path if locations.is_folder(file.path) else file.path.parent for file in files]
    folders = list(
        dict.fromkeys([*folders, *([place.tree.whole.path] * bool(place.tree.whole.members))])
    )
    return Weights(
        prefetching.plan(tensors) if place.tree.is_remote else tensors,
        role,
        framework_of(place),
        ordered,
        None if parameters is None else tuple(parameters),
        tuple(name for name in tensors if name not in known) if complete else None,
        copies.count if role == "ema" else None,
        copies.settings if role == "ema" else {},
        _find_adapter_config(files, folders) if adapters.is_adapter(tensors) else None,
        tuple(folders),
        last(join(place.tree.base, place.location)) or folders[0].name,
        **(_structure(place) if place.tree.is_jax else {}),
    )


def _find_file(place: Place) -> Contents:
    """The innermost file or folder that holds a place."""
    contents = place.tree.contents
    for key in place.location.split("."):
        contents = contents.members.get(key, contents)
    return contents


def _find_adapter_config(files: list[Contents], folders: list[Path]) -> dict[str, Any] | None:
    for file in files:
        if isinstance(recorded := file.note.get("adapter"), dict):
            return recorded
        if text := file.aliases.get("lora_adapter_metadata"):
            with spans.reading(file.path):
                return json_files.parse_object(text)
    for folder in folders:
        if (folder / ADAPTER_CONFIG).is_file():
            return json_files.read_object(folder / ADAPTER_CONFIG)
    # diffusers keeps no configuration beside this file, and its loader then uses a scale of 1.
    return {} if any(file.path.name.startswith("pytorch_lora_weights") for file in files) else None


def framework_of(place: Place) -> Framework | None:
    """By our note, by the names that only one framework uses, or by the kind of file."""
    contents = _find_file(place)
    if recorded := _RECORDED.get(str(contents.note.get("framework"))):
        return recorded
    if contents.framework and not contents.note.keys() & {"layout", "ordered"}:
        return contents.framework
    if any(name.endswith("weight") for name in place.tensors):
        return None if contents.note else "pytorch"  # Equinox has weights too.
    return "jax" if any(last(name) == "kernel" for name in place.tensors) else None


def _structure(place: Place) -> dict[str, Any]:
    whole, root = place.tree.whole, place.tree.whole.contents.root
    own = [join(place.tree.base, at) for at in (place.location, *place.more)]
    apart = [*own, *optimizers.locations(whole)]
    rest = {
        name: tensor
        for name, tensor in whole.entries.items()
        if isinstance(tensor, Tensor) and not any(is_within(name, at) for at in apart)
    }
    return {"_nest": nesting.nester(root, own), "_rest": rest}


def _parameters(
    pair: Pair, tensors: Tensors, ordered: bool | None
) -> tuple[Collection[str] | None, bool]:
    """The names that are known to be parameters, and whether those are all."""
    copies, like = pair.copies, pair.like and pair.like.unwrap(tensors)
    note = copies.model.tree.contents.note
    is_list = like and like.ordered and not any(like.tensors.values())
    if like and is_list and like.tensors.keys() < tensors.keys():
        return like.tensors, True
    recorded = note.get("parameters")
    if isinstance(recorded, list) and set(map(str, recorded)) <= tensors.keys():
        return recorded, note.get("all_parameters") is True
    if note or copies.model.tree.is_jax:
        return None, False
    with contextlib.suppress(CheckpointError):
        if copies.naming == "position":
            return pair.averaged.tensors, pair.averaged.doubt is None
        if ordered is not False and (listed := _optimized(copies.model, tensors)):
            return listed
        if copies.ema and len(pair.averaged.tensors) < len(tensors):
            return [name for name in tensors if name in pair.averaged.tensors], False
    return None, False


def _optimized(place: Place, tensors: Tensors) -> tuple[list[str], bool] | None:
    """The parameters of the file's only optimizer, which may leave out frozen ones."""
    found = optimizers.locations(place.tree)
    if len(found) != 1:
        return None
    shapes, pool = (
        optimizers.read(place.tree, found[0]).shapes(),
        order.possible_parameters(tensors),
    )
    if len(shapes) == len(pool):
        return pool, True
    fit = order.only_fit(shapes, [tensors[name].shape for name in pool])
    if not fit:
        return None
    return [pool[i] for i, shape in zip(fit, shapes, strict=True) if shape is not None], False
