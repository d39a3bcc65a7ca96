"""Named weights, and the facts that travel with them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights import dtypes, notes, order, ties, versions
from jax_ema._base.weights.notes import Notes
from jax_ema._base.weights.tensors import Tensor, as_tensor, cast_lazily
from jax_ema._base.weights.versions import Versions

Role = Literal["ema", "online", "weights"]
Framework = Literal["pytorch", "jax"]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where some weights were read from.

    Attributes:
        folders: The folders that may have their model's configuration.
        title: What the source calls that model.
        location: Their location, as the checkpoint's `parts` have it.
        borrowed: How many of an average's tensors are those of the trained weights.
        nest: Puts a value for each name back into the source's own structure.
        rest: What else the source holds outside its optimizers, such as Linen's batch statistics.
        home: The location of their model, among the names in `rest`.
        has_joined_statistics: Whether they include batch statistics that were stored apart.
        pieces: If this package's states hold their average, what each of those holds.
        find_step: Reads the checkpoint's training step, if it has one.
        versions: What PyTorch noted about their modules, as `versions.take` gives it.
        notes: What the header of a safetensors file noted, as far as it still holds.
        from_base: The names whose tensors are those of a base that the weights were put over.
    """

    folders: tuple[Path, ...] = ()
    title: str = ""
    location: str = ""
    borrowed: int = 0
    nest: Callable[[Mapping[str, Any]], Any] = dict
    rest: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    home: str = ""
    has_joined_statistics: bool = False
    pieces: tuple[Any, ...] = ()
    find_step: Callable[[], int | None] = lambda: None
    versions: Versions = dataclasses.field(default_factory=dict)
    notes: Notes = dataclasses.field(default_factory=dict)
    from_base: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights(Mapping[str, np.ndarray]):
    """A state dict that reads a tensor each time it is asked for, and keeps none.

    A fact that is None is unknown. `write` stores the facts, and `read` gives them back.

    Attributes:
        tensors: Each name's `dtype` and `shape`, which need no read.
        role: "ema", "online", or "weights" if they are not known to be either.
        framework: Whose names and axis order they have: "pytorch" or "jax".
        ordered: Whether the names are in the order of the PyTorch model's state dict.
        parameters: The names that are known to be parameters, in the model's order.
        buffers: All the other names, if `parameters` is known to be complete.
        count: The average's counter.
        settings: What the source says about the decay.
        adapter: For a LoRA adapter, its configuration, such as `lora_alpha`.
    """

    tensors: Mapping[str, Tensor]
    role: Role = "weights"
    framework: Framework | None = None
    ordered: bool | None = None
    parameters: tuple[str, ...] | None = None
    buffers: tuple[str, ...] | None = None
    count: int | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adapter: Mapping[str, Any] | None = None
    _origin: Origin = dataclasses.field(default_factory=Origin)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.tensors[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors, role={self.role!r}, read on demand>"

    @property
    def ties(self) -> list[list[str]] | None:
        """The groups of names that are known to be one tensor."""
        return ties.by_storage(self.tensors) or None

    @property
    def nbytes(self) -> int:
        """The size of all the tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def astype(self, dtype: Any) -> "Weights":
        """The weights with their floats in another type. One that overflows raises when read.

        Args:
            dtype: A floating type or its name, such as "bfloat16".

        Returns:
            New weights. These stay as they are.
        """
        dtype = dtypes.float_dtype(dtype)
        floats = {name: t for name, t in self.tensors.items() if dtypes.is_float(t.dtype)}
        narrow = {name: cast_lazily(name, tensor, dtype) for name, tensor in floats.items()}
        cast = dataclasses.replace(self, tensors={**self.tensors, **narrow})
        return cast._with_notes(notes.after_cast(self._origin.notes))

    def _with_notes(self, new: Notes) -> "Weights":
        return dataclasses.replace(self, _origin=dataclasses.replace(self._origin, notes=new))


def as_weights(state_dict: Mapping[str, Any]) -> Weights:
    """Any state dict: from a file, or of NumPy, JAX or PyTorch arrays."""
    if isinstance(state_dict, Weights):
        return state_dict
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"Expected a state dict, not {type(state_dict).__name__}. Take one from a checkpoint "
            "with .ema(), .online() or .weights(), or from a Flax model with from_flax."
        )
    values = dict(state_dict)  # A mapping may read a value each time it is asked for it.
    tensors = {name: as_tensor(name, value) for name, value in values.items()}
    is_from_module = hasattr(state_dict, "_metadata")  # As `state_dict()` marks its result.
    noted = versions.take(versions.keep_plain(getattr(state_dict, "_metadata", None)))
    ordered = is_from_module or order.judge(tensors)
    parameters = _list_declared(values) or None
    return Weights(tensors, ordered=ordered, parameters=parameters, _origin=Origin(versions=noted))


def _list_declared(state_dict: Mapping[str, Any]) -> tuple[str, ...]:
    """The first name of each `nn.Parameter`, as in `named_parameters()` or with `keep_vars`."""
    first: dict[int, str] = {}
    for name, value in state_dict.items():
        if is_torch(value, "Parameter"):
            first.setdefault(id(value), name)
    return tuple(first.values())
