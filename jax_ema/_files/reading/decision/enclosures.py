"""The one state dict that holds both a supposed average and its twin, and what else is in it."""

import dataclasses
import functools
from collections.abc import Iterator

from jax_ema._base import keywords, network_keys
from jax_ema._base.weights import order, wrappers
from jax_ema._files.index.candidates import Candidate, is_weight
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import holds_any, is_within_any, join, last, parent, relative
from jax_ema._files.layouts.claims import Claim, Copies
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.pairing import mirrors
from jax_ema._files.reading.result import Average


@dataclasses.dataclass(frozen=True)
class Enclosure:
    """`fellows` are the claims in the dict that stand or fall with this one, itself among them."""

    claim: Claim
    location: str
    fellows: list[Claim]

    @classmethod
    def of(cls, average: Average, averages: list[Average]) -> "Enclosure | None":
        """None if a script has stored the two copies apart."""
        location = _locate(average.claim)
        if location is None:
            return None
        others = (other.claim for other in averages if _is_fellow(other, average))
        fellows = [average.claim, *(claim for claim in others if _locate(claim) == location)]
        return cls(average.claim, location, fellows)

    @property
    def _index(self) -> Index:
        return self.claim.copies.average.index

    @property
    def is_interleaved(self) -> bool:
        """Whether the word is on each tensor, as in `weight_ema`, and not on a layer."""
        copies = self.claim.copies
        is_list = copies.naming == "position" and len(set(map(parent, copies.average.tensors))) == 1
        return copies.average.only is not None and copies.naming != "model" and not is_list

    @property
    def has_usual_twin(self) -> bool:
        """Whether the twin has the key that scripts give to a whole model."""
        twin = self.claim.copies.model
        return twin.location != self.location and last(twin.location) in keywords.TRAINED

    @functools.cached_property
    def _others(self) -> list[str]:
        """The dict's names, less the pairs, what holds them, and any optimizer or further dict."""
        index, names = self._index, self._index.under(self.location)
        if len(names) == len(self.claim.copies.average.entries) + len(
            self.claim.copies.model.entries
        ):
            return []
        explained = frozenset[str]().union(*(one.full_names for one in self._list_explained()))
        holders = [claim.key for claim in self.fellows if claim.copies.average.only is None]
        apart = [*holders, *optimizer_states.locate(index)]
        located = {name: join(self.location, name) for name in names}
        return [
            name
            for name, at in located.items()
            if join(index.base, at) not in explained and not is_within_any(at, apart)
            if index.is_jax or index.find_container(parent(at)) == self.location
        ]

    def _list_explained(self) -> Iterator[Candidate]:
        yield self.claim.copies.model
        for claim in self.fellows:
            yield claim.copies.average
            yield from (aside.candidate for aside in claim.asides)

    @functools.cached_property
    def has_other_weights(self) -> bool:
        """Whether it has a weight that belongs to no pair, and is not tied to one that does."""
        if not self._others:
            return False
        twins = [claim.copies.model for claim in self.fellows]
        if self.has_usual_twin:
            twins += filter(_is_called_copy, mirrors.find(self.claim.copies.model))
        paired = {tensor.identity for twin in twins for tensor in twin.tensors.values()}
        rest = Candidate.of_names(self._index, self.location, self._others).tensors
        unpaired = {name: tensor for name, tensor in rest.items() if tensor.identity not in paired}
        if self._index.is_jax:  # A tree also has statistics and whatever else a script has saved.
            return any(map(order.is_layer_weight, unpaired))
        return any(map(is_weight, unpaired.values()))

    def widen(self) -> Copies | None:
        """The copies with the whole dict as the trained weights, if their names allow that."""
        copies = self.claim.copies
        if self._index.is_jax or copies.average.more or copies.scope:
            return None
        scope = wrappers.skeleton(relative(copies.model.location, self.location) + ".").lstrip(".")
        start = join(self._index.base, self.location)
        kept = {*self._others, *(relative(name, start) for name in copies.model.full_names)}
        names = filter(kept.__contains__, self._index.under(self.location))
        whole = Candidate.of_names(self._index, self.location, names)
        return dataclasses.replace(copies, trained=whole, scope=scope)


def _is_called_copy(mirror: Candidate) -> bool:
    """A flattened checkpoint may have the model again: the best one, or moments in its shapes."""
    key = last(mirror.location)
    return keywords.says_other(key) or key in ("m", "v", "mu", "nu")


def _is_fellow(other: Average, average: Average) -> bool:
    if other is average or not other.is_sure:
        return False
    if other.copies.average.index is not average.copies.average.index:
        return False
    return other.source == average.source or other.copies.model.is_same(average.copies.model)


def _locate(claim: Claim) -> str | None:
    average, twin = claim.copies.average, claim.copies.trained
    index = average.index
    if twin is None or twin.index is not index:
        return None
    if index.is_jax:
        return _locate_in_tree(index, claim.key, twin.location)
    if average.only is None and claim.key in index.containers:
        return None
    location = index.find_container(claim.key)
    return location if index.find_container(twin.location) == location else None


def _locate_in_tree(index: Index, key: str, twin: str) -> str | None:
    """Every level of a JAX tree is a dict.

    Those below `params` or `model` are one model's, and so is a tree without an optimizer.
    """
    segments = key.split(".")
    shared = segments[: order.shared_start(segments, twin.split("."))]
    if "params" not in shared and key != twin and _is_whole_network(index, key, twin):
        return None
    depth = next((n for n, own in enumerate(shared, 1) if own in keywords.JAX_MODELS), 0)
    location = join(*shared[:depth])
    return None if holds_any(location, optimizer_states.locate(index)) else location


def _is_whole_network(index: Index, key: str, twin: str) -> bool:
    """Flax's own keys show one. Another usual key does only beside the word "ema"."""
    if last(twin) in keywords.JAX_MODELS or index.has(twin, "params"):
        return True
    return keywords.says_ema(key) and network_keys.is_called_trained(last(twin))
