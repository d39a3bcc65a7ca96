"""Finds an adapter's configuration: the caller's, or the one that was stored with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_ema._base.weights import adapters, notes
from jax_ema._base.weights.weights import Weights
from jax_ema._files.formats.contents import Contents
from jax_ema._files.storage import addresses, json_files, spans


def add_given(weights: Weights, config: Any) -> Weights:
    """`config` is a mapping, a file or None. PEFT's `to_dict()` has sets, which JSON lacks."""
    if config is None:
        return weights
    if not isinstance(config, Mapping):
        config = json_files.read_object(addresses.resolve(config))
    plain = {key: sorted(v) if isinstance(v, set) else v for key, v in config.items()}
    return dataclasses.replace(weights, adapter=plain)


def find_stored(
    files: Sequence[Contents], folders: Sequence[Path], component: str
) -> dict[str, Any] | None:
    """If the weights are one component of a pipeline's adapter, only that one's settings."""
    config = _read(files, folders)
    return adapters.settings_under(f"{component}.", config or {}) or config


def _read(files: Sequence[Contents], folders: Sequence[Path]) -> dict[str, Any] | None:
    for file in files:
        if isinstance(stored := file.metadata.get("adapter"), dict):
            return stored
        if text := file.header.get(notes.ADAPTER):
            with spans.reading(file.path):
                return json_files.parse_object(text)
    for folder in folders:
        if addresses.is_file(folder / adapters.CONFIG_FILE):
            return json_files.read_object(folder / adapters.CONFIG_FILE)
    # diffusers keeps no configuration beside this file, and its loader then uses a scale of 1.
    return {} if any(file.path.name.startswith("pytorch_lora_weights") for file in files) else None
