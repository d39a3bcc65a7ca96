"""The ways in which PyTorch's tensors could make up a site: whole, in part, or fused."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jax_ema._base.weights.tensors import Tensor
from jax_ema.pytorch._converting import slots, transfer
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.rules import Reorder
from jax_ema.pytorch._find_rules.experts import Experts
from jax_ema.pytorch._find_rules.sites import Site
from jax_ema.pytorch._find_rules.torch_uses import Use

# These bound the orders that are tried for a fused or a split matrix.
_MOST_NEIGHBOURS, _MOST_FUSED, _MOST_PARTS = 6, 4, 9


@dataclasses.dataclass(frozen=True)
class Choice:
    """How a site gets its value.

    Attributes:
        names: One for each of the link's tensors, or the several that are fused. With none, the
            leaf keeps its own value.
        sizes: Of the layers that are packed together, along `axis`.
        part: The site's place among them, if it is PyTorch that packs them.
        formula: In place of the link's own conversion.
        orders: How each name's outputs or inputs are reordered.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    part: int | None = None
    axis: int = 0
    heads: int = 1
    formula: Formula | None = None
    orders: tuple[tuple[Reorder, ...], ...] = ()
    is_offset: bool = False

    def pack(self, arrays: list[np.ndarray], axis: int) -> list[np.ndarray]:
        if not self.sizes:
            return arrays
        stretches = slots.deal(axis, list(self.sizes), self.heads)
        if self.part is None:
            return [transfer.join(list(zip(stretches, arrays, strict=True)))]
        return [arrays[0][stretches[self.part].index]]


@dataclasses.dataclass(frozen=True)
class Packer:
    """`taken` has, for each tensor, the choices that use it so far."""

    tensors: Mapping[str, Tensor]
    uses: Mapping[str, Use]
    experts: Experts
    taken: Mapping[str, list[Choice]]

    def list_packings(self, site: Site, beside: list[Site]) -> Iterator[Choice]:
        """A whole tensor of the site's size, a part of a larger one, or several smaller ones.

        `beside` are the matrices that read the site's input.
        """
        blanks, taken = site.unit.torch_blanks or [], self.taken
        size, neighbours = blanks[0].size, collections.defaultdict(list)
        if site.experts:
            yield from self._list_experts(site, size)
            return
        for name, use in self.uses.items():
            tensor = self.tensors[name]
            if name not in taken and (tensor.size, len(blanks)) == (size, 1):
                yield Choice((name,), axis=use.axis or 0)
            elif None in (use.axis, site.product):
                continue
            elif tensor.size > size:
                yield from self._list_parts(site, name, size, beside)
            elif tensor.size < size and name not in taken:
                for scope in _list_scopes(name):
                    neighbours[scope, use.operands[0].tobytes()].append(name)
        yield from dict.fromkeys(self._list_fusions(neighbours.values(), size))

    def _list_experts(self, site: Site, size: int) -> Iterator[Choice]:
        """Gate and up may be packed on either side, along any axis but that of the experts."""
        is_list = site.experts == "list"
        names = list(self.experts.lists if is_list else self.experts.stacks)
        free = [name for name in names if name not in self.taken]
        for name in names:
            tensor = self.tensors[name]
            axes = [self.uses[name].axis or 0] if is_list else [1, 2]
            if tensor.size > size:
                taken = self.taken.get(name, [])
                yield from _list_equal_parts(name, tensor, tensor.size // size, axes, taken)
            elif name in free and tensor.size == size:
                yield Choice((name,), axis=axes[0] if is_list else 0)
            elif name in free and 2 * tensor.size == size:
                yield from self._list_twins(name, free, axes)

    def _list_twins(self, name: str, free: list[str], axes: list[int]) -> Iterator[Choice]:
        """A tensor fused with another of its shape and its block."""
        shape, scope = self.tensors[name].shape, _list_scopes(name)[-1]
        for other, axis in itertools.product(free, axes):
            is_alike = (self.tensors[other].shape, _list_scopes(other)[-1]) == (shape, scope)
            if is_alike and other != name:
                yield Choice((name, other), (shape[axis],) * 2, None, axis)

    def _list_fusions(self, groups: Iterable[list[str]], size: int) -> Iterator[Choice]:
        """Each group is the matrices of one parent, or of one block, that read one input."""
        for group in (group for group in groups if len(group) <= _MOST_NEIGHBOURS):
            for count in range(2, _MOST_FUSED + 1):
                for names in itertools.permutations(group, count):
                    if sum(self.tensors[name].size for name in names) == size:
                        axis = self.uses[names[0]].axis or 0
                        sizes = tuple(self.tensors[name].shape[axis] for name in names)
                        yield Choice(names, sizes, None, axis)

    def _list_parts(self, site: Site, name: str, size: int, beside: list[Site]) -> Iterator[Choice]:
        """The parts of a packed matrix that have this size, and that no site has taken."""
        tensor, axis = self.tensors[name], self.uses[name].axis or 0
        width, taken = tensor.size // tensor.shape[axis], self.taken.get(name, [])
        for sizes in [] if size % width else self._divide(site, beside, tensor.shape[axis], width):
            if any(choice.sizes != sizes for choice in taken):
                continue
            free = set(range(len(sizes))) - {choice.part for choice in taken}
            for part in sorted(free):
                if sizes[part] == math.prod(site.shape) // width:
                    yield Choice((name,), sizes, part, axis, taken[0].heads if taken else 1)

    def _divide(
        self, site: Site, beside: list[Site], total: int, width: int
    ) -> list[tuple[int, ...]]:
        """`total` outputs among the matrices that read the site's input, or in equal parts."""
        outputs = (math.prod(other.shape) // width for other in beside)
        sizes, own = tuple(sorted(outputs, reverse=True)), math.prod(site.shape) // width
        if sum(sizes) != total:
            sizes = (own,) * (total // own)
        fits = sum(sizes) == total and len(sizes) <= _MOST_PARTS
        return list(dict.fromkeys((sizes, sizes[::-1]))) if fits else []


def _list_scopes(name: str) -> list[str]:
    """A tensor's grandparent, and its numbered block."""
    block = re.match(r"(.*\.)?\d+\.|", name)
    return list(dict.fromkeys((".".join([*name.split(".")[:-2], ""]), block[0] if block else "")))


def _list_equal_parts(
    name: str, tensor: Tensor, count: int, axes: list[int], taken: list[Choice]
) -> Iterator[Choice]:
    """One after another, or taking turns entry by entry."""
    for takes_turns, axis, part in itertools.product((False, True), axes, range(count)):
        size, rest = divmod(tensor.shape[axis], count)
        choice = Choice((name,), (size,) * count, part, axis, size if takes_turns else 1)
        is_free = all(
            c.part != part and dataclasses.replace(c, part=part, formula=None) == choice
            for c in taken
        )
        if is_free and not rest and 1 < count <= _MOST_FUSED:
            yield choice
