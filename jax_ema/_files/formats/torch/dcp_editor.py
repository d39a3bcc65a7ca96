"""Writes a copy of a `torch.distributed.checkpoint` folder with other values for some entries.

Each chunk is a `torch.save` file of its own inside a `.distcp` file. An edit may change its length,
so the index gets new offsets.
"""

import collections
import dataclasses
import functools
import io
import itertools
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor, fill_if_number
from jax_ema._files.formats import shards, zips
from jax_ema._files.formats.contents import Contents
from jax_ema._files.formats.torch import dcp, torch_editor
from jax_ema._files.formats.torch.torch_editor import Editor, MarkingMachine
from jax_ema._files.formats.torch.unpickling import unpickle
from jax_ema._files.storage import addresses, copying
from jax_ema._files.storage.drafts import Writer
from jax_ema._files.storage.spans import Span, reading


@dataclasses.dataclass
class _DcpRecord:
    """A chunk or a plain value in `file`. `offset` and `length` know their places in `index`."""

    index: Path
    file: Path
    offset: Any
    length: Any
    corner: tuple[int, ...]
    data: Span

    @functools.cached_property
    def editor(self) -> Editor:
        if self.data.read(0, 4).tobytes() != zips.START:
            raise CheckpointError(
                f"{self.data.path} is in DCP's safetensors form, which cannot be written. Save the "
                "run once in the default form, and pass that as like=."
            )
        return Editor.of(self.data)


class DcpEditor:
    """Its writers must run in their order, since the indexes come last."""

    def __init__(self, contents: Contents) -> None:
        self.root = contents.root
        names = [child.name for child in addresses.list_folder(contents.path)]
        self._records: dict[str, list[_DcpRecord]] = collections.defaultdict(list)
        self._new_places: dict[Path, dict[int, float]] = {}
        for index in dcp.list_indexes(contents.path, names):
            self._new_places[index] = {}
            self._read_index(index)

    def _read_index(self, index: Path) -> None:
        file_of = functools.cache(lambda name: Span.of(shards.find(index, name)))
        with reading(index), (file := Span.of(index)).open() as stream:
            makers = {"torch.Size": lambda sizes: tuple(map(int, sizes))}
            metadata = unpickle(file, stream, makers, machine=MarkingMachine).state
            for key, stored in metadata["storage_data"].items():
                offset, length = stored.state["offset"], stored.state["length"]
                path = index.parent / stored.state["relative_path"]
                data = file_of(stored.state["relative_path"]).part(int(offset), int(length))
                corner = key.state.get("offset") or ()
                record = _DcpRecord(index, path, offset, length, corner, data)
                self._records[key.state["fqn"]].append(record)

    def replace(self, name: str, old: Any, new: Tensor | float) -> bool:
        if isinstance(old, Tensor):
            value = fill_if_number(name, new, old.shape)
            chunks = self._records.get(name, [])
            return bool(chunks) and all(_replace_chunk(name, one, value) for one in chunks)
        if name in self._records:
            editors = [record.editor for record in self._records[name]]
            return all(editor.replace(name, editor.root, new) for editor in editors)
        return self._replace_item(name, new)

    def _replace_item(self, name: str, new: Tensor | float) -> bool:
        """One number of a sequence that is stored as a single value, as Adam's betas are."""
        holder, _, position = name.rpartition(".")
        editors = [record.editor for record in self._records.get(holder, [])]
        are_sequences = all(isinstance(editor.root, list | tuple) for editor in editors)
        if not (editors and are_sequences and position.isdecimal()):
            return False
        return all(editor.replace(name, editor.root[int(position)], new) for editor in editors)

    def list_writers(self) -> dict[Path, Writer]:
        by_file = collections.defaultdict(list)
        for record in itertools.chain.from_iterable(self._records.values()):
            by_file[record.file].append(record)
        data: dict[Path, Writer] = {
            path: functools.partial(self._write_records, own) for path, own in by_file.items()
        }
        return data | {
            path: functools.partial(self._write_index, path) for path in self._new_places
        }

    def _write_records(self, records: list[_DcpRecord], stream: BinaryIO) -> None:
        for record in sorted(records, key=lambda record: int(record.offset)):
            start = stream.tell()
            if "editor" in vars(record):
                record.editor.write(edited := io.BytesIO())
                stream.write(edited.getbuffer())
            else:
                copying.copy_span(record.data, stream)
            places = self._new_places[record.index]
            places[record.offset.end], places[record.length.end] = start, stream.tell() - start

    def _write_index(self, index: Path, stream: BinaryIO) -> None:
        with Span.of(index).open() as old:
            stream.write(torch_editor.edit_pickle(old, self._new_places[index]))


def _replace_chunk(name: str, record: _DcpRecord, whole: Tensor) -> bool:
    old = record.editor.root
    box = tuple(slice(at, at + size) for at, size in zip(record.corner, old.shape, strict=True))
    chunk = Tensor(whole.dtype, old.shape, lambda: np.asarray(whole.load()[box]))
    return not old.size or record.editor.replace(name, old, chunk)
