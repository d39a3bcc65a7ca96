"""The `Checkpoint` that `read` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._layouts import facts, optimizers, reports
from jax_ema._layouts.copies import Copies
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.parts import Part, divide, locate
from jax_ema._layouts.tree import Tree
from jax_ema._weights import order
from jax_ema._weights.weights import Weights


class Checkpoint:
    """A PyTorch or JAX checkpoint, opened by `read`. A tensor is read when it is asked for.

    Attributes:
        path: The file or folder that was read.
        framework: Whose names and axis order its weights have: "pytorch" or "jax".
        layout: The family that was recognised.
        names: Its averages: `()` if it has none, `("ema",)` if one, else such as `("0", "1")`.
        settings: Whatever the file says about the decay; by name, if its averages differ in that.
    """

    def __init__(self, tree: Tree, layout: str, pairs: dict[str, Pair]) -> None:
        self._tree, self._pairs = tree, pairs
        self.path, self.layout = tree.path, layout
        known = facts.framework_of(next(iter(pairs.values())).copies.model)
        self.framework = known or ("jax" if tree.is_jax else "pytorch")
        self.names = tuple(name for name, pair in pairs.items() if pair.copies.ema)
        settings = {name: pair.copies.settings for name, pair in pairs.items()}
        first = next(iter(settings.values()))
        self.settings: dict[str, Any] = (
            first if all(s == first for s in settings.values()) else settings
        )

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, layout={self.layout!r}, names={self.names})"

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Every tensor of the checkpoint is in exactly one of these."""
        return divide(self._tree, self.layout, (pair.copies for pair in self._pairs.values()))

    @functools.cached_property
    def step(self) -> int | None:
        """The training step: the script's own, else the optimizer's, else the folder's number."""
        tree = self._tree.whole
        if (step := optimizers.run_step(tree)) is not None:
            return step
        steps = [n for found in reports.read_optimizers(tree) for n in found.steps]
        return max(steps, default=tree.contents.step)

    def ema(
        self, name: str | None = None, *, buffers: Literal["stored", "online"] = "stored"
    ) -> Weights:
        """The averaged weights, under the unwrapped model's names.

        What the average lacks comes from the trained weights, where the file has them.
        `buffers="online"` takes the batch-norm statistics from there too.
        """
        if buffers not in ("stored", "online"):
            raise ValueError(f'buffers must be "stored" or "online", not {buffers!r}.')
        pair = self._pair(name)
        if not pair.copies.ema or (buffers == "online" and not pair.copies.online):
            raise self._lacks("no trained weights" if pair.copies.ema else "no average", pair)
        with self._name_errors():
            found = pair.ema
            if buffers == "online":
                found = found | {k: t for k, t in pair.online.items() if order.is_statistic(k)}
            weights, doubts = facts.gather(pair, "ema", found), reports.doubts(pair, found)
        self._warn(*doubts)
        return weights

    def online(self, name: str | None = None) -> Weights:
        """The trained weights, under the same names as `ema` gives."""
        pair = self._pair(name)
        if pair.copies.collected and not pair.copies.online:
            with self._name_errors():
                found = facts.gather(
                    pair, "online", pair.name_list(pair.copies.collected, {}).tensors
                )
            warn(
                f"{self.path}: these are the trained weights as torch-ema last stored them for an "
                "evaluation. Training may have gone on since."
            )
            return found
        if not (pair.copies.online or (pair.copies.weights and optimizers.locations(self._tree))):
            raise self._lacks("no trained weights", pair)
        if pair.copies.usual and str(pair.copies.usual) == str(pair.copies.ema):
            self._warn(*pair.copies.doubts)
        return self._model(pair)

    def weights(
        self, name: str | None = None, *, buffers: Literal["stored", "online"] = "stored"
    ) -> Weights:
        """The average if there is one for sure, else the file's usual weights."""
        first = next(iter(self._pairs.values()))
        pair = first if name is None and first.copies.usual else self._pair(name)
        copies = pair.copies
        if copies.usual is None or name is not None:
            return self.ema(name, buffers=buffers) if copies.ema else self._model(pair)
        if copies.ema and copies.online:
            self._warn(
                f"taking {locate(copies.usual)} by its name. The average is probably "
                f"{locate(copies.ema)}, which ema() (--weights ema) gives."
            )
        return self._model(Pair(Copies(weights=copies.usual), pair.like))

    def has(self, role: Literal["ema", "online"], name: str | None = None) -> bool:
        """Whether the file is known to hold that copy."""
        copies = self._pair(name).copies
        return {"ema": copies.ema, "online": copies.online}[role] is not None

    def count(self, name: str | None = None) -> int | None:
        """The average's own counter, or None if the file has none."""
        return self._pair(name).copies.count

    def report(self) -> dict[str, Any]:
        """What `jax-ema inspect` shows, as values that JSON can hold."""
        known = {"framework": self.framework, "step": self.step}
        found = reports.make(self._tree, self.layout, self._pairs)
        return found | known | {"parts": list(map(dataclasses.asdict, self.parts))}

    def _warn(self, *doubts: str) -> None:
        for doubt in (*doubts, *reports.file_doubts(self._tree, bool(self.names))):
            warn(f"{self.path}: {doubt}")

    def _model(self, pair: Pair) -> Weights:
        if pair.copies.refusal:
            raise CheckpointError(pair.copies.refusal)
        self._warn(*reports.rival_doubts(pair.copies))
        with self._name_errors():
            return facts.gather(pair, "online" if pair.copies.online else "weights", pair.online)

    def _pair(self, name: str | None) -> Pair:
        if name is None and len(self._pairs) == 1:
            return next(iter(self._pairs.values()))
        for pair in self._pairs.values():
            if name in pair.copies.aliases:
                return pair
        if name not in self.names:
            cause = "several averages" if name is None else f"no average named {name!r}"
            remedy = f"Pass name= (--name) with one of {list(self.names)}"
            raise CheckpointError(
                f"{self.path} has {cause}. {remedy if self.names else 'Omit name='}."
            )
        return self._pairs[name]

    def _lacks(self, what: str, pair: Pair) -> CheckpointError:
        if doubts := reports.rival_doubts(pair.copies):
            return CheckpointError(f"{self.path}: {doubts[0]}")
        if pair.copies.weights:
            return CheckpointError(
                f"{self.path} does not say whether its weights are averaged or trained. "
                "Omit --weights, or in Python take them with weights()."
                + listing("these lie beside it", reports.averages_beside(self._tree))
            )
        has = "an average" if pair.copies.ema else "trained weights"
        return CheckpointError(
            f"{self.path} has {what}, only {has}. Omit --weights, take those with weights(), or "
            'name the locations with layout={"ema": ..., "online": ...} (--ema-at, --online-at).'
        )

    @contextlib.contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"{self.path}: {error}") from None
