"""Reads what `torch.save` and `pickle` write: the zip, the legacy stream and plain pickles."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import dtypes, tensors
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._base.weights.versions import StateDict
from jax_ema._files.formats import zips
from jax_ema._files.formats.torch import objects
from jax_ema._files.formats.torch.joblib_arrays import JoblibMachine
from jax_ema._files.formats.torch.unpickling import Global, Instance, Machine, unpickle
from jax_ema._files.formats.views import view
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span

METADATA_FILE = "jax_ema.json"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {cls: dtypes.BY_NAME[name] for name, cls in dtypes.STORAGE_CLASS.items()}
_STORAGE_TYPES["UntypedStorage"] = np.dtype(np.uint8)


@dataclasses.dataclass(eq=False, slots=True)
class _TypedStorage:
    """`source` is set late in a legacy stream, whose data follows its pickle."""

    dtype: np.dtype | None
    size: int
    source: Any = None
    swapped: bool = False

    @property
    def path(self) -> Path:
        return self.source.path

    def read(self, start: int, size: int) -> np.ndarray:
        return self.source.read(start, size)

    def read_parts(self, start: int, size: int, step: int) -> Iterator[np.ndarray]:
        return self.source.read_parts(start, size, step)

    def find_bytes(self, start: int, size: int) -> Span:
        return self.source.find_bytes(start, size)


def read_zip(
    records: list[zips.Member], machine: type[Machine] = Machine
) -> tuple[Any, bytes | None]:
    """The saved object, and this package's metadata if the archive has one."""
    members = {member.info.filename.partition("/")[2]: member for member in records}
    _require_saved_object(members, records[0].path if records else None)

    def small(name: str) -> bytes | None:
        if name not in members:
            return None
        limits.within(members[name].size, limits.NAME_BYTES, f"bytes in {name}")
        return members[name].read(0, members[name].size).tobytes()

    swapped = small("byteorder") == b"big"
    storages: dict[str, _TypedStorage] = {}

    def persistent(pid: Any) -> _TypedStorage:
        _, kind, key, *_ = pid
        name = f"data/{key}" if isinstance(key, str | int) else "data/?"
        limits.require(name in members, f"its archive lacks the record {name!r}")
        member = members[name]
        new = _TypedStorage(_STORAGE_TYPES.get(kind.name), member.size, member, swapped)
        return storages.setdefault(name, new)

    file = records[0].archive
    pickled = file.holding(small("data.pkl") or b"")
    with pickled.open() as stream:
        root = unpickle(pickled, stream, _makers(file), persistent, machine)
    return objects.plain(root, file)[0], small(METADATA_FILE)


def _require_saved_object(members: Collection[str], path: Path | None) -> None:
    if "constants.pkl" in members:
        raise CheckpointError(
            f"{path} is a TorchScript program. Save its state_dict() with torch.save, and "
            "pass that."
        )
    if "archive_format" in members or "serialized_exported_program.json" in members:
        raise CheckpointError(
            f"{path} is a program from torch.export. Save torch.export.load(path).state_dict with "
            "torch.save, and pass that."
        )
    limits.require(members, "it is an empty zip archive")
    if "data.pkl" not in members:
        raise CheckpointError(
            f"{path} is a zip archive, but torch.save did not write it. Unpack it, and pass the "
            "checkpoint inside."
        )


def read_pickle(file: Span, machine: type[Machine] = Machine) -> tuple[Any, bool]:
    """The saved object, and whether it held any of JAX's."""
    with file.open() as stream:
        root = unpickle(file, stream, _makers(file), machine=JoblibMachine)
        if type(root) is int and root == LEGACY_MAGIC:
            root = _read_legacy(file, stream, _makers(file), machine)
    return objects.plain(root, file)


def _read_legacy(
    file: Span,
    stream: BinaryIO,
    makers: dict[str, Callable[..., Any]],
    machine: type[Machine] = Machine,
) -> Any:
    """After the magic number: a version, the platform, the object, storage keys, then the data."""
    storages: dict[str, _TypedStorage] = {}

    def persistent(pid: Any) -> Any:
        if pid[0] == "module":
            return pid[1]
        _, kind, key, _, count, *views = pid
        if any(views):
            raise limits.Unsupported("it has storage views, from before PyTorch 0.4. Save it again")
        limits.require(type(count) is int and type(key) in (str, int), "a storage is malformed")
        dtype = _STORAGE_TYPES.get(kind.name)
        width = _QUANTIZED_WIDTHS[kind.name] if dtype is None else dtype.itemsize
        return storages.setdefault(key, _TypedStorage(dtype, count * width))

    _, _, root, keys = (unpickle(file, stream, makers, persistent, machine) for _ in range(4))
    at = stream.tell()
    for key in keys:
        limits.require(type(key) in (str, int), "a storage is malformed")
        storage = storages[key]
        storage.source = file.part(at + 8, storage.size)
        at += 8 + storage.size
    limits.require(all(s.source for s in storages.values()), "a storage has no data")
    return root


_QUANTIZED_WIDTHS = {
    "QInt8Storage": 1,
    "QUInt8Storage": 1,
    "QInt32Storage": 4,
    "QUInt4x2Storage": 1,
    "QUInt2x4Storage": 1,
}


def _tensor(
    storage: _TypedStorage, offset: int, shape: Any, strides: Any, dtype: Any, flags: Any
) -> Tensor | Unreadable:
    if dtype is None:
        return Unreadable("its element type has no NumPy equivalent")
    tensor = view(storage, dtype, tuple(shape), offset, tuple(strides))
    if not (flags or storage.swapped):
        return tensor
    flags = flags if isinstance(flags, dict) else {}
    for applies, function in (
        (storage.swapped, np.ndarray.byteswap),
        (flags.get("conj"), np.conjugate),
        (flags.get("neg"), np.negative),
    ):
        tensor = tensors.apply(function, tensor) if applies else tensor
    return tensor


def _tensor_v2(storage: _TypedStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    return _tensor(storage, offset, shape, strides, storage.dtype, rest[2] if rest[2:] else None)


def _tensor_v3(storage: _TypedStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype = dtypes.BY_NAME.get(rest[2].name)
    return _tensor(storage, offset, shape, strides, dtype, rest[3] if rest[3:] else None)


def _subclass(maker: Global, kind: Any, args: Any, state: Any) -> Any:
    known = _MAKERS.get(str(maker)) if isinstance(maker, Global) else None
    return known(*args) if known else Instance(maker, ())


def _jax_array(maker: Global, args: Any, state: Any, *rest: Any) -> Instance:
    """JAX pickles an array as the recipe for a NumPy one."""
    return Instance(Global("jax", "Array"), (Instance(maker, args, state),))


def _dill_array(maker: Global, args: Any, state: Any, *rest: Any) -> Instance:
    return Instance(maker, args, state)


def _set_class_state(made: Any, state: Any) -> Any:
    """cloudpickle makes a class empty, and then gives it its attributes."""
    if isinstance(made, Instance):
        made.state = state
    return made


def _first(value: Any, *rest: Any) -> Any:
    return value


def _mapping(pairs: Any = ()) -> dict[Any, Any]:
    if type(pairs) is not list:
        return StateDict()
    return StateDict({key: value for key, value in pairs if isinstance(key, str | int)})


_MAKERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": _first,
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "dill._dill._create_array": _dill_array,
    "cloudpickle.cloudpickle._class_setstate": _set_class_state,
    "cloudpickle.cloudpickle_fast._class_setstate": _set_class_state,
    "collections.OrderedDict": _mapping,
    "builtins.set": lambda members=(): members,
    "__builtin__.set": lambda members=(): members,
    "__builtin__.bytes": lambda data=b"": data,  # How protocol 2 spells empty bytes.
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
}


def _makers(file: Span) -> dict[str, Callable[..., Any]]:
    def embedded(data: Any) -> Any:
        """In a plain pickle, each storage is a legacy stream of its own."""
        span = objects.as_span(data, file)
        with span.open() as stream:
            unpickle(span, stream, {})
            return _read_legacy(span, stream, {})

    return _MAKERS | {"torch.storage._load_from_bytes": embedded}
