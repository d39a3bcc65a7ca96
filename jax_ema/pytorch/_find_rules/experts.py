"""The experts of a mixture, which the port keeps stacked in one leaf.

Each of PyTorch's sees only its own tokens, so no product confirms them. They are guessed by their
shapes, and proved by the layers that follow.
"""

import collections
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Mapping

from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema.pytorch._find_rules.torch_uses import Use

_MEMBER = re.compile(r"(?P<list>(?:.*\.)?)(?P<index>\d+)(?P<rest>\.(?!.*\b\d+\.).*)")
_MOST_PACKED = 3


@dataclasses.dataclass(frozen=True)
class Experts:
    """PyTorch's side.

    Attributes:
        stacks: The shapes of its tensors of three axes.
        lists: For each tensor of a list's first expert, its name in every expert.
        listed: For the same tensors, their shape once stacked.
    """

    stacks: Mapping[str, Shape]
    lists: dict[str, list[str]]
    listed: dict[str, Shape]

    @classmethod
    def find(cls, tensors: Mapping[str, Tensor], uses: Mapping[str, Use]) -> "Experts":
        shapes = {name: tensors[name].shape for name, use in uses.items() if use.axis is None}
        stacks = {name: s for name, s in shapes.items() if len(s) == 3 and min(s) > 1}
        lists = dict(_list_side_by_side(tensors, uses))
        listed = {name: (len(own), *tensors[name].shape) for name, own in lists.items()}
        return cls(stacks, lists, listed)

    def is_in_stack(self, shape: Shape) -> bool:
        return any(_may_hold(shape, other) for other in self.stacks.values())

    def is_in_list(self, shape: Shape) -> bool:
        return any(_may_hold(shape, other) for other in self.listed.values())

    def complete_uses(self, uses: dict[str, Use]) -> None:
        """An expert that got no token is used as the others are."""
        for names in self.lists.values():
            reached = next(uses[name] for name in names if name in uses)
            uses |= {name: reached for name in names if name not in uses}


def _list_side_by_side(
    tensors: Mapping[str, Tensor], uses: Mapping[str, Use]
) -> Iterator[tuple[str, list[str]]]:
    """The tensors of numbered modules of which none feeds another, as blocks would."""
    lists = collections.defaultdict(list)
    for match in filter(None, map(_MEMBER.fullmatch, tensors)):
        lists[match["list"]].append(match)
    for start, members in lists.items():
        if not _are_chained([member for member in members if member[0] in uses], uses):
            for names in _list_rows(start, members):
                shapes = {getattr(tensors.get(name), "shape", None) for name in names}
                if names[1:] and len(shapes) == 1 and not uses.keys().isdisjoint(names):
                    yield names[0], names


def _list_rows(start: str, members: list[re.Match[str]]) -> Iterator[list[str]]:
    """Each tensor's name in every module of a list."""
    count = len({member["index"] for member in members})
    for rest in dict.fromkeys(member["rest"] for member in members):
        yield [f"{start}{index}{rest}" for index in range(count)]


def _are_chained(members: list[re.Match[str]], uses: Mapping[str, Use]) -> bool:
    bits: dict[str, int] = collections.defaultdict(int)
    for member in members:
        bits[member["index"]] |= uses[member[0]].bit
    every = functools.reduce(operator.or_, bits.values(), 0)
    return any(uses[member[0]].lineage & every & ~bits[member["index"]] for member in members)


def _may_hold(ours: Shape, theirs: Shape) -> bool:
    """Whether they differ only in the order of an expert's axes, and in how many are packed."""
    if len(ours) != len(theirs) or ours[:1] != theirs[:1] or len(ours) not in (2, 3):
        return False
    for order in itertools.permutations(theirs[1:]):
        *same, (small, large) = sorted(
            map(sorted, zip(ours[1:], order, strict=True)), key=lambda pair: pair[0] != pair[1]
        )
        if all(a == b for a, b in same) and large in range(small, _MOST_PACKED * small + 1, small):
            return True
    return False
