"""Rearranges an array's axes by a formula such as `(heads size) width -> width heads size`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Shape

Side = tuple[tuple[str, ...], ...]  # Each axis, as the names of its factors.


@dataclasses.dataclass(frozen=True)
class Formula:
    """PyTorch's axes are left of the arrow, and Flax's right of it.

    `shuffles` has the factors whose entries Flax takes in another order.
    """

    text: str
    torch: Side
    flax: Side
    sizes: tuple[tuple[str, int], ...]
    shuffles: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def parse(cls, text: str, sizes: Mapping[str, Any]) -> "Formula":
        sides = [_parse_side(side) for side in text.split("->")]
        names = [sorted(_factors(side)) for side in sides]
        is_written_well = re.fullmatch(r"(\s|->|\w+\b|\([\w ]+\))*", text) and len(sides) == 2
        if not is_written_well or names[0] != names[1] or len(set(names[0])) < len(names[0]):
            raise ValueError(
                f"{text!r} must name each axis once on either side of an arrow, "
                'as in "(heads size) width -> width heads size".'
            )
        if unknown := sorted(set(sizes) - set(names[0])):
            raise ValueError(f"{text!r} has no axis called {unknown[0]!r}. Correct the sizes.")
        shuffles = _parse_shuffles(sizes)
        lengths = {**sizes, **{name: len(order) for name, order in shuffles.items()}}
        return cls(text, sides[0], sides[1], tuple(lengths.items()), tuple(shuffles.items()))

    @property
    def arguments(self) -> dict[str, Any]:
        """What `parse` was given beside the text."""
        return dict(self.sizes) | dict(self.shuffles)

    @property
    def known_size(self) -> int:
        """The product of the sizes that were given."""
        return math.prod(size for _, size in self.sizes)

    def solve(self, flax_shape: Shape) -> dict[str, int]:
        """Every factor's size."""
        sizes = dict(self.sizes)
        for axis, size in zip(self.flax, flax_shape, strict=False):
            unknown = [name for name in axis if name not in sizes]
            known = math.prod(sizes.get(name, 1) for name in axis)
            sizes |= dict.fromkeys(unknown, size // known if len(unknown) == 1 else 0)
        if len(self.flax) != len(flax_shape) or _shape(self.flax, sizes) != tuple(flax_shape):
            raise CheckpointError(
                f"{self.text!r} does not fit the shape {list(flax_shape)}. Of the axes that share "
                "a bracket on the right, give the sizes of all but one."
            )
        return sizes

    def to_flax(self, array: np.ndarray, flax_shape: Shape) -> np.ndarray:
        return _move(array, self.torch, self.flax, self.solve(flax_shape), dict(self.shuffles))

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        back = {name: np.argsort(order) for name, order in self.shuffles}
        return _move(array, self.flax, self.torch, self.solve(array.shape), back)

    def permutation(self, size: int) -> np.ndarray:
        """With either side taken as one axis: PyTorch's position for each of Flax's."""
        flat = dataclasses.replace(self, flax=(tuple(_factors(self.flax)),))
        return flat.to_flax(np.arange(size), (size,))


def _parse_shuffles(sizes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The factors that were given an order in place of a size."""
    shuffles = {k: tuple(v) for k, v in sizes.items() if isinstance(v, list | tuple)}
    for name, order in shuffles.items():
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"{name}={list(order)} must have each number from 0 once.")
    return shuffles


def _parse_side(text: str) -> Side:
    groups = re.findall(r"\([^)]*\)|\w+", text)
    return tuple(tuple(name for name in re.findall(r"\w+", g) if name != "1") for g in groups)


def _factors(side: Side) -> list[str]:
    return [name for axis in side for name in axis]


def _shape(side: Side, sizes: Mapping[str, int]) -> Shape:
    return tuple(math.prod(sizes[name] for name in axis) for axis in side)


def _move(
    array: np.ndarray,
    source: Side,
    target: Side,
    sizes: Mapping[str, int],
    shuffles: Mapping[str, Any],
) -> np.ndarray:
    names = _factors(source)
    spread = array.reshape([sizes[name] for name in names])
    for name, order in shuffles.items():
        spread = spread.take(order, names.index(name))
    return spread.transpose([names.index(n) for n in _factors(target)]).reshape(
        _shape(target, sizes)
    )
