"""Work that a step does only sometimes, in the form that each compiler runs in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jax_ema._core import placement

Carried = TypeVar("Carried")
# Before this version, XLA's GPU compiler replicates what leaves a branch on an Auto mesh. That of
# 0.10.2 also copies whatever passes through a branch, even on one device.
_GPU_BRANCHES_NEED = (0, 12, 1)


def run_if(
    condition: jax.Array, function: Callable[..., Carried], carried: Carried, *operands: Any
) -> Carried:
    """`function(carried, *operands)` if the condition holds, and otherwise `carried`.

    Every array that the function needs must be among its arguments.
    """
    is_gpu = placement.find_platform(jax.tree.leaves((carried, operands))) == "gpu"
    run = _loop if is_gpu and jax.__version_info__ < _GPU_BRANCHES_NEED else _branch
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
