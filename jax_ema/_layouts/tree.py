"""A checkpoint's contents as one flat dict with dotted names.

Projects nest dicts, prefix flat names, or do both, and safetensors flattens everything. In this
form a location is always a prefix.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._formats.contents import Contents
from jax_ema._layouts import nesting
from jax_ema._storage import limits, locations, spans
from jax_ema._weights.tensors import Tensor, Unreadable

_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent(location: str) -> str:
    return location.rpartition(".")[0]


def last(location: str) -> str:
    return location.rpartition(".")[2]


def is_within(name: str, location: str) -> bool:
    return not location or name == location or name.startswith(location + ".")


def parse(location: str) -> str:
    """Takes the `state_dict/model.*` that `inspect` prints."""
    return location.replace("/", ".").rstrip("*").strip(".")


def flatten(root: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The leaves by dotted name, and how to display each dict or list on the way to them."""
    entries: dict[str, Any] = {}
    containers: dict[str, str] = {}
    total = 0

    def visit(location: str, shown: str, node: dict[Any, Any] | list[Any]) -> None:
        nonlocal total
        containers[location], prefix = shown, location + "." if location else ""
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            name = f"{prefix}{key}" if key != "" else location
            if (total := total + len(name)) > limits.NAME_BYTES:
                limits.within(total, limits.NAME_BYTES, "bytes of names")
            if isinstance(child, dict | list):
                visit(name, f"{shown}{key}/", child)
            elif name not in entries or not isinstance(entries[name], Tensor):
                entries[name] = child
            elif isinstance(child, Tensor) and child.identity != entries[name].identity:
                raise limits.Malformed(f"it has two different tensors at {name!r}")

    if not isinstance(root, dict | list):
        return {"": root}, {}
    visit("", "", root)
    return entries, containers


def _unboxed(contents: Contents) -> Any:
    if contents.framework == "jax":
        return nesting.unbox(contents.root)
    return {key: _unboxed(member) for key, member in contents.members.items()} or contents.root


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """`entries` are the leaves. `containers` are the locations that were a dict or a list.

    A tree that `within` made is the part at `base` of its `outer` one.
    """

    contents: Contents
    entries: dict[str, Any]
    containers: dict[str, str]
    base: str = ""
    outer: "Tree | None" = None
    memory: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)  # For searches.

    @classmethod
    def of(cls, contents: Contents) -> "Tree":
        with spans.reading(contents.path):
            entries, containers = flatten(_unboxed(contents))
            entries |= contents.note.get("values", {})
            containers |= contents.note.get("containers", {})
            for name, twin in contents.note.get("twins", {}).items():
                entries |= {name: entries[twin]} if {name, twin} <= entries.keys() else {}
        return cls(contents, entries, containers)

    @property
    def path(self) -> Path:
        return self.contents.path

    @property
    def is_jax(self) -> bool:
        return self.contents.framework == "jax"

    @property
    def is_remote(self) -> bool:
        """Each small read is then a request, so checks that only confirm are cut short."""
        return locations.is_remote(self.path)

    @property
    def whole(self) -> "Tree":
        return self.outer.whole if self.outer else self

    @functools.cached_property
    def members(self) -> dict[str, "Tree"]:
        """Each file or subfolder of a folder, as if it had been opened alone."""
        found = {} if self.base else self.contents.members
        return {k: dataclasses.replace(Tree.of(m), base=k, outer=self) for k, m in found.items()}

    def resolve(self, text: str) -> str:
        """A location as the caller wrote it. In a folder, it may begin with a file's name."""
        location = parse(text)
        for key, member in self.contents.members.items():
            with contextlib.suppress(ValueError):
                name = parse(member.path.relative_to(self.path).as_posix())
                if location not in self.groups and is_within(location, name):
                    location = key + location[len(name) :]
        inside = (join(key, location) for key in (self.contents.main or "", *self.contents.members))
        location = next((at for at in (location, *inside) if at in self.groups), location)
        self.require(location)
        return location

    def within(self, location: str) -> "Tree":
        if location in self.members:
            return self.members[location]
        prefix = location + "."
        inner = {k[len(prefix) :]: v for k, v in self.containers.items() if k.startswith(prefix)}
        containers = {"": self.show(location)[:-1]} | inner
        return Tree(self.contents, self.under(location), containers, location, self)

    @functools.cached_property
    def groups(self) -> dict[str, dict[str, None]]:
        """Each location that has tensors below it, with its children that lead to them."""
        groups: dict[str, dict[str, None]] = {}
        for name, value in self.entries.items():
            if isinstance(value, Tensor | Unreadable):
                if name.count(".") > 2 * limits.NESTING:
                    raise CheckpointError(f"{self.path} passes the limit on nesting in a name.")
                while name:
                    name, _, child = name.rpartition(".")
                    if name in groups:
                        groups[name][child] = None
                        break
                    groups[name] = {child: None}
        return groups

    @functools.cached_property
    def by_leaf(self) -> dict[str, list[str]]:
        """The tensors' names, by their last segment."""
        found = collections.defaultdict(list)
        for name, value in self.entries.items():
            if isinstance(value, Tensor):
                found[last(name)].append(name)
        return found

    def children(self, location: str) -> list[str]:
        """The locations one level down that lead to tensors. A container's key may have dots."""
        found = []
        for child in (join(location, key) for key in self.groups.get(location, ())):
            found += self.children(child) if self.is_split(child) else [child]
        return found

    def is_split(self, location: str) -> bool:
        """Whether the location ends in the middle of a container's key."""
        return location in self._above_containers

    @functools.cached_property
    def _above_containers(self) -> set[str]:
        found = set()
        for at in filter(self.groups.__contains__, self.containers):
            while (at := parent(at)) not in self.containers and at:
                found.add(at)
        return found

    @functools.cached_property
    def _index(self) -> tuple[list[str], list[int]]:
        """The names, and their positions in alphabetical order."""
        names = list(self.entries)
        return names, sorted(range(len(names)), key=names.__getitem__)

    @functools.cached_property
    def _text(self) -> str:
        return "\0".join(("", *self.entries, ""))

    def holders(self, key: str) -> list[str]:
        """The locations that have a child with this key."""
        found = []
        for match in re.finditer(rf"{re.escape(key)}[.\0]", self._text):
            name = self._text[self._text.rfind("\0", 0, match.start()) + 1 : match.end() - 1]
            found += [parent(name)] if last(name) == key else []
        return list(dict.fromkeys(found))

    def has(self, location: str, *children: str) -> bool:
        names = [join(location, child) for child in children] or [location]
        return all(n in self.entries or n in self.containers or n in self.groups for n in names)

    def subgroups(self, location: str) -> list[str]:
        children = (join(location, child) for child in self.groups.get(location, ()))
        return [child for child in children if child in self.groups]

    def under(self, location: str) -> dict[str, Any]:
        if not location:
            return self.entries
        if location not in self.groups and isinstance(self.entries.get(location), Tensor):
            return {nesting.LONE: self.entries[location]}
        names, ranked = self._index
        low, high = (bisect.bisect_left(ranked, location + c, key=names.__getitem__) for c in "./")
        cut = len(location) + 1
        return {names[i][cut:]: self.entries[names[i]] for i in sorted(ranked[low:high])}

    def value(self, *location: str) -> Any:
        """A setting or a counter, which may be stored as text or as a tensor of one element."""
        value = self.entries.get(join(*location))
        if isinstance(value, Tensor):
            value = value.load().item() if value.shape in ((), (1,)) else None
        if isinstance(value, str) and _NUMBER.fullmatch(value):  # As YAML and editors leave them.
            value = int(value) if value.isdecimal() else float(value)
        return value if isinstance(value, str | int | float) else None

    def count(self, *location: str) -> int | None:
        value = self.value(*location)
        is_count = isinstance(value, int | float) and 0 <= value < 2**63 and value % 1 == 0
        return int(value) if is_count else None

    def settings(self, location: str, *names: str) -> dict[str, Any]:
        values = {name: self.value(location, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def keeps_order(self, location: str) -> bool:
        """Whether the format gives the names there in the order in which they were saved."""
        return not self.contents.unordered & {"", join(self.base, location).partition(".")[0]}

    def show(self, location: str) -> str:
        """A location with `/` after each container, as in `state_dict/model.*`."""
        above = location
        while above and above not in self.containers:
            above = parent(above)
        rest = location[len(above) :].lstrip(".")
        return self.containers.get(above, "") + join(rest, "*")

    def require(self, location: str) -> None:
        if location not in self.groups:
            raise CheckpointError(
                f"{self.path} has no tensors at {location!r}."
                + listing("it has some at", map(self.show, self.choices()))
            )

    def choices(self) -> list[str]:
        """The outermost locations that hold tensors, for messages."""
        inner = [at for at in self.containers if at in self.groups and at and at.count(".") < 2]
        return (inner or self.subgroups(""))[:40]
