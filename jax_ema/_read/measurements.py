"""What the values say about a supposed average and its trained weights, measured on first use."""

import dataclasses
import functools

from jax_ema._errors import CheckpointError
from jax_ema._index.claims import Copies
from jax_ema._read import direction, values
from jax_ema._read.direction import Lead
from jax_ema._read.name_recovery import NamedCopies
from jax_ema._read.values import Copy, Likeness, Sample


@dataclasses.dataclass(frozen=True)
class Measurement:
    names: NamedCopies

    @classmethod
    def of(cls, copies: Copies) -> "Measurement":
        return cls(NamedCopies(copies))

    @functools.cached_property
    def average(self) -> Copy:
        """Under the names that `trained` has, or as it is stored if those cannot be found."""
        copies = self.names.copies
        if copies.naming == "model":
            return {copies.scope + name: tensor for name, tensor in copies.average.bare.items()}
        try:
            return self.names.averaged.tensors
        except CheckpointError:
            return copies.average.tensors

    @functools.cached_property
    def trained(self) -> Copy:
        copies = self.names.copies
        if copies.trained is None:
            return {}
        if copies.naming == "model":
            return copies.trained.bare
        try:
            return self.names.trained
        except CheckpointError:
            return {}

    @functools.cached_property
    def differing(self) -> list[Sample]:
        return values.list_differing(self.average, self.trained) if self.trained else []

    @functools.cached_property
    def likeness(self) -> Likeness:
        if not self.trained:
            return Likeness.UNKNOWN
        return values.judge_likeness(self.average, self.trained, self.differing)

    @functools.cached_property
    def lead(self) -> Lead:
        """Whether the trained weights are ahead of the average, as they should be."""
        if not self.trained:
            return Lead()
        return direction.measure_lead(self.names.copies.model.index, self.trained, self.average)
