"""Claims: what one piece of evidence says about a candidate. A claim decides nothing."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Role
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.saved_run.description import SavedAverage

Naming = Literal["model", "dot-free", "position"]
PartRole = Literal["ema", "online", "weights", "optimizer", "other"]


class Ground(enum.Enum):
    """What a claim rests on, strongest first. docs/layouts.md has the same list."""

    CALLER = "The caller's `layout=`"
    METADATA = "The metadata that `write` leaves"
    LAYOUT = "A known layout's keys"
    EMA_WORD = 'The word "ema" in a key'
    LAYOUT_FILE_NAME = "A known layout's file name"
    AVERAGE_WORD = "Another word for an average"
    QUANTITY_WORD = '"ema" beside a word for another quantity'
    OPTAX_EMA = "The state of `optax.ema`"
    TARGET_WORD = 'The word "target", beside the same key with "online"'
    FOLLOWER_WORD = "A word for a network that follows another"
    DIRECTION = "The optimizer's last step"
    FILE_NAME = 'The word "ema" in the name of a file or folder'


@dataclasses.dataclass(frozen=True)
class Copies:
    """Where an average and its trained weights are, and how their names correspond.

    Attributes:
        average: The averaged weights.
        trained: The trained weights, if the checkpoint has them.
        naming: How the partial copy is named: as in the model, without dots, or by position.
        scope: The prefix that the trained weights have and the average lacks.
        buffers: The partial copy's buffers, where it keeps them apart from its parameters.
        is_exchanged: The trained weights sit in the average's slot, so they are the partial copy.
        derive: Works out each tensor of the partial copy, from the full copy's and its stored one.
        group_sizes: For a list that an optimizer keeps, how many tensors each of its groups has.
    """

    average: Candidate
    trained: Candidate | None = None
    naming: Naming = "model"
    scope: str = ""
    buffers: Candidate | None = None
    is_exchanged: bool = False
    derive: Callable[[Tensor, Tensor], Tensor] | None = None
    group_sizes: tuple[int, ...] = ()

    @property
    def model(self) -> Candidate:
        """The trained weights, or else the average."""
        return self.trained or self.average


@dataclasses.dataclass(frozen=True)
class Bookkeeping:
    """What the checkpoint stores about an average.

    Attributes:
        count: Its counter.
        settings: Its decay and schedule, under the library's own names.
        preset: Its rule in `jax_ema.presets`, if that is not the layout's usual one.
        optimizer: The location of its model's optimizer, where the layout fixes that.
    """

    count: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    preset: str | None = None
    optimizer: str | None = None


@dataclasses.dataclass(frozen=True)
class Aside:
    """Further tensors that a claim explains."""

    candidate: Candidate
    role: PartRole
    reason: str


@dataclasses.dataclass(frozen=True)
class Claim:
    """That some tensors are an average.

    Attributes:
        copies: The average, and its trained weights as far as they are known.
        key: The location of whatever holds the average, such as an EMA class's state dict.
        bookkeeping: Its count and settings.
        ground: What the claim rests on.
        layout: The name of the layout that makes it, if one does.
        name: What that layout calls the average, if it has names for several.
        reason: The evidence in one sentence, if it is no layout's.
        search: Whether to look for the trained weights near `key`, and whether they must be there.
        field: The key under which each weight's entry keeps it, if it is stored so.
        is_named_pair: The key of its trained weights says so too, as `model` beside `model_avg`.
        asides: The other tensors that belong to it.
        warnings: What to tell whoever takes the average.
        refusal: Why the file cannot be read, unless something else settles it.
        gap: What the file lacks to give the average. `weights()` then gives its usual weights.
        fault: Why the average is wrong, though whole. It is listed, and refused when it is taken.
        saved: For states of this package, all that they say.
    """

    copies: Copies
    key: str = ""
    bookkeeping: Bookkeeping = dataclasses.field(default_factory=Bookkeeping)
    ground: Ground = Ground.LAYOUT
    layout: str | None = None
    name: str | None = None
    reason: str | None = None
    search: Literal["no", "optional", "required"] = "no"
    field: str | None = None
    is_named_pair: bool = False
    asides: tuple[Aside, ...] = ()
    warnings: tuple[str, ...] = ()
    refusal: str | None = None
    gap: str | None = None
    fault: str | None = None
    saved: SavedAverage | None = None


@dataclasses.dataclass(frozen=True)
class Sole:
    """That the checkpoint has no average, and that these are its weights.

    Attributes:
        weights: The model.
        role: "online", or "weights" if they are not known to be the trained ones.
        layout: The name of the layout that says so, if one does.
        reason: The evidence in one sentence.
        bookkeeping: The count and the settings that `write` stored with them.
        rivals: Near copies or other models, which nothing tells apart from it.
        refusal: Why these cannot be taken without the caller's word, if so.
    """

    weights: Candidate
    role: Role = "weights"
    layout: str | None = None
    reason: str = "It is a model, and the file does not say whether an averaged or a trained one."
    bookkeeping: Bookkeeping = dataclasses.field(default_factory=Bookkeeping)
    rivals: tuple[Candidate, ...] = ()
    refusal: str | None = None


Finding = Claim | Sole
