"""The PyTorch tensors that a site might take, likeliest first."""

import collections
import dataclasses
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._comparing import fingerprints
from jax_ema._finding import formulas, sites
from jax_ema._finding.sites import Flow, Site
from jax_ema._finding.uses import Use
from jax_ema._layers import moving, patterns, slots
from jax_ema._layers.axes import Formula
from jax_ema._layers.plan import squeeze
from jax_ema._layers.rules import Reorder
from jax_ema._layers.units import several
from jax_ema._weights.tensors import Tensor

_CANDIDATES = 6  # For one site. They are ranked by where the two models use them.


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
            return [moving.join(list(zip(stretches, arrays, strict=True)))]
        return [arrays[0][stretches[self.part].index]]


class Chooser:
    """`made` has the choices so far, in the order of the sites."""

    def __init__(
        self, flow: Flow, every: list[Site], tensors: Mapping[str, Tensor], uses: dict[str, Use]
    ) -> None:
        self.flow, self.tensors, self.uses = flow, tensors, uses
        self.made: dict[Site, Choice] = {}
        self.precedents: dict[Any, Choice] = {}  # By template, for the other blocks to try first.
        self.siblings: dict[int, list[Site]] = collections.defaultdict(list)
        for site in every:
            if site.product is not None:
                self.siblings[self.find_source(site)].append(site)

    def find_source(self, site: Site) -> int:
        return self.flow.find_origin(self.flow.find_operand(site.product or 0))

    def compute(self, site: Site, choice: Choice) -> tuple[np.ndarray, ...]:
        """A value for each of the site's leaves."""
        blanks, arrays = site.unit.torch_blanks or [], []
        for number, name in enumerate(choice.names):
            if name in self.tensors:
                array = self.tensors[name].load()
            else:
                array = np.zeros(
                    choice.sizes[number] if choice.sizes else blanks[number].shape, "f4"
                )
            arrays.append(moving.reorder(array, choice.orders[number] if choice.orders else ()))
        arrays = choice.pack(arrays, choice.axis)
        if choice.formula:
            return (choice.formula.to_flax(arrays[0], site.shape),)
        arrays = [a.reshape(blank.shape) for a, blank in zip(arrays, blanks, strict=True)]
        return several(site.unit.link.to_flax(*[a + 1 if choice.is_offset else a for a in arrays]))

    def list_choices(self, site: Site, operand: np.ndarray | None = None) -> Iterator[Choice]:
        """`operand` is the fingerprint of what a matrix multiplies."""
        if site.leader and (echo := self._echo(site, self.made[site.leader])):
            yield echo
            return
        packings = self._rank(site, list(self._list_packings(site)), operand)
        if precedent := self.precedents.get(site.template):
            alike = (p for p in packings if _describe(p) == _describe(precedent))
            yield from (
                dataclasses.replace(precedent, names=p.names) for p in itertools.islice(alike, 1)
            )
        plain = [c for packing in packings[:_CANDIDATES] for c in self._arrange(site, packing)]
        yield from plain
        # Heads that came out of the last layers in another order go into this one so.
        orders = (own for other in site.ancestors[-8:] for own in self.made[other].orders)
        earlier = dict.fromkeys(order.formula for own in orders for order in own)
        for choice in plain[:_CANDIDATES] if site.product is not None else ():
            shape = self.tensors[choice.names[0]].shape
            if len(shape) == 2 and choice.part is None:
                factors = sites.find_flattened(self.flow, site.product or 0, shape[1 - choice.axis])
                for formula in (*earlier, *formulas.list_input_orders(factors)):
                    if shape[1 - choice.axis] % formula.known_size:
                        continue
                    order = (Reorder("", formula, 1 - choice.axis),)
                    yield dataclasses.replace(choice, orders=(order,) * len(choice.names))

    def _echo(self, site: Site, lead: Choice) -> Choice | None:
        """The tensors beside the leader's. A bias that PyTorch lacks is zero."""
        own, leader = several(site.unit.link.torch), site.leader or site
        old = "weight" if leader.is_bare else several(leader.unit.link.torch)[0].rpartition(".")[2]
        words = ["bias"] if site.is_bare else [name.rpartition(".")[2] for name in own]
        if not lead.names or not all(old in name.rpartition(".")[2] for name in lead.names):
            return None
        names = tuple(word.join(name.rsplit(old, 1)) for word in words for name in lead.names)
        if not all(name in self.tensors for name in names):
            is_fused = any(name in self.tensors for name in names)
            if words != ["bias"] or (leader.is_bare and not is_fused) or lead.part is not None:
                return None
        orders = tuple(
            tuple(dataclasses.replace(o, axis=0) for o in own if o.axis == lead.axis)
            for own in lead.orders
        )
        echo = Choice(names, lead.sizes, lead.part, 0, lead.heads, None, orders)
        return next(self._arrange(site, echo), None)

    def _list_packings(self, site: Site) -> Iterator[Choice]:
        blanks = site.unit.torch_blanks or []
        taken = collections.defaultdict(list)
        for choice in self.made.values():
            for name in choice.names:
                taken[name].append(choice)
        size, families = blanks[0].size, collections.defaultdict(list)
        for name, use in self.uses.items():
            tensor, axis = self.tensors[name], use.axis or 0
            if name not in taken and tensor.size == size and len(blanks) == 1:
                yield Choice((name,), axis=axis)
            if use.axis is None or site.product is None:
                continue
            if tensor.size > size and size % (width := tensor.size // tensor.shape[axis]) == 0:
                yield from self._list_parts(site, name, width, taken.get(name, []))
            elif tensor.size < size and name not in taken:
                families[tuple(name.split(".")[:-2]), use.operands[0].tobytes()].append(name)
        for family in families.values():
            counts = range(2, min(len(family), 4) + 1) if len(family) <= 6 else ()
            for names in (p for count in counts for p in itertools.permutations(family, count)):
                if sum(self.tensors[name].size for name in names) == size:
                    axis = self.uses[names[0]].axis or 0
                    yield Choice(
                        names, tuple(self.tensors[n].shape[axis] for n in names), None, axis
                    )

    def _list_parts(
        self, site: Site, name: str, width: int, taken: list[Choice]
    ) -> Iterator[Choice]:
        axis = self.uses[name].axis or 0
        total, own = self.tensors[name].shape[axis], math.prod(site.shape) // width
        beside = (math.prod(s.shape) // width for s in self.siblings[self.find_source(site)])
        sizes = tuple(sorted(beside, reverse=True))
        sizes = sizes if sum(sizes) == total else (own,) * (total // own)
        if sum(sizes) == total and len(sizes) <= 9 and all(c.sizes == sizes for c in taken):
            for part, size in enumerate(sizes):
                if size == own and all(choice.part != part for choice in taken):
                    yield Choice((name,), sizes, part, axis, taken[0].heads if taken else 1)

    def _rank(self, site: Site, packings: list[Choice], operand: np.ndarray | None) -> list[Choice]:
        matrices = sum({use.bit for use in self.uses.values() if use.axis is not None})
        before = (self.made[other].names for other in site.ancestors)
        lineage = sum(
            {self.uses[name].bit for names in before for name in names if name in self.uses}
        )
        leaf = several(site.unit.link.torch)[0].rpartition(".")[2]

        def place(choice: Choice) -> tuple[Any, ...]:
            use = self.uses[choice.names[0]]
            distances = (
                fingerprints.distance(f, operand) for f in use.operands if operand is not None
            )
            is_fed_alike = any(distance < 1e-2 for distance in distances)
            is_named_alike = site.is_bare or leaf in choice.names[0].rpartition(".")[2]
            strays = ((use.lineage ^ lineage) & matrices).bit_count()
            return not is_fed_alike, not is_named_alike, strays, use.order

        def refine(choice: Choice) -> tuple[Any, ...]:
            """Names choose among a matrix's siblings. Elsewhere, the order of use is surer."""
            ours, theirs = (name.split(".")[-2:][0] for name in (site.place, choice.names[0]))
            likeness = difflib.SequenceMatcher(None, ours, theirs).ratio() * (not choice.sizes)
            return *place(choice)[:3], -likeness * (site.product is not None and likeness > 0.5)

        return sorted(sorted(packings, key=place)[: 4 * _CANDIDATES], key=refine)

    def _arrange(self, site: Site, choice: Choice) -> Iterator[Choice]:
        blanks = site.unit.torch_blanks or []
        shapes = [self.tensors[n].shape for n in choice.names if n in self.tensors]
        shape = list(shapes[0] if shapes else [blanks[0].size])
        if choice.sizes:
            shape[choice.axis] = (
                sum(choice.sizes) if choice.part is None else choice.sizes[choice.part]
            )
        if math.prod(shape) != blanks[0].size:
            return
        if tuple(shape) == blanks[0].shape or len(site.unit.leaves) > 1 or len(blanks) > 1:
            yield choice
        if isinstance(site.unit.link.flax, str) and len(blanks) == 1:
            use = self.uses.get(choice.names[0])
            for formula in formulas.list_formulas(
                tuple(shape), site.shape, use.axis if use else None
            ):
                if tuple(shape) != blanks[0].shape or not _repeats_link(site, formula):
                    yield dataclasses.replace(choice, formula=formula)


def _repeats_link(site: Site, formula: Formula) -> bool:
    (blank,) = site.unit.torch_blanks or []
    if len(squeeze(blank.shape)) < 2:
        return True
    probe = np.arange(blank.size, dtype=np.int32).reshape(blank.shape)
    return np.array_equal(site.unit.link.to_flax(probe), formula.to_flax(probe, site.shape))


def _describe(choice: Choice) -> Any:
    return tuple(map(patterns.without_numbers, choice.names)), choice.sizes, choice.part
