"""The PyTorch name that the rules must give each of a site's tensors."""

import collections
import dataclasses
from collections.abc import Mapping

from jax_ema._trees.paths import Path
from jax_ema.pytorch._converting import rules, slots
from jax_ema.pytorch._converting.kinds import Spelled
from jax_ema.pytorch._converting.rules import Packing
from jax_ema.pytorch._converting.torch_names import NameLookup, Namer
from jax_ema.pytorch._converting.units import several
from jax_ema.pytorch._find_rules import printed_rules
from jax_ema.pytorch._find_rules.packings import Choice
from jax_ema.pytorch._find_rules.printed_rules import Line
from jax_ema.pytorch._find_rules.sites import Site

_NO_NAMES = NameLookup(())  # An export without `like` must get the names right too.


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One of a site's tensors. `places` has every part of a split, and `names` of a fusion."""

    site: Site
    choice: Choice
    tensor: str
    places: tuple[Path, ...]
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.site.place} takes {' and '.join(self.names)}"

    def is_met(self, namer: Namer) -> bool:
        found = slots.name_tensor(self.site.unit, self.site.block, self.tensor, namer, _NO_NAMES)
        packing, choice = found.packing or Packing(), self.choice
        link = self.site.unit.link
        axis = link.packed_axis if isinstance(link, Spelled) else 0
        is_packed_alike = (packing.part, packing.heads) == (choice.part, choice.heads) and (
            not choice.sizes or not choice.axis or bool(packing.axis or axis)
        )
        return (
            (found.pieces or (found.text,)) == self.names
            and is_packed_alike
            and not found.ambiguous
        )


def _place(site: Site, tensor: str) -> Path:
    return (*site.unit.layer, *tensor.split("."))


def list_targets(made: Mapping[Site, Choice], prefix: str) -> list[Target]:
    """Their names lack the `prefix` of a `within` rule."""
    parts = collections.defaultdict(list)
    for site, choice in sorted(made.items(), key=lambda item: item[1].part or 0):
        if choice.part is not None:
            parts[choice.names].append(_place(site, several(site.unit.link.torch)[0]))
    found = []
    for site, choice in made.items():
        tensors = several(site.unit.link.torch)
        for number, tensor in enumerate(tensors if choice.names else ()):
            names = choice.names[number : number + 1] if tensors[1:] else choice.names
            places = parts[names] if choice.part is not None else [_place(site, tensor)]
            names = tuple(name.removeprefix(f"{prefix}.") for name in names)
            found.append(Target(site, choice, tensor, tuple(places), names))
    return found


def write_rename(torch: list[str], flax: list[str], choice: Choice, under: str = "") -> Line | None:
    """A `rename`, `split` or `fuse`. None for a split of which only one part was found."""
    if not choice.sizes:
        return printed_rules.write(rules.rename, torch[0], flax[0], under=under)
    options = {"heads": choice.heads, "axis": choice.axis or None, "under": under}
    if choice.part is not None:
        return printed_rules.write(rules.split, torch[0], flax, **options) if flax[1:] else None
    sizes = list(choice.sizes) if len(set(choice.sizes)) > 1 else None
    return printed_rules.write(rules.fuse, torch, flax[0], sizes=sizes, **options)
