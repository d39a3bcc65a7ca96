"""What any format gives: a tree of lazy tensors."""

import dataclasses
from pathlib import Path
from typing import Any

from jax_ema._weights.weights import Framework


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file or folder holds.

    Attributes:
        root: Nested dicts and lists of tensors, numbers and strings.
        path: The file or folder that was read.
        container: The kind of file, for display.
        framework: The framework that writes this kind of file, if only one does.
        unordered: The top-level keys whose tensors are not in the model's order; "" for all.
        note: What this package recorded, if it wrote the file.
        aliases: safetensors metadata, where `save_model` maps a dropped tied name to its twin.
    """

    root: Any
    path: Path
    container: str
    framework: Framework | None = None
    unordered: frozenset[str] = frozenset()
    note: dict[str, Any] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)


NO_ORDER = frozenset({""})
