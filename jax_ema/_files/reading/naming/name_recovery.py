"""Gives an average and its trained weights the same, clean names."""

import dataclasses
import functools
import re
from collections.abc import Iterable

from jax_ema._base.errors import CheckpointError, differences
from jax_ema._base.weights import folds, fragments, order, ties, wrappers
from jax_ema._base.weights.tensors import Tensors
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import with_dots
from jax_ema._files.layouts.claims import Copies
from jax_ema._files.reading.naming import dot_free, nameless_lists
from jax_ema._files.reading.naming.model_names import Names


@dataclasses.dataclass(frozen=True)
class NamedCopies:
    """One model's copies, named on first use: a fault in one leaves the other readable.

    `like` is the model's own names, and `listed` those that `write` stored for the average.
    """

    copies: Copies
    like: Names | None = None
    listed: list[str] | None = None

    @property
    def _own_names(self) -> Iterable[str] | None:
        return self.like.tensors if self.like else None

    @functools.cached_property
    def trained(self) -> Tensors:
        """The trained weights; empty if the checkpoint has none."""
        copies = self.copies
        if copies.trained is None:
            return {}
        if copies.is_exchanged:
            full = self.averaged
            return self._complete(self._name_partial(copies.trained, full), full)
        clean = remove_wrappers(copies.trained, self._own_names)
        if self.like or copies.naming != "model" or copies.trained.index.is_jax:
            return clean
        # A `module` inside a name is a wrapper if the average has the same weight without it.
        averaged = wrappers.strip_prefixes(copies.average.tensors)
        return wrappers.strip_prefixes(clean, like=[copies.scope + name for name in averaged])

    @functools.cached_property
    def averaged(self) -> Tensors:
        """The tensors that the average itself holds."""
        if self.copies.is_exchanged:
            return remove_wrappers(self.copies.average, self._own_names)
        return self._name_partial(self.copies.average, self.trained)

    @functools.cached_property
    def completed(self) -> Tensors:
        """The average, with what it lacks from the trained weights."""
        if self.copies.trained is None or self.copies.is_exchanged:
            return self.averaged
        return self._complete(self.averaged, self.trained)

    def name_list(self, candidate: Candidate, full: Tensors) -> Tensors:
        """A list of tensors, under the names of the full copy."""
        stored = candidate.require_whole()
        if stored.keys() <= full.keys():
            return stored  # The numbers are names: the model is a ParameterList.
        like = Names(dict.fromkeys(self.listed), True) if self.listed else self.like
        numbered = {(re.findall("[0-9]+", name) or [name])[-1]: t for name, t in stored.items()}
        whole = self.copies.average if self.copies.is_exchanged else self.copies.model
        model = Names(full, is_ordered(whole))
        if like is None and len(self.copies.group_sizes) > 1:
            return nameless_lists.name_groups(numbered, self.copies.group_sizes, model)
        return nameless_lists.name_list(numbered, model, like)

    def require_fit(self, partial: Tensors, full: Tensors) -> Tensors:
        """Returns `full`, with spectral norm folded in where `partial` has it so."""
        fragments.require_none(partial, full)
        full = folds.fold_as_in(partial, full)
        has_strays = not partial.keys() <= full.keys()
        compared = full if has_strays else {name: full[name] for name in partial}
        if problems := differences(partial, compared, ("the average", "the trained weights")):
            raise CheckpointError(
                f"the average does not fit the trained weights.{problems}\nPass like= with the "
                "model's own names, or read the average alone with "
                f"layout={{'ema': {str(self.copies.average)!r}}} (--ema-at)."
            )
        return full

    def _name_partial(self, candidate: Candidate, full: Tensors) -> Tensors:
        """The copy that may be partial, under the names of the full one."""
        named, derive = self._name_stored(candidate, full), self.copies.derive
        if derive is None:
            return named
        self.require_fit(named, full)
        return {name: derive(full[name], tensor) for name, tensor in named.items()}

    def _name_stored(self, candidate: Candidate, full: Tensors) -> Tensors:
        if self.copies.naming == "position":
            return self.name_list(candidate, full)
        if self.copies.naming == "dot-free":
            known = self.listed or full or self._own_names or ()
            return dot_free.restore_dots(candidate.require_whole(), list(known))
        tensors = self._add_scope(candidate, full)
        if self.copies.buffers:  # It also lists buffers that no state dict has.
            buffers = remove_wrappers(self.copies.buffers, full)
            tensors |= {name: tensor for name, tensor in buffers.items() if name in full}
        return _spell_like(tensors, full) if candidate.index.whole.spellings else tensors

    def _add_scope(self, candidate: Candidate, full: Tensors) -> Tensors:
        scope = self.copies.scope
        if not scope:
            return remove_wrappers(candidate, full or self._own_names)
        inside = [name.removeprefix(scope) for name in full if name.startswith(scope)]
        tensors = remove_wrappers(candidate, inside or self._own_names)
        return {scope + name: tensor for name, tensor in tensors.items()}

    def _complete(self, partial: Tensors, full: Tensors) -> Tensors:
        """A name that `partial` lacks takes its twin's tensor if it is tied, and else `full`'s."""
        full = self.require_fit(partial, full)
        lacking = {name: tensor for name, tensor in full.items() if name not in partial}
        twins = ties.find_twins(lacking, {name: full[name] for name in partial}) if lacking else {}
        return {name: partial.get(twins.get(name, name), t) for name, t in full.items()}


def remove_wrappers(candidate: Candidate, like: Iterable[str] | None) -> Tensors:
    tensors = candidate.require_whole()
    return dict(tensors) if candidate.index.is_jax else wrappers.strip_prefixes(tensors, like=like)


def _spell_like(tensors: Tensors, full: Tensors) -> Tensors:
    """One copy may have slashes in its names where the other has dots."""
    spellings = {with_dots(name): name for name in full} | {name: name for name in full}
    return {spellings.get(k) or spellings.get(with_dots(k), k): t for k, t in tensors.items()}


def is_ordered(candidate: Candidate) -> bool | None:
    """Whether a candidate's names are in the model's order."""
    if not candidate.index.keeps_order(candidate.location):
        return False
    if metadata := candidate.index.contents.metadata:
        stored = metadata.get("ordered")
        return stored if isinstance(stored, bool) else None
    return order.judge(candidate.tensors)
