"""Copies of a checkpoint's files with other values for some entries, and all else as it was."""

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import tensors
from jax_ema._base.weights.tensors import Tensor, cast_lazily, fill_if_number
from jax_ema._files.formats import file_plans, safetensors_format
from jax_ema._files.formats.contents import Contents
from jax_ema._files.formats.torch import dcp, dcp_editor, torch_editor
from jax_ema._files.storage import addresses, copying, json_files
from jax_ema._files.storage.drafts import Writer
from jax_ema._files.storage.spans import Span, reading

_CONFIG = "config.json"


class FileEditor(Protocol):
    """`root` is the contents, as a reader gives them. Their leaves go to `replace` as `old`."""

    root: Any

    def replace(self, name: str, old: Any, new: Tensor | float) -> bool:
        """Whether the leaf is stored in a way that can be changed. It keeps its type."""

    def list_writers(self) -> dict[Path, Writer]:
        """For each of the original files that has changed."""


def open_editor(contents: Contents) -> FileEditor | None:
    """None for a format that cannot be edited."""
    if contents.format in ("safetensors", "sharded safetensors"):
        return _Safetensors(contents, contents.root)
    if contents.format == dcp.FORMAT:
        return dcp_editor.DcpEditor(contents)
    if contents.format in ("torch.save", "pickle") and torch_editor.can_edit(contents.path):
        return _Torch(torch_editor.Editor.open(contents.path), contents.path)
    return None


class _Torch:
    def __init__(self, editor: torch_editor.Editor, path: Path) -> None:
        self._editor, self._path, self.root = editor, path, editor.root

    def replace(self, name: str, old: Any, new: Tensor | float) -> bool:
        return self._editor.replace(name, old, new)

    def list_writers(self) -> dict[Path, Writer]:
        return {self._path: file_plans.then_open(self._editor.write)}


@dataclasses.dataclass
class _Safetensors:
    """One file or its shards, with the configuration in which diffusers counts an EMA's steps."""

    contents: Contents
    root: Any
    edits: dict[str, list[Tensor]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    settings: dict[str, float] = dataclasses.field(default_factory=dict)

    def replace(self, name: str, old: Any, new: Tensor | float) -> bool:
        if name.startswith(f"{_CONFIG}.") and isinstance(new, int | float) and old is not None:
            self.settings[name.removeprefix(f"{_CONFIG}.")] = new
            return True
        if not isinstance(old, Tensor) or self.root.get(name) is not old:
            return False
        value = fill_if_number(name, new, old.shape)
        kept = self.contents.header.get(name, name)  # `save_model` stores a tie under one name.
        is_tie = self.root.get(kept) is old
        self.edits[kept if is_tie else name].append(cast_lazily(name, value, old.dtype))
        return True

    def list_writers(self) -> dict[Path, Writer]:
        path = self.contents.path
        stored = [path]
        if self.contents.format.startswith("sharded"):
            names = set(json_files.read_object(path)["weight_map"].values())
            stored = [addresses.join(path.parent, name) for name in sorted(names)]
        writers = {
            file: file_plans.then_open(functools.partial(self._write, file)) for file in stored
        }
        if self.settings:
            writers[path.with_name(_CONFIG)] = file_plans.as_json(
                self.root[_CONFIG] | self.settings
            )
        return writers

    def _write(self, path: Path, stream: BinaryIO) -> None:
        with reading(path):
            file = Span.of(path)
            places = safetensors_format.list_ranges(file)
        done = 0
        for name, (start, stop) in sorted(places.items(), key=lambda item: item[1]):
            if name in self.edits:
                copying.copy_span(file.part(done, start - done), stream)
                stream.writelines(tensors.stream([self._settle(name)]))
                done = stop
        copying.copy_span(file.part(done, file.size - done), stream)

    def _settle(self, name: str) -> Tensor:
        first, *others = self.edits[name]
        if not all(map(first.equals, others)):
            raise CheckpointError(
                f"{name} has several names in {self.contents.path}, whose values now differ. Tie "
                "or freeze them in JAX too."
            )
        return first
