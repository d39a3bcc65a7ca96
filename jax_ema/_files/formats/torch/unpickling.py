"""Reads a pickle without running it. Nothing is imported, and no class of the file is built."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, ClassVar

from jax_ema._base.weights.versions import StateDict
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span

_INLINE_BYTES = 4096


@dataclasses.dataclass(frozen=True, slots=True)
class Global:
    """A class or function that the file names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Instance:
    """An object of an unknown class: what it would have been made from, and given."""

    maker: Any
    args: tuple[Any, ...]
    state: Any = None
    elements: list[Any] = dataclasses.field(default_factory=list)
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""

    def append(self, element: Any) -> None:
        self.elements.append(element)


def unpickle(
    span: Span,
    stream: BinaryIO,
    makers: Mapping[str, Callable[..., Any]],
    persistent: Callable[[Any], Any] | None = None,
    machine: "type[Machine] | None" = None,
) -> Any:
    """Reads one pickle from the stream over `span`.

    A call of a name in `makers` goes to that function, and any other gives a `Instance`. Long byte
    strings are left in the file, as `Span`s.
    """
    return (machine or Machine)(span, stream, makers, persistent).run()


def _key(value: Any) -> Any:
    """Hashing a deep tuple overflows the C stack, and a widely shared one never ends."""
    pending, seen = [value] if type(value) is tuple else [], 0
    while pending:
        seen += len(pending[-1])
        limits.within(seen, limits.NESTING, "elements in one key")
        pending += [part for part in pending.pop() if type(part) is tuple]
    return value


class Machine(pickle._Unpickler):
    """The standard library's Python unpickler, less every opcode that calls or changes an object.

    The C unpickler is faster, but offers no way to count opcodes or to replace them.
    """

    def __init__(self, span: Span, stream: BinaryIO, makers: Any, persistent: Any) -> None:
        super().__init__(stream, encoding="latin1")
        self.span, self.stream, self.makers, self.persistent = span, stream, makers, persistent
        self.read, self.readline = stream.read, stream.readline
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append
        self.proto = 0

    def run(self) -> Any:
        read, dispatch = self.read, self.dispatch
        for count in range(limits.PICKLE_OPCODES):
            code = read(1)
            if code == pickle.STOP:
                return self.stack.pop()
            if not code or code[0] not in dispatch:
                raise limits.Malformed("its pickle is damaged" if code else "it is cut short")
            dispatch[code[0]](self)
            if not count % 4096:
                limits.within(len(self.metastack), limits.PICKLE_STACK // 100, "levels of nesting")
                limits.within(len(self.stack), limits.PICKLE_STACK, "objects held at once")
        raise limits.Unsupported(f"it passes the limit of {limits.PICKLE_OPCODES:,} pickle opcodes")

    def find_class(self, module: str, name: str, /) -> Global:
        return Global(module, name)

    def persistent_load(self, pid: Any, /) -> Any:
        limits.require(self.persistent, "its pickle refers to data that is not in the file")
        return self.persistent(pid)

    def _instantiate(self, maker: Any, args: Any) -> None:
        limits.require(type(args) in (tuple, list), "its pickle is damaged")
        known = self.makers.get(str(maker)) if isinstance(maker, Global) else None
        self.append(known(*args) if known else Instance(maker, tuple(args)))

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Instance):
            self.stack[-1].state = state
        elif isinstance(self.stack[-1], StateDict) and isinstance(state, dict):
            self.stack[-1].versions = state.get("_metadata")

    def _marked(self) -> list[Any]:
        items: list[Any] = self.pop_mark()  # type: ignore[attr-defined]
        return items

    def _store(self, items: list[Any]) -> None:
        target = self.stack[-1]
        target = target.entries if isinstance(target, Instance) else target
        limits.require(isinstance(target, dict), "its pickle is damaged")
        target.update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def _set_item(self) -> None:
        self._store([self.stack.pop(-2), self.stack.pop()])

    def _set_items(self) -> None:
        self._store(self._marked())

    def _dict(self) -> None:
        items = self._marked()
        self.append({})
        self._store(items)

    def _bytes(self, width: int) -> None:
        size = int.from_bytes(self.read(width), "little")
        part = self.span.part(self.stream.tell(), size)
        if size > _INLINE_BYTES:
            self.stream.seek(size, 1)
        self.append(part if size > _INLINE_BYTES else self.read(size))

    dispatch: ClassVar[dict[int, Callable[[Any], Any]]] = {
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if bytes([code]) not in (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.READONLY_BUFFER)
    }
    dispatch |= {
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.DICT[0]: _dict,
        pickle.FRAME[0]: lambda self: self.read(8),
        pickle.BINBYTES[0]: lambda self: self._bytes(4),
        pickle.BINBYTES8[0]: lambda self: self._bytes(8),
        pickle.BYTEARRAY8[0]: lambda self: self._bytes(8),
        # Sets become lists, so that their members are never hashed.
        pickle.EMPTY_SET[0]: pickle._Unpickler.dispatch[pickle.EMPTY_LIST[0]],
        pickle.ADDITEMS[0]: pickle._Unpickler.dispatch[pickle.APPENDS[0]],
        pickle.FROZENSET[0]: pickle._Unpickler.dispatch[pickle.LIST[0]],
    }
