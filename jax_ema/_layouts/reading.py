"""`read`, and the `Checkpoint` that it returns."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layouts import families, notes
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tensors, Tree, parse
from jax_ema._storage import spans
from jax_ema._weights import names as _names
from jax_ema._weights import tensors
from jax_ema._weights.tensors import Weights


class Checkpoint:
    """A PyTorch checkpoint, opened by `read`. A tensor is read when it is asked for.

    Attributes:
        layout: The family that was recognised.
        names: Its averages: `()` if it has none, `("ema",)` if one, else such as `("0", "1")`.
        settings: Whatever the file says about the decay; by name, if its averages differ in that.
    """

    def __init__(self, tree: Tree, layout: str, pairs: dict[str, Pair]) -> None:
        self._tree, self._pairs = tree, pairs
        self.layout = layout
        self.names = tuple(name for name, pair in pairs.items() if pair.copies.ema)
        settings = {name: pair.copies.settings for name, pair in pairs.items()}
        first = next(iter(settings.values()))
        self.settings: dict[str, Any] = (
            first if all(s == first for s in settings.values()) else settings
        )

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._tree.path)!r}, layout={self.layout!r}, names={self.names})"

    def ema(
        self, name: str | None = None, *, buffers: Literal["stored", "online"] = "stored"
    ) -> Mapping[str, np.ndarray]:
        """The averaged weights, under the unwrapped model's names.

        What the average lacks comes from the trained weights, where the file has them.
        `buffers="online"` takes the batch-norm statistics from there too.
        """
        if buffers not in ("stored", "online"):
            raise ValueError(f'buffers must be "stored" or "online", not {buffers!r}.')
        pair = self._pair(name)
        if not pair.copies.ema:
            raise self._lacks("no average", pair)
        with self._naming():
            found = pair.ema
            if pair.guessed_order:
                pair.check_guessed_order()
        if buffers == "online":
            self.online(name)
            found = found | {k: t for k, t in pair.online.items() if _names.is_statistic(k)}
        for message in self._doubts(pair, found):
            warn(f"{self._tree.path}: {message}")
        return Weights(found, pair.is_ordered())

    def online(self, name: str | None = None) -> Mapping[str, np.ndarray]:
        """The trained weights, under the same names as `ema` gives."""
        pair = self._pair(name)
        if pair.copies.collected and not pair.copies.online:
            with self._naming():
                found = pair.collected()
            warn(
                f"{self._tree.path}: these are the trained weights as torch-ema last stored them "
                "for an evaluation. Training may have gone on since."
            )
            return Weights(found)
        if not pair.copies.online:
            raise self._lacks("no trained weights", pair)
        with self._naming():
            return Weights(pair.online, pair.is_ordered())

    def weights(self, name: str | None = None) -> Mapping[str, np.ndarray]:
        """The average if there is one, else the file's only weights."""
        pair = self._pair(name)
        if pair.copies.ema:
            return self.ema(name)
        with self._naming():
            return Weights(pair.online, pair.is_ordered())

    def count(self, name: str | None = None) -> int | None:
        """The average's own counter, or None if the file has none."""
        return self._pair(name).copies.count

    def _pair(self, name: str | None) -> Pair:
        if name is None and len(self._pairs) == 1:
            return next(iter(self._pairs.values()))
        if name not in self.names:
            cause = "several averages" if name is None else f"no average named {name!r}"
            remedy = (
                f"Pass name= (--name) with one of {list(self.names)}"
                if self.names
                else "Omit name="
            )
            raise CheckpointError(f"{self._tree.path} has {cause}. {remedy}.")
        return self._pairs[name]

    def _lacks(self, what: str, pair: Pair) -> CheckpointError:
        if pair.copies.unlabelled:
            return CheckpointError(
                f"{self._tree.path} does not say whether its weights are averaged or trained. "
                "Take them with weights() (on the command line, omit --weights)."
            )
        has = "an average" if pair.copies.ema else "trained weights"
        return CheckpointError(
            f"{self._tree.path} has {what}, only {has}. Take those with weights(), or name "
            'the locations with layout={"ema": ..., "online": ...} (--ema-at, --online-at).'
        )

    def _doubts(self, pair: Pair, average: Tensors) -> Iterator[str]:
        if pair.guessed_order:
            yield (
                "its average is a list without names, taken to be in the order of "
                "model.parameters(). Pass like= (--like) to state the order."
            )
        stale = [
            layer
            for layer in (
                k.removesuffix("running_var") for k in average if k.endswith("running_var")
            )
            if _is_untouched(average, layer) and not _is_untouched(pair.online, layer)
        ]
        if stale:
            remedy = "Estimate them again by running the model on training data"
            if pair.online:
                remedy = 'ema(buffers="online") (--buffers online) takes the trained ones'
            yield (
                f"the average's batch-norm statistics were never updated. {remedy}."
                + listing("layers", (layer.rstrip(".") for layer in stale))
            )

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if str(self._tree.path) in error.args[0]:
                raise
            raise CheckpointError(f"{self._tree.path}: {error}") from None


def _is_untouched(weights: Tensors, layer: str) -> bool:
    first = {layer + "running_mean": 0, layer + "running_var": 1}
    return all(name in weights and (weights[name].load() == v).all() for name, v in first.items())


def read(
    path: str | os.PathLike[str],
    *,
    like: Iterable[str] | None = None,
    layout: str | Mapping[str, str] | None = None,
    at: str | None = None,
) -> Checkpoint:
    """Opens a PyTorch checkpoint without PyTorch. No code from the file runs.

    Args:
        path: A file or a folder, recognised by its content.
        like: The model's own PyTorch names, as a state dict or a list. It settles what the file
            cannot: a real child called `module`, dot-free names, and nameless lists, for which it
            is the averaged parameters in their order.
        layout: A family's name, or the two locations, as in
            `{"ema": "teacher", "online": "student"}`. By default the family is recognised.
        at: The location of a part of the file to read in place of the whole.
    """
    own: Any = _names.checked_names(like)
    if isinstance(like, Mapping) and all(hasattr(value, "dtype") for value in like.values()):
        own = tensors.lazily(like)
    ordered = not isinstance(like, Weights) or like.ordered
    tree = Tree.open(Path(path).expanduser())
    tree = tree.within(parse(at)) if at else tree
    if tree.contents.note and layout is None and not at:
        with spans.reading(tree.path):
            family, pair = notes.pair(tree, own)
        return Checkpoint(tree, family, {"ema": pair})
    family, found = families.recognise(tree, layout)
    pairs = {
        name if len(found) > 1 else "ema": Pair(c, own, like_ordered=ordered)
        for name, c in found.items()
    }
    return Checkpoint(tree, family, pairs)
