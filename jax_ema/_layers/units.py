"""Divides a model's leaves among links: each leaf belongs to exactly one."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing
from jax_ema._layers import kinds, recognising, rules
from jax_ema._layers.kinds import Kind, Link
from jax_ema._layers.models import Leaf, Model
from jax_ema._layers.naming import Namer


def several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


@dataclasses.dataclass(frozen=True)
class Unit:
    """A link at a layer. In a `stack`, it stands for `depth` PyTorch blocks along `axis`."""

    layer: Path
    link: Link
    leaves: list[Leaf]
    stack: Path | None
    axis: int | None
    depth: int
    torch_blanks: list[np.ndarray]  # With the shapes and types of the link's PyTorch tensors.

    @property
    def places(self) -> list[str]:
        return [".".join((*self.layer, name)) for name in several(self.link.flax)]


@contextlib.contextmanager
def at_layer(layer: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"At the layer {'.'.join(layer) or '(root)'}: {error}") from None


class Divider:
    """`torch_names` are those of the other side, where it is known."""

    def __init__(
        self, model: Model, given: list[rules.KindOf], namer: Namer, torch_names: Any
    ) -> None:
        self._model, self._namer, self._torch_names = model, namer, torch_names
        self._given = self._match(given)

    def units(self) -> list[Unit]:
        return list(self._divide((), dict(self._model.leaves), None, None, 1))

    def _match(self, given: list[rules.KindOf]) -> dict[Path, list[Kind]]:
        layers = {place[:n] for place in self._model.leaves for n in range(len(place))}
        by_name = collections.defaultdict(set)
        for layer in layers if given else ():
            for name in (".".join(layer), self._namer.name(layer).text):
                by_name[name].add(layer)
        found = collections.defaultdict(list)
        for rule in given:
            if isinstance(rule.pattern, type):
                hits = {
                    at for at in layers if isinstance(self._model.modules.get(at), rule.pattern)
                }
            else:
                names = rules.select(rule.pattern, by_name, whole=True)
                hits = {layer for name in names for layer in by_name[name]}
            if not hits:
                raise CheckpointError(
                    f"The rule for the kind of {rule.pattern!r} matches no layer. Correct it."
                    + listing("the layers", sorted(".".join(layer) for layer in layers if layer))
                )
            for layer in hits:
                found[layer].append(rule.kind)
        return found

    def _divide(
        self, layer: Path, free: dict[Path, Leaf], stack: Path | None, axis: int | None, depth: int
    ) -> Iterator[Unit]:
        if (stacked := self._namer.stack_axis(layer)) is not None:
            sizes = {leaf.value.shape[stacked:][:1] for leaf in free.values()}
            if axis is not None or len(sizes) != 1 or () in sizes:
                raise CheckpointError(
                    f"Every leaf of {'.'.join(layer)} must be stacked once, "
                    f"and equally deep, on axis {stacked}."
                )
            stack, axis, ((depth,),) = layer, stacked, sizes
        names = {".".join(place[len(layer) :]): place for place in free}
        shapes = {name: _unstacked(free[place].value.shape, axis) for name, place in names.items()}

        def claim(link: Link) -> Unit:
            leaves = {name: free.pop(names[name]) for name in several(link.flax)}
            blanks = (_blank(shapes[name], leaf.value.dtype) for name, leaf in leaves.items())
            results = map(np.asarray, several(link.to_torch(*blanks)))
            torch_blanks = [_blank(array.shape, array.dtype) for array in results]
            return Unit(layer, link, list(leaves.values()), stack, axis, depth, torch_blanks)

        with at_layer(layer):
            found = [claim(link) for link in self._links(layer, shapes)]
        yield from found
        children = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for place in list(free):
            if len(place) == len(layer) + 1:
                yield claim(Link(place[-1], place[-1]))
            else:
                children[place[: len(layer) + 1]][place] = free[place]
        for child, leaves in children.items():
            yield from self._divide(child, leaves, stack, axis, depth)

    def _links(self, layer: Path, shapes: kinds.Shapes) -> list[Link]:
        def applying(kind: Kind) -> list[Link]:
            return [
                link for link in kind(shapes) if all(name in shapes for name in several(link.flax))
            ]

        for kind in self._given.get(layer, ()):
            links = applying(kind)
            # A wide pattern also meets layers of other kinds, which share at most a bias.
            if kind is kinds.bare or any(link.flax != "bias" for link in links):
                return links
        if layer in self._model.modules:
            return applying(recognising.of_class(self._model.modules[layer]))
        own = [name for name in shapes if "." not in name]
        if own and all(self._namer.name((*layer, n)).text in self._torch_names for n in own):
            return []  # PyTorch has these very names, so they are the model's own parameters.
        return applying(recognising.of_leaves(layer[-1] if layer else "", shapes))


def _unstacked(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(shape) if index != axis)


def _blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
