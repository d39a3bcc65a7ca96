"""A file's contents as one flat dict with dotted names.

Projects nest dicts, prefix flat names, or do both, and safetensors flattens everything. In this
form a location is always a prefix.
"""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._formats import opening
from jax_ema._storage import limits, spans
from jax_ema._weights.tensors import Tensor, Unreadable

Tensors = dict[str, Tensor]
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def parent(location: str) -> str:
    return location.rpartition(".")[0]


def last(location: str) -> str:
    return location.rpartition(".")[2]


def parse(location: str) -> str:
    """Takes the `state_dict/model.*` that `inspect` prints."""
    return location.replace("/", ".").rstrip("*").strip(".")


def flatten(root: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The leaves by dotted name, and how to display each dict or list on the way to them."""
    entries: dict[str, Any] = {}
    containers: dict[str, str] = {}
    pending: list[tuple[str, str, Any]] = [("", "", root)]
    total = 0
    while pending:
        name, shown, node = pending.pop()
        total += len(name)
        limits.within(total, limits.NAME_BYTES, "bytes of names")
        if isinstance(node, dict | list):
            containers[name] = shown
            items = list(node.items() if isinstance(node, dict) else enumerate(node))
            for key, child in reversed(items):
                pending.append((join(name, str(key)), f"{shown}{key}/", child))
        elif not isinstance(entries.get(name), Tensor):
            entries[name] = node
        elif isinstance(node, Tensor) and node.identity != entries[name].identity:
            raise limits.Malformed(f"it has two different tensors at {name!r}")
    return entries, containers


@dataclasses.dataclass
class Tree:
    """`entries` are the leaves. `containers` are the locations that were a dict or a list."""

    contents: opening.Contents
    entries: dict[str, Any]
    containers: dict[str, str]
    base: str = ""

    @classmethod
    def open(cls, path: Path) -> "Tree":
        contents = opening.open_path(path)
        with spans.reading(path):
            entries, containers = flatten(contents.root)
            entries |= contents.note.get("values", {})
            containers |= contents.note.get("containers", {})
        return cls(contents, entries, containers)

    @property
    def path(self) -> Path:
        return self.contents.path

    def within(self, location: str) -> "Tree":
        self.require(location)
        prefix = location + "."
        containers = {
            k[len(prefix) :]: v for k, v in self.containers.items() if k.startswith(prefix)
        }
        return Tree(
            self.contents,
            self.under(location),
            {"": self.show(location)[:-1]} | containers,
            location,
        )

    @functools.cached_property
    def groups(self) -> dict[str, dict[str, None]]:
        """Each location that has tensors below it, with its children that lead to them."""
        groups: dict[str, dict[str, None]] = {}
        for name, value in self.entries.items():
            if isinstance(value, Tensor | Unreadable):
                if name.count(".") > 2 * limits.NESTING:
                    raise CheckpointError(f"{self.path} passes the limit on nesting in a name.")
                while name:
                    above, _, child = name.rpartition(".")
                    known = above in groups
                    groups.setdefault(above, {})[child] = None
                    name = "" if known else above
        return groups

    def has(self, location: str, *children: str) -> bool:
        names = [join(location, child) for child in children] or [location]
        return all(n in self.entries or n in self.containers or n in self.groups for n in names)

    def subgroups(self, location: str) -> list[str]:
        children = (join(location, child) for child in self.groups.get(location, ()))
        return [child for child in children if child in self.groups]

    def under(self, location: str) -> dict[str, Any]:
        prefix = location + "." if location else ""
        return {k[len(prefix) :]: v for k, v in self.entries.items() if k.startswith(prefix)}

    def tensors(self, location: str) -> Tensors:
        """The state dict at a location."""
        entries = self.under(location)
        bad = [f"{k}: {v.reason}" for k, v in entries.items() if isinstance(v, Unreadable)]
        bad += [
            f"{name}: FSDP flattened these weights; save its full state dict"
            for name in entries
            if last(name) in ("_flat_param", "flat_param_0")
        ]
        if bad:
            raise CheckpointError(
                f"{self.path} has weights that cannot be read. Save them as whole, dense, "
                f"unquantised tensors.{listing(self.show(location), bad)}"
            )
        extra = [k for k, v in entries.items() if "_extra_state" in k and not isinstance(v, Tensor)]
        if extra:
            warn(f"{self.path}: state that is no tensor is left out.{listing('names', extra)}")
        return {name: value for name, value in entries.items() if isinstance(value, Tensor)}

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
        return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None

    def settings(self, location: str, *names: str) -> dict[str, Any]:
        values = {name: self.value(location, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def is_ordered(self, location: str) -> bool:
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
