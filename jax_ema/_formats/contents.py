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
        members: For a folder, the file or subfolder behind each top-level key.
        main: The member that is the folder's model by its file's name.
        unread: What lies beside it and was not opened, each with the reason.
        components: For a pipeline, each component's class.
        step: The step that the folder's name gives.
        doubts: What to tell whoever takes any weights from it.
    """

    root: Any
    path: Path
    container: str
    framework: Framework | None = None
    unordered: frozenset[str] = frozenset()
    note: dict[str, Any] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    members: dict[str, "Contents"] = dataclasses.field(default_factory=dict)
    main: str | None = None
    unread: dict[str, str] = dataclasses.field(default_factory=dict)
    components: dict[str, str] = dataclasses.field(default_factory=dict)
    step: int | None = None
    doubts: tuple[str, ...] = ()

    def but(self, **changes: Any) -> "Contents":
        return dataclasses.replace(self, **changes)


NO_ORDER = frozenset({""})
