"""What any format gives: a tree of lazy tensors."""

import dataclasses
from pathlib import Path
from typing import Any

from jax_ema._base.weights.weights import Framework


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file or folder holds.

    Attributes:
        root: Nested dicts and lists of tensors, numbers and strings.
        path: The file or folder that was read.
        format: Its type, for display.
        framework: The framework that writes this kind of file, if only one does.
        unordered: The top-level keys whose tensors are not in the model's order; "" for all.
        metadata: What this package stored, if it wrote the file.
        header: The rest of a safetensors file's metadata, such as `save_model`'s dropped ties.
        members: For a folder, the file or subfolder behind each top-level key.
        main: The member that is the folder's model by its file's name.
        unread: What lies beside it and was not opened, each with the reason.
        components: For a pipeline, each component's class.
        step: The step that the folder's name gives.
        replicas: The length of the device axis that `pmap` left on every leaf, if it did.
        dropped_replicas: Whether there was such an axis, and `root` no longer has it.
        warnings: What to tell whoever takes any weights from it.
    """

    root: Any
    path: Path
    format: str
    framework: Framework | None = None
    unordered: frozenset[str] = frozenset()
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    header: dict[str, str] = dataclasses.field(default_factory=dict)
    members: dict[str, "Contents"] = dataclasses.field(default_factory=dict)
    main: str | None = None
    unread: dict[str, str] = dataclasses.field(default_factory=dict)
    components: dict[str, str] = dataclasses.field(default_factory=dict)
    step: int | None = None
    replicas: int | None = None
    dropped_replicas: bool = False
    warnings: tuple[str, ...] = ()


NO_ORDER = frozenset({""})
