"""The files of a PyTorch run's checkpoint, which may be one or a folder, edited by name."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.formats import editors, file_plans
from jax_ema._files.formats.contents import Contents
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join
from jax_ema._files.storage import addresses, copying, files, folder_swap, json_files
from jax_ema._files.storage.atomic_write import Files, replace_files
from jax_ema._files.storage.drafts import Writer

_TRAINER_STATE = "trainer_state.json"  # transformers' Trainer resumes at its `global_step`.


class RunFiles:
    """Collects new values by their names in the checkpoint's index, and writes a copy with them."""

    def __init__(self, index: Index) -> None:
        self._contents, self._is_folder = index.contents, addresses.is_folder(index.path)
        self._leaves: dict[str, tuple[editors.FileEditor, str, Any]] = {}
        self._edited: list[editors.FileEditor] = []
        self._others: dict[Path, Writer] = {}
        for location, file in _list_files(index.contents, ""):
            if editor := editors.open_editor(file):
                own = Index.of(dataclasses.replace(file, root=editor.root)).entries
                self._leaves |= {join(location, k): (editor, k, old) for k, old in own.items()}

    def has(self, name: str) -> bool:
        return name in self._leaves

    def replace(self, name: str, new: Tensor | float) -> bool:
        """Whether the entry is stored in a way that can be changed."""
        if name not in self._leaves:
            return False
        editor, own_name, old = self._leaves[name]
        if not any(editor is other for other in self._edited):
            self._edited.append(editor)
        return editor.replace(own_name, old, new)

    def advance_trainer(self, then: int | None, now: int) -> None:
        """`then` is the step at which JAX took over, if that is known."""
        if file := find_trainer_state(self._contents):
            state = json_files.read_object(file)
            old = state.get("global_step")
            step = old + now - then if isinstance(old, int) and then is not None else now
            self._others[file] = file_plans.as_json(state | {"global_step": step})

    def list_copied(self) -> list[str]:
        """The files of a folder that have no entries in the index."""
        if not self._is_folder:
            return []
        opened = {file.path for _, file in _list_files(self._contents, "")}
        opened.update(self._list_writers())
        names = files.list_below(self._contents.path)
        return sorted(name for name in names if self._contents.path / name not in opened)

    def write(
        self, address: addresses.Address, twins: Sequence["RunFiles"], overwrite: bool
    ) -> None:
        """`twins` are files that are named after this one. Their copies are named after its."""
        path, source = addresses.resolve(address), self._contents.path
        writers = self._list_writers()
        if not self._is_folder:
            beside: Files = {}
            for file, write in (pair for twin in twins for pair in twin._list_writers().items()):
                stem = file.stem.replace(source.stem, path.stem, 1)
                beside[path.with_name(stem + path.suffix)] = write
            plan = beside | {path: writers[source]}
            return replace_files(path, plan, lambda: [p for p in plan if p.exists()], overwrite)
        if addresses.absolute(source) in addresses.absolute(path).parents:
            raise CheckpointError(f"{path} lies inside {source}. Choose a path beside it.")
        edited = {file.relative_to(source).as_posix(): write for file, write in writers.items()}
        copied = sorted(files.list_below(source) - edited.keys())
        whole = {name: copying.copy_file(source / name) for name in copied} | edited
        return folder_swap.replace_folder(path, whole, overwrite)

    def _list_writers(self) -> dict[Path, Writer]:
        found = dict(self._others)
        for editor in self._edited:
            found |= editor.list_writers()
        return found


def find_trainer_state(contents: Contents) -> Path | None:
    """The file by which the transformers Trainer's folder is known."""
    file = contents.path / _TRAINER_STATE
    return file if contents.members and addresses.is_file(file) else None


def _list_files(contents: Contents, location: str) -> Iterator[tuple[str, Contents]]:
    if not contents.members:
        yield location, contents
    for key, member in contents.members.items():
        yield from _list_files(member, join(location, key))
