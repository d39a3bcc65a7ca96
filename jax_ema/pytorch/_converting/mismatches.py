"""All that does not pair between a plan and a state dict, as data and then as a short message."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jax_ema._base.errors import describe, listing
from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Shape, Tensor, Tensors
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting.patterns import without_numbers
from jax_ema.pytorch._converting.plan import Plan
from jax_ema.pytorch._converting.slots import Slot
from jax_ema.pytorch._converting.units import Unit

_LINES = 8  # Of each list, so that the message fits a screen.


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """`reshaped` has the shape in the state dict, and then the one that the model needs."""

    missing: dict[str, tuple[Unit, Slot]]
    reshaped: dict[str, tuple[Shape, Shape]]
    unused: Tensors

    @classmethod
    def of(cls, plan: Plan, torch: Mapping[str, Tensor]) -> "Mismatch":
        known = plans.complete(torch, plan.ties)
        missing = {
            slot.name: (unit, dataclasses.replace(slot, shape=slot.whole))
            for unit, slot in plan.slots()
            if slot.name not in known and slot.name not in plan.zeros
        }
        shapes = {k: (known[k].shape, shape) for k, shape in plan.shapes.items() if k in known}
        return cls(missing, {k: (a, b) for k, (a, b) in shapes.items() if a != b}, plan.unused)

    def __str__(self) -> str:
        twins = self._pair_layers()
        missing = (
            (f"{name} {describe(slot)}", twins.get(_layer(name)), name.rpartition(".")[2])
            for name, (_, slot) in self.missing.items()
        )
        lists = {
            "missing from the state dict": (
                line + (f"  (nearest: {twin}.{leaf})" if twin else "")
                for line, twin, leaf in missing
            ),
            "unused by the model": (f"{k} {describe(t)}" for k, t in self.unused.items()),
            "different shapes, in PyTorch's axis order": (
                f"{name}: {list(stored)} in the state dict, {list(needed)} for the model"
                for name, (stored, needed) in self.reshaped.items()
            ),
        }
        text = "".join(listing(title, shorten(lines)) for title, lines in lists.items())
        return text + listing("likely rules", self._suggest(twins)[:_LINES])

    def _pair_layers(self) -> dict[str, str]:
        """The missing and unused layers whose tensors' names and shapes no other layer has."""
        ours = _by_contents({name: slot for name, (_, slot) in self.missing.items()})
        theirs, found = _by_contents(self.unused), {}
        for contents, layers in ours.items():
            others = theirs.get(contents, [])
            if len(layers) == len(others) == 1:
                found[layers[0]] = others[0]
        return found

    def _suggest(self, twins: Mapping[str, str]) -> list[str]:
        found: dict[str, None] = {}
        for name, (unit, slot) in self.missing.items():
            if _layer(name) in twins and slot.origin.packing is None and "." not in unit.link.flax:
                torch, flax = twins[_layer(name)].split(".")[::-1], unit.layer[::-1]
                shared = max(min(order.shared_start(torch, list(flax)), len(flax) - 1), 0)
                sides = (".".join(side[shared:][::-1]) for side in (torch, flax))
                found["rename({!r}, {!r})".format(*sides)] = None
        return list(found)


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _by_contents(tensors: Mapping[str, Any]) -> dict[Any, list[str]]:
    layers, found = collections.defaultdict(set), collections.defaultdict(list)
    for name, tensor in tensors.items():
        if not name.endswith("num_batches_tracked"):
            layers[_layer(name)].add((name.rpartition(".")[2], tensor.shape))
    for layer, contents in layers.items():
        found[frozenset(contents)].append(layer)
    return found


def shorten(lines: Iterable[str]) -> list[str]:
    """The lines, with those of repeated blocks as one. Each begins with a name."""
    groups = collections.defaultdict(list)
    for line in lines:
        name, _, rest = line.partition(" ")
        groups[f"{without_numbers(name)} {rest}"].append(line)
    shown = [f"{key}  ({len(own)} times)" if own[1:] else own[0] for key, own in groups.items()]
    rest_count = sum(map(len, list(groups.values())[_LINES:]))
    return [*shown[:_LINES], f"and {rest_count} more"] if rest_count else shown
