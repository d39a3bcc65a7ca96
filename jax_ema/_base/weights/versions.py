"""The `_metadata` of PyTorch's state dicts: the version by which each module loads weights."""

import itertools
from collections.abc import Mapping
from typing import Any

from jax_ema._base.weights import wrappers
from jax_ema._base.weights.tensors import Tensor

Versions = Mapping[str, Mapping[str, Any]]  # By a module's name.


class StateDict(dict[Any, Any]):
    """An `OrderedDict` in a file, with its `_metadata`."""

    versions: Any = None

    @classmethod
    def of(cls, entries: Mapping[Any, Any], versions: Versions) -> "StateDict":
        state_dict = cls(entries)
        state_dict.versions = versions
        return state_dict


def keep_plain(metadata: Any, depth: int = 3) -> dict[str, Any]:
    """Its numbers and strings. Those of spectral norm lie a level deeper than a version."""
    kept: dict[str, Any] = {}
    for key, value in metadata.items() if isinstance(metadata, Mapping) else ():
        if isinstance(key, str) and isinstance(value, Mapping) and depth > 1 and len(value) < 64:
            kept[key] = keep_plain(value, depth - 1)
        elif isinstance(key, str) and isinstance(value, str | int | float):
            kept[key] = value
    return kept


def take(versions: Mapping[str, Any], model: str = "") -> Versions:
    """Those of one module and its children, by their names in it, less any wrappers.

    A wrapper is listed before what it wraps, so the wrapped module's entry prevails.
    """
    start = f"{model}." if model else ""
    inside = {f"{name}." if name else "": entry for name, entry in versions.items()}
    own = (name for name in inside if name.startswith(start))
    return {wrappers.skeleton(name.removeprefix(start)): inside[name] for name in own}


def attach(root: Any, versions: Versions, *copies: Mapping[str, Tensor]) -> Any:
    """A file's contents, with versions on each dict that holds tensors of these copies."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in itertools.chain.from_iterable(copy.items() for copy in copies):
        names.setdefault(tensor, []).append(name)

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        found: dict[str, Any] = {}
        for key, value in node.items():
            for name in names.get(value, ()) if isinstance(value, Tensor) else ():
                if f".{key}".endswith(f".{name}"):  # A layout may put a prefix before it.
                    found |= _list_for(name, key.removesuffix(name), versions)
        children = {key: visit(child) for key, child in node.items()}
        return StateDict.of(children, found) if found else children

    return visit(root) if versions else root


def _list_for(name: str, prefix: str, versions: Versions) -> dict[str, Any]:
    """The entries of the modules above one tensor."""
    modules = ["", *itertools.accumulate(f"{part}." for part in name.split(".")[:-1])]
    entries = {module: versions.get(wrappers.skeleton(module)) for module in modules}
    return {(prefix + k).removesuffix("."): v for k, v in entries.items() if v is not None}
