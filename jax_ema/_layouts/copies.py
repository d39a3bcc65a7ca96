"""What a family finds: where one average and its trained weights are, and what is known of them."""

import dataclasses
from typing import Any, Literal

from jax_ema._layouts.tree import Tensors, Tree


@dataclasses.dataclass(frozen=True)
class Place:
    """A state dict in a file, less the names that start with one of `less`."""

    tree: Tree
    location: str
    less: tuple[str, ...] = ()

    def tensors(self) -> Tensors:
        self.tree.require(self.location)
        prefixes = tuple(name + "." for name in self.less)
        return {
            name: tensor
            for name, tensor in self.tree.tensors(self.location).items()
            if name not in self.less and not name.startswith(prefixes)
        }


@dataclasses.dataclass
class Copies:
    """One model's copies.

    Attributes:
        ema: The average.
        online: The trained weights.
        unlabelled: Weights that the file does not say are one or the other.
        naming: How the average's tensors are named: as in the model, with the dots deleted, or
            only by their position in a list.
        count: The average's own counter.
        settings: What the file says about the decay.
        optimizer: The location of this model's optimizer, where the family fixes it.
        spare: The average's buffers, where it keeps them apart from its parameters.
        exchanged: The trained weights sit in the average's slot, so they are the partial copy and
            `spare` is theirs.
        collected: The trained weights as of their last swap with the average, listed as it is.
    """

    ema: Place | None = None
    online: Place | None = None
    unlabelled: Place | None = None
    naming: Literal["model", "dot-free", "position"] = "model"
    count: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: str | None = None
    spare: Place | None = None
    exchanged: bool = False
    collected: Place | None = None


Found = dict[str, Copies]


def place(tree: Tree, *locations: str) -> Place | None:
    """The first of the locations that holds tensors."""
    return next((Place(tree, at) for at in locations if at in tree.groups), None)
