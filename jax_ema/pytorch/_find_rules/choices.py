"""The PyTorch tensors that a site might take, likeliest first."""

import collections
import dataclasses
import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema.pytorch._compare import fingerprints
from jax_ema.pytorch._converting import patterns, transfer
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.plan import squeeze
from jax_ema.pytorch._converting.rules import Reorder
from jax_ema.pytorch._converting.units import several
from jax_ema.pytorch._find_rules import axis_formulas, flows
from jax_ema.pytorch._find_rules.experts import Experts
from jax_ema.pytorch._find_rules.flows import Flow
from jax_ema.pytorch._find_rules.packings import Choice, Packer
from jax_ema.pytorch._find_rules.sites import Site
from jax_ema.pytorch._find_rules.torch_uses import Use

_CANDIDATES = 6  # For one site. They are ranked by where the two models use them.


class Chooser:
    """`made` has the choices so far, in the order of the sites. `named` has the caller's own."""

    def __init__(
        self,
        flow: Flow,
        every: list[Site],
        tensors: Mapping[str, Tensor],
        uses: dict[str, Use],
        experts: Experts,
        named: Mapping[Site, Choice],
    ) -> None:
        self.flow, self.tensors, self.uses = flow, tensors, uses
        self._experts, self._named = experts, named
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
            arrays.append(transfer.reorder(array, choice.orders[number] if choice.orders else ()))
        arrays = choice.pack(arrays, choice.axis)
        if choice.formula:
            return (choice.formula.to_flax(arrays[0], site.shape),)
        arrays = [a.reshape(blank.shape) for a, blank in zip(arrays, blanks, strict=True)]
        return several(site.unit.link.to_flax(*[a + 1 if choice.is_offset else a for a in arrays]))

    def list_choices(self, site: Site, operand: np.ndarray | None = None) -> Iterator[Choice]:
        """`operand` is the fingerprint of what a matrix multiplies."""
        named = self._named.get(site)
        echo = self._echo(site, self.made[site.leader]) if site.leader else None
        if echo and (named is None or named.names == echo.names):
            yield echo
            return
        packings = [named] if named else self._rank(site, self._list_packings(site), operand)
        if repeated := self._repeat_precedent(site, packings):
            yield repeated
        plain = [
            c for packing in _keep_likeliest(packings) for c in self._list_forms(site, packing)
        ]
        yield from plain
        if site.product is not None:
            for choice in plain[:_CANDIDATES]:
                yield from self._reorder_inputs(site, site.product, choice)

    def _list_forms(self, site: Site, packing: Choice) -> list[Choice]:
        """A packing's arrangements, likeliest first."""
        forms = list(self._arrange(site, packing))
        # No product shows whether square experts are transposed, and mostly they are.
        return list(reversed(forms[:2])) if site.experts else forms

    def _repeat_precedent(self, site: Site, packings: list[Choice]) -> Choice | None:
        """What the same layer of an earlier block took, under this block's names."""
        if (precedent := self.precedents.get(site.template)) is None:
            return None
        alike = (packing for packing in packings if _describe(packing) == _describe(precedent))
        return next((dataclasses.replace(precedent, names=p.names) for p in alike), None)

    def _reorder_inputs(self, site: Site, product: int, choice: Choice) -> Iterator[Choice]:
        """Heads that came out of the last layers in another order go into this one so."""
        shape, axis = self.tensors[choice.names[0]].shape, 1 - choice.axis
        if len(shape) != 2 or choice.part is not None:
            return
        orders = (own for other in site.ancestors[-8:] for own in self.made[other].orders)
        earlier = dict.fromkeys(order.formula for own in orders for order in own)
        factors = flows.find_flattened(self.flow, product, shape[axis])
        for formula in (*earlier, *axis_formulas.list_input_orders(factors)):
            if shape[axis] % formula.known_size == 0:
                order = (Reorder("", formula, axis),)
                yield dataclasses.replace(choice, orders=(order,) * len(choice.names))

    def _echo(self, site: Site, lead: Choice) -> Choice | None:
        """The tensors beside the leader's. A bias that PyTorch lacks is zero."""
        if site.leader and site.leader.unit is site.unit:
            return self._echo_expert(site, lead)
        names = self._name_beside(site, lead)
        if not names:
            return None
        orders = tuple(
            tuple(dataclasses.replace(order, axis=0) for order in own if order.axis == lead.axis)
            for own in lead.orders
        )
        echo = Choice(names, lead.sizes, lead.part, 0, lead.heads, None, orders)
        return next(self._arrange(site, echo), None)

    def _echo_expert(self, site: Site, lead: Choice) -> Choice | None:
        lists = [self._experts.lists.get(name, []) for name in lead.names]
        if not lists or any(len(names) != site.unit.depth for names in lists):
            return None
        return dataclasses.replace(lead, names=tuple(names[site.block] for names in lists))

    def _name_beside(self, site: Site, lead: Choice) -> tuple[str, ...]:
        """The leader's names, with the site's own last word in place of the leader's."""
        leader = site.leader or site
        old, words = _list_last_words(leader, "weight")[0], _list_last_words(site, "bias")
        if not all(old in name.rpartition(".")[2] for name in lead.names):
            return ()
        names = tuple(word.join(name.rsplit(old, 1)) for word in words for name in lead.names)
        present = list(map(self.tensors.__contains__, names))
        may_be_zero = (
            words == ["bias"] and lead.part is None and (any(present) or not leader.is_bare)
        )
        return names if all(present) or may_be_zero else ()

    def _list_packings(self, site: Site) -> list[Choice]:
        beside = [] if site.product is None else self.siblings[self.find_source(site)]
        packer = Packer(self.tensors, self.uses, self._experts, self._list_taken())
        return list(packer.list_packings(site, beside))

    def _list_taken(self) -> dict[str, list[Choice]]:
        taken = collections.defaultdict(list)
        later = (choice for site, choice in self._named.items() if site not in self.made)
        for choice in (*self.made.values(), *later):
            for name in choice.names:
                taken[name].append(choice)
        return taken

    def _rank(self, site: Site, packings: list[Choice], operand: np.ndarray | None) -> list[Choice]:
        if site.experts:  # Each has its own lineage in PyTorch, and they share one in the port.
            return sorted(packings, key=lambda choice: self.uses[choice.names[0]].order)
        matrices = sum({use.bit for use in self.uses.values() if use.axis is not None})
        lineage = self._find_lineage(site)
        leaf = several(site.unit.link.torch)[0].rpartition(".")[2]

        def by_use(choice: Choice) -> tuple[bool, bool, int]:
            use = self.uses[choice.names[0]]
            is_named_alike = site.is_bare or leaf in choice.names[0].rpartition(".")[2]
            strays = ((use.lineage ^ lineage) & matrices).bit_count()
            return not _is_fed_alike(use, operand), not is_named_alike, strays

        earliest = sorted(packings, key=lambda c: (*by_use(c), self.uses[c.names[0]].order))
        return sorted(
            earliest[: 4 * _CANDIDATES], key=lambda c: (*by_use(c), -_measure_likeness(site, c))
        )

    def _find_lineage(self, site: Site) -> int:
        """The bits of the PyTorch weights that the site's ancestors have taken."""
        names = (name for other in site.ancestors for name in self.made[other].names)
        return sum({self.uses[name].bit for name in names if name in self.uses})

    def _arrange(self, site: Site, choice: Choice) -> Iterator[Choice]:
        """The choice under the link's own conversion, and under each other formula that fits."""
        blanks = site.unit.torch_blanks or []
        shape = self._find_shape(choice, blanks[0].size)
        if math.prod(shape) != blanks[0].size:
            return
        is_settled = site.has_given_link and squeeze(shape) == squeeze(blanks[0].shape)
        if is_settled or shape == blanks[0].shape or len(site.unit.leaves) > 1 or len(blanks) > 1:
            yield choice
        if isinstance(site.unit.link.flax, str) and len(blanks) == 1 and not site.has_given_link:
            yield from self._list_rearranged(site, choice, shape)

    def _find_shape(self, choice: Choice, size: int) -> Shape:
        """Of the choice's tensor, once it is packed. One that PyTorch lacks is a flat `size`."""
        stored = (self.tensors[name].shape for name in choice.names if name in self.tensors)
        shape = list(next(stored, (size,)))
        if choice.sizes:
            shape[choice.axis] = (
                sum(choice.sizes) if choice.part is None else choice.sizes[choice.part]
            )
        return tuple(shape)

    def _list_rearranged(self, site: Site, choice: Choice, shape: Shape) -> Iterator[Choice]:
        (blank,), use = site.unit.torch_blanks or [], self.uses.get(choice.names[0])
        for formula in axis_formulas.list_formulas(shape, site.shape, use.axis if use else None):
            if shape != blank.shape or not _repeats_link(site, formula):
                yield dataclasses.replace(choice, formula=formula)


def _keep_likeliest(packings: list[Choice]) -> list[Choice]:
    """The first few, and every order in which the first one's layers could be fused."""
    orders = (
        p for p in packings[_CANDIDATES:] if p.names[1:] and {*p.names} == {*packings[0].names}
    )
    return [*packings[:_CANDIDATES], *orders]


def _list_last_words(site: Site, if_bare: str) -> list[str]:
    if site.is_bare:
        return [if_bare]
    return [name.rpartition(".")[2] for name in several(site.unit.link.torch)]


def _is_fed_alike(use: Use, operand: np.ndarray | None) -> bool:
    return operand is not None and any(
        fingerprints.distance(f, operand) < 1e-2 for f in use.operands
    )


def _measure_likeness(site: Site, choice: Choice) -> float:
    """Names choose among a matrix's siblings. Elsewhere, the order of use is surer."""
    if site.product is None or choice.sizes:
        return 0.0
    ours, theirs = (name.split(".")[-2:][0] for name in (site.place, choice.names[0]))
    likeness = difflib.SequenceMatcher(None, ours, theirs).ratio()
    return likeness if likeness > 0.5 else 0.0


def _repeats_link(site: Site, formula: Formula) -> bool:
    (blank,) = site.unit.torch_blanks or []
    if len(squeeze(blank.shape)) < 2:
        return True
    probe = np.arange(blank.size, dtype=np.int32).reshape(blank.shape)
    return np.array_equal(site.unit.link.to_flax(probe), formula.to_flax(probe, site.shape))


def _describe(choice: Choice) -> Any:
    return tuple(map(patterns.without_numbers, choice.names)), choice.sizes, choice.part
