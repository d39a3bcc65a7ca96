"""The `Checkpoint` that `read` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._index.claims import Bookkeeping, Sole
from jax_ema._optimizers import optimizer_states
from jax_ema._read import decision_warnings, networks, parts, report, weight_facts
from jax_ema._read.decision import Average, Decision
from jax_ema._read.parts import Part
from jax_ema._weights import order
from jax_ema._weights.tensors import Shape
from jax_ema._weights.weights import Weights

_NAME_THEM = (
    "Omit --weights, take those with weights(), or name the locations with "
    'layout={"ema": ..., "online": ...} (--ema-at, --online-at).'
)


class Checkpoint:
    """A PyTorch or JAX checkpoint, opened by `read`. A tensor is read when it is asked for.

    Attributes:
        path: The file or folder that was read.
        framework: Whose names and axis order its weights have: "pytorch" or "jax".
        layout: The layout that was recognised.
        names: Its averages: `()` if it has none, `("ema",)` if one, else such as `("0", "1")`.
        settings: Whatever the file says about the decay. If no average is the default and they
            differ in that, it is a dict of those by name.
    """

    def __init__(self, decision: Decision) -> None:
        self._decision, index = decision, decision.index
        self.path, self.layout, self.names = index.path, decision.layout, tuple(decision.averages)
        known = weight_facts.find_framework(decision.first_model)
        self.framework = known or ("jax" if index.is_jax else "pytorch")
        self.settings: dict[str, Any] = self._list_settings()
        self._wants_replicas = False  # The caller has shown that it expects a device axis.
        self._said: set[str] | None = None  # The warnings so far of the run that it is part of.

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, layout={self.layout!r}, names={self.names})"

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Every tensor of the checkpoint is in exactly one of these."""
        return parts.divide(self._decision)

    @functools.cached_property
    def step(self) -> int | None:
        """The training step: the script's own, else the optimizer's, else the folder's number."""
        return optimizer_states.find_step(self._decision.index.whole)

    def ema(
        self, name: str | None = None, *, buffers: Literal["stored", "online"] = "stored"
    ) -> Weights:
        """The averaged weights, under the unwrapped model's names.

        What the average lacks comes from the trained weights, where the file has them.

        Args:
            name: Which average, where there are several.
            buffers: "online" takes the batch-norm statistics from the trained weights.

        Returns:
            A state dict that reads each tensor when it is asked for.

        Raises:
            CheckpointError: The file has no such average, or does not say which copy it is.
        """
        if buffers not in ("stored", "online"):
            raise ValueError(f'buffers must be "stored" or "online", not {buffers!r}.')
        average = self._decision.get_average(name)
        if average is None:
            raise self._explain_lack_of_average()
        self._require_usable(average)
        if buffers == "online" and average.copies.trained is None:
            raise self._explain_lack_of_trained(average)
        with self._name_errors():
            tensors = average.names.completed | networks.take_undecided(average.claim)
            if buffers == "online":
                trained = average.names.trained.items()
                tensors = tensors | {k: t for k, t in trained if order.is_statistic(k)}
            weights = weight_facts.of_pair(self._decision, average, "ema", tensors)
            warnings = decision_warnings.for_average(average, tensors)
        self._warn([*warnings, *decision_warnings.for_taking(self._decision, average, name)])
        return weights

    def online(self, name: str | None = None) -> Weights:
        """The trained weights, under the same names as `ema` gives.

        Args:
            name: The average whose model is meant, where there are several.

        Returns:
            A state dict, as from `ema`.

        Raises:
            CheckpointError: The file is not known to hold trained weights.
        """
        average, usual = self._decision.get_average(name), self._decision.usual
        if average is None:
            assert usual is not None
            if usual.role != "online" and not optimizer_states.locate(self._decision.index):
                raise self._explain_lack_of_average()
            return self._take_usual(usual)
        if average.copies.trained is None:
            return self._take_older_trained(average)
        with self._name_errors():
            weights = weight_facts.of_pair(self._decision, average, "online", average.names.trained)
        goes_against_keys = usual is not None and usual.weights.is_same(average.copies.average)
        self._warn(decision_warnings.for_ground(average) if goes_against_keys else ())
        return weights

    def weights(
        self, name: str | None = None, *, buffers: Literal["stored", "online"] = "stored"
    ) -> Weights:
        """The average if there is one for sure, else the file's usual weights.

        Args:
            name: Which average, where there are several.
            buffers: "online" takes the batch-norm statistics from the trained weights.

        Returns:
            A state dict, as from `ema`.

        Raises:
            CheckpointError: The file has several models or averages, and none is the default.
        """
        if name is None and self._decision.usual is not None:
            return self._take_usual(self._decision.usual)
        return self.ema(name, buffers=buffers)

    def has(self, role: Literal["ema", "online"], name: str | None = None) -> bool:
        """Whether the file is known to hold that copy.

        Args:
            role: "ema" or "online".
            name: Which average, where there are several.

        Returns:
            False also where the file does not say.
        """
        average, usual = self._decision.get_average(name), self._decision.usual
        if average is None:
            return usual is not None and usual.role == role
        return role == "ema" or average.copies.trained is not None

    def count(self, name: str | None = None) -> int | None:
        """The average's own counter, or None if the file has none.

        Args:
            name: Which average, where there are several.

        Returns:
            The number, in its own library's unit.
        """
        return self._get_bookkeeping(name).count

    def report(self) -> dict[str, Any]:
        """What `jax-ema inspect` shows, as values that JSON can hold."""
        known = {"framework": self.framework, "step": self.step}
        found = report.make(self._decision)
        return found | known | {"parts": list(map(dataclasses.asdict, self.parts))}

    def _without_siblings(self) -> "Checkpoint":
        """The checkpoint, less any averages that only the names of other files brought in."""
        decision, usual = self._decision, self._decision.usual
        stored = (average.copies.average.index.whole for average in decision.averages.values())
        if usual is None or decision.index.whole in stored:
            return self
        return Checkpoint(dataclasses.replace(decision, averages={}, default=None))

    def _has_unwanted_replicas(self, name: str | None, shapes: set[Shape]) -> bool:
        """Whether a model with these shapes lacks the checkpoint's device axis."""
        if self._decision.index.whole.contents.replicas is None:
            return False
        stored = [tensor.shape for tensor in self._decision.get_model(name).tensors.values()]
        self._wants_replicas = shapes.issuperset(stored)
        return not self._wants_replicas and not shapes.isdisjoint(shape[1:] for shape in stored)

    def _require_usable(self, average: Average) -> None:
        if cause := average.claim.gap or average.claim.fault:
            raise CheckpointError(f"{self.path}: {cause}")

    def _get_bookkeeping(self, name: str | None) -> Bookkeeping:
        if average := self._decision.get_average(name):
            return average.claim.bookkeeping
        return self._decision.usual.bookkeeping if self._decision.usual else Bookkeeping()

    def _list_settings(self) -> dict[str, Any]:
        if self._decision.default or not self.names:
            return dict(self._get_bookkeeping(None).settings)
        by_name = {name: dict(self._get_bookkeeping(name).settings) for name in self.names}
        first = by_name[self.names[0]]
        return first if all(own == first for own in by_name.values()) else by_name

    def _take_usual(self, usual: Sole) -> Weights:
        if usual.refusal:
            raise CheckpointError(usual.refusal)
        self._warn(decision_warnings.for_usual(self._decision, usual))
        with self._name_errors():
            return weight_facts.of_sole(self._decision, usual)

    def _take_older_trained(self, average: Average) -> Weights:
        older = [aside.candidate for aside in average.claim.asides if aside.is_older_trained]
        if not older:
            raise self._explain_lack_of_trained(average)
        with self._name_errors():
            tensors = average.names.name_list(older[0], {}).tensors
            weights = weight_facts.of_pair(self._decision, average, "online", tensors)
        self._warn([decision_warnings.OLDER_TRAINED])
        return weights

    def _warn(self, warnings: Iterable[str]) -> None:
        of_file = decision_warnings.for_file(self._decision)
        if not self._wants_replicas:
            of_file += decision_warnings.for_replicas(self._decision)
        for warning in (*warnings, *of_file):
            if self._said is None or warning not in self._said:
                warn(f"{self.path}: {warning}")
            if self._said is not None:
                self._said.add(warning)

    def _explain_lack_of_trained(self, average: Average) -> CheckpointError:
        pieces = average.claim.pieces
        if pieces and len(pieces[0].networks) > 1:
            cause = networks.explain_undecided(average.claim, pieces[0])
            return CheckpointError(f"{self.path}: {cause}")
        return CheckpointError(f"{self.path} has no trained weights, only an average. {_NAME_THEM}")

    def _explain_lack_of_average(self) -> CheckpointError:
        usual = self._decision.usual
        assert usual is not None
        if rivalry := decision_warnings.for_rivals(usual):
            return CheckpointError(f"{self.path}: {rivalry[0]}")
        if unopened := list(decision_warnings.list_unopened(self._decision)):
            return CheckpointError(
                f"{self.path} has no average that can be read. Save or download it again, or take "
                f"the other weights with weights().{listing('left out', unopened)}"
            )
        if usual.role == "online":
            return CheckpointError(
                f"{self.path} has no average, only trained weights. {_NAME_THEM}"
            )
        return CheckpointError(
            f"{self.path} does not say whether its weights are averaged or trained. "
            "Omit --weights, or in Python take them with weights()."
            + listing("these lie beside it", report.list_averages_beside(self._decision.index))
        )

    @contextlib.contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"{self.path}: {error}") from None
