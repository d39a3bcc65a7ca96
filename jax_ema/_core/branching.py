"""Work that a step does only sometimes, in the form that each compiler runs in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ema._trees import placement

Carried = TypeVar("Carried")


def run_if(
    condition: jax.Array, function: Callable[..., Carried], carried: Carried, *operands: Any
) -> Carried:
    """`function(carried, *operands)` if the condition holds, and otherwise `carried`.

    Every array that the function needs must be among its arguments.
    """
    # Around a branch, XLA's GPU compiler may copy the arrays that pass through. Before jax 0.12 it
    # also replicates them on an Auto mesh.
    run = (
        _loop if placement.find_platform(jax.tree.leaves((carried, operands))) == "gpu" else _branch
    )
    result: Carried = run(function, condition, carried, operands)
    return result


def _branch(function: Callable[..., Any], condition: jax.Array, carried: Any, operands: Any) -> Any:
    return lax.cond(condition, lambda old: function(old, *operands), lambda same: same, carried)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(function: Callable[..., Any], condition: jax.Array, carried: Any, operands: Any) -> Any:
    """A loop of one pass or of none."""

    def run_once(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        is_due, old = state
        return ~is_due, function(old, *operands)

    return lax.while_loop(lambda state: state[0], run_once, (condition, carried))[1]


@_loop.defjvp
def _differentiate_loop(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """JAX has no reverse derivative of such a loop, so this is the branch's."""
    return jax.jvp(functools.partial(_branch, function), primals, tangents)


def hide_true(number: jax.Array) -> jax.Array:
    """True, in a form that XLA cannot work out while it compiles. `number` is any traced count."""
    return number > np.iinfo(np.int32).min


def hide(scalars: Carried, number: jax.Array, beside: Any) -> Carried:
    """The same scalars, which XLA then does not fold into the kernels of the arrays `beside`."""
    hidden: Carried
    if placement.find_platform(jax.tree.leaves(beside)) != "cpu":
        hidden = lax.optimization_barrier(scalars)
    else:  # Its compiler drops barriers before it fuses.
        hidden = lax.cond(
            hide_true(number), lambda: scalars, lambda: jax.tree.map(jnp.zeros_like, scalars)
        )
    return hidden
