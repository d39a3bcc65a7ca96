"""Writes weights in the layout and the format that their next reader expects."""

import dataclasses
import operator
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, differences, listing, warn
from jax_ema._formats import file_plans
from jax_ema._formats.file_plans import SUFFIXES, TORCH_SUFFIXES
from jax_ema._formats.shards import INDEX_SUFFIX
from jax_ema._index import nesting
from jax_ema._layouts import table
from jax_ema._layouts.builders import Export
from jax_ema._storage import addresses
from jax_ema._storage.atomic_write import replace_files
from jax_ema._weights import order, wrappers
from jax_ema._weights.tensors import Tensor
from jax_ema._weights.weights import Role, Weights, as_weights
from jax_ema._write import base_files, bases, metadata, peft, pretrained

LAYOUTS = table.WRITABLE
"""The layouts that `write` can write."""
_FOLDER_WRITERS = {"pretrained": pretrained.lay_out, "peft": peft.lay_out}
_SHARD_BYTES = 5 * 10**9


def write(
    path: str | os.PathLike[str],
    weights: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    *,
    online: Mapping[str, Any] | None = None,
    layout: str = table.DEFAULT,
    dtype: Any = None,
    settings: Mapping[str, Any] | None = None,
    param_names: Iterable[str] | None = None,
    overwrite: bool = False,
    base: bases.Source | None = None,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    role: Role | None = None,
    count: int | None = None,
) -> None:
    """Writes weights with their facts, a few tensors at a time. A failure leaves what was there.

    Args:
        path: A file or a folder, as in `pytorch.write`; or, with no suffix, an Orbax folder.
        weights: From `read`, `merge`, `convert` or `posthoc.weights`, or any state dict. For a
            pipeline, it may be a list with one for each component.
        online: The trained weights, for a layout that holds both copies.
        layout: As in `pytorch.write`.
        dtype: Casts the floating tensors. A cast that overflows is refused.
        settings: As in `pytorch.write`.
        param_names: As in `pytorch.write`.
        overwrite: Whether to replace a checkpoint that is there.
        base: As in `pytorch.write`.
        adapter_config: As in `pytorch.merge_adapter`.
        role: What the weights are: "ema", "online", or "weights" if they are not known to be
            either. By default their own role, which for a plain dict is "weights".
        count: The average's counter. By default its own, if it came from `read`.

    Raises:
        CheckpointError: The destination exists or is being written, or the layout cannot hold these
            weights.
    """
    path = addresses.resolve(path)
    given: Any = weights if isinstance(weights, list | tuple) else [weights]
    copies = [
        _with_role(bases.add_adapter_config(as_weights(w), adapter_config), role) for w in given
    ]
    if table.get(layout).is_folder:
        if online is not None:
            warn(f"The {layout} layout holds one set of weights, so online= is left out.")
        copies = [_add_facts(one, count, settings, None) for one in copies]
        return _write_folder(
            pretrained.Job(path, copies, base, dtype, _SHARD_BYTES), layout, overwrite
        )

    first = pretrained.require_one(copies)
    is_file = path.suffix.lower() in SUFFIXES
    if not is_file:
        _require_orbax_folder(path, layout, online)
    elif not overwrite and file_plans.existing(path):  # Before the work; it is checked again later.
        raise CheckpointError(f"{path} exists. Pass overwrite=True (--force) to replace it.")
    first, trained = _prepare(first, _choose_trained(first, online), base, dtype)
    first = _add_facts(first, count, settings, param_names)
    if is_file:
        return _write_file(path, first, trained, layout, _SHARD_BYTES, overwrite)
    return _write_orbax(path, first, overwrite)


def write_file(
    path: str | os.PathLike[str],
    *,
    ema: Mapping[str, Any] | None = None,
    online: Mapping[str, Any] | None = None,
    layout: str = table.DEFAULT,
    count: int | None = None,
    dtype: Any = None,
    weights: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    param_names: Iterable[str] | None = None,
    shard_bytes: int = _SHARD_BYTES,
    base: bases.Source | None = None,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Writes state dicts for PyTorch, one tensor at a time. A failure leaves the old file.

    The file records which copy is which, where `load_state_dict` never looks.

    Args:
        path: `.safetensors`, or `.pt` (also `.pth`, `.ckpt`, `.bin`) for `torch.save`'s format. It
            is a folder for the last two layouts, and may be an fsspec URL.
        ema: The averaged weights.
        online: The trained weights.
        layout: plain, dit, ema-pytorch, lit-ema, diffusers, torch-ema, timm, averaged-model,
            lightning, pretrained or peft.
        count: The average's counter. By default its own, if it came from `read`, as for `settings`.
        dtype: Casts the floating tensors. A cast that overflows is refused.
        weights: In place of `ema` and `online`, weights that are not known to be either.
        settings: The decay and its schedule under the library's own names, as `{"decay": 0.999}`.
        param_names: The parameters in order, for the layouts that hold nothing else. By default,
            what `read` found or else the floating tensors less batch-norm statistics and ties.
        shard_bytes: Larger safetensors are split into shards with an index.
        base: The model that the run started from. It supplies what the weights lack, and an adapter
            is folded into it. The pretrained layout also takes its other files.
        adapter_config: As in `merge_adapter`.

    Raises:
        CheckpointError: The destination is being written, or the layout cannot hold these weights.
    """
    path, is_folder = addresses.resolve(path), table.get(layout).is_folder
    if path.suffix.lower() not in SUFFIXES and not is_folder:
        raise ValueError(f"The suffix of {path} must name its format: one of {SUFFIXES}.")
    copies = _list_copies(ema, online, weights)
    first, *rest = (bases.add_adapter_config(one, adapter_config) for one in copies)
    if not is_folder:
        first, trained = _prepare(first, next(iter(rest), None), base, dtype)
        first = _add_facts(first, count, settings, param_names)
        return _write_file(path, first, trained, layout, shard_bytes, True)
    if rest:
        raise ValueError(f"The {layout} layout holds one set of weights. Omit online=.")
    first = _add_facts(_prepare(first, None, None, None)[0], count, settings, param_names)
    return _write_folder(pretrained.Job(path, [first], base, dtype, shard_bytes), layout, True)


def _with_role(weights: Weights, role: Role | None) -> Weights:
    if role is not None and role not in typing.get_args(Role):
        raise ValueError(f"role must be one of {typing.get_args(Role)}, not {role!r}.")
    return dataclasses.replace(weights, role=role or weights.role)


def _list_copies(ema: Any, online: Any, weights: Any) -> list[Weights]:
    """Those that were given, with their roles. An average comes first."""
    roles: dict[Role, Any] = {"ema": ema, "online": online}
    copies = [_with_role(as_weights(one), role) for role, one in roles.items() if one is not None]
    if weights is not None and copies:
        raise ValueError("weights= stands in place of ema= and online=. Pass it alone.")
    if weights is None and not copies:
        raise ValueError("There is nothing to write. Pass ema= or online= with some tensors.")
    return copies or [as_weights(weights)]


def _choose_trained(first: Weights, online: Mapping[str, Any] | None) -> Weights | None:
    if online is None:
        return None
    if first.role == "weights":
        raise ValueError(
            "online= goes beside an average, and these weights are not known to be one. If they "
            'are, pass role="ema".'
        )
    if first.role == "online":
        warn('These are trained weights too, so online= is left out. An average needs role="ema".')
        return None
    return as_weights(online)


def _require_orbax_folder(path: Path, layout: str, online: object) -> None:
    if file_plans.names_a_file(path):
        raise ValueError(f"{path.suffix!r} names no format. Use {SUFFIXES}, or none for Orbax.")
    if table.get(layout).sole_key != "" or online is not None:
        raise ValueError("An Orbax folder holds one set of weights. A layout needs a file.")


def _write_orbax(path: Path, weights: Weights, overwrite: bool) -> None:
    from jax_ema._orbax import saving

    stored = metadata.for_weights(weights) | metadata.for_ties(weights.tensors) | {"ordered": False}
    tree = weights._origin.nest(weights.tensors)
    saving.begin_save(path, tree, overwrite=overwrite, metadata=stored)()


def _write_folder(job: pretrained.Job, layout: str, overwrite: bool) -> None:
    if job.folder.suffix.lower() in SUFFIXES or job.folder.is_file():
        raise ValueError(f"The {layout} layout is a folder, and {job.folder} names a file.")
    with addresses.reaching(job.folder):
        files = _FOLDER_WRITERS[layout](job)
    models = {
        p.with_name(p.name.removesuffix(INDEX_SUFFIX)) for p in files if ".safetensors" in p.name
    }

    def list_stale() -> list[Path]:
        old_models = [old for path in models for old in file_plans.existing(path)]
        return old_models + [path for path in files if path.exists()]

    replace_files(job.folder, files, list_stale, overwrite)
    _warn_of_old_variants(models, set(files))


def _warn_of_old_variants(models: set[Path], written: set[Path]) -> None:
    """They are not ours to delete, but `variant=` or `use_safetensors=False` would load them."""
    old = []
    for model in sorted(models):
        stem, new = model.name.partition(".")[0], {*file_plans.existing(model), *written}
        alike = re.compile(rf"(pytorch_|tf_|flax_)?{re.escape(stem)}[.-].*")
        found = (file for file in model.parent.iterdir() if alike.fullmatch(file.name))
        old += [str(f) for f in found if base_files.is_weight_file(f.name) and f not in new]
    if old:
        warn(
            "The folder still has older weights in other formats. Delete them before you publish "
            f"it.{listing('files', old)}"
        )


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
        files = file_plans.as_torch(path, root, stored)
    else:
        entries, stored["containers"] = nesting.flatten(root)
        stored["values"] = {k: v for k, v in entries.items() if not isinstance(v, Tensor)}
        arrays = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        files = file_plans.as_safetensors(
            path, arrays, stored | metadata.for_ties(arrays), shard_bytes
        )
    replace_files(path, files, lambda: file_plans.existing(path), overwrite)


def _arrange(first: Weights, trained: Weights | None, name: str) -> tuple[Any, dict[str, Any]]:
    """The file's contents in a layout, and its metadata."""
    layout = table.get(name)
    if layout.build is None:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {name!r}.")
    if first.role != "ema" and layout.sole_key is None:
        raise CheckpointError(
            f"The {name} layout holds an average, and these weights are not known to be one. Use "
            'the plain layout or, if they are, say so: role="ema" for jax_ema.write, ema= for '
            "pytorch.write, or --ema-at and their location."
        )
    listed = layout.lists(first, trained) if layout.lists else None
    online = None if trained is None else dict(trained.tensors)
    export = Export(name, dict(first.tensors), online, first.count, dict(first.settings), listed)
    is_under_key = first.role != "ema" and layout.sole_key
    root = {layout.sole_key: export.ema} if is_under_key else layout.build(export)
    return root, metadata.for_export(export, first)


def _prepare(
    first: Weights, trained: Weights | None, base: Any, dtype: Any
) -> tuple[Weights, Weights | None]:
    """Both copies over the base and in the wanted type."""

    def prepare(weights: Weights) -> Weights:
        if base is not None:
            weights = bases.put_over(base, weights)
        if not weights:
            raise ValueError("There is nothing to write. Pass weights with some tensors.")
        return weights if dtype is None else weights.astype(dtype)

    if trained is None:
        return prepare(first), None
    return _align(prepare(first), prepare(trained))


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
    param_names: Iterable[str] | None,
) -> Weights:
    """What the caller says replaces what the weights knew."""
    if count is not None:
        weights = dataclasses.replace(weights, count=_check_count(count))
    given = {name: _check_setting(name, value) for name, value in (settings or {}).items()}
    weights = dataclasses.replace(weights, settings={**weights.settings, **given})
    names = wrappers.checked_names(param_names)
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
        raise ValueError(f"count must not be negative or above 2**63 - 1, but it is {count}.")
    return operator.index(count)


def _check_setting(name: str, value: Any) -> Any:
    value = np.asarray(value).item() if np.ndim(value) == 0 else value
    if not isinstance(value, str | int | float):
        raise TypeError(f"The setting {name!r} must be a number or a string, not {value!r}.")
    return value
