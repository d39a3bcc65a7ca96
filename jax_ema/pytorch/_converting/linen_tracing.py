"""Finds out what Linen's variables do not say, by watching the module run."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from jax_ema._trees import placement
from jax_ema.pytorch._converting.rules import Rule, Traced


def linen_rules(module: linen.Module, *inputs: Any, **kwargs: Any) -> list[Rule]:
    """Rules that give the kind of each layer in a Linen module. Add your own to the list.

    The arguments are those of `module.init`, less the key. It is traced, and nothing is computed.

    Args:
        module: The Linen module.
        inputs: Arrays, or their `jax.ShapeDtypeStruct`s.
        kwargs: Its keyword arguments.

    Returns:
        A list of rules.
    """
    # Flags such as train=False must stay Python values.
    leaves, structure = jax.tree.flatten((inputs, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if placement.is_array(leaf)}

    def init(arrays: dict[int, Any]) -> Any:
        args, keywords = jax.tree.unflatten(
            structure, (arrays.get(i, leaf) for i, leaf in enumerate(leaves))
        )
        return module.init(jax.random.key(0), *args, **keywords)

    seen = watch_linen(lambda: jax.eval_shape(init, arrays))
    return [Traced(path, layer) for path, layer in seen.items()]


def watch_linen(function: Callable[[], object]) -> dict[tuple[str, ...], linen.Module]:
    """The modules that run during a call, by their paths."""
    seen: dict[tuple[str, ...], linen.Module] = {}

    def watch(call: Any, args: Any, keywords: Any, context: Any) -> Any:
        if context.module.scope is not None:
            seen.setdefault(context.module.path, context.module)
        return call(*args, **keywords)

    with linen.intercept_methods(watch):
        function()
    return seen
