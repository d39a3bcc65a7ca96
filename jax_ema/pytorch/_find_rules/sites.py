"""Where the port's program uses each of its leaves."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Literal

from jax_ema._base.weights.tensors import Shape
from jax_ema.pytorch._compare import programs
from jax_ema.pytorch._converting import patterns
from jax_ema.pytorch._converting.units import Unit, several, unstacked
from jax_ema.pytorch._find_rules.experts import Experts
from jax_ema.pytorch._find_rules.flows import Atom, Flow


@dataclasses.dataclass(eq=False)
class Site:
    """A unit, or one block of it, that the search must give PyTorch tensors.

    Attributes:
        at: The first operation that needs it.
        product: That operation, if it multiplies by the leaf as by a matrix.
        leader: The site whose choice settles this one, as a kernel does for its bias.
        ancestors: The sites that what it meets was computed from.
        experts: For the experts of a mixture, whether PyTorch has them in a "stack" or a "list".
        has_given_link: Whether the caller's rules say how its tensors are converted.
    """

    unit: Unit
    block: int
    at: int
    product: int | None = None
    leader: "Site | None" = None
    ancestors: "list[Site]" = dataclasses.field(default_factory=list, repr=False)
    experts: Literal["stack", "list"] | None = None
    has_given_link: bool = False

    @property
    def shape(self) -> Shape:
        return unstacked(self.unit.leaves[0].value.shape, self.unit.axis)

    @property
    def place(self) -> str:
        return self.unit.places[0]

    @functools.cached_property
    def template(self) -> tuple[str, Shape]:
        return patterns.without_numbers(self.place), self.shape

    @property
    def is_bare(self) -> bool:
        return self.unit.link.flax == self.unit.link.torch == self.place.rpartition(".")[2]


def list_atoms(unit: Unit, block: int) -> list[Atom]:
    return [(leaf.key, None if unit.axis is None else block) for leaf in unit.leaves]


def list_sites(flow: Flow, units: list[Unit], experts: Experts) -> list[Site]:
    """In the order of use. A layer's tensors all come when its first is needed."""
    layers = _group_by_layer(flow, units)
    for leader, *rest in layers:
        leader.at = min(site.at for site in (leader, *rest))
        for site in rest:
            site.at, site.leader, site.product = leader.at, leader, None
    sites = sorted(itertools.chain(*layers), key=lambda site: _find_turn(flow, site))
    _add_ancestors(flow, sites)
    _mark_experts(sites, experts)
    return sites


def _find_turn(flow: Flow, site: Site) -> tuple[int, bool]:
    """A learned operand comes before the layer that multiplies it."""
    return site.at, not flow.feeds(list_atoms(site.unit, site.block), site.at)


def _mark_experts(sites: list[Site], experts: Experts) -> None:
    """The first of a list of experts settles the others."""
    firsts: dict[str, Site] = {}
    for site in sites:
        if experts.is_in_stack(site.shape):
            site.experts, site.product = "stack", None
        elif site.unit.axis == 0 and experts.is_in_list((site.unit.depth, *site.shape)):
            site.experts, site.product = "list", None
            first = firsts.setdefault(site.place, site)
            site.leader = site.leader or (first if site is not first else None)


def _group_by_layer(flow: Flow, units: list[Unit]) -> list[list[Site]]:
    """A site for each block of each unit that the inputs reach. A shared leaf gets only one."""
    layers, seen = collections.defaultdict(list), set[Atom]()
    for unit in units:
        for block in range(unit.depth):
            atoms = [atom for atom in list_atoms(unit, block) if atom in flow.meetings]
            if atoms and seen.isdisjoint(atoms):
                site, layer = _make_site(flow, unit, block, atoms)
                layers[layer].append(site)
                seen.update(atoms)
    return list(layers.values())


def _make_site(flow: Flow, unit: Unit, block: int, atoms: list[Atom]) -> tuple[Site, Hashable]:
    """The site, and what it shares with the others of its layer."""
    site = Site(unit, block, min(map(flow.meetings.__getitem__, atoms)))
    operation = flow.program.operations[site.at]
    is_matrix = operation.name in programs.PRODUCTS and len(unit.leaves) == 1
    matrices = (value for value in operation.inputs if value != flow.find_operand(site.at))
    if is_matrix and any(flow.pure.get(value) == set(atoms[:1]) for value in matrices):
        site.product = site.at
    # Attention and LoRA hold several layers. A bare leaf may be a recognised layer's bias.
    if site.is_bare and (unit.link.flax != "bias" or is_matrix):
        return site, site
    return site, (unit.layer, several(unit.link.torch)[0].rpartition(".")[0], block)


def _add_ancestors(flow: Flow, sites: list[Site]) -> None:
    """Also makes a matrix the leader of a bare leaf that is added to its product."""
    operations = flow.program.operations
    matrices = {operations[s.product].outputs[0]: s for s in sites if s.product is not None}
    for number, site in enumerate(sites):
        own = flow.meetings.get(list_atoms(site.unit, site.block)[0], site.at)
        site.ancestors = [
            other
            for other in sites[:number]
            if flow.feeds(list_atoms(other.unit, other.block), own)
        ]
        if site.is_bare and not site.leader and operations[own].name == "add":
            site.leader = matrices.get(flow.find_origin(flow.find_operand(own)))
