"""Divides a model's leaves among links: each leaf belongs to exactly one."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling.models import Leaf, Model, class_names
from jax_ema.pytorch._converting import kind_detection, kinds, patterns, rules
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.kinds import Kind, Link
from jax_ema.pytorch._converting.torch_names import Namer

Stack = tuple[Path | None, int | None, int]  # A `Unit`'s stack, axis and depth.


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
    # With the shapes and types of the link's PyTorch tensors; a link that only imports hides them.
    torch_blanks: list[np.ndarray] | None
    has_formula: bool = False

    @property
    def has_fixed_axes(self) -> bool:
        """Whether each axis has a meaning, as a kernel's has, even if its size is 1."""
        leaf = self.link.flax.rpartition(".")[2] if isinstance(self.link.flax, str) else ""
        return leaf in ("kernel", "weight", "embedding") and not self.has_formula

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
        self, model: Model, given: list[rules.Rule], namer: Namer, torch_names: Any
    ) -> None:
        self._model, self._namer, self._torch_names = model, namer, torch_names
        self.given_kinds = collections.defaultdict(list)
        self._scales: dict[Path, float] = {}
        for rule in rules.of_type(given, rules.KindOf):
            for layer in self._select_layers(rule.pattern):
                self.given_kinds[layer].append(rule.kind)
        for lora in sorted(rules.of_type(given, rules.Lora), key=lambda r: r.pattern is not None):
            self._scales |= dict.fromkeys(self._select_layers(lora.pattern or "*"), lora.scale)
        self.given_formulas: dict[str, Formula] = {}
        places = [".".join(place) for place in model.leaves]
        for move in rules.of_type(given, rules.Rearrange):
            if not (names := patterns.select(move.pattern, places, whole=True)):
                raise CheckpointError(
                    f"rearrange({move.pattern!r}, ...) matches no Flax leaf. Correct it."
                    + listing("the leaves", dict.fromkeys(map(patterns.without_numbers, places)))
                )
            self.given_formulas = dict.fromkeys(names, move.formula) | self.given_formulas

    def units(self) -> list[Unit]:
        return list(self._divide((), dict(self._model.leaves), (None, None, 1)))

    @functools.cached_property
    def _layers(self) -> dict[str, set[Path]]:
        """By their names on both sides."""
        found = collections.defaultdict(set)
        for layer in {place[:n] for place in self._model.leaves for n in range(len(place))}:
            for name in (".".join(layer), self._namer.name(layer).text):
                found[name].add(layer)
        return found

    def _select_layers(self, pattern: str | type) -> set[Path]:
        layers = set().union(*self._layers.values())
        if isinstance(pattern, type):
            hits = {at for at in layers if isinstance(self._model.modules.get(at), pattern)}
        else:
            names = patterns.select(pattern, self._layers, whole=True)
            hits = {layer for name in names for layer in self._layers[name]}
        if not hits:
            shown = {patterns.without_numbers(".".join(layer)) for layer in layers if layer}
            raise CheckpointError(
                f"The rule for the kind of {pattern!r} matches no layer. Correct it."
                + listing("the layers", sorted(shown))
            )
        return hits

    def _enter(self, place: Path, leaves: list[Leaf], outer: Stack) -> Stack:
        """The stack that holds what is at this place."""
        if (axis := self._namer.stack_axis(place)) is None:
            return outer
        sizes = {leaf.value.shape[axis:][:1] for leaf in leaves}
        if outer[0] is not None or len(sizes) != 1 or () in sizes:
            raise CheckpointError(
                f"Every leaf of {'.'.join(place)} must be stacked once, "
                f"and equally deep, on axis {axis}."
            )
        return place, axis, sizes.pop()[0]

    def _divide(self, layer: Path, free: dict[Path, Leaf], outer: Stack) -> Iterator[Unit]:
        stack = self._enter(layer, list(free.values()), outer)
        names = {".".join(place[len(layer) :]): place for place in free}
        shapes = {k: unstacked(free[place].value.shape, stack[1]) for k, place in names.items()}
        with at_layer(layer):
            found = [
                self._claim(layer, link, [free.pop(names[k]) for k in several(link.flax)], stack)
                for link in self._spell_for_holder(layer, self._links(layer, shapes))
            ]
        yield from found
        children = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for place, leaf in free.items():
            if len(place) == len(layer) + 1:
                own = self._enter(place, [leaf], stack)
                with at_layer(layer):
                    unit = self._claim(layer, Link(place[-1], place[-1]), [leaf], own)
                yield unit
            else:
                children[place[: len(layer) + 1]][place] = leaf
        for child, leaves in children.items():
            yield from self._divide(child, leaves, stack)

    def _claim(self, layer: Path, link: Link, leaves: list[Leaf], stack: Stack) -> Unit:
        blanks = [_blank(unstacked(x.value.shape, stack[1]), x.value.dtype) for x in leaves]
        f = (
            self.given_formulas.get(".".join((*layer, link.flax)))
            if isinstance(link.flax, str)
            else None
        )
        if f:
            to_flax = functools.partial(f.to_flax, flax_shape=blanks[0].shape)
            link = dataclasses.replace(link, to_flax=to_flax, to_torch=f.to_torch)
        if kinds.missing_direction(link) == "to_torch":
            return Unit(layer, link, leaves, *stack, None)
        results = map(np.asarray, several(link.to_torch(*blanks)))
        return Unit(
            layer, link, leaves, *stack, [_blank(a.shape, a.dtype) for a in results], bool(f)
        )

    def _links(self, layer: Path, shapes: kinds.Shapes) -> list[Link]:
        if (given := self._find_given_links(layer, shapes)) is not None:
            return given
        if layer in self._scales and shapes.keys() & {"lora_a", "lora.lora_a"}:
            return _apply(functools.partial(kinds.lora, scale=self._scales[layer]), shapes)
        if layer in self._model.modules:
            return _apply(kind_detection.of_class(self._model.modules[layer]), shapes)
        if ".".join((*layer, "kernel")) in self.given_formulas:
            return [Link("weight", "kernel")]
        if self._has_torch_names(layer, shapes):
            return []
        name, is_blind = layer[-1] if layer else "", not self._torch_names
        return _apply(kind_detection.of_leaves(name, shapes, is_blind), shapes)

    def _spell_for_holder(self, layer: Path, links: list[Link]) -> list[Link]:
        """The cell of an RNN is PyTorch's whole `LSTM` or `GRU`, and not its `LSTMCell`."""
        holder = self._model.modules.get(layer[:-1]) if layer else None
        is_in_rnn = "flax.RNN" in class_names(holder)
        return list(map(kinds.spell_as_layer, links)) if is_in_rnn else links

    def _find_given_links(self, layer: Path, shapes: kinds.Shapes) -> list[Link] | None:
        for kind in self.given_kinds.get(layer, ()):
            links = _apply(kind, shapes)
            # A wide pattern also meets layers of other kinds, which share at most a bias.
            if kind is kinds.bare or any(link.flax != "bias" for link in links):
                return links
        return None

    def _has_torch_names(self, layer: Path, shapes: kinds.Shapes) -> bool:
        """If PyTorch has these very names, they are the model's own parameters."""
        own = [self._namer.name((*layer, name)).text for name in shapes if "." not in name]
        return bool(own) and all(name in self._torch_names for name in own)


def _apply(kind: Kind, shapes: kinds.Shapes) -> list[Link]:
    """The kind's links for which the layer has every leaf."""
    return [link for link in kind(shapes) if all(name in shapes for name in several(link.flax))]


def unstacked(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(shape) if index != axis)


def _blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
