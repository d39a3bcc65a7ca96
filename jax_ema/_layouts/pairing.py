"""Gives an average and its trained weights the same, clean names."""

import dataclasses
import functools
import re
from collections.abc import Iterable

from jax_ema._errors import CheckpointError, differences
from jax_ema._layouts import dot_free, lists
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.names import Named, Names
from jax_ema._weights import order, ties, wrappers
from jax_ema._weights.tensors import Tensors


@dataclasses.dataclass(frozen=True)
class Pair:
    """One model's copies, named on first use: a fault in one leaves the other readable.

    `like` is the model's own names, and `listed` those that `write` recorded for the average.
    """

    copies: Copies
    like: Names | None = None
    listed: list[str] | None = None

    @property
    def _own_names(self) -> Iterable[str] | None:
        return self.like.tensors if self.like else None

    @functools.cached_property
    def online(self) -> Tensors:
        """The trained weights, or the file's only ones; empty if it has neither."""
        copies, like = self.copies, self._own_names
        place = copies.online or copies.weights
        if place is None:
            return {}
        if copies.exchanged:
            full = self.averaged.tensors
            return self._complete(self._name(place, full).tensors, full)
        clean = _clean(place, like)
        # A `module` inside a name is a wrapper if the average has the same weight without it.
        if like is None and copies.ema and copies.naming == "model" and not place.tree.is_jax:
            return wrappers.strip_prefixes(clean, like=wrappers.strip_prefixes(copies.ema.tensors))
        return clean

    @functools.cached_property
    def averaged(self) -> Named:
        """The tensors that the average itself holds."""
        copies = self.copies
        assert copies.ema is not None
        if copies.exchanged:
            return Named(_clean(copies.ema, self._own_names))
        return self._name(copies.ema, self.online)

    @functools.cached_property
    def ema(self) -> Tensors:
        """The average, completed from the trained weights."""
        if not self.copies.online or self.copies.exchanged:
            return self.averaged.tensors
        return self._complete(self.averaged.tensors, self.online)

    def _name(self, place: Place, full: Tensors) -> Named:
        """The copy that may be partial, under the names of the full one."""
        if self.copies.naming == "position":
            return self.name_list(place, full)
        if self.copies.naming == "dot-free":
            known = self.listed or full or self._own_names or ()
            return Named(dot_free.restore_dots(place.require_whole(), list(known)))
        return Named(self._partial(place, full))

    def name_list(self, place: Place, full: Tensors) -> Named:
        stored = place.require_whole()
        if stored.keys() <= full.keys():
            return Named(stored)  # The numbers are names: the model is a ParameterList.
        like = Names(dict.fromkeys(self.listed), True) if self.listed else self.like
        numbered = {(re.findall("[0-9]+", name) or [name])[-1]: t for name, t in stored.items()}
        return lists.name_list(numbered, Names(full, ordering(self.copies.model)), like)

    def require_fit(self, partial: Tensors, full: Tensors) -> None:
        strays = partial.keys() - full.keys()
        compared = {name: tensor for name, tensor in full.items() if strays or name in partial}
        if problems := differences(partial, compared, ("the average", "the trained weights")):
            raise CheckpointError(
                f"the average does not fit the trained weights.{problems}\nPass like= with the "
                "model's own names, or read the average alone with "
                f"layout={{'ema': {str(self.copies.ema)!r}}} (--ema-at)."
            )

    def _partial(self, place: Place, full: Tensors) -> Tensors:
        scope = self.copies.scope
        inside = [name[len(scope) :] for name in full if name.startswith(scope)] if scope else full
        tensors = _clean(place, inside or self._own_names)
        tensors = {scope + name: tensor for name, tensor in tensors.items()} if scope else tensors
        if self.copies.spare:  # It also lists buffers that no state dict has.
            buffers = _clean(self.copies.spare, full)
            tensors |= {name: tensor for name, tensor in buffers.items() if name in full}
        return tensors

    def _complete(self, partial: Tensors, full: Tensors) -> Tensors:
        """A name that `partial` lacks takes its twin's tensor if it is tied, and else `full`'s."""
        self.require_fit(partial, full)
        lacking = {name: tensor for name, tensor in full.items() if name not in partial}
        twins = ties.find_twins(lacking, {name: full[name] for name in partial} if lacking else {})
        return {name: partial.get(twins.get(name, name), t) for name, t in full.items()}


def _clean(place: Place, like: Iterable[str] | None) -> Tensors:
    tensors = place.require_whole()
    return dict(tensors) if place.tree.is_jax else wrappers.strip_prefixes(tensors, like=like)


def ordering(place: Place) -> bool | None:
    """Whether the names at a place are in the model's order."""
    if not place.tree.keeps_order(place.location):
        return False
    note = place.tree.contents.note
    recorded = note.get("ordered")
    return (
        (recorded if isinstance(recorded, bool) else None) if note else order.judge(place.tensors)
    )
