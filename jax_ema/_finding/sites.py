"""Where the port's program uses each of its leaves."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_ema._comparing import programs
from jax_ema._comparing.programs import Operation, Program
from jax_ema._core.paths import Path
from jax_ema._layers import patterns
from jax_ema._layers.units import Unit, several, unstacked
from jax_ema._weights.tensors import Shape

Atom = tuple[Path, int | None]  # A leaf's key and, if it is stacked, one block.
_KEEPS_AXES = (programs.MOVES | {"convert_element_type"}) - {"reshape", "squeeze", "expand_dims"}
_PASSES_ON = programs.MOVES | {"convert_element_type", "broadcast_in_dim"}


@dataclasses.dataclass(eq=False)
class Site:
    """A unit, or one block of it, that the search must give PyTorch tensors.

    Attributes:
        at: The first operation that needs it.
        product: That operation, if it multiplies by the leaf as by a matrix.
        leader: The site whose choice settles this one, as a kernel does for its bias.
        ancestors: The sites that what it meets was computed from.
    """

    unit: Unit
    block: int
    at: int
    product: int | None = None
    leader: "Site | None" = None
    ancestors: "list[Site]" = dataclasses.field(default_factory=list, repr=False)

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


class Flow:
    """Follows the leaves, which are the program's first arguments, to where they meet the inputs.

    Attributes:
        pure: For each value that is made from leaves and not from the inputs: those leaves.
        meetings: Each atom's first operation that also takes something made from the inputs.
        axes: The axis along which each stacked leaf is taken apart.
    """

    def __init__(
        self, program: Program, keys: list[Path], sliced: Collection[Path], mapped: Collection[Path]
    ) -> None:
        self.program, self.axes = program, dict[Path, int]()
        self.pure: dict[int, frozenset[Atom]] = {}
        self.meetings: dict[Atom, int] = {}
        self._indexes = dict(program.constants)
        self._bits: dict[Atom, int] = {}
        self._lineage = dict.fromkeys(program.arguments[len(keys) :], 0)
        views = {}
        for value, key in zip(program.arguments, keys, strict=False):
            if key in mapped:
                self.axes[key] = 0
                self.pure[value] = frozenset((key, n) for n in range(program.types[value].shape[0]))
            else:
                self.pure[value] = frozenset({(key, None)})
                views[value] = key, tuple(range(program.types[value].ndim))
        for at, operation in enumerate(program.operations):
            atoms = frozenset().union(*(self.pure.get(value, ()) for value in operation.inputs))
            if any(value in self._lineage for value in operation.inputs):
                self._meet(at, operation, atoms)
                continue
            key, axes = views.get(operation.inputs[0], ((), ())) if operation.inputs else ((), ())
            if axes and operation.name in _KEEPS_AXES:
                order = operation.params.get("permutation", range(len(axes)))
                views[operation.outputs[0]] = key, tuple(axes[n] for n in order)
            elif (
                axes
                and (cut := self._find_cut(operation))
                and (operation.name == "pick" or key in sliced)
            ):
                self.axes[key], atoms = axes[cut[0]], frozenset({(key, cut[1])})
            self.pure |= dict.fromkeys(operation.outputs if atoms else (), atoms)

    def _meet(self, at: int, operation: Operation, atoms: frozenset[Atom]) -> None:
        lineage = functools.reduce(
            operator.or_, (self._lineage.get(v, 0) for v in operation.inputs)
        )
        for atom in sorted(atoms, key=str):
            self.meetings.setdefault(atom, at)
            lineage |= self._bits.setdefault(atom, 1 << len(self._bits))
        self._lineage |= dict.fromkeys(operation.outputs, lineage)

    def _find_cut(self, operation: Operation) -> tuple[int, int] | None:
        """The axis and the index at which it takes one block."""
        if operation.name == "pick":
            return 0, operation.params["index"]
        if operation.name not in ("slice", "dynamic_slice"):
            return None
        whole, part = (
            self.program.types[v].shape for v in (operation.inputs[0], *operation.outputs)
        )
        changed = [axis for axis, size in enumerate(whole) if size != part[axis]]
        is_block = len(changed) == 1 and part[changed[0]] == 1
        if is_block and operation.name == "slice":
            return changed[0], operation.params["start_indices"][changed[0]]
        index = self._compute_index(operation.inputs[1 + changed[0]]) if is_block else None
        return None if index is None else (changed[0], int(index))

    def _compute_index(self, value: int) -> Any:
        """A loop's counter, which the unrolled program works out from constants alone."""
        if value not in self._indexes and (maker := self.program.find_maker(value)):
            is_fixed = value not in self.pure and not self.program.types[value].shape
            given = [self._compute_index(v) for v in maker.inputs] if is_fixed else [None]
            is_known = all(index is not None for index in given)
            self._indexes[value] = maker.function(*given)[0] if is_known else None
        return self._indexes.get(value)

    def find_operand(self, at: int) -> int:
        """What an operation takes that was made from the inputs."""
        return next(value for value in self.program.operations[at].inputs if value in self._lineage)

    def find_origin(self, value: int) -> int:
        """The value before it was last moved or cast."""
        while (maker := self.program.find_maker(value)) and maker.name in _PASSES_ON:
            value = maker.inputs[0]
        return value

    def feeds(self, site: Site, at: int) -> bool:
        lineages = (self._lineage.get(value, 0) for value in self.program.operations[at].inputs)
        bits = sum(self._bits.get(atom, 0) for atom in list_atoms(site.unit, site.block))
        return any(lineage & bits for lineage in lineages)


def follow(program: Program, keys: list[Path], deep: Collection[Path]) -> Flow:
    """A leaf that a loop slices is stacked if every block meets another value.

    `deep` leaves are known to be stacked. If nothing takes them apart, they are under `vmap`.
    """
    trial = Flow(program, keys, set(keys), ())
    operands: dict[Path, set[int]] = collections.defaultdict(set)
    for (key, block), at in trial.meetings.items():
        operands[key] |= set() if block is None else {trial.find_origin(trial.find_operand(at))}
    shapes = {key: program.types[v].shape for key, v in zip(keys, program.arguments, strict=False)}
    whole = {k for k, axis in trial.axes.items() if len(operands[k]) == shapes[k][axis]}
    return Flow(program, keys, whole | set(deep), set(deep) - trial.axes.keys())


def find_stacks(flow: Flow, leaves: Mapping[Path, Any]) -> dict[Path, int]:
    """The highest places under which all leaves that are used are stacked alike, with the axis."""
    reached, forms = {key for key, _ in flow.meetings}, collections.defaultdict(set)
    for place, leaf in leaves.items():
        axis = flow.axes.get(leaf.key)
        for end in range(1, len(place) + 1) if leaf.key in reached else ():
            forms[place[:end]].add(None if axis is None else (axis, leaf.value.shape[axis]))
    alike = {place: next(iter(own)) for place, own in forms.items() if len(own) == 1}
    return {place: form[0] for place, form in alike.items() if form and not alike.get(place[:-1])}


def list_atoms(unit: Unit, block: int) -> list[Atom]:
    return [(leaf.key, None if unit.axis is None else block) for leaf in unit.leaves]


def list_sites(flow: Flow, units: list[Unit]) -> list[Site]:
    """In the order of use. A layer's tensors all come when its first is needed."""
    layers, seen = collections.defaultdict(list), set[Atom]()
    for unit, block in ((u, block) for u in units for block in range(u.depth)):
        atoms = [atom for atom in list_atoms(unit, block) if atom in flow.meetings]
        if atoms and seen.isdisjoint(atoms):
            site = Site(unit, block, min(map(flow.meetings.__getitem__, atoms)))
            operation = flow.program.operations[site.at]
            is_alone = any(flow.pure.get(value) == set(atoms[:1]) for value in operation.inputs)
            is_matrix = operation.name in programs.PRODUCTS and len(unit.leaves) == 1
            site.product = site.at if is_alone and is_matrix else None
            # Attention and LoRA hold several layers. A bare leaf may be a recognised layer's bias.
            inner = several(unit.link.torch)[0].rpartition(".")[0]
            is_loose = site.is_bare and (unit.link.flax != "bias" or is_matrix)
            layers[site if is_loose else (unit.layer, inner, block)].append(site)
            seen.update(atoms)
    for leader, *rest in layers.values():
        leader.at = min(site.at for site in (leader, *rest))
        for site in rest:
            site.at, site.leader, site.product = leader.at, leader, None
    sites = sorted((site for own in layers.values() for site in own), key=lambda site: site.at)
    matrices = {
        flow.program.operations[s.product].outputs[0]: s for s in sites if s.product is not None
    }
    for number, site in enumerate(sites):
        own = flow.meetings.get(list_atoms(site.unit, site.block)[0], site.at)
        site.ancestors = [other for other in sites[:number] if flow.feeds(other, own)]
        if site.is_bare and not site.leader and flow.program.operations[own].name == "add":
            site.leader = matrices.get(flow.find_origin(flow.find_operand(own)))
    return sites


def list_later_sizes(flow: Flow, at: int) -> list[int]:
    """The sizes of the axes into which the port divides a product, such as heads."""
    program, level, sizes = flow.program, {at}, dict[int, None]()
    for _ in range(12):
        made = [value for n in sorted(level) for value in program.operations[n].outputs]
        sizes |= dict.fromkeys(size for value in made for size in program.types[value].shape)
        users = {n for value in made for n in program.users[value]}
        level = {n for n in users if program.operations[n].name not in programs.PRODUCTS}
    return [size for size in sizes if size > 1]


def find_flattened(flow: Flow, at: int, size: int) -> Shape:
    """The axes that the port merged into the `size` inputs of a product."""
    value = flow.find_operand(at)
    for _ in range(8):
        shape = flow.program.types[value].shape
        for start in range(len(shape) - 1):
            if math.prod(shape[start:]) == size and size not in shape[start:]:
                return tuple(n for n in shape[start:] if n > 1)
        if (maker := flow.program.find_maker(value)) is None or maker.name in programs.PRODUCTS:
            break
        value = max(maker.inputs, key=lambda v: np.prod(flow.program.types[v].shape), default=value)
    return ()
