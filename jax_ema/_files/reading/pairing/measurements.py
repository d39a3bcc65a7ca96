"""What the values say about a supposed average and its trained weights, measured on first use."""

import dataclasses
import functools

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import order
from jax_ema._files.index import values
from jax_ema._files.index.values import Copy, Likeness, Sample
from jax_ema._files.layouts.claims import Copies
from jax_ema._files.optimizers import direction
from jax_ema._files.optimizers.direction import Lead
from jax_ema._files.reading.naming.name_recovery import NamedCopies


@dataclasses.dataclass(frozen=True)
class Measurement:
    """With `is_brief`, only a few of the average's tensors are looked at."""

    names: NamedCopies
    is_brief: bool = False

    @classmethod
    def of(cls, copies: Copies) -> "Measurement":
        return cls(NamedCopies(copies))

    @functools.cached_property
    def average(self) -> Copy:
        """Under the names that `trained` has, or as it is stored if those cannot be found."""
        return _choose_few(self._whole_average) if self.is_brief else self._whole_average

    @functools.cached_property
    def _whole_average(self) -> Copy:
        copies = self.names.copies
        if copies.naming == "model":
            return {copies.scope + name: tensor for name, tensor in copies.average.bare.items()}
        try:
            return self.names.averaged
        except CheckpointError:
            return copies.average.tensors

    @functools.cached_property
    def trained(self) -> Copy:
        copies = self.names.copies
        if copies.trained is None:
            return {}
        if copies.naming == "model":
            return copies.trained.bare_as_in(copies.average)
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

    @property
    def has_varied_values(self) -> bool:
        return values.has_varied_values(self.average, self.trained)

    @property
    def shares_a_start(self) -> bool:
        """Whether some layer is all but the same in both, as those of a frozen backbone are."""
        return values.share_a_layer(self.average, self.trained)

    @functools.cached_property
    def lead(self) -> Lead:
        """Whether the trained weights are ahead of the average, as they should be."""
        if not self.trained:
            return Lead()
        return direction.measure_lead(self.names.copies.model.index, self.trained, self.average)


def _choose_few(tensors: Copy) -> Copy:
    """The middle and the last of the matrices, and of the vectors."""
    names = order.possible_parameters(tensors)
    chosen: list[str] = []
    for is_matrix in (True, False):
        own = [name for name in names if (len(tensors[name].shape) > 1) == is_matrix]
        chosen += own[(len(own) - 1) // 2 :][:1] + own[-1:]
    return {name: tensors[name] for name in chosen}
