"""What the caller's own rules have settled before the search begins."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._converting import kinds, patterns, rules, slots, transfer
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting.rules import Packing, Rule
from jax_ema.pytorch._converting.slots import Slot
from jax_ema.pytorch._converting.torch_names import NameLookup, Namer
from jax_ema.pytorch._converting.units import Divider, Unit
from jax_ema.pytorch._find_rules.packings import Choice
from jax_ema.pytorch._find_rules.sites import Site


@dataclasses.dataclass(frozen=True)
class Given:
    model: Model
    rules: Sequence[Rule]

    @functools.cached_property
    def namer(self) -> Namer:
        return plans.make_namer(self.model, list(self.rules))

    def list_ignored(self, names: Collection[str]) -> set[str]:
        """Among the model's leaves and these PyTorch names."""
        everything = {*names, *map(".".join, self.model.leaves), *self.model.list_unplaced()}
        ignores = rules.of_type(self.rules, rules.Ignore)
        return set().union(*(patterns.select(rule.pattern, everything) for rule in ignores))

    def require_whole_model(self) -> None:
        """The search would blame the port for a weight that it cannot exchange."""
        plans.require_whole_model(self.model, self.model.leaves.values(), self.list_ignored(()))

    def is_zero(self, name: str) -> bool:
        zeros = rules.of_type(self.rules, rules.Zeros)
        return any(patterns.select(rule.pattern, [name]) for rule in zeros)

    def reorder(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """PyTorch's tensors in the order that the rules give them."""
        found = dict(tensors)
        for rule in rules.of_type(self.rules, rules.Reorder):
            for name in patterns.select(rule.pattern, tensors):
                load = functools.partial(_load_reordered, found[name], rule)
                found[name] = Tensor(found[name].dtype, found[name].shape, load)
        return found

    def mark_links(self, every: list[Site]) -> None:
        """A conversion that a rule gives is not varied. No product can confirm a `Link`'s."""
        divider = Divider(self.model, list(self.rules), self.namer, ())
        for site in every:
            _require_both_directions(site.unit)
            own = divider.given_kinds.get(site.unit.layer, ())
            site.has_given_link = bool(own) or site.place in divider.given_formulas
            if any(kind not in kinds.KINDS.values() for kind in own):
                site.product = None

    def choose_names(self, every: list[Site], namer: Namer, tensors: Tensors) -> dict[Site, Choice]:
        """For the sites whose layer a rule names. `namer` also has the stacks that were found."""
        if not self.namer.renames:
            return {}
        lookup = NameLookup(tensors)
        found = {site: slots.find(site.unit, site.block, namer, lookup, tensors) for site in every}
        named = {site: own for site, own in found.items() if self._names(site, own, tensors)}
        parts = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for slot, *_ in named.values():
            if slot.origin.packing and slot.origin.packing.part is not None:
                parts[slot.name][slot.origin.packing.part] = slot.shape[slot.axis]
        return {site: _as_choice(own, parts.get(own[0].name, {})) for site, own in named.items()}

    def _names(self, site: Site, own: list[Slot], tensors: Tensors) -> bool:
        """A rule for a whole block leaves the layers in it to the search."""
        depth = len(site.unit.layer) + site.is_bare
        return bool(own) and all(
            slot.origin.reach >= depth
            and any(rule in self.namer.renames for rule in slot.origin.rules[-1:])
            and (slot.name in tensors or self.is_zero(slot.name))
            for slot in own
        )


def _load_reordered(tensor: Tensor, rule: rules.Reorder) -> np.ndarray:
    return transfer.reorder(tensor.load(), [rule])


def _require_both_directions(unit: Unit) -> None:
    if unit.torch_blanks is None:
        raise ValueError(
            f"The link for {unit.places[0]} has no to_torch=, from which find_rules learns the "
            "shape to look for. Give it both functions."
        )


def _as_choice(own: list[Slot], parts: Mapping[int, int]) -> Choice:
    first, names = own[0], tuple(slot.name for slot in own)
    packing = first.origin.packing or Packing()
    if first.origin.pieces:
        sizes = tuple(slot.shape[slot.axis] for slot in own)
        return Choice(names, sizes, None, first.axis, packing.heads)
    sizes = tuple(size for _, size in sorted(parts.items()))
    return Choice(names, sizes, packing.part, first.axis, packing.heads)
