"""What a family finds: where one average and its trained weights are, and what is known of them."""

import dataclasses
import functools
from typing import Any, Literal

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layouts.tree import Tree, join, last
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensor, Tensors, Unreadable


@dataclasses.dataclass(frozen=True)
class Place:
    """A state dict in a file, less the names that start with one of `less`.

    `keep` are its only names, where they stand among others. `more` are further locations, where
    several optimizers each hold a part of one average.
    """

    tree: Tree
    location: str
    less: tuple[str, ...] = ()
    more: tuple[str, ...] = ()
    keep: tuple[str, ...] | None = None

    def __str__(self) -> str:
        return self.tree.show(self.location)

    @functools.cached_property
    def entries(self) -> dict[str, Any]:
        found = self.tree.under(self.location)
        for location in self.more:
            found = found | {k: v for k, v in self.tree.under(location).items() if v is not None}
        if self.keep is not None:
            return {name: found[name] for name in self.keep}
        starts = tuple(name + "." for name in self.less)
        return (
            {k: v for k, v in found.items() if not f"{k}.".startswith(starts)} if starts else found
        )

    @functools.cached_property
    def tensors(self) -> Tensors:
        return {name: value for name, value in self.entries.items() if isinstance(value, Tensor)}

    @functools.cached_property
    def skeletons(self) -> set[str]:
        return {
            wrappers.skeleton(name) for name, value in self.entries.items() if value is not None
        }

    def full_names(self) -> list[str]:
        """The names of its tensors in the whole file."""
        tree, names = self.tree, []
        for at in (self.location, *self.more):
            found = (k for k, v in tree.under(at).items() if v is not None and k in self.entries)
            names += [join(tree.base, at, name if at in tree.groups else "") for name in found]
        return names

    def require_whole(self) -> Tensors:
        """The tensors, if they are all of the state dict."""
        others = {k: v for k, v in self.entries.items() if not isinstance(v, Tensor)}
        bad = [f"{k}: {v.reason}" for k, v in others.items() if isinstance(v, Unreadable)]
        bad += [
            f"{name}: FSDP flattened these weights; save its full state dict"
            for name in self.tensors
            if "flat_param" in name and last(name) in ("_flat_param", "flat_param_0")
        ]
        if bad or not self.tensors:
            raise CheckpointError(
                f"it has weights at {self} that cannot be read. Save them as whole, dense, "
                f"unquantised tensors.{listing('names', bad)}"
            )
        if extra := [name for name in others if "_extra_state" in name]:
            warn(f"{self.tree.path}: state that is no tensor is left out.{listing('names', extra)}")
        return self.tensors


@dataclasses.dataclass(frozen=True)
class Copies:
    """One model's copies.

    Attributes:
        ema: The average.
        online: The trained weights.
        weights: Weights that the file does not say are one or the other.
        naming: How the average's tensors are named: as in the model, with the dots deleted, or
            only by their position in a list.
        count: The average's own counter.
        settings: What the file says about the decay.
        optimizer: The location of this model's optimizer, where the family fixes it.
        spare: The average's buffers, where it keeps them apart from its parameters.
        exchanged: The trained weights sit in the average's slot, so they are the partial copy and
            `spare` is theirs.
        collected: The trained weights as of their last swap with the average, listed as it is.
        doubts: What to tell whoever takes the average.
        scope: The prefix that the trained weights have and the average lacks.
        reason: Why the average is taken for one, if not by its family.
        preset: The rule in `jax_ema.presets`, if it is not the family's usual one.
        tentative: It may be a snapshot and no average, so `weights()` passes it over for `usual`.
        usual: The weights that the names alone would choose.
        rivals: Near copies of `weights` that nothing tells apart from it.
        refusal: Why no weights can be chosen, if so.
        twins: Where the same average is stored again.
        aliases: The names that those have.
    """

    ema: Place | None = None
    online: Place | None = None
    weights: Place | None = None
    naming: Literal["model", "dot-free", "position"] = "model"
    count: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: str | None = None
    spare: Place | None = None
    exchanged: bool = False
    collected: Place | None = None
    doubts: tuple[str, ...] = ()
    scope: str = ""
    reason: str | None = None
    preset: str | None = None
    tentative: bool = False
    usual: Place | None = None
    rivals: tuple[Place, ...] = ()
    refusal: str | None = None
    twins: tuple[Place, ...] = ()
    aliases: tuple[str, ...] = ()

    @property
    def model(self) -> Place:
        """The copy that has all of the model's names, or else the average."""
        found = self.online or self.weights or self.ema
        assert found is not None
        return found

    def but(self, **changes: Any) -> "Copies":
        return dataclasses.replace(self, **changes)


Found = dict[str, Copies]


def place(tree: Tree, *locations: str) -> Place | None:
    """The first of the locations that holds tensors."""
    return next((Place(tree, at) for at in locations if at in tree.groups), None)
