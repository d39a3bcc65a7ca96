"""Writes weights in the layout and the format that their next reader expects."""

import dataclasses
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._base.errors import ArgumentError, CheckpointError, differences, listing, warn
from jax_ema._base.weights import order, versions, wrappers
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights, as_weights
from jax_ema._files.formats import file_plans
from jax_ema._files.formats.file_plans import SUFFIXES, TORCH_SUFFIXES
from jax_ema._files.formats.shards import INDEX_SUFFIX
from jax_ema._files.index import nesting
from jax_ema._files.layouts import table
from jax_ema._files.layouts.builders import Export
from jax_ema._files.reading.views import adapter_settings
from jax_ema._files.storage import addresses
from jax_ema._files.storage.atomic_write import Files, refuse_to_replace, replace_files
from jax_ema._files.writing import adapter_configs, base_files, bases, metadata, peft, pretrained

LAYOUTS = table.WRITABLE
"""The layouts that `write` can write."""
_SHARD_BYTES = 5 * 10**9
_FOLDER_WRITERS = {"pretrained": pretrained.lay_out, "peft": peft.lay_out}
StateDicts = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def write(
    path: str | os.PathLike[str],
    weights: StateDicts | None = None,
    *,
    ema: StateDicts | None = None,
    online: Mapping[str, Any] | None = None,
    count: int | None = None,
    overwrite: bool = False,
    shard_bytes: int = _SHARD_BYTES,
    layout: str = table.DEFAULT,
    dtype: Any = None,
    settings: Mapping[str, Any] | None = None,
    param_names: Iterable[str] | None = None,
    base: bases.Source | None = None,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> list[str] | None:
    """Writes state dicts, a few tensors at a time. A failure leaves what was there.

    The file records which copy is which, where `load_state_dict` never looks. The notes in the
    header of the weights' source go into it too, but for those that have become false.

    Args:
        path: `.safetensors`; `.pt` (also `.pth`, `.ckpt`, `.bin`) for `torch.save`'s format; or,
            with no suffix, an Orbax folder. For the last two layouts it is a folder of their own
            kind. It may be an fsspec URL.
        weights: From `read`, `merge`, `convert` or `posthoc.weights`, which know which copy they
            are; or any state dict that is not known to be either. For a pipeline, it may be a list
            with one for each component.
        ema: In place of `weights`, the averaged weights.
        online: The trained weights: alone, or beside an average in a layout that holds both.
        count: The number of updates that the average has had. By default it is the average's own
            or else its checkpoint's step, if it came from `read`.
        overwrite: Whether to replace what is at `path`.
        shard_bytes: Larger safetensors are split into shards with an index.
        layout: plain, dit, ema-pytorch, lit-ema, diffusers, torch-ema, timm, averaged-model,
            lightning, pretrained or peft.
        dtype: Casts the floating tensors. A cast that overflows is refused.
        settings: The decay and its schedule under the library's own names, as `{"decay": 0.999}`.
            By default they are what `read` found.
        param_names: The parameters in order, as from `model.named_parameters()`, for the layouts
            that hold nothing else. They are asked for if the weights do not show them.
        base: The model that the run started from. It supplies what the weights lack, and an adapter
            is folded into it. The pretrained layout also takes its other files.
        adapter_config: As in `pytorch.merge_adapter`.

    Returns:
        With `base`, the names of the weights that came from it.

    Raises:
        CheckpointError: The destination exists or is being written, the layout cannot hold these
            weights, or it stores a count, a decay or an order that is not known.
    """
    path, names = addresses.resolve(path), wrappers.ordered_names(param_names)
    copies, trained = _give_roles(weights, ema, online)
    copies = [adapter_settings.add_given(one, adapter_config) for one in copies]
    if table.get(layout).is_folder:
        if trained is not None:
            raise ArgumentError(f"The {layout} layout holds one set of weights. Omit online=.")
        copies = [_add_facts(_prepare(one), count, settings, None) for one in copies]
        job = pretrained.FolderJob(path, copies, base, dtype, shard_bytes)
        borrowed = _write_folder(job, layout, overwrite)
        return None if base is None else borrowed

    is_file = _check_path(path, layout, trained, overwrite)
    first = _prepare(pretrained.require_one(copies), base, dtype)
    if trained is not None:
        trained = adapter_settings.add_given(trained, adapter_config)
        first, trained = _align(first, _prepare(trained, base, dtype))
    first = _add_facts(first, count, settings, names)
    if is_file:
        _write_file(path, first, trained, layout, shard_bytes, overwrite)
    else:
        _write_orbax(path, first, overwrite)
    return None if base is None else bases.list_borrowed(first)


def rehearse(
    address: str, weights: Weights, layout: str, base: str | None, dtype: Any, overwrite: bool
) -> None:
    """Raises as `write` would for these arguments, so that long work need not end in a refusal."""
    path = addresses.resolve(address)
    if table.get(layout).is_folder:
        job = pretrained.FolderJob(path, [weights], base, dtype, _SHARD_BYTES)
        files = _lay_out_folder(job, layout).files
        if not overwrite and (_list_stale(files) or _list_old_variants(files)):
            raise refuse_to_replace(path)
    elif _check_path(path, layout, None, overwrite):
        _arrange(_prepare(weights, base, dtype), None, layout)
    else:
        from jax_ema._files.formats.orbax import swapping

        _prepare(weights, base, dtype)
        swapping.require_replaceable(addresses.absolute(path), overwrite)


def _check_path(path: Path, layout: str, trained: Weights | None, overwrite: bool) -> bool:
    """Returns whether it names a file, and not an Orbax folder."""
    is_file = path.suffix.lower() in SUFFIXES
    if not is_file:
        _require_orbax_folder(path, layout, trained)
    elif not overwrite and file_plans.existing(path):  # Before the work; it is checked again later.
        raise refuse_to_replace(path)
    return is_file


def _give_roles(weights: Any, ema: Any, online: Any) -> tuple[list[Weights], Weights | None]:
    """The weights to write, one for each component, and the trained ones that go beside them."""
    if weights is not None and ema is not None:
        raise ArgumentError("ema= stands in place of weights. Pass only one of the two.")
    trained = None if online is None else dataclasses.replace(as_weights(online), role="online")
    if ema is not None:
        return [dataclasses.replace(one, role="ema") for one in _list_components(ema)], trained
    if weights is None:
        if trained is None:
            raise ArgumentError("There is nothing to write. Pass weights, ema= or online=.")
        return [trained], None
    copies = _list_components(weights)
    if trained is not None and any(one.role != "ema" for one in copies):
        raise ArgumentError(
            "online= goes beside an average, and these weights are not known to be one. If they "
            "are, pass them as ema=."
        )
    return copies, trained


def _list_components(given: Any) -> list[Weights]:
    return list(map(as_weights, given if isinstance(given, list | tuple) else [given]))


def _require_orbax_folder(path: Path, layout: str, online: object) -> None:
    if file_plans.names_a_file(path):
        raise ArgumentError(f"{path.suffix!r} names no format. Use {SUFFIXES}, or none for Orbax.")
    if table.get(layout).sole_key != "" or online is not None:
        raise ArgumentError("An Orbax folder holds one set of weights. A layout needs a file.")


def _write_orbax(path: Path, weights: Weights, overwrite: bool) -> None:
    from jax_ema._files.writing.orbax import saving

    stored = metadata.for_weights(weights) | metadata.for_ties(weights.tensors) | {"ordered": False}
    tree = weights._origin.nest(weights.tensors)
    saving.save(path, tree, overwrite=overwrite, metadata=stored | metadata.for_notes(weights))


def _write_folder(job: pretrained.FolderJob, layout: str, overwrite: bool) -> list[str]:
    """Returns the names of the weights that came from the base."""
    files, borrowed = _lay_out_folder(job, layout)
    old = _list_old_variants(files)
    if old and not overwrite:
        raise refuse_to_replace(job.folder)
    replace_files(job.folder, files, lambda: _list_stale(files), overwrite)
    if old:
        warn(
            "The folder still has older weights in other formats. Delete them before you publish "
            f"it.{listing('files', old)}"
        )
    return borrowed


def _lay_out_folder(job: pretrained.FolderJob, layout: str) -> pretrained.Folder:
    if job.folder.suffix.lower() in SUFFIXES or job.folder.is_file():
        raise ArgumentError(f"The {layout} layout is a folder, and {job.folder} names a file.")
    with addresses.reaching(job.folder):
        return _FOLDER_WRITERS[layout](job)


def _list_models(files: Files) -> set[Path]:
    weight_files = (path for path in files if ".safetensors" in path.name)
    return {path.with_name(path.name.removesuffix(INDEX_SUFFIX)) for path in weight_files}


def _list_stale(files: Files) -> list[Path]:
    old_models = [old for path in _list_models(files) for old in file_plans.existing(path)]
    return old_models + [path for path in files if path.exists()]


def _list_old_variants(written: Files) -> list[str]:
    """They are not ours to delete, but `variant=` or `use_safetensors=False` would load them."""
    old = []
    for model in sorted(
        model for model in _list_models(written) if addresses.is_folder(model.parent)
    ):
        stem, new = model.name.partition(".")[0], {*file_plans.existing(model), *written}
        alike = re.compile(rf"(pytorch_|tf_|flax_)?{re.escape(stem)}[.-].*")
        found = (file for file in model.parent.iterdir() if alike.fullmatch(file.name))
        old += [str(f) for f in found if base_files.is_weight_file(f.name) and f not in new]
    return old


def _write_file(
    path: Path,
    first: Weights,
    trained: Weights | None,
    layout: str,
    shard_bytes: int,
    overwrite: bool,
) -> None:
    root, stored = _arrange(first, trained, layout)
    if path.suffix.lower() in TORCH_SUFFIXES:
        copies = [one for one in (first, trained) if one is not None]
        noted = first._origin.versions or copies[-1]._origin.versions
        root = versions.attach(root, noted, *(one.tensors for one in copies))
        files = file_plans.as_torch(path, root, stored | metadata.for_notes(first))
    else:
        entries, stored["containers"] = nesting.flatten(root)
        stored["values"] = {k: v for k, v in entries.items() if not isinstance(v, Tensor)}
        arrays = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        stored, notes = stored | metadata.for_ties(arrays), adapter_configs.update_notes(first)
        files = file_plans.as_safetensors(path, arrays, stored, notes, shard_bytes)
    replace_files(path, files, lambda: file_plans.existing(path), overwrite)


def _arrange(first: Weights, trained: Weights | None, name: str) -> tuple[Any, dict[str, Any]]:
    """The file's contents in a layout, and its metadata."""
    layout = table.get(name)
    if layout.build is None:
        raise ArgumentError(f"layout must be one of {list(LAYOUTS)}, not {name!r}.")
    if first.role != "ema" and layout.sole_key is None:
        raise CheckpointError(
            f"The {name} layout holds an average, and these weights are not known to be one. Use "
            "the plain layout or, if they are, pass them as ema= (--ema-at and their location)."
        )
    if layout.needs_count and first.count is None:
        first = dataclasses.replace(first, count=_find_step(first, name))
    listed = layout.lists(first, trained) if layout.lists else None
    online = None if trained is None else dict(trained.tensors)
    export = Export(name, dict(first.tensors), online, first.count, dict(first.settings), listed)
    is_under_key = first.role != "ema" and layout.sole_key
    root = {layout.sole_key: export.ema} if is_under_key else layout.build(export)
    return root, metadata.for_export(export, first)


def _find_step(average: Weights, layout: str) -> int:
    if (step := average._origin.find_step()) is None:
        raise CheckpointError(
            f"The {layout} layout stores the number of updates so far, and that is not known. With "
            "0, PyTorch's next update would overwrite the average. Pass count= (convert's --count)."
        )
    return step


def _prepare(weights: Weights, base: Any = None, dtype: Any = None) -> Weights:
    """The weights over the base, and in the wanted type."""
    if base is not None:
        weights = bases.put_over(base, weights)
    if not weights:
        raise ArgumentError("There is nothing to write. Pass weights with some tensors.")
    return weights if dtype is None else weights.astype(dtype)


def _align(average: Weights, trained: Weights) -> tuple[Weights, Weights]:
    """The metadata speaks for both copies, and a reader takes its order from the trained one."""
    shared = {name: trained.tensors[name] for name in average if name in trained}
    if problems := differences(average.tensors, shared, ("ema", "online")):
        raise CheckpointError(f"ema and online must be weights of one model.{problems}")
    if trained.ordered is not True and average.ordered and len(average) == len(trained):
        return average, dataclasses.replace(trained, tensors=shared)
    less_sure = min(average.ordered, trained.ordered, key=order.rank_certainty)
    return dataclasses.replace(average, ordered=less_sure), trained


def _add_facts(
    weights: Weights,
    count: int | None,
    settings: Mapping[str, Any] | None,
    names: list[str] | None,
) -> Weights:
    """What the caller says replaces what the weights knew."""
    if count is not None:
        weights = dataclasses.replace(weights, count=_check_count(count))
    given = {name: _check_setting(name, value) for name, value in (settings or {}).items()}
    weights = dataclasses.replace(weights, settings={**weights.settings, **given})
    return _add_parameters(weights, names) if names else weights


def _add_parameters(weights: Weights, names: list[str]) -> Weights:
    are_clean = weights.keys() >= set(names)
    clean = {name: name for name in names} if are_clean else wrappers.unwrap(names, weights)
    if unknown := [name for name in names if clean[name] not in weights]:
        raise CheckpointError(f"param_names must be in the average.{listing('not found', unknown)}")
    parameters = dict.fromkeys(clean.values())
    buffers = tuple(name for name in weights if name not in parameters)
    return dataclasses.replace(weights, parameters=tuple(parameters), buffers=buffers)


def _check_count(count: int) -> int:
    if not 0 <= operator.index(count) < 2**63:
        raise ArgumentError(f"count must not be negative or above 2**63 - 1, but it is {count}.")
    return operator.index(count)


def _check_setting(name: str, value: Any) -> Any:
    value = np.asarray(value).item() if np.ndim(value) == 0 else value
    if not isinstance(value, str | int | float):
        raise TypeError(f"The setting {name!r} must be a number or a string, not {value!r}.")
    return value
