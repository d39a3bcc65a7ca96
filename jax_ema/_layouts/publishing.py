"""The folders that `from_pretrained` loads: a model or a pipeline."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._formats import members, pipelines, saving
from jax_ema._formats.saving import Files
from jax_ema._layouts import finders, notes, words
from jax_ema._layouts.builders import Export
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.reading import read
from jax_ema._storage import hub, json_files, locations, replacing
from jax_ema._storage.spans import Span, reading
from jax_ema._weights import adapters, dtypes, overlays
from jax_ema._weights.tensors import Tensors
from jax_ema._weights.weights import Weights, as_weights

Source = Checkpoint | Mapping[str, Any] | str | os.PathLike[str]
_CONFIG = "config.json"
_EMA_KEYS = (*finders.DIFFUSERS_SETTINGS, "optimization_step")
# What a model needs beside its weights, out of all that a training folder may hold.
_COMPANIONS = re.compile(
    r"(generation_config|(pre)?processor_config|tokenizer.*|special_tokens_map|added_tokens|vocab"
    r"|merges|spiece|sentencepiece.*|normalizer|chat_template)\.(json|txt|model|jinja)"
)
_OTHER_WEIGHTS = re.compile(r".*\.(h5|ot|onnx|onnx_data|gguf|tflite|mlmodel|index\..*json)")


def merge_adapter(
    base: Source,
    adapter: Source,
    *,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> Weights:
    """The base with a LoRA adapter folded in, as PEFT's `merge_and_unload` gives it.

    Each tensor is worked out when it is read. For a pipeline, each name starts with its component.

    Args:
        base: A checkpoint, its path, or weights.
        adapter: Likewise. Of a training checkpoint, the average is taken.
        adapter_config: PEFT's configuration, or its file, if it does not lie beside the adapter.
    """
    weights = add_adapter_config(_open(adapter), adapter_config)
    adapters.parse(weights.tensors, weights.adapter)  # Refuses weights that are no adapter.
    return put_over(base, weights)


def add_adapter_config(weights: Weights, config: Any) -> Weights:
    if config is None:
        return weights
    is_file = not isinstance(config, Mapping)
    return dataclasses.replace(
        weights, adapter=json_files.read_object(locations.resolve(config)) if is_file else config
    )


def _join_components(components: Mapping[str, Weights]) -> Tensors:
    return {f"{k}.{name}": t for k, own in components.items() for name, t in own.tensors.items()}


def put_over(base: Source, weights: Weights) -> Weights:
    folder = _find_folder(base)
    if not (components := _open_components(folder)):
        return overlays.overlay(_open(base), weights)
    joined = _join_components(components)
    whole = Weights(
        joined, framework="pytorch", ordered=False, _folders=(folder,) if folder else ()
    )
    return overlays.overlay(whole, _add_component(weights, components))


def _open(source: Source) -> Weights:
    if isinstance(source, Mapping):
        return as_weights(source)
    return (source if isinstance(source, Checkpoint) else read(source)).weights()


def _find_folder(base: Source) -> Path | None:
    if isinstance(base, Mapping):
        return next(iter(as_weights(base)._folders), None)
    path = base.path if isinstance(base, Checkpoint) else locations.resolve(base)
    with locations.reaching(path):
        path = hub.pin(path)
        folder = path if locations.is_folder(path) else path.parent
        # A pipeline with one model in it opens as that model's file.
        is_inside = (
            isinstance(base, Checkpoint) and base._tree.contents.components and folder != path
        )
        return folder.parent if is_inside else folder


def _open_components(folder: Path | None) -> dict[str, Weights]:
    """The models of a pipeline."""
    homes = {name: folder / name for name in pipelines.list_components(folder)} if folder else {}
    models = {
        k: home
        for k, home in homes.items()
        if any(members.WEIGHT_FILE.fullmatch(c.name) for c in home.iterdir())
    }
    return {name: read(home).weights() for name, home in models.items()}


def _add_component(weights: Weights, components: Mapping[str, Weights]) -> Weights:
    """Two text encoders have the same names, so the source's own word for the model decides."""
    title = words.without_ema(weights._title)
    if title not in components or all(name.partition(".")[0] in components for name in weights):
        return weights
    return dataclasses.replace(
        weights, tensors={f"{title}.{k}": t for k, t in weights.tensors.items()}
    )


@dataclasses.dataclass(frozen=True)
class Job:
    """`copies` has one set of weights or, for a pipeline, one for each component."""

    folder: Path
    copies: Sequence[Weights]
    base: Source | None
    dtype: Any
    shard_bytes: int


def lay_out(job: Job) -> Files:
    if job.base is None:
        (weights,) = require_one(job.copies)
        if adapters.is_adapter(weights):
            raise CheckpointError(
                "An adapter is no whole model. Pass base= (--base), or use the peft layout."
            )
        homes = [folder for folder in weights._folders if (folder / _CONFIG).is_file()]
        if not homes:
            raise CheckpointError(
                f"No {_CONFIG} lies beside these weights. Pass base= (--base), the folder or the "
                "hf:// URL of the model that the run started from."
            )
        extras = [
            f
            for home in weights._folders[::-1]
            for f in home.iterdir()
            if _COMPANIONS.fullmatch(f.name)
        ]
        return {job.folder / f.name: _copy(f) for f in extras} | _lay_out_model(
            job, job.folder, weights, homes[0]
        )
    base = _find_folder(job.base)
    components = pipelines.list_components(base) if base else {}
    if base is None or not (components or (base / _CONFIG).is_file()):
        raise CheckpointError(
            f"The base has no {_CONFIG} or {pipelines.INDEX}. "
            "Pass a folder that from_pretrained loads."
        )
    if not components:
        merged = put_over(job.base, *require_one(job.copies))
        return _copy_rest(base, job.folder) | _lay_out_model(job, job.folder, merged, base)
    originals, changed = _open_components(base), {}
    joined = _join_components(originals)
    for weights in job.copies:
        merged = overlays.overlay(Weights(joined), _add_component(weights, originals))
        for key in {
            name.partition(".")[0] for name in merged if merged.tensors[name] is not joined[name]
        }:
            if key in changed:
                raise CheckpointError(f"Several averages belong to {key}. Choose one with --name.")
            own = {name: merged.tensors[f"{key}.{name}"] for name in originals[key]}
            changed[key] = dataclasses.replace(
                merged, tensors=own, framework="pytorch", ordered=False
            )
    files = _copy_rest(base, job.folder, deep=False)
    for key in components:
        if key in originals and (key in changed or job.dtype is not None):
            files |= _copy_rest(base / key, job.folder / key)
            files |= _lay_out_model(
                job, job.folder / key, changed.get(key, originals[key]), base / key
            )
        else:
            files |= _copy_rest(base / key, job.folder / key, with_weights=True)
    return files


def require_one(copies: Sequence[Weights]) -> Sequence[Weights]:
    if len(copies) > 1:
        raise CheckpointError(
            "One model has one average. Choose it with --name, or pass a pipeline as --base."
        )
    return copies


def _lay_out_model(job: Job, folder: Path, weights: Weights, source: Path) -> Files:
    config = json_files.read_object(source / _CONFIG)
    if "optimization_step" in config:
        config = {key: value for key, value in config.items() if key not in _EMA_KEYS}
    if job.dtype is not None:
        weights = weights.astype(job.dtype)
        config |= {
            k: dtypes.float_dtype(job.dtype).name for k in ("dtype", "torch_dtype") if k in config
        }
    stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
    files = lay_out_weights(folder / f"{stem}.safetensors", weights, job.shard_bytes)
    return files | {folder / _CONFIG: saving.as_json(config)}


def lay_out_weights(path: Path, weights: Weights, shard_bytes: int) -> Files:
    if weights.framework == "jax":
        raise CheckpointError(
            "These weights have Flax's names and axes. Convert them first (--model)."
        )
    export = Export("plain", dict(weights.tensors), None, weights.count, {}, None)
    note = notes.for_export(export, weights) | notes.for_ties(weights.tensors)
    return saving.as_safetensors(path, weights.tensors, note, shard_bytes)


def _copy_rest(source: Path, folder: Path, deep: bool = True, with_weights: bool = False) -> Files:
    """A folder's files, less hidden ones, a run's checkpoints and, by default, weights."""
    files: Files = {}
    children = sorted(child for child in source.iterdir() if not child.name.startswith("."))
    spare = members.find_spare_formats([child.name for child in children])
    for child in children:
        is_weights = members.WEIGHT_FILE.fullmatch(child.name) or _OTHER_WEIGHTS.fullmatch(
            child.name
        )
        if not child.is_dir():
            is_kept = not is_weights or (with_weights and child.name not in spare)
            files |= {folder / child.name: _copy(child)} if is_kept else {}
        elif (
            deep
            and not re.fullmatch(r"checkpoint.*|onnx|openvino|coreml|runs|logs", child.name)
            and child != folder
        ):
            files |= _copy_rest(child, folder / child.name, False, True)
    return files


def _copy(path: Path) -> replacing.Writer:
    def write(stream: Any) -> None:
        with reading(path):
            file = Span.of(Path(hub.download(path)) if locations.scheme(path) == "hf" else path)
        for start in range(0, file.size, 2**26):
            with reading(path):
                data = file.read(start, min(2**26, file.size - start))
            stream.write(data.data)

    return write
