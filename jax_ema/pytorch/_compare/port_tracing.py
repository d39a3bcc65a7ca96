"""Traces a port, whichever library it is written in, without changing it."""

import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jax_ema._base.weights.tensors import as_tensor
from jax_ema._trees import placement
from jax_ema.pytorch._compare.programs import Program

_DEPTH = 4  # How many closures or containers deep a model is looked for.
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError)


def as_inputs(inputs: Any) -> tuple[Any, ...]:
    """JAX arrays in place of NumPy's and PyTorch's."""
    if not isinstance(inputs, tuple | list):
        raise TypeError("flax_inputs is a tuple of the port's arguments, as in flax_inputs=(x,).")

    def convert(leaf: Any) -> Any:
        if not placement.is_array(leaf) or isinstance(leaf, jax.Array | np.generic):
            return leaf
        return jnp.asarray(as_tensor("an input", leaf).load())

    return tuple(jax.tree.map(convert, list(inputs)))


def is_linen_pair(port: Any) -> bool:
    return type(port) is tuple and len(port) == 2 and isinstance(port[0], linen.Module)


def call(port: Any, *inputs: Any) -> Any:
    if is_linen_pair(port):
        return port[0].apply(port[1], *inputs)
    if not callable(port):
        raise TypeError(
            f"The port is a {type(port).__name__}. Pass a model or a function or, for Linen, "
            "(module, variables). find_rules takes any other way to call it as forward=."
        )
    try:
        return renew(port)(*inputs)
    except (TypeError, ValueError) as error:
        if any(cls.__module__.startswith("equinox") for cls in type(port).__mro__):
            with contextlib.suppress(TypeError, ValueError):
                return jax.vmap(port)(*inputs)  # Its layers take one example.
        error.add_note("If the port takes other inputs, such as channels last, pass flax_inputs=.")
        raise


def renew(thing: Any, depth: int = _DEPTH) -> Any:
    """The thing with copies of the NNX objects that it holds, or itself if it holds none.

    A trace can neither update nor scan over an object that was made outside it.
    """
    if isinstance(thing, nnx.Pytree):
        graph, state = nnx.split(thing)
        return nnx.merge(graph, jax.tree.map(lambda leaf: leaf, state))
    if not depth or (taken := _take_apart(thing)) is None:
        return thing
    parts, build = taken
    new = [renew(part, depth - 1) for part in parts]
    return thing if all(map(operator.is_, new, parts)) else build(*new)


def _take_apart(thing: Any) -> tuple[list[Any], Callable[..., Any]] | None:
    """What a callable or a container holds, and the function that makes one from such parts."""
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__], types.MethodType
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords], _rebuild_partial
    if isinstance(thing, types.FunctionType):
        cells = map(_read_cell, thing.__closure__ or ())
        names = {k: thing.__globals__[k] for k in _names(thing.__code__) if k in thing.__globals__}
        build = functools.partial(_rebuild_function, thing, list(names))
        return [thing.__defaults__, *cells, *names.values()], build
    if type(thing) in (list, tuple):
        return list(thing), lambda *items: type(thing)(items)
    if type(thing) is dict:
        return list(thing.values()), lambda *items: dict(zip(thing, items, strict=True))
    return None


def _rebuild_partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _read_cell(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # It is not yet bound.
        return cell.cell_contents
    return None


def _names(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for const in inner for name in _names(const))]


def _rebuild_function(old: Any, names: list[str], defaults: Any, *values: Any) -> Any:
    count = len(values) - len(names)
    scope = old.__globals__ | dict(zip(names, values[count:], strict=True))
    cells = tuple(map(types.CellType, values[:count]))
    new = types.FunctionType(old.__code__, scope, old.__name__, defaults, cells)
    new.__kwdefaults__ = old.__kwdefaults__
    return new


@dataclasses.dataclass(frozen=True)
class Trace:
    """`keys` has, for each of the program's results, the key that the port gave it."""

    program: Program
    arguments: list[Any]
    keys: list[str]


def trace(function: Callable[..., Any], *inputs: Any) -> Trace:
    """Only the arrays among the inputs are traced, so flags stay Python values."""
    leaves, structure = jax.tree.flatten(inputs)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}
    keys: list[str] = []

    def flat(*values: Any) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(arrays, values, strict=True))
        outputs = list_outputs(function(*jax.tree.unflatten(structure, given.values())))
        keys[:] = [key for key, _ in outputs]
        return [array for _, array in outputs]

    return Trace(Program(jax.make_jaxpr(flat)(*arrays.values())), list(arrays.values()), keys)


def list_outputs(output: Any) -> list[tuple[str, Any]]:
    """Its arrays. A dict keeps its own order, which JAX would sort."""
    if isinstance(output, Mapping | tuple | list):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        return [(f"{k}.{at}".rstrip("."), x) for k, v in items for at, x in list_outputs(v)]
    leaves = jax.tree.leaves_with_path(output)
    named = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves)
    return [(key, x) for key, x in named if placement.is_array(x) and not placement.is_key(x)]
