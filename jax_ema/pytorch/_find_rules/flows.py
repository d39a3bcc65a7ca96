"""Follows the port's leaves through its program, to where they meet the inputs."""

import collections
import functools
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._base.weights.tensors import Shape
from jax_ema._trees.paths import Path
from jax_ema.pytorch._compare import programs
from jax_ema.pytorch._compare.programs import Operation, Program
from jax_ema.pytorch._find_rules.experts import Experts

Atom = tuple[Path, int | None]  # A leaf's key and, if it is stacked, one block.
_KEEPS_AXES = (programs.MOVES | {"convert_element_type"}) - {"reshape", "squeeze", "expand_dims"}
_LOOK_AHEAD = 12  # Operations.
_MOST_PARTS = 9
_MATRIX = re.compile(r"\b(kernel|weight)\b")
_PASSES_ON = programs.MOVES | {"convert_element_type", "broadcast_in_dim"}


class Flow:
    """Follows the leaves, which are the program's first arguments, to where they meet the inputs.

    Attributes:
        pure: For each value that is made from leaves and not from the inputs: those leaves.
        meetings: Each atom's first operation that also takes something made from the inputs.
        axes: The axis along which each stacked leaf is taken apart.

    A layer's product with something learned, as a query for pooling, counts as a meeting too.
    """

    def __init__(
        self,
        program: Program,
        keys: list[Path],
        sliced: Collection[Path],
        mapped: Collection[Path] = (),
        whole: Collection[Path] = (),
    ) -> None:
        """`sliced` leaves may be stacks, `mapped` ones are, and `whole` ones are not."""
        self.program, self.axes = program, dict[Path, int]()
        self.pure: dict[int, frozenset[Atom]] = {}
        self.meetings: dict[Atom, int] = {}
        self._indexes = dict(program.constants)
        self._bits: dict[Atom, int] = {}
        self._lineage = dict.fromkeys(program.arguments[len(keys) :], 0)
        self._sliced, self._whole = sliced, whole
        self._learned: dict[int, int] = {}  # What those products multiply, by operation.
        self._views: dict[int, tuple[Path, tuple[int, ...]]] = {}  # A leaf, with its axes moved.
        for value, key in zip(program.arguments, keys, strict=False):
            self._add_leaf(value, key, key in mapped)
        for at, operation in enumerate(program.operations):
            atoms = frozenset().union(*(self.pure.get(value, ()) for value in operation.inputs))
            if (operand := self._find_learned_operand(operation)) is not None:
                self._learned[at] = operand
            if at in self._learned or any(value in self._lineage for value in operation.inputs):
                self._meet(at, operation, atoms)
            elif atoms:
                self.pure |= dict.fromkeys(operation.outputs, self._follow_view(operation) or atoms)

    def _find_learned_operand(self, operation: Operation) -> int | None:
        """Both sides are made of leaves alone: one is a matrix, and the other no layer's."""
        if operation.name != "dot_general" or not all(v in self.pure for v in operation.inputs):
            return None
        for operand, matrix in (operation.inputs, operation.inputs[::-1]):
            theirs, ours = ([".".join(key) for key, _ in self.pure[v]] for v in (operand, matrix))
            is_of_layers = all(map(_MATRIX.search, theirs)) or "lora" in str(theirs + ours).lower()
            if len(ours) == 1 and not is_of_layers:
                return operand
        return None

    def _add_leaf(self, value: int, key: Path, is_mapped: bool) -> None:
        shape = self.program.types[value].shape
        if is_mapped:
            self.axes[key] = 0
            self.pure[value] = frozenset((key, block) for block in range(shape[0]))
        else:
            self.pure[value] = frozenset({(key, None)})
            self._views[value] = key, tuple(range(len(shape)))

    def _follow_view(self, operation: Operation) -> frozenset[Atom] | None:
        """Follows a leaf through a move of its axes. Returns the block, if it takes one."""
        key, axes = self._views.get(operation.inputs[0], ((), ()))
        if not axes or key in self._whole:
            return None
        if operation.name in _KEEPS_AXES:
            order = operation.params.get("permutation", range(len(axes)))
            self._views[operation.outputs[0]] = key, tuple(axes[n] for n in order)
        elif (operation.name == "pick" or key in self._sliced) and (
            cut := self._find_cut(operation)
        ):
            self.axes[key] = axes[cut[0]]
            return frozenset({(key, cut[1])})
        return None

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
        if len(changed) != 1 or part[changed[0]] != 1:
            return None
        if operation.name == "slice":
            return changed[0], operation.params["start_indices"][changed[0]]
        index = self._compute_index(operation.inputs[1 + changed[0]])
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
        if at in self._learned:
            return self._learned[at]
        return next(value for value in self.program.operations[at].inputs if value in self._lineage)

    def find_origin(self, value: int) -> int:
        """The value before it was last moved or cast."""
        while (maker := self.program.find_maker(value)) and maker.name in _PASSES_ON:
            value = maker.inputs[0]
        return value

    def feeds(self, atoms: list[Atom], at: int) -> bool:
        lineages = (self._lineage.get(value, 0) for value in self.program.operations[at].inputs)
        bits = sum(self._bits.get(atom, 0) for atom in atoms)
        learned = self.pure[self._learned[at]] if at in self._learned else frozenset()
        is_learned = not learned.isdisjoint(atoms)
        return is_learned or any(lineage & bits for lineage in lineages)


def follow(program: Program, keys: list[Path], deep: Collection[Path], experts: Experts) -> Flow:
    """A leaf that a loop slices is stacked if every block meets another value.

    `deep` leaves are known to be stacked. If nothing takes them apart, they are under `vmap`.
    Experts are stacked where PyTorch has a list of them, however the port takes them apart.
    """
    trial = Flow(program, keys, set(keys))
    operands: dict[Path, set[int]] = collections.defaultdict(set)
    for (key, block), at in trial.meetings.items():
        operands[key] |= set() if block is None else {trial.find_origin(trial.find_operand(at))}
    shapes = {key: program.types[v].shape for key, v in zip(keys, program.arguments, strict=False)}
    looped = {k for k, axis in trial.axes.items() if len(operands[k]) == shapes[k][axis]}
    whole = {key for key in keys if experts.is_in_stack(shapes[key])}
    listed = _find_listed_experts(trial, shapes, experts)
    mapped = ((set(deep) - trial.axes.keys()) | listed) - whole
    return Flow(program, keys, looped | set(deep), mapped, whole)


def _find_listed_experts(flow: Flow, shapes: Mapping[Path, Shape], experts: Experts) -> set[Path]:
    """Their matrices, and the biases beside those. A router's matrix may have a bias's shape."""
    operations = flow.program.operations
    products = {
        key for (key, _), at in flow.meetings.items() if operations[at].name in programs.PRODUCTS
    }
    fitting = {key for key, shape in shapes.items() if experts.is_in_list(shape)}
    matrices = {key for key in fitting if len(shapes[key]) == 3}
    parents = {key[:-1] for key in matrices}
    return matrices | {key for key in fitting - products if key[:-1] in parents}


def find_stacks(flow: Flow, leaves: Mapping[Path, Any]) -> dict[Path, int]:
    """The highest places under which all leaves that are used are stacked alike, with the axis."""
    forms = _list_forms(flow, leaves)
    alike = {place: next(iter(own)) for place, own in forms.items() if len(own) == 1}
    return {place: form[0] for place, form in alike.items() if form and not alike.get(place[:-1])}


def _list_forms(flow: Flow, leaves: Mapping[Path, Any]) -> dict[Path, set[tuple[int, int] | None]]:
    """For each place, the axis and the depth of the stacks below it. None is a plain leaf."""
    reached, forms = {key for key, _ in flow.meetings}, collections.defaultdict(set)
    for place, leaf in leaves.items():
        if leaf.key in reached:
            axis = flow.axes.get(leaf.key)
            for end in range(1, len(place) + 1):
                forms[place[:end]].add(None if axis is None else (axis, leaf.value.shape[axis]))
    return forms


def _look_ahead(flow: Flow, at: int) -> Iterator[Operation]:
    """A product, and what is done with it before the next."""
    program, level = flow.program, {at}
    for _ in range(_LOOK_AHEAD):
        operations = [program.operations[n] for n in sorted(level)]
        yield from operations
        users = {n for one in operations for value in one.outputs for n in program.users[value]}
        level = {n for n in users if program.operations[n].name not in programs.PRODUCTS}


def list_later_sizes(flow: Flow, at: int) -> list[int]:
    """The sizes of the axes into which the port divides a product, such as heads."""
    values = (value for operation in _look_ahead(flow, at) for value in operation.outputs)
    sizes = dict.fromkeys(size for value in values for size in flow.program.types[value].shape)
    return [size for size in sizes if size > 1]


def count_parts(flow: Flow, at: int) -> int:
    """Into how many equal parts the port first cuts a product, or 1 if into none."""
    for operation in _look_ahead(flow, at):
        if operation.name in ("split", "slice", "unstack"):
            whole, part = (flow.program.types[v[0]] for v in (operation.inputs, operation.outputs))
            count, rest = divmod(whole.size, max(part.size, 1))
            return 1 if rest or count > _MOST_PARTS else count
    return 1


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
