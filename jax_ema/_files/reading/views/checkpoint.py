"""The `Checkpoint` that `read` returns."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import siblings
from jax_ema._files.index.locations import last
from jax_ema._files.layouts.claims import Bookkeeping, Ground, Sole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.reading.checks import advice, batch_statistics, debiasing, refusals
from jax_ema._files.reading.checks.batch_statistics import Buffers
from jax_ema._files.reading.result import Average, Decision
from jax_ema._files.reading.views import cautions, parts, weight_facts
from jax_ema._files.reading.views.parts import Part
from jax_ema._files.saved_run import networks
from jax_ema._files.saved_run.description import SavedRun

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
        names: Its averages: `()` if it has none, `("ema",)` if one, else such as `("0", "1")`. One
            that was never updated does not count.
        settings: Whatever the file says about the decay. If no average is the default and they
            differ in that, it is a dict of those by name.
    """

    def __init__(self, decision: Decision) -> None:
        self._decision, index = decision, decision.index
        self.path, self.layout, self.names = index.path, decision.layout, tuple(decision.averages)
        known = weight_facts.find_framework(decision.first_model)
        self.framework = known or ("jax" if index.is_jax else "pytorch")
        self.settings: dict[str, Any] = self._list_settings()
        self._said: set[str] | None = None  # The warnings so far of the run that it is part of.

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, layout={self.layout!r}, names={self.names})"

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Every tensor of the checkpoint is in exactly one of these."""
        return parts.divide(self._decision)

    @functools.cached_property
    def step(self) -> int | None:
        """The training step: the script's own, else the optimizer's, else the folder's number.

        Under `optax.MultiSteps`, it counts updates and not micro-steps.
        """
        return SavedRun(self._decision.index).step

    def ema(self, name: str | None = None, *, buffers: Buffers = None) -> Weights:
        """The averaged weights, under the unwrapped model's names.

        What the average lacks comes from the trained weights, where the file has them.

        Args:
            name: Which average, where there are several.
            buffers: Whose batch statistics to take: "stored" for the average's, or "online" for the
                trained weights'. By default they are the average's, unless it never updated them.

        Returns:
            A state dict that reads each tensor when it is asked for.

        Raises:
            CheckpointError: The file has no such average, does not say which copy it is, or shows
                that it may be wrong.
        """
        return self._take_average(name, buffers, self._decision.stated.decay)

    def _take_average(self, name: str | None, buffers: Buffers, decay: float | None) -> Weights:
        if buffers not in ("stored", "online", None):
            raise ValueError(f'buffers must be "stored" or "online", not {buffers!r}.')
        average = self._decision.get_average(name)
        if average is None:
            raise self._explain_lack_of_average()
        self._require_usable(average)
        if buffers == "online" and average.copies.trained is None:
            raise self._explain_lack_of_trained(average)
        with self._name_errors():
            tensors = debiasing.correct(average, decay)
            if saved := average.claim.saved:
                tensors = tensors | networks.take_undecided(saved.whole, saved.pieces)
            tensors = batch_statistics.choose(average, tensors, buffers)
            weights = weight_facts.of_pair(self._decision, average, "ema", tensors)
            warnings = cautions.for_average(average)
        self._refuse(refusals.for_tensors(self._decision, average.copies.average, weights, "ema"))
        self._warn([*warnings, *cautions.for_taking(self._decision, average, name)])
        return weights

    def online(self, name: str | None = None) -> Weights:
        """The trained weights, under the same names as `ema` gives.

        Without `name`, a state dict stays whole though a part of it is a probable average.

        Args:
            name: The average whose model is meant, where there are several.

        Returns:
            A state dict, as from `ema`.

        Raises:
            CheckpointError: The file is not known to hold trained weights.
        """
        decision = self._decision if name else self._decision.without_layers()
        usual = decision.usual
        average = decision.idle.get(name or "") or decision.get_average(name)
        if average is None:
            assert usual is not None
            if not self._is_trained(usual):
                raise self._explain_lack_of_average()
            return dataclasses.replace(self._take_usual(usual), role="online")
        if average.copies.trained is None:
            raise self._explain_lack_of_trained(average)
        if not average.idle:
            self._refuse(refusals.for_trained(decision, average))
        with self._name_errors():
            weights = weight_facts.of_pair(self._decision, average, "online", average.names.trained)
        self._refuse(refusals.for_tensors(decision, average.copies.trained, weights, "online"))
        goes_against_keys = usual is not None and usual.weights.is_same(average.copies.average)
        self._warn(cautions.for_ground(average) if goes_against_keys else ())
        return weights

    def weights(self, name: str | None = None, *, buffers: Buffers = None) -> Weights:
        """The average if there is one for sure, else the file's usual weights.

        Args:
            name: Which average, where there are several.
            buffers: As in `ema`.

        Returns:
            A state dict, as from `ema`.

        Raises:
            CheckpointError: The file has several models or averages, and none is the default; or
                its average is damaged or may be wrong.
        """
        decision = self._decision
        if name is None and decision.usual is not None:
            self._refuse(refusals.for_usual(decision, decision.usual))
            return self._take_usual(decision.usual)
        if name in decision.idle:
            return self.online(name)
        return self.ema(name, buffers=buffers)

    def count(self, name: str | None = None) -> int | None:
        """The average's own counter, or None if the file has none.

        Args:
            name: Which average, where there are several.

        Returns:
            The number, in its own library's unit.
        """
        return self._get_bookkeeping(name).count

    def _without_siblings(self) -> "Checkpoint":
        """The checkpoint, less any averages that only the names of other files brought in."""
        decision, usual = self._decision, self._decision.usual
        stored = (average.copies.average.index.whole for average in decision.averages.values())
        if usual is None or decision.index.whole in stored:
            return self
        return Checkpoint(dataclasses.replace(decision, averages={}, default=None))

    def _without_layers(self) -> "Checkpoint":
        """The checkpoint, less the probable averages that may be a model's layers."""
        decision = self._decision.without_layers()
        return self if decision is self._decision else Checkpoint(decision)

    def _with_idle(self) -> "Checkpoint":
        """The checkpoint, in which a lone average that never acted counts as one."""
        decision = self._decision
        if decision.averages or len(decision.idle) != 1:
            return self
        [(name, average)] = decision.idle.items()
        average = dataclasses.replace(average, idle=None)
        changes: dict[str, Any] = {"averages": {name: average}, "usual": None, "idle": {}}
        return Checkpoint(dataclasses.replace(decision, default=average, **changes))

    def _require_usable(self, average: Average) -> None:
        self._refuse(refusals.for_average(self._decision, average))

    def _refuse(self, cause: str | None) -> None:
        if cause:
            raise CheckpointError(f"{self.path}: {cause}")

    def _is_trained(self, usual: Sole) -> bool:
        """An optimizer shows it, and so does an average beside them, even a damaged one."""
        decision = self._decision
        if usual.role == "online" or any(a.claim.is_named_pair for a in decision.averages.values()):
            return True
        if optimizer_states.locate(decision.index):
            return not keywords.says_average(last(usual.weights.location))
        return refusals.for_usual(self._decision, usual) is not None

    def _get_bookkeeping(self, name: str | None) -> Bookkeeping:
        decision = self._decision
        if average := decision.idle.get(name or "") or decision.get_average(name):
            return average.claim.bookkeeping
        for average in decision.idle.values():
            return average.claim.bookkeeping
        return decision.usual.bookkeeping if decision.usual else Bookkeeping()

    def _list_settings(self) -> dict[str, Any]:
        if self._decision.default or not self.names:
            return dict(self._get_bookkeeping(None).settings)
        by_name = {name: dict(self._get_bookkeeping(name).settings) for name in self.names}
        first = by_name[self.names[0]]
        return first if all(own == first for own in by_name.values()) else by_name

    def _take_usual(self, usual: Sole) -> Weights:
        if usual.refusal:
            probable = map(cautions.for_probable, self._decision.averages.values())
            raise CheckpointError("\n".join(itertools.chain([usual.refusal], *probable)))
        with self._name_errors():
            weights = weight_facts.of_sole(self._decision, usual)
        self._refuse(refusals.for_tensors(self._decision, usual.weights, weights, "online"))
        self._warn(cautions.for_usual(self._decision, usual))
        return weights

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in (*warnings, *cautions.for_file(self._decision)):
            if self._said is None or warning not in self._said:
                warn(f"{self.path}: {warning}")
            if self._said is not None:
                self._said.add(warning)

    def _explain_lack_of_trained(self, average: Average) -> CheckpointError:
        saved = average.claim.saved
        if saved and len(saved.pieces[0].networks) > 1:
            cause = networks.explain_undecided(saved.whole, saved.pieces[0])
            return CheckpointError(f"{self.path}: {cause}")
        stored = average.copies.average
        if average.claim.ground is Ground.FILE_NAME:
            return CheckpointError(
                f"{self.path} may have no trained weights: its name calls its only model an "
                f"average. If that is the trained one, pass {advice.write_layout(online=stored)}."
            )
        older = (a.candidate for a in average.claim.asides if a.role == "other")
        return CheckpointError(
            f"{self.path} has no trained weights, only an average. {_NAME_THEM}"
            + listing("these are not known to be the trained weights", map(str, older))
            + advice.list_near_copies(stored)
        )

    def _explain_lack_of_average(self) -> CheckpointError:
        usual = self._decision.usual
        assert usual is not None
        if rivalry := cautions.for_rivals(usual):
            return CheckpointError(f"{self.path}: {rivalry[0]}")
        idle = (average.idle for average in self._decision.idle.values())
        if cause := next(idle, None) or refusals.for_usual(self._decision, usual):
            return CheckpointError(f"{self.path}: {cause}")
        if usual.role == "online":
            return CheckpointError(
                f"{self.path} has no average, only trained weights. {_NAME_THEM}"
                + advice.list_near_copies(usual.weights)
            )
        return CheckpointError(
            f"{self.path} does not say whether its weights are averaged or trained. "
            "Omit --weights, or in Python take them with weights()."
            + listing("these lie beside it", siblings.list_averages(self._decision.index))
            + advice.list_near_copies(usual.weights)
        )

    @contextlib.contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"{self.path}: {error}") from None
