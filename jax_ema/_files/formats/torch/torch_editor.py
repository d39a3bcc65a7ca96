"""Writes a copy of a `torch.save` file with other values for some tensors and numbers.

The pickle is copied opcode for opcode, so objects of any class come through, and none is built.
"""

import dataclasses
import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor, cast_lazily, fill_if_number
from jax_ema._files.formats import zips
from jax_ema._files.formats.torch import objects, torch_reader, torch_writer, unpickling
from jax_ema._files.formats.views import View, row_major
from jax_ema._files.storage import copying
from jax_ema._files.storage.spans import Span, reading

_NUMBER_OPCODES = (
    *(pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.LONG1, pickle.BINFLOAT),
    *(pickle.NEWTRUE, pickle.NEWFALSE),
)
_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
# These describe the layout that PyTorch's own zip writer gave the old file.
_DROPPED = (".format_version", ".data/serialization_id")


class _Int(int):
    """A number that knows where in the pickle it is complete."""

    end: int


class _Float(float):
    end: int


class _Bool(_Int):
    def __repr__(self) -> str:
        return repr(bool(self))


_MARKED = {int: _Int, float: _Float, bool: _Bool}


def _mark(value: Any, end: int) -> Any:
    marked = _MARKED[type(value)](value)
    marked.end = end
    return marked


def _unmark(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unmark, value))
    if isinstance(value, _Bool):
        return bool(value)
    return int(value) if isinstance(value, _Int) else value


class MarkingMachine(unpickling.Machine):
    """Gives each number an `end`, by which `edit_pickle` replaces it."""

    def persistent_load(self, pid: Any, /) -> Any:
        return super().persistent_load(_unmark(pid))

    def _instantiate(self, maker: Any, args: Any) -> None:
        is_tensor = str(maker).startswith(("torch._utils", "torch._tensor", "numpy"))
        super()._instantiate(maker, _unmark(args) if is_tensor else args)
        if str(maker) in _SCALARS:
            value = objects.plain(self.stack[-1], self.span)[0]
            is_number = type(value) in (int, float)
            self.stack[-1] = _mark(value, self.stream.tell()) if is_number else self.stack[-1]

    def _build(self) -> None:
        if str(getattr(self.stack[-2], "maker", "")).startswith("numpy"):
            self.stack[-1] = _unmark(self.stack[-1])
        super()._build()

    def _load_number(self) -> None:
        self.stream.seek(-1, 1)
        unpickling.Machine.dispatch[self.read(1)[0]](self)
        self.stack[-1] = _mark(self.stack[-1], self.stream.tell())

    dispatch = unpickling.Machine.dispatch | {pickle.BUILD[0]: _build}
    dispatch |= dict.fromkeys(b"".join(_NUMBER_OPCODES), _load_number)


def can_edit(path: Path) -> bool:
    """Whether `torch.save` wrote the file, as a zip or as its older stream."""
    with reading(path):
        head = Span.of(path).read_head(32)
    return head[:4] == zips.START or torch_reader.LEGACY_MAGIC.to_bytes(10, "little") in head


@dataclasses.dataclass
class Editor:
    """`root` is the file's contents, as a reader gives them. Change its leaves with `replace`."""

    file: Span
    root: Any
    records: list[zips.Member]
    numbers: dict[int, float] = dataclasses.field(default_factory=dict)
    storages: dict[Any, list[tuple[str, View, Tensor]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> "Editor":
        with reading(path):
            return cls.of(Span.of(path))

    @classmethod
    def of(cls, file: Span) -> "Editor":
        with reading(file.path):
            if file.read(0, 4).tobytes() == zips.START:
                records = zips.list_members(file)
                return cls(file, torch_reader.read_zip(records, MarkingMachine)[0], records)
            return cls(file, torch_reader.read_pickle(file, MarkingMachine)[0], [])

    def replace(self, name: str, old: Any, new: Tensor | float) -> bool:
        """Whether the leaf is stored in a way that can be changed. It keeps its type."""
        if isinstance(old, _Int | _Float) and not isinstance(new, Tensor):
            kind = type(_unmark(old)) if isinstance(old, int) and new % 1 == 0 else float
            self.numbers[old.end] = kind(new)
            return True
        view = getattr(old, "identity", None)
        source = getattr(getattr(view, "storage", None), "source", None)
        if not isinstance(view, View) or source is None or getattr(source, "data", None):
            return False
        new = fill_if_number(name, new, old.shape)
        self.storages.setdefault(source, []).append((name, view, cast_lazily(name, new, old.dtype)))
        return True

    def write(self, stream: BinaryIO) -> None:
        if self.records:
            named = ((r.info.filename.partition("/")[2], r) for r in self.records)
            kept = ((name, record) for name, record in named if name not in _DROPPED)
            torch_writer.write_records(stream, ((k, self._load(k, record)) for k, record in kept))
            return
        with self.file.open() as old:
            for _ in range(5):  # The object is the fourth of a legacy stream's pickles.
                stream.write(edit_pickle(old, self.numbers))
            at = old.tell()
        for source in (
            *sorted(self.storages, key=lambda s: s.start),
            self.file.part(self.file.size, 0),
        ):
            copying.copy_span(self.file.part(at, source.start - at), stream)
            stream.write(self._load("", source))
            at = source.start + source.size

    def _load(self, name: str, source: Any) -> bytes | memoryview:
        edits = self.storages.get(source, [])
        if len(edits) == 1 and edits[0][1].strides is None and edits[0][2].nbytes == source.size:
            return np.ascontiguousarray(edits[0][2].load()).reshape(-1).view(np.uint8).data
        with reading(self.file.path):
            data = np.array(source.read(0, source.size))
        if name == "data.pkl":
            return edit_pickle(io.BytesIO(data.data), self.numbers)
        self._apply(edits, data)
        return data.data

    def _apply(self, edits: list[tuple[str, View, Tensor]], data: np.ndarray) -> None:
        """Writes new values into the views of one storage."""
        firsts: dict[View, str] = {}
        for name, view, tensor in (edit for edit in edits if edit[2].size):
            strides = [n * view.dtype.itemsize for n in view.strides or row_major(view.shape)]
            target = np.ndarray(view.shape, view.dtype, data, view.start, strides)
            value = tensor.load()
            if view in firsts and target.tobytes() != value.tobytes():
                raise CheckpointError(
                    f"{firsts[view]} and {name} are one tensor in {self.file.path}, but now "
                    "differ. "
                    "Tie or freeze them in JAX too, or pass a checkpoint in which they are apart."
                )
            target[...], firsts[view] = value, name


def edit_pickle(old: BinaryIO, numbers: dict[int, float]) -> bytes:
    """A NumPy scalar takes several opcodes, so it is made, popped and then replaced."""
    ends = [(opcode.name, at, old.tell()) for opcode, _, at in pickletools.genops(old)]
    old.seek(ends[0][1] or 0)
    parts = []
    for name, start, end in ends:
        data = old.read(end - (start or 0))
        if name != "FRAME":  # Frames are optional, and hold lengths.
            parts.append(data)
        if end in numbers:
            new = pickle.dumps(numbers[end], 2)[2:-1]
            parts[-1] = new if data[:1] in _NUMBER_OPCODES else data + pickle.POP + new
    return b"".join(parts)
