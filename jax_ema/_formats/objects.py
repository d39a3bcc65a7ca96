"""Turns unpickled objects into plain dicts, lists, numbers and tensors."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_ema._formats.unpickling import Global, Instance
from jax_ema._formats.views import view
from jax_ema._storage import limits
from jax_ema._storage.spans import Span
from jax_ema._weights import dtypes, tensors
from jax_ema._weights.tensors import Tensor, Unreadable

_LEAVES = (Tensor, Unreadable, str, int, float, type(None))


_JAX_PACKAGES = ("jax", "flax", "optax", "haiku", "jax_ema")
# A named tuple is pickled without the names of its fields.
_FIELDS = {
    "ScaleByAdamState": ("count", "mu", "nu"),
    "TraceState": ("trace",),
    "EmaState": ("count", "ema"),
    "WeightEmaState": ("count", "weight_ema", "residual", "last_decay"),
}


def plain(root: Any, file: Span) -> tuple[Any, bool]:
    """A module becomes its state dict, any other object a dict of its attributes, a cycle None.

    Also says whether any object was JAX's.
    """
    walk = _Walk(file)
    return walk.visit(root, 0), walk.met_jax


class _Walk:
    def __init__(self, file: Span) -> None:
        self.file, self.met_jax = file, False
        self.done: dict[int, tuple[Any, Any, int]] = {}
        self.count = 0  # With each use of a shared object counted, as later walks will meet it.

    def visit(self, node: Any, depth: int) -> Any:
        self.count += 1
        if isinstance(node, _LEAVES):
            return node
        if id(node) in self.done:
            _, result, size = self.done[id(node)]
            self.count += size
        else:
            limits.within(depth, limits.NESTING, "levels of nesting")
            before, self.done[id(node)] = self.count, (node, None, 0)
            result = self._convert(node, depth + 1)
            self.done[id(node)] = node, result, self.count - before
        limits.within(self.count, limits.OBJECTS, "objects")
        return result

    def _convert(self, node: Any, depth: int) -> Any:
        if isinstance(node, dict):
            found = {_key(key): self.visit(value, depth) for key, value in node.items()}
            if len(found) < len(node):  # Keys that differ, yet are spelled alike.
                values = (self.visit(value, depth) for value in node.values())
                found = dict(zip(_tell_apart(map(_key, node)), values, strict=True))
            kept = ("params", "param_names") if "lr" in node else ()  # An optimizer's group.
            return found | {k: node[k] for k in kept if found.get(k, 0) is None and node[k]}
        if isinstance(node, list | tuple):
            if len(node) > 10_000 and all(type(x) in (int, float, str) for x in node):
                return None  # A loss history or a sampler's order, which no layout reads.
            return [self.visit(value, depth) for value in node]
        if not isinstance(node, Instance):
            return None
        package = node.maker.module.partition(".")[0] if isinstance(node.maker, Global) else ""
        if package == "numpy":
            return self._numpy(node)
        if package in _JAX_PACKAGES and node.args:
            self.met_jax = True
            if node.name.endswith("State"):
                fields = _FIELDS.get(node.name)
                named = dict(zip(fields, node.args, strict=False)) if fields else None
                return self.visit(named or {"inner_state": node.args}, depth)
            return self.visit(node.args[0], depth)  # An array, or a frozen dict.
        if node.name.startswith("_rebuild_"):
            kind = node.name.removeprefix("_rebuild_").replace("_", " ")
            return Unreadable(f"it is not a dense tensor with data ({kind})")
        state = _attributes(node)
        if isinstance(state.get("_parameters"), dict) and isinstance(state.get("_modules"), dict):
            return self._state_dict(state, depth)
        return self.visit(node.entries or node.elements or state or node.args, depth)

    def _state_dict(self, module: dict[str, Any], depth: int) -> dict[str, Any]:
        skipped = module.get("_non_persistent_buffers_set", ())
        skipped = {name for name in skipped if isinstance(name, str)}
        own = {**module["_parameters"], **module.get("_buffers", {})}
        found = {_key(k): self.visit(v, depth) for k, v in own.items() if k not in skipped}
        for name, child in module["_modules"].items():
            entries = self.visit(child, depth) or {}
            found |= {f"{_key(name)}.{key}": value for key, value in entries.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _numpy(self, node: Instance) -> Any:
        if node.name == "scalar":
            (kind, data), shape, fortran = node.args, (), False
        elif node.name == "_reconstruct":
            shape, kind, fortran, data = node.state[-4:]
        elif node.name == "_frombuffer":
            data, kind, shape, fortran = *node.args[:3], node.args[3] == "F"
        else:
            return None
        code = kind.args[0]
        if isinstance(code, Global):  # One of ml_dtypes.
            name = code.name
        else:
            name = np.dtype(code).name if re.fullmatch("[biufc][0-9]{1,2}", code) else ""
        if (dtype := dtypes.BY_NAME.get(name)) is None:
            return None
        span = as_span(data, self.file)
        tensor = view(span, dtype, shape[::-1] if fortran else shape)
        tensor = dataclasses.replace(tensor, identity=object())  # Equal bytes are no tie.
        tensor = tensors.apply(np.ndarray.byteswap, tensor) if kind.state[1] == ">" else tensor
        if node.name == "scalar":
            return tensor.load().item()
        return Tensor(dtype, shape, lambda: tensor.load().T.copy()) if fortran else tensor


def as_span(data: Any, file: Span) -> Span:
    if isinstance(data, Span):
        return data
    limits.require(isinstance(data, bytes | str), "an array has no data")
    return file.holding(data.encode("latin1") if isinstance(data, str) else data)


def _attributes(node: Instance) -> dict[Any, Any]:
    state = node.state
    if node.name == "_reconstruct_persistent_obj":  # NVlabs' networks carry their state here.
        state = getattr(node.args[0], "entries", node.args[0])["state"]
    state = state[0] if isinstance(state, tuple) and state else state
    state = state.entries if isinstance(state, Instance) else state
    return state if isinstance(state, dict) else {}


def _key(key: Any) -> str:
    if isinstance(key, tuple):  # As `flax.traverse_util.flatten_dict` makes them.
        return ".".join(map(_key, key))
    if isinstance(key, Instance):
        plain_args = (arg for arg in key.args if isinstance(arg, str | int | float))
        return f"{key.name}({', '.join(map(str, plain_args))})"
    return str(key) if isinstance(key, str | bytes | int | float | Global | None) else "object"


def _tell_apart(keys: Iterable[str]) -> Iterator[str]:
    seen: collections.Counter[str] = collections.Counter()
    for key in keys:
        seen[key] += 1
        yield key if seen[key] == 1 else f"{key}#{seen[key]}"
