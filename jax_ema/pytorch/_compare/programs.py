"""A JAX function as a straight line of operations, with calls entered and `scan` unrolled."""

import collections
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

_CALLS = {
    *("jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call"),
}
_LIBRARIES = ("jax", "flax", "equinox", "jax_ema", "einops", "contextlib", "functools")
PRODUCTS = {"dot_general", "conv_general_dilated"}
# Operations that keep every value, and perhaps move it.
MOVES = {
    *("reshape", "transpose", "squeeze", "expand_dims", "copy", "copy_p", "stop_gradient"),
    *("sharding_constraint", "reshard", "name", "device_put"),
}
Values = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Operation:
    """Its inputs and outputs are the numbers of values."""

    name: str
    function: Callable[..., Sequence[Any]]
    params: Mapping[str, Any]
    inputs: list[int]
    outputs: list[int]
    traceback: Any

    def find_line(self) -> str | None:
        """The innermost line of the user's own code."""
        frames = (f for f in getattr(self.traceback, "frames", ()) if not _is_library(f.file_name))
        return next((f"{frame.file_name}:{frame.line_num}" for frame in frames), None)


def _is_library(file: str, names: Iterable[str] = _LIBRARIES) -> bool:
    homes = (getattr(sys.modules.get(name), "__file__", None) or "\0" for name in names)
    return file.startswith(tuple(home.removesuffix("__init__.py") for home in homes))


class Program:
    """The operations that the results need. `types` has each value's shape and dtype."""

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self.types: list[Any] = []
        self.constants: Values = {}
        self.operations: list[Operation] = []
        self.arguments = [self._add(var.aval) for var in closed.jaxpr.invars]
        self.results = self._enter(closed, self.arguments, None)
        self.last_use = dict.fromkeys(self.results, math.inf)
        needed = []
        for operation in reversed(self.operations):
            if any(value in self.last_use for value in operation.outputs):
                needed.append(operation)
                self.last_use |= dict.fromkeys(operation.inputs, math.inf)
        self.operations = needed[::-1]
        self.makers = {v: at for at, op in enumerate(self.operations) for v in op.outputs}
        self.users = collections.defaultdict(list)
        for at, operation in enumerate(self.operations):
            for value in operation.inputs:
                self.users[value].append(at)
                self.last_use[value] = math.inf if value in self.results else at

    def _add(self, aval: Any, *constant: Any) -> int:
        self.constants |= {len(self.types): value for value in constant}
        self.types.append(aval)
        return len(self.types) - 1

    def _emit(
        self, name: str, function: Any, params: Any, inputs: list[int], avals: Any, traceback: Any
    ) -> list[int]:
        outputs = [self._add(aval) for aval in avals]
        self.operations.append(Operation(name, function, params, inputs, outputs, traceback))
        return outputs

    def _enter(self, closed: Any, arguments: list[int], caller: Any) -> list[int]:
        """`caller` is the traceback of a call into JAX itself, whose own may be an old one."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = self._add(var.aval, value)

        def find(var: Any) -> int:
            return self._add(var.aval, var.val) if isinstance(var, core.Literal) else known[var]

        for eqn in jaxpr.eqns:
            outputs = self._follow(eqn, list(map(find, eqn.invars)), caller)
            known |= zip(eqn.outvars, outputs, strict=True)
        return list(map(find, jaxpr.outvars))

    def _follow(self, eqn: Any, inputs: list[int], caller: Any) -> list[int]:
        """The outputs of one equation, which is entered if it is a call or a loop."""
        name, traceback = eqn.primitive.name, caller or eqn.source_info.traceback
        body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
        if name in _CALLS and body is not None:
            source = getattr(body, "jaxpr", body).debug_info.func_src_info or ""
            is_jax = _is_library(source.partition(" at ")[2], ["jax"])
            return self._enter(body, inputs, traceback if is_jax else caller)
        if name == "scan" and eqn.params["length"]:
            return self._unroll(eqn, inputs, traceback, caller)
        avals = [var.aval for var in eqn.outvars]
        return self._emit(name, _binder(eqn), eqn.params, inputs, avals, traceback)

    def _unroll(self, eqn: Any, inputs: list[int], traceback: Any, caller: Any) -> list[int]:
        body = eqn.params["jaxpr"]
        inner = getattr(body, "jaxpr", body)
        whole, carried = (
            sum(a.aval.shape == b.aval.shape for a, b in zip(ours, theirs, strict=True))
            for ours, theirs in ((eqn.invars, inner.invars), (eqn.outvars, inner.outvars))
        )
        fixed, carry, rounds = inputs[: whole - carried], inputs[whole - carried : whole], {}
        for index in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
            pick = functools.partial(lambda index, x: [x[index]], index)
            picked = [
                self._emit("pick", pick, {"index": index}, [value], [var.aval], traceback)[0]
                for value, var in zip(inputs[whole:], inner.invars[whole:], strict=True)
            ]
            outputs = self._enter(body, fixed + carry + picked, caller)
            carry, rounds[index] = outputs[:carried], outputs[carried:]
        columns = zip(*(rounds[index] for index in sorted(rounds)), strict=True)
        return carry + [
            self._emit("stack", lambda *xs: [jnp.stack(xs)], {}, list(c), [var.aval], traceback)[0]
            for c, var in zip(columns, eqn.outvars[carried:], strict=True)
        ]

    def perform(self, at: int, values: Values, fetch: Callable[[int], Any]) -> None:
        """Runs one operation, and forgets the values that no later one needs."""
        operation = self.operations[at]
        values |= zip(
            operation.outputs, operation.function(*map(fetch, operation.inputs)), strict=True
        )
        for value in operation.inputs:
            if self.last_use[value] == at:
                values.pop(value, None)

    def run(self, arguments: Sequence[Any], see: Callable[[int, list[Any]], object]) -> list[Any]:
        """The results. `see` is shown each operation's position and outputs."""
        values = self.constants | dict(zip(self.arguments, arguments, strict=True))
        for at, operation in enumerate(self.operations):
            self.perform(at, values, values.__getitem__)
            see(at, [values[value] for value in operation.outputs])
        return [values[value] for value in self.results]

    def find_maker(self, value: int) -> Operation | None:
        return self.operations[self.makers[value]] if value in self.makers else None

    def walk_back(self, at: int, depth: int) -> Iterator[int]:
        """The operations that feed one, nearest first, as far as the last matrix products."""
        level = {at}
        for _ in range(depth):
            yield from sorted(level, reverse=True)
            feeding = (self.operations[n] for n in level if self.operations[n].name not in PRODUCTS)
            level = {self.makers[v] for op in feeding for v in op.inputs if v in self.makers}

    def find_precision(self) -> float:
        """The coarsest rounding among the matrices and what they multiply."""
        inputs = (v for op in self.operations if op.name in PRODUCTS for v in op.inputs)
        weights = (value for value in self.constants if self.types[value].ndim > 1)
        dtypes = {self.types[value].dtype for value in (*inputs, *weights, *self.results)}
        floats = (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
        return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)


def _binder(eqn: Any) -> Callable[..., Sequence[Any]]:
    def bind(*inputs: Any) -> Sequence[Any]:
        params = eqn.primitive.get_bind_params(eqn.params)
        with eqn.ctx.manager:
            result = eqn.primitive.bind(*inputs, **params)
        return result if eqn.primitive.multiple_results else [result]

    return bind
