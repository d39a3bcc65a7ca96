"""The result of `decide`. `Checkpoint`, `parts` and `inspect` are views of it."""

import dataclasses
import functools
from typing import Any, Literal

from jax_ema._base.errors import CheckpointError
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.layouts import table
from jax_ema._files.layouts.claims import Claim, Copies, Ground, Sole
from jax_ema._files.layouts.layout import Layout
from jax_ema._files.reading.naming.model_names import Names
from jax_ema._files.reading.naming.name_recovery import NamedCopies
from jax_ema._files.reading.pairing.measurements import Measurement
from jax_ema._files.reading.proposals import metadata

Inside = Literal["pair", "model"]


@dataclasses.dataclass(frozen=True)
class Stated:
    """The arguments of `read` that say what a file cannot."""

    like: Names | None = None
    decay: float | None = None
    exchanged: bool | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Average:
    """A claim that was accepted.

    Attributes:
        claim: Where its copies are, and what is stored about it.
        measured: What their values say.
        is_sure: If not, it may be a snapshot or something else, and `weights()` passes it over.
        inside: For a probable one that lies in its twin's state dict: "pair" if a word marks it and
            the two are all of that, and "model" if it may just as well be one of a model's layers.
        name: What it is called among the checkpoint's other averages.
        aliases: The names of the claims that were merged into it, and what each of them gives.
        idle: Why it is no average after all, if it never acted or covers no weight.
        unproven: Repeats of it that were too large to compare in full, each with its factor.
    """

    claim: Claim
    measured: Measurement
    is_sure: bool = True
    inside: Inside | None = None
    name: str = ""
    aliases: "dict[str, Average | None]" = dataclasses.field(default_factory=dict)
    idle: str | None = None
    unproven: "tuple[tuple[Average, float], ...]" = ()

    @classmethod
    def of(cls, claim: Claim, like: Names | None) -> "Average":
        listed = None
        if claim.ground is Ground.METADATA:
            index = claim.copies.average.index
            like, listed = like or read_stored_names(index), metadata.read_names(index, "listed")
        return cls(claim, Measurement(NamedCopies(claim.copies, like, listed)))

    def restate(self, **changes: Any) -> "Average":
        """The average, with other values for some fields of its claim."""
        claim = dataclasses.replace(self.claim, **changes)
        if claim.copies is self.copies:
            return dataclasses.replace(self, claim=claim)
        names = dataclasses.replace(self.names, copies=claim.copies)
        return dataclasses.replace(self, claim=claim, measured=Measurement(names))

    @property
    def copies(self) -> Copies:
        return self.claim.copies

    @property
    def names(self) -> NamedCopies:
        return self.measured.names

    @functools.cached_property
    def checked(self) -> Measurement:
        """For checks of a claim that stands already. Over a network, each sample is a request."""
        is_remote = self.copies.model.index.is_remote
        return Measurement(self.names, is_brief=True) if is_remote else self.measured

    @property
    def layout(self) -> Layout:
        return table.get(self.claim.layout)

    @property
    def source(self) -> tuple[Ground, str | None]:
        """The evidence that found it."""
        return self.claim.ground, self.claim.layout


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """Which of a checkpoint's tensors are what.

    Attributes:
        index: The checkpoint, or the part of it that was read.
        layout: The name of its layout.
        averages: By name.
        default: The average that is meant where no name is given, if one is.
        usual: What `weights()` gives, if no average is sure.
        stated: What the caller said of the checkpoint.
        idle: By name, what is stored as an average and is none.
    """

    index: Index
    layout: str
    averages: dict[str, Average] = dataclasses.field(default_factory=dict)
    default: Average | None = None
    usual: Sole | None = None
    stated: Stated = dataclasses.field(default_factory=Stated)
    idle: dict[str, Average] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _aliases(self) -> dict[str, Average]:
        found = {"ema": self.default} if self.default and not self.default.layout.is_ours else {}
        for average in self.averages.values():
            found |= {name: own or average for name, own in average.aliases.items()}
        return found | self.averages

    def get_average(self, name: str | None) -> Average | None:
        """The average that the caller means. None only if there is none, and none was named."""
        if name is None and (self.default or not self.averages):
            return self.default
        if name in self._aliases:
            return self._aliases[name]
        if name in self.idle:
            raise CheckpointError(f"{self.index.path}: {self.idle[name].idle}")
        cause = "several averages" if name is None else f"no average named {name!r}"
        names = [*self.averages, *self.idle]
        remedy = f"Pass name= (--name) with one of {names}, or take a part with at="
        raise CheckpointError(
            f"{self.index.path} has {cause}. {remedy if self.averages else 'Omit name='}."
        )

    def without_layers(self) -> "Decision":
        """The decision, less the probable averages that may just as well be a model's layers."""
        if self.usual is None or any(one.inside != "model" for one in self.averages.values()):
            return self
        return dataclasses.replace(self, averages={}, default=None)

    def has_trained(self, name: str | None) -> bool:
        """Whether the checkpoint is known to hold the trained weights."""
        if average := self.get_average(name):
            return average.copies.trained is not None
        return self.usual is not None and self.usual.role == "online"

    def get_model(self, name: str | None) -> Candidate:
        """The trained weights, or else the average or the only weights."""
        average = self.get_average(name)
        return average.copies.model if average else self.first_model

    @property
    def first_model(self) -> Candidate:
        for average in self.averages.values():
            return average.copies.model
        assert self.usual is not None
        return self.usual.weights


def read_stored_names(index: Index) -> Names | None:
    """The model's names, which `write` stores where a reader would take one for a wrapper."""
    names = metadata.read_names(index, "names")
    return None if names is None else Names(dict.fromkeys(names), False)
