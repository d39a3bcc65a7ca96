"""Turns unpickled objects into plain dicts, lists, numbers and tensors."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_ema._base.weights import dtypes, tensors, versions
from jax_ema._base.weights.tensors import Opaque, Tensor, Unreadable
from jax_ema._base.weights.versions import StateDict
from jax_ema._files.formats import opaque
from jax_ema._files.formats.torch import jax_objects
from jax_ema._files.formats.torch.unpickling import Global, Instance
from jax_ema._files.formats.views import view
from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import Span

_LEAVES = (Tensor, Unreadable, str, int, float, type(None))
# dill and cloudpickle store a class itself, as a call of one of these.
_CLASS_MAKERS = ("_create_namedtuple", "_create_type", "_make_skeleton_class")
# They store functions too, whose bytes are code.
_CODE_MAKERS = ("_create_function", "_create_code", "_make_function", "_builtin_type")
_ARRAY_MAKERS = ("scalar", "_reconstruct", "_frombuffer")
_LONGEST_LIST = 10_000  # Of plain values. Longer is a loss history or a sampler's order.
_JAX_LEAVES = {"kernel", "w"}  # Only Flax and Haiku call a layer's matrix so.


def plain(root: Any, file: Span) -> tuple[Any, bool]:
    """A module becomes its state dict, any other object a dict of its attributes, a cycle None.

    Also says whether it is a JAX tree.
    """
    walk = _Walk(file)
    return walk.visit(root, 0), walk.met_jax


class _Walk:
    def __init__(self, file: Span) -> None:
        self.file, self.met_jax = file, False
        self.done: dict[int, tuple[Any, Any, int]] = {}
        self.count = 0  # With each use of a shared object counted, as later walks will meet it.
        self._owners: list[Instance] = []  # The objects that are being converted, innermost last.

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
            return self._convert_dict(node, depth)
        if isinstance(node, list | tuple):
            is_history = len(node) > _LONGEST_LIST and set(map(type, node)) <= {int, float, str}
            return None if is_history else [self.visit(value, depth) for value in node]
        if isinstance(node, bytes | Span):
            return self._describe_bytes(as_span(node, self.file))
        if not isinstance(node, Instance):
            return None
        self._owners.append(node)
        result = self._convert_object(node, depth)
        self._owners.pop()
        return result

    def _convert_dict(self, node: dict[Any, Any], depth: int) -> dict[str, Any]:
        found = {_key(key): self.visit(value, depth) for key, value in node.items()}
        if len(found) < len(node):  # Keys that differ, yet are spelled alike.
            values = (self.visit(value, depth) for value in node.values())
            found = dict(zip(_tell_apart(map(_key, node)), values, strict=True))
        if "lr" in node:  # An optimizer's group needs its lists, however long.
            found |= {k: node[k] for k in ("params", "param_names") if found.get(k, 0) is None}
        if not _JAX_LEAVES.isdisjoint(found) and depth > 2:
            self.met_jax |= any(
                _is_numpy_matrix(node.get(key), found.get(key)) for key in _JAX_LEAVES
            )
        if isinstance(node, StateDict) and node.versions:
            return StateDict.of(found, versions.keep_plain(node.versions))
        return found

    def _describe_bytes(self, data: Span) -> Opaque | None:
        if not self._owners:
            return opaque.describe("bytes", data)
        owner = self._owners[-1]
        return opaque.describe(_name_class(owner), data, _list_shapes(owner))

    def _convert_object(self, node: Instance, depth: int) -> Any:
        package = _name_class(node).partition(".")[0]
        if package == "numpy" and node.name in _ARRAY_MAKERS:
            return self._convert_array(node, depth)
        if _is_code(node):
            return None
        self.met_jax |= package in jax_objects.PACKAGES and bool(node.args)
        if fields := _list_fields(node.maker):
            return self.visit(dict(zip(fields, node.args, strict=False)), depth)
        if package in jax_objects.PACKAGES and node.args:
            return self.visit(jax_objects.name_arguments(node), depth)
        if node.name.startswith("_rebuild_") and package == "torch":
            kind = node.name.removeprefix("_rebuild_").replace("_", " ")
            return Unreadable(f"it is not a dense tensor with data ({kind})")
        return self._convert_attributes(node, depth)

    def _convert_attributes(self, node: Instance, depth: int) -> Any:
        state = _read_state(node)
        attributes = state if isinstance(state, dict) else {}
        if all(isinstance(attributes.get(key), dict) for key in ("_parameters", "_modules")):
            return self._state_dict(attributes, depth)
        if jax_objects.is_nnx_object(attributes):
            converted = self.visit(attributes, depth)
            return {key: own for key, own in converted.items() if _holds_data(own)}
        if inner := jax_objects.unwrap(_name_class(node), attributes):
            self.met_jax = True
            return self.visit(inner, depth)
        return self._convert_parts(node, state, depth)

    def _convert_parts(self, node: Instance, state: Any, depth: int) -> Any:
        """What the object mainly holds, with whatever else it has that holds data."""
        held = {
            "entries": node.entries,
            "elements": node.elements,
            "state": state,
            "args": node.args,
        }
        if node.name == "_reconstruct_persistent_obj":
            del held["args"]  # They are its state again.
        parts = {key: self.visit(part, depth) for key, part in held.items() if _is_filled(part)}
        return _join_parts(parts)

    def _state_dict(self, module: dict[str, Any], depth: int) -> dict[str, Any]:
        skipped = module.get("_non_persistent_buffers_set", ())
        skipped = {name for name in skipped if isinstance(name, str)}
        own = {**module["_parameters"], **module.get("_buffers", {})}
        found = {_key(k): self.visit(v, depth) for k, v in own.items() if k not in skipped}
        for name, child in module["_modules"].items():
            entries = self.visit(child, depth) or {}
            found |= {f"{_key(name)}.{key}": value for key, value in entries.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _convert_array(self, node: Instance, depth: int) -> Any:
        kind, data, shape, axes = _take_array_apart(node)
        if isinstance(data, list):  # An array of objects, as `numpy.array(a_dict)` is.
            return self.visit(data if shape else data[0], depth)
        span, dtype = as_span(data, self.file), dtypes.BY_NAME.get(name_dtype(kind))
        if dtype is None:
            return opaque.describe("numpy.ndarray", span)
        limits.require(sorted(axes) == list(range(len(shape))), "an array's axes are damaged")
        tensor = view(span, dtype, shape)
        tensor = dataclasses.replace(tensor, identity=object())  # Equal bytes are no tie.
        if kind.state[1] == ">":
            tensor = tensors.apply(np.ndarray.byteswap, tensor)
        if node.name == "scalar":
            return tensor.load().item()
        if list(axes) == sorted(axes):
            return tensor
        permuted = tuple(shape[axis] for axis in axes)
        return Tensor(dtype, permuted, lambda: tensor.load().transpose(axes).copy())


def _take_array_apart(node: Instance) -> tuple[Any, Any, tuple[int, ...], Sequence[int]]:
    """A pickled array's type, its data, the shape of that, and how to transpose it."""
    if node.name == "scalar":
        kind, data = node.args
        return kind, data, (), ()
    if node.name == "_reconstruct":
        shape, kind, is_fortran, data = node.state[-4:]
    else:
        data, kind, shape, order, *more = node.args
        if order == "K":  # NumPy keeps a permuted array's bytes as they lie, and adds their order.
            return kind, data, shape, more[0]
        is_fortran = order == "F"
    axes = range(len(shape))
    return (kind, data, shape[::-1], axes[::-1]) if is_fortran else (kind, data, shape, axes)


def name_dtype(kind: Any) -> str:
    code = kind.args[0]
    if isinstance(code, Global):  # One of ml_dtypes.
        return code.name
    is_number = isinstance(code, str) and re.fullmatch("[biufc][0-9]{1,2}", code)
    return np.dtype(code).name if is_number else ""


def _is_numpy_matrix(stored: Any, converted: Any) -> bool:
    return (
        isinstance(stored, Instance) and isinstance(converted, Tensor) and len(converted.shape) > 1
    )


def _is_code(node: Instance) -> bool:
    maker = node.maker.name if isinstance(node.maker, Instance) else node.name
    return node.name in _CLASS_MAKERS or maker in _CODE_MAKERS or node.name == "dtype"


def _name_class(node: Instance) -> str:
    """As `module.name`, or only the name for a class that the pickle itself defines."""
    if not isinstance(node.maker, Instance):
        return str(node.maker) if isinstance(node.maker, Global) else "object"
    return next((arg for arg in node.maker.args if isinstance(arg, str)), "object")


def _list_fields(maker: Any) -> list[str]:
    """The fields of a named tuple whose class dill or cloudpickle has stored."""
    if not isinstance(maker, Instance) or maker.name not in _CLASS_MAKERS:
        return []
    if maker.name == "_create_namedtuple":
        return list(map(_key, maker.args[1]))
    state = maker.state if isinstance(maker.state, tuple) else ()
    attributes = next(
        (a for a in (*state, *maker.args) if isinstance(a, dict) and "_fields" in a), {}
    )
    return list(map(_key, attributes.get("_fields", ())))


def _list_shapes(node: Instance) -> list[tuple[int, ...]]:
    state = _read_state(node)
    held = [*node.args, *(state.values() if isinstance(state, dict) else ())]
    short = (value for value in held if isinstance(value, tuple | list) and 0 < len(value) < 9)
    return [tuple(value) for value in short if set(map(type, value)) == {int}]


def _read_state(node: Instance) -> Any:
    state = node.state
    if node.name == "_reconstruct_persistent_obj":  # NVlabs' networks carry their state here.
        state = getattr(node.args[0], "entries", node.args[0])["state"]
    if node.name == "reduce_graph_module":  # As torch.fx's do.
        state = node.args[0]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        own, slots = state  # Python's own form, for a class that has slots.
        if own is None or isinstance(own, dict):
            return (own or {}) | slots
    return state.entries if isinstance(state, Instance) and state.entries else state


def _is_filled(part: Any) -> bool:
    return bool(part) if isinstance(part, dict | list | tuple) else part is not None


def _join_parts(parts: dict[str, Any]) -> Any:
    """The first of an object's parts. Others join it only if they hold data."""
    main, *others = parts.items() or [("", None)]
    more = {key: part for key, part in others if _holds_data(part)}
    if not more:
        return main[1]
    return (main[1] if isinstance(main[1], dict) else dict([main])) | {
        f"_{k}": v for k, v in more.items()
    }


def _holds_data(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_holds_data, node.values() if isinstance(node, dict) else node))
    return isinstance(node, Tensor | Unreadable | Opaque)


def as_span(data: Any, file: Span) -> Span:
    if isinstance(data, Span):
        return data
    limits.require(isinstance(data, bytes | str), "an array has no data")
    return file.holding(data.encode("latin1") if isinstance(data, str) else data)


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
