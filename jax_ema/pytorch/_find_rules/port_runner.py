"""Runs the port's program a stretch at a time, with leaves that the search exchanges."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._trees import placement
from jax_ema._trees.paths import Path
from jax_ema.pytorch._compare.programs import Values
from jax_ema.pytorch._find_rules.flows import Flow
from jax_ema.pytorch._find_rules.sites import Site


class Runner:
    """What is made from leaves alone is worked out where it is needed, and never kept."""

    def __init__(self, flow: Flow, leaves: Mapping[Path, Any], inputs: list[Any]) -> None:
        self._flow, self._program = flow, flow.program
        self._keys = dict(zip(self._program.arguments, leaves, strict=False))
        self._own, self._leaves = leaves, dict[Path, Any]()
        given = zip(self._program.arguments[len(leaves) :], inputs, strict=True)
        self._fixed = self._program.constants | dict(given)

    def assign(self, site: Site, arrays: Sequence[np.ndarray] | None) -> None:
        """With None, the leaves get their own values back."""
        for number, leaf in enumerate(site.unit.leaves):
            if arrays is None:
                self._leaves.pop(leaf.key, None)
            elif site.unit.axis is None:
                self._leaves[leaf.key] = jnp.asarray(arrays[number], widen(leaf.value).dtype)
            else:
                if leaf.key not in self._leaves:
                    self._leaves[leaf.key] = np.zeros(leaf.value.shape, widen(leaf.value).dtype)
                np.moveaxis(self._leaves[leaf.key], site.unit.axis, 0)[site.block] = arrays[number]

    def fetch(self, values: Values, value: int) -> Any:
        if value in self._keys:
            own, found = self._own[self._keys[value]], self._leaves.get(self._keys[value])
            if found is None:
                found = np.zeros(own.shape) if placement.is_abstract(own) else own
                found = jnp.asarray(found, widen(own).dtype)
            return found
        if value in values or value in self._fixed:
            return values[value] if value in values else self._fixed[value]
        operation = self._program.operations[self._program.makers[value]]
        made = operation.function(*(self.fetch(values, given) for given in operation.inputs))
        # JAX may adopt a slice of a stack, which the next choice overwrites.
        found = made[operation.outputs.index(value)]
        return jnp.array(found) if isinstance(found, np.ndarray) else found

    def list_leaves(self) -> dict[Path, Any]:
        return {key: self.fetch({}, value) for value, key in self._keys.items()}

    def run(self, values: Values, start: int, stop: int) -> Values:
        values = dict(values)
        for at in range(start, stop):
            if self._program.operations[at].outputs[0] not in self._flow.pure:
                self._program.perform(at, values, functools.partial(self.fetch, values))
        # JAX reads a stack in the background, and must finish before `assign` overwrites it.
        jax.block_until_ready(values)
        return values

    def measure_energies(self, values: Values, site: Site) -> np.ndarray:
        """The sum of squares of each of a product's outputs."""
        operation = self._program.operations[site.product or 0]
        (product,) = operation.function(*(self.fetch(values, v) for v in operation.inputs))
        numbers = operation.params["dimension_numbers"]
        if operation.name == "conv_general_dilated":
            own = [numbers.out_spec[1]]
        else:
            (summed, _), (shared, _) = numbers
            left = self._program.types[operation.inputs[0]].ndim - len(summed)
            is_left = operation.inputs[0] != self._flow.find_operand(site.product or 0)
            own = list(range(len(shared), left) if is_left else range(left, product.ndim))
        rest = tuple(axis for axis in range(product.ndim) if axis not in own)
        return np.square(np.asarray(product, np.float32)).sum(rest, float).ravel()


def widen(leaf: Any) -> jax.ShapeDtypeStruct:
    """The leaf's type during the search, which is in float32."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jax.ShapeDtypeStruct(
        leaf.shape, jnp.float32 if is_float else jnp.result_type(leaf.dtype)
    )
