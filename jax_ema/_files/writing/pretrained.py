"""The folders that `from_pretrained` loads: a model or a pipeline."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import adapters, overlays
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Origin, Weights
from jax_ema._files.formats import file_plans, pipelines
from jax_ema._files.layouts import table
from jax_ema._files.layouts.builders import Export
from jax_ema._files.storage.atomic_write import Files
from jax_ema._files.writing import base_files, bases, metadata, model_config, word_ties


@dataclasses.dataclass(frozen=True)
class FolderJob:
    """`copies` has one set of weights or, for a pipeline, one for each component."""

    folder: Path
    copies: Sequence[Weights]
    base: bases.Source | None
    dtype: Any
    shard_bytes: int


class Folder(NamedTuple):
    """`from_base` are the names of the weights that stay the base's."""

    files: Files
    from_base: list[str]


def lay_out(job: FolderJob) -> Folder:
    if job.base is None:
        return Folder(_lay_out_alone(job), [])
    home = bases.find_folder(job.base)
    if home and pipelines.list_components(home):
        return _lay_out_pipeline(job, home)
    if home is None or not (home / model_config.FILE).is_file():
        raise CheckpointError(
            f"The base has no {model_config.FILE} or {pipelines.INDEX}. "
            "Pass a folder that from_pretrained loads."
        )
    base, config = bases.open_weights(job.base), model_config.read(home)
    weights = require_one(job.copies)
    merged, is_untied = word_ties.overlay(base, weights, config)
    if is_untied:
        config["tie_word_embeddings"] = False
    model = _lay_out_model(job, job.folder, merged, config, base.tensors)
    return Folder(_copy_rest(home, job.folder) | model, bases.list_borrowed(merged))


def _lay_out_alone(job: FolderJob) -> Files:
    weights = require_one(job.copies)
    _require_converted(weights)
    if adapters.is_adapter(weights):
        raise CheckpointError(
            "An adapter is no whole model. Pass base= (--base), or use the peft layout."
        )
    folders = weights._origin.folders
    homes = [folder for folder in folders if (folder / model_config.FILE).is_file()]
    if not homes:
        raise CheckpointError(
            f"No {model_config.FILE} lies beside these weights. Pass base= (--base), the folder or "
            "the hf:// URL of the model that the run started from."
        )
    companions = base_files.copy_companions(list(reversed(folders)), job.folder)
    return companions | _lay_out_model(job, job.folder, weights, model_config.read(homes[0]), {})


def _lay_out_pipeline(job: FolderJob, home: Path) -> Folder:
    originals = bases.open_components(home)
    changed = _put_over_components(job.copies, originals)
    borrowed = [f"{key}.{name}" for key in changed for name in bases.list_borrowed(changed[key])]
    borrowed += bases.join_components({k: own for k, own in originals.items() if k not in changed})
    if job.dtype is not None:
        changed = originals | changed
    plan = base_files.copy_without_weights(home, job.folder)
    for key in pipelines.list_components(home):
        source, folder = home / key, job.folder / key
        if key in changed:
            config, base = model_config.read(source), originals[key].tensors
            plan |= _copy_rest(source, folder)
            plan |= _lay_out_model(job, folder, changed[key], config, base)
        else:
            plan |= base_files.copy_with_weights(source, folder)
            plan |= base_files.copy_subfolders(source, folder)
    return Folder(plan, borrowed)


def _put_over_components(
    copies: Sequence[Weights], originals: dict[str, Weights]
) -> dict[str, Weights]:
    """The components that the weights change."""
    joined, changed = bases.join_components(originals), {}
    for weights in copies:
        merged = overlays.overlay(Weights(joined), bases.add_component(weights, originals))
        new = merged.keys() - merged._origin.from_base
        for key in sorted({name.partition(".")[0] for name in new}):
            if key in changed:
                raise CheckpointError(f"Several averages belong to {key}. Choose one with --name.")
            changed[key] = _take_component(merged, key, originals[key])
    return changed


def _take_component(merged: Weights, key: str, original: Weights) -> Weights:
    origin = Origin(
        notes={**original._origin.notes, **merged._origin.notes},
        from_base=frozenset(k for k in original if f"{key}.{k}" in merged._origin.from_base),
    )
    own = {name: merged.tensors[f"{key}.{name}"] for name in original}
    return dataclasses.replace(
        merged, tensors=own, framework="pytorch", ordered=False, _origin=origin
    )


def _copy_rest(source: Path, folder: Path) -> Files:
    own = base_files.copy_without_weights(source, folder)
    return own | base_files.copy_subfolders(source, folder)


def require_one(copies: Sequence[Weights]) -> Weights:
    if len(copies) > 1:
        raise CheckpointError(
            "One model has one average. Choose it with --name, or pass a pipeline as --base."
        )
    (only,) = copies
    return only


def _lay_out_model(
    job: FolderJob,
    folder: Path,
    weights: Weights,
    config: dict[str, Any],
    base: Mapping[str, Tensor],
) -> Files:
    if job.dtype is not None:
        weights = weights.astype(job.dtype)
    if dtype := model_config.choose_dtype(weights.tensors, base):
        config = model_config.with_dtype(config, dtype)
    stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
    plan = lay_out_weights(folder / f"{stem}.safetensors", weights, job.shard_bytes)
    return plan | {folder / model_config.FILE: file_plans.as_json(config)}


def _require_converted(weights: Weights) -> None:
    if weights.framework == "jax":
        raise CheckpointError(f"PyTorch cannot load these weights. {overlays.CONVERT_FIRST}")


def lay_out_weights(path: Path, weights: Weights, shard_bytes: int) -> Files:
    _require_converted(weights)
    export = Export(table.DEFAULT, dict(weights.tensors), None, weights.count, {}, None)
    stored = metadata.for_export(export, weights) | metadata.for_ties(weights.tensors)
    return file_plans.as_safetensors(
        path, weights.tensors, stored, weights._origin.notes, shard_bytes
    )
