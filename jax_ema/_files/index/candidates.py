"""A candidate: a set of tensors that could be a model."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._base.weights import dtypes, folds, fragments, order, wrappers
from jax_ema._base.weights.tensors import Opaque, Tensor, Tensors, Unreadable
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, last, parent

_FLAT_PARAMETERS = ("_flat_param", "flat_param_0")


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A subtree, a list, a prefix of flat names, or one field of each weight's entry.

    Attributes:
        index: The index that has it.
        location: Where in the index its names begin.
        without: The keys there that are no part of it, such as an EMA class's counter.
        only: If it is a selection of what is there: each of its names, with the stored name.
        more: Its further parts, as where several optimizers each average some of the weights.
    """

    index: Index
    location: str
    without: tuple[str, ...] = ()
    only: Mapping[str, str] | None = None
    more: tuple["Candidate", ...] = ()

    @classmethod
    def first_of(cls, index: Index, *locations: str) -> "Candidate | None":
        """The first of the locations that holds tensors."""
        return next((cls(index, at) for at in locations if at in index.groups), None)

    @classmethod
    def of_names(cls, index: Index, location: str, names: Iterable[str]) -> "Candidate":
        return cls(index, location, only={name: name for name in names})

    @classmethod
    def of_field(cls, index: Index, location: str, field: str) -> "Candidate":
        """The tensor with this key in each entry, under the entry's name."""
        stored = [name for name in index.under(location) if last(name) == field and parent(name)]
        return cls(index, location, only={parent(name): name for name in stored})

    def __str__(self) -> str:
        """Its location in the whole checkpoint, as `inspect` prints it."""
        return self.index.whole.show(self.full_location)

    def describe(self, checkpoint: Index) -> str:
        """Its location, with its file's name if that is not the checkpoint's own."""
        return str(self) if self.index.whole is checkpoint else f"{self.index.path.name}: {self}"

    @property
    def full_location(self) -> str:
        return join(self.index.base, self.location)

    @property
    def is_renamed(self) -> bool:
        return any(name != stored for name, stored in (self.only or {}).items())

    @functools.cached_property
    def _own_entries(self) -> dict[str, Any]:
        found = self.index.under(self.location)
        if self.only is not None:
            return {name: found[stored] for name, stored in self.only.items()}
        if not self.without:
            return found
        starts = tuple(key + "." for key in self.without)
        return {name: value for name, value in found.items() if not f"{name}.".startswith(starts)}

    @functools.cached_property
    def entries(self) -> dict[str, Any]:
        """All its leaves. None stands for a weight that a mask left out."""
        found = self._own_entries
        for part in self.more:
            found = found | {k: v for k, v in part.entries.items() if v is not None}
        return found

    @functools.cached_property
    def tensors(self) -> Tensors:
        return {name: value for name, value in self.entries.items() if isinstance(value, Tensor)}

    @functools.cached_property
    def bare(self) -> Tensors:
        """The tensors, less anything in their names that might be a wrapper."""
        if not wrappers.may_be_wrapped(self.tensors):
            return self.tensors
        return {wrappers.skeleton(name): tensor for name, tensor in self.tensors.items()}

    @functools.cached_property
    def skeletons(self) -> set[str]:
        """The names in `bare`, and those of the leaves that are no tensors."""
        if len(self.tensors) == len(self.entries):
            return set(self.bare)
        return {wrappers.skeleton(k) for k, value in self.entries.items() if value is not None}

    def bare_as_in(self, other: "Candidate") -> Tensors:
        """`bare`, with spectral norm folded in where the other has it so, as some averages do."""
        if self.index.by_leaf.keys().isdisjoint(folds.SPECTRAL_LEAVES):
            return self.bare
        return folds.fold_as_in(other.bare, self.bare)

    def has_all_names(self, other: "Candidate") -> bool:
        lacking = other.skeletons - self.skeletons
        return not lacking or lacking <= self.bare_as_in(other).keys()

    @functools.cached_property
    def full_names(self) -> frozenset[str]:
        """The names of its leaves in the whole checkpoint."""
        if self.location not in self.index.groups:  # It is one bare array, or has none.
            own = [self.full_location]
        else:
            prefix = self.full_location + "." if self.full_location else ""
            stored = self._own_entries if self.only is None else self.only.values()
            own = [prefix + name for name in stored]
        return frozenset(own).union(*(part.full_names for part in self.more))

    def overlaps(self, other: "Candidate") -> bool:
        is_one_file = self.index.whole is other.index.whole
        return is_one_file and not self.full_names.isdisjoint(other.full_names)

    def is_same(self, other: "Candidate") -> bool:
        return self.index.whole is other.index.whole and self.full_names == other.full_names

    def has_weights(self) -> bool:
        return any(map(is_weight, self.entries.values()))

    def has_layers(self) -> bool:
        """Whether it has a layer's weight, as nearly every model has, however it is spelled."""
        if any(map(order.is_layer_weight, self.entries)):
            return True
        return any("weight" in name and len(t.shape) > 1 for name, t in self.tensors.items())

    def require_whole(self) -> Tensors:
        """The tensors under their stored spelling. Raises if some weights cannot be read."""
        problems = self._list_unreadable()
        if problems or not self.tensors:
            raise CheckpointError(
                f"it has weights at {self} that cannot be read. Save them as whole, dense, "
                f"unquantised tensors.{listing('names', problems)}"
            )
        spelled = self._spell_tensors() if self.index.whole.spellings else self.tensors
        if not self.index.is_jax and not self.index.contents.metadata:
            fragments.require_none(self.bare, self._find_whole_shapes())
        others = self.entries.keys() - self.tensors.keys()
        if extra := sorted(name for name in others if "_extra_state" in name):
            warn(
                f"{self.index.path}: state that is no tensor is left out.{listing('names', extra)}"
            )
        return spelled

    def _list_unreadable(self) -> list[str]:
        return [
            f"{name}: {cause}"
            for name, value in self.entries.items()
            if "flat_param" in name or not isinstance(value, Tensor)  # Most need no closer look.
            if (cause := _explain_unreadable(name, value))
        ]

    def _find_whole_shapes(self) -> Tensors:
        """If its weights are all flat, a state dict that has them all, and a matrix among them."""
        flat, whole = fragments.list_flat_weights(self.bare), self.index.whole
        matrices = (
            k for k in whole.by_leaf.get("weight", ()) if flat and len(whole.entries[k].shape) > 1
        )
        for location in dict.fromkeys(map(whole.find_container, matrices)):
            other = Candidate(whole, location).bare
            if other.keys() >= set(flat):
                return other
        return {}

    def _spell_tensors(self) -> Tensors:
        spelled = {}
        for name, value in self._own_entries.items():
            stored = name if self.only is None else self.only[name]
            if stored.startswith(name):  # Otherwise the name is from a table, and spelled already.
                name = self.index.spell(self.location, stored)[: len(name)]
            if isinstance(value, Tensor):
                spelled[name] = value
        for part in self.more:
            spelled |= part._spell_tensors()
        return spelled


def is_weight(entry: object) -> bool:
    """Beside a state dict, a scalar is a counter and an integer tensor is a generator's state."""
    return isinstance(entry, Tensor) and bool(entry.shape) and dtypes.is_inexact(entry.dtype)


def _explain_unreadable(name: str, value: object) -> str | None:
    """Why an entry that stands for a weight cannot be given. A module's extra state is none."""
    if isinstance(value, Tensor):
        is_flat = last(name) in _FLAT_PARAMETERS
        return "FSDP flattened these weights; save its full state dict" if is_flat else None
    if isinstance(value, Opaque) and "_extra_state" not in name:
        is_suspect = value.may_be_weights or order.sounds_like_parameter(name)
        return f"an object of the unknown class {value.kind}" if is_suspect else None
    return value.reason if isinstance(value, Unreadable) else None
