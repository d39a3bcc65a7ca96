"""The model that a run started from, with the run's weights put over it."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_ema._base import keywords
from jax_ema._base.errors import warn
from jax_ema._base.weights import adapters, overlays
from jax_ema._base.weights.tensors import Tensors
from jax_ema._base.weights.weights import Origin, Weights, as_weights
from jax_ema._files.formats import file_names, pipelines
from jax_ema._files.reading.reading import read
from jax_ema._files.reading.views import adapter_settings
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.storage import addresses, hub
from jax_ema._files.writing import model_config, word_ties

Source = Checkpoint | Mapping[str, Any] | str | os.PathLike[str]


def merge_adapter(
    base: Source,
    adapter: Source,
    *,
    adapter_config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> Weights:
    """The base with a LoRA adapter folded in, which computes what the adapted model does.

    Each tensor is worked out when it is read. For a pipeline, each name starts with its component.

    Args:
        base: A checkpoint, its path, or weights.
        adapter: Likewise. Of a training checkpoint, the average is taken.
        adapter_config: PEFT's configuration, or its file, if it does not lie beside the adapter.

    Returns:
        The merged weights, for `write`.

    Raises:
        CheckpointError: The adapter's scale is unknown, it is of a variant that is not understood,
            or it does not fit the base.
    """
    weights = adapter_settings.add_given(open_weights(adapter), adapter_config)
    if not adapters.is_adapter(weights):
        adapters.parse(weights.tensors, weights.adapter)  # It says what they lack.
    return put_over(base, weights)


def put_over(base: Source, weights: Weights) -> Weights:
    """For a result that has no configuration to say whether it is still tied."""
    folder = find_folder(base)
    if components := open_components(folder):
        origin = Origin((folder,) if folder else ())
        whole = Weights(
            join_components(components), framework="pytorch", ordered=False, _origin=origin
        )
        return overlays.overlay(whole, add_component(weights, components))
    merged, is_untied = word_ties.overlay(open_weights(base), weights, model_config.read(folder))
    if is_untied:
        warn(
            "The base ties two weights that the run trained apart. Load the result into a model "
            "that does not tie them, as with tie_word_embeddings=False."
        )
    return merged


def list_borrowed(merged: Weights) -> list[str]:
    """The names whose tensors are still the base's."""
    return [name for name in merged if name in merged._origin.from_base]


def open_weights(source: Source) -> Weights:
    if isinstance(source, Mapping):
        return as_weights(source)
    return (source if isinstance(source, Checkpoint) else read(source)).weights()


def find_folder(base: Source) -> Path | None:
    if isinstance(base, Mapping):
        return next(iter(as_weights(base)._origin.folders), None)
    path = base.path if isinstance(base, Checkpoint) else addresses.resolve(base)
    with addresses.reaching(path):
        path = hub.pin(path)
        folder = path if addresses.is_folder(path) else path.parent
        # A pipeline with one model in it opens as that model's file.
        is_inside = (
            isinstance(base, Checkpoint)
            and base._decision.index.contents.components
            and folder != path
        )
        return folder.parent if is_inside else folder


def open_components(folder: Path | None) -> dict[str, Weights]:
    """The models of a pipeline."""
    homes = {name: folder / name for name in pipelines.list_components(folder)} if folder else {}
    models = {
        k: home
        for k, home in homes.items()
        if any(file_names.WEIGHT_FILE.fullmatch(c.name) for c in home.iterdir())
    }
    return {name: read(home).weights() for name, home in models.items()}


def join_components(components: Mapping[str, Weights]) -> Tensors:
    return {f"{k}.{name}": t for k, own in components.items() for name, t in own.tensors.items()}


def add_component(weights: Weights, components: Mapping[str, Weights]) -> Weights:
    """Two text encoders have the same names, so the source's own word for the model decides."""
    title = keywords.name_partner(weights._origin.title)
    if title not in components or all(name.partition(".")[0] in components for name in weights):
        return weights
    return dataclasses.replace(
        weights, tensors={f"{title}.{k}": t for k, t in weights.tensors.items()}
    )
