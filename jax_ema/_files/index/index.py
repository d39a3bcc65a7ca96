"""A checkpoint's contents as one flat dict with dotted names.

Projects nest dicts, prefix flat names with dots or slashes, or do all three. In the index, a
location is always a prefix.
"""

import bisect
import collections
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError, listing, nearest
from jax_ema._base.weights.tensors import Opaque, Tensor, Unreadable
from jax_ema._files.formats.contents import Contents
from jax_ema._files.index import nesting
from jax_ema._files.index.locations import (
    PSEUDO_DOT,
    is_within,
    join,
    last,
    parent,
    parse,
    relative,
    with_dots,
)
from jax_ema._files.storage import addresses, limits, spans

_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """The names in a checkpoint, or in one part of it.

    Attributes:
        contents: What the format gave.
        entries: The leaves: tensors, numbers and strings.
        containers: The locations that were a dict or a list, each as it is displayed.
        spellings: The stored spelling of each name that had a slash or an empty part.
        base: Where this part lies in `outer`.
        outer: The index that this is a part of.
    """

    contents: Contents
    entries: dict[str, Any]
    containers: dict[str, str]
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)
    base: str = ""
    outer: "Index | None" = None

    @classmethod
    def of(cls, contents: Contents) -> "Index":
        with spans.reading(contents.path):
            entries, containers, spellings = _flatten(_remove_boxes(contents))
            # safetensors holds only tensors, so `write` keeps the rest in its metadata.
            for name, value in contents.metadata.get("values", {}).items():
                entries.setdefault(name, value)
            containers |= contents.metadata.get("containers", {})
        if "/" not in "".join(entries):
            return cls(contents, entries, containers, spellings)
        dotted = _name_with_dots(entries)
        return cls(
            contents,
            {dotted[name]: value for name, value in entries.items()},
            {with_dots(location): shown for location, shown in containers.items()},
            {
                new: spellings.get(old, old)
                for old, new in dotted.items()
                if new != old or old in spellings
            },
        )

    @property
    def path(self) -> Path:
        return self.contents.path

    @property
    def is_jax(self) -> bool:
        return self.contents.framework == "jax"

    @property
    def is_remote(self) -> bool:
        """Each small read is then a request, so checks that only confirm are cut short."""
        return addresses.is_remote(self.path)

    @property
    def whole(self) -> "Index":
        return self.outer.whole if self.outer else self

    @functools.cached_property
    def members(self) -> dict[str, "Index"]:
        """Each file or subfolder of a folder, as if it had been opened alone."""
        if self.base:
            return {}
        return {
            key: dataclasses.replace(Index.of(member), base=key, outer=self)
            for key, member in self.contents.members.items()
        }

    def resolve(self, text: str) -> str:
        """The location that the caller wrote. In a folder, it may begin with a file's name."""
        wanted = parse(text)
        for location in self._list_readings(text, wanted):
            if location in self.groups:
                return location
        near = nearest(wanted, None, dict.fromkeys(self.subgroups(parent(wanted))))
        raise CheckpointError(
            f"{self.path} has no tensors at {wanted!r}"
            + (f" (nearest: {near})." if near else ".")
            + self.list_choices("it has some at")
        )

    def _list_readings(self, text: str, wanted: str) -> Iterator[str]:
        # A key may have characters that `parse` drops, so what we printed is looked up as it is.
        for location in self.containers:
            if text.endswith("*") and self.whole.show(join(self.base, location)) == text:
                yield location
        yield wanted
        for key, member in self.contents.members.items():
            if member.path.is_relative_to(self.path):
                file = parse(member.path.relative_to(self.path).as_posix())
                if is_within(wanted, file):
                    yield key + wanted[len(file) :]
        yield from (join(key, wanted) for key in (self.contents.main or "", *self.contents.members))
        if is_within(wanted, self.base):
            yield relative(wanted, self.base)

    def within(self, location: str) -> "Index":
        """The part at a location, as an index of its own."""
        if location in self.members:
            return self.members[location]
        prefix = location + "."
        containers = {"": self.show(location)[:-1]}
        for inner, shown in self.containers.items():
            if inner.startswith(prefix):
                containers[inner.removeprefix(prefix)] = shown
        return Index(self.contents, self.under(location), containers, base=location, outer=self)

    @functools.cached_property
    def groups(self) -> dict[str, dict[str, None]]:
        """Each location that has tensors below it, with the keys that lead to them."""
        groups: dict[str, dict[str, None]] = {}
        for name, value in self.entries.items():
            if not isinstance(value, (Tensor, Unreadable)):  # `|` would make a union for each.
                continue
            if name.count(".") > 2 * limits.NESTING:
                raise CheckpointError(f"{self.path} passes the limit on nesting in a name.")
            while name:
                name, _, key = name.rpartition(".")
                if name in groups:
                    groups[name][key] = None
                    break
                groups[name] = {key: None}
        return groups

    @functools.cached_property
    def by_leaf(self) -> dict[str, list[str]]:
        """The tensors' names, by their last segment."""
        found = collections.defaultdict(list)
        for name, value in self.entries.items():
            if isinstance(value, Tensor):
                found[name.rpartition(".")[2]].append(name)
        return dict(found)

    @functools.cached_property
    def groups_by_key(self) -> dict[str, list[str]]:
        """The locations in `groups`, by their last segment."""
        found = collections.defaultdict(list)
        for location in self.groups:
            found[location.rpartition(".")[2]].append(location)
        return dict(found)

    @functools.cached_property
    def opaque(self) -> dict[str, Opaque]:
        """The leaves whose bytes are not understood."""
        return {name: value for name, value in self.entries.items() if type(value) is Opaque}

    def children(self, location: str) -> list[str]:
        """The locations one level down that lead to tensors. A container's key may have dots."""
        found = []
        for key in self.groups.get(location, ()):
            child = join(location, key)
            found += self.children(child) if self.is_mid_key(child) else [child]
        return found

    def subgroups(self, location: str) -> list[str]:
        """The locations one segment down that have tensors below them."""
        children = (join(location, key) for key in self.groups.get(location, ()))
        return [child for child in children if child in self.groups]

    def is_mid_key(self, location: str) -> bool:
        """Whether the location ends in the middle of a container's key."""
        return location in self._mid_keys

    @functools.cached_property
    def _mid_keys(self) -> set[str]:
        found = set()
        for location in self.containers.keys() & self.groups.keys():
            above = parent(location)
            while above and above not in self.containers:
                found.add(above)
                above = parent(above)
        return found

    def is_state_dict(self, location: str) -> bool:
        """Whether a script stored this as a dict of its own. In JAX, every layer is one."""
        return location in self.containers and not self.is_jax

    def find_container(self, location: str) -> str:
        """The innermost dict or list at or above a location."""
        while location and location not in self.containers:
            location = parent(location)
        return location

    @functools.cached_property
    def _alphabet(self) -> tuple[list[str], list[Any], list[int]]:
        """The names, their values, and their positions in alphabetical order."""
        names, values = list(self.entries), list(self.entries.values())
        return names, values, sorted(range(len(names)), key=names.__getitem__)

    @functools.cached_property
    def _text(self) -> str:
        return "\0".join(("", *self.entries, ""))

    def holders(self, key: str) -> list[str]:
        """The locations that have a child with this key."""
        found: dict[str, None] = {}
        for match in re.finditer(rf"{re.escape(key)}[.\0]", self._text):
            start = self._text.rfind("\0", 0, match.start()) + 1
            name = self._text[start : match.end() - 1]
            if last(name) == key:
                found[parent(name)] = None
        return list(found)

    def has(self, location: str, *keys: str) -> bool:
        """Whether there is anything at the location or, given keys, at each of those below it."""
        names = [join(location, key) for key in keys] or [location]
        return all(n in self.entries or n in self.containers or n in self.groups for n in names)

    def under(self, location: str) -> dict[str, Any]:
        """The entries below a location, named from there."""
        if not location:
            return self.entries
        if location not in self.groups and isinstance(self.entries.get(location), Tensor):
            return {nesting.LONE: self.entries[location]}
        names, values, ranked = self._alphabet
        # The slash follows the dot in the alphabet.
        low = bisect.bisect_left(ranked, location + ".", key=names.__getitem__)
        high = bisect.bisect_left(ranked, location + "/", key=names.__getitem__)
        cut = len(location) + 1
        return {names[i][cut:]: values[i] for i in sorted(ranked[low:high])}

    def spell(self, location: str, name: str) -> str:
        """A name below a location, as it was stored."""
        stored = self.whole.spellings.get(join(self.base, location, name))
        return name if stored is None else stored[-len(name) :]

    def value(self, *location: str) -> Any:
        """A setting or a counter, which may be stored as text or as a tensor of one element."""
        value = self.entries.get(join(*location))
        if isinstance(value, Tensor):
            is_scalar = value.shape in ((), (1,), (self.whole.contents.replicas,))
            return value.load().reshape(-1)[0].item() if is_scalar else None
        if isinstance(value, str) and _NUMBER.fullmatch(value):  # As YAML and editors leave them.
            return int(value) if value.isdecimal() else float(value)
        return value if isinstance(value, str | int | float) else None

    def count(self, *location: str) -> int | None:
        value = self.value(*location)
        if isinstance(value, int | float) and 0 <= value < 2**63 and value % 1 == 0:
            return int(value)
        return None

    def settings(self, location: str, *names: str) -> dict[str, Any]:
        values = {name: self.value(location, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def keeps_order(self, location: str) -> bool:
        """Whether the format gives the names there in the order in which they were saved."""
        top = join(self.base, location).partition(".")[0]
        return self.contents.unordered.isdisjoint({"", top})

    def show(self, location: str) -> str:
        """A location with `/` after each container, as in `state_dict/model.*`."""
        container = self.find_container(location)
        rest = location[len(container) :].lstrip(".")
        return self.containers.get(container, "") + join(rest, "*")

    def list_choices(self, title: str) -> str:
        """The outermost locations that hold tensors, for a message."""
        outer = [at for at in self.containers if at and at in self.groups and at.count(".") < 2]
        outer.sort(key=lambda at: at.count("."))
        return listing(
            title, (self.whole.show(join(self.base, at)) for at in outer or self.subgroups(""))
        )


def _flatten(root: Any) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """An index's entries and containers, and the stored spelling of names with empty parts."""
    stored, containers = nesting.flatten(root)
    text = ".".join(("", *stored, ""))
    if ".." not in text and stored.keys().isdisjoint(containers):
        return stored, containers, {}
    entries, containers = nesting.flatten(nesting.mend_keys(root))
    return entries, containers, {k: k.replace(PSEUDO_DOT, ".") for k in entries if k not in stored}


def _remove_boxes(contents: Contents) -> Any:
    if contents.framework == "jax":
        return nesting.unbox(contents.root)
    return {key: _remove_boxes(member) for key, member in contents.members.items()} or contents.root


def _name_with_dots(entries: dict[str, Any]) -> dict[str, str]:
    """Each name's dotted form. A name keeps its slashes if another has that form already."""
    taken, dotted = set(entries), {}
    for name in entries:
        new = with_dots(name)
        dotted[name] = name if new in taken else new
        taken.add(new)
    return dotted
