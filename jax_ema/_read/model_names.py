"""A model's own names, as the caller or the file gives them."""

import dataclasses
from collections.abc import Iterable, Mapping

from jax_ema._errors import CheckpointError
from jax_ema._weights import order, wrappers
from jax_ema._weights.tensors import Tensor, Tensors
from jax_ema._weights.weights import Weights, as_weights


class NamesNeeded(CheckpointError):
    """Only the caller's `like` can settle it."""


@dataclasses.dataclass(frozen=True)
class Names:
    """Each name with its tensor, if that is known. `ordered` is as in `Weights`."""

    tensors: Mapping[str, Tensor | None]
    ordered: bool | None

    @classmethod
    def of(cls, like: Iterable[str]) -> "Names":
        names = dict.fromkeys(wrappers.checked_names(like) or ())
        is_plain = isinstance(like, Mapping) and not isinstance(like, Weights)
        if is_plain and all(hasattr(value, "dtype") for value in like.values()):  # type: ignore[attr-defined]
            like = as_weights(like)  # type: ignore[arg-type]
        if isinstance(like, Weights):
            return cls(like.tensors, like.ordered)
        return cls(names, False if isinstance(like, set | frozenset) else order.judge(names))

    @property
    def known(self) -> Tensors:
        """The names whose tensors are known."""
        return {name: tensor for name, tensor in self.tensors.items() if tensor}

    def unwrap(self, model: Iterable[str]) -> "Names":
        clean = wrappers.unwrap(self.tensors, model or self.tensors)
        return Names({clean[name]: tensor for name, tensor in self.tensors.items()}, self.ordered)


@dataclasses.dataclass(frozen=True)
class Named:
    """An average's tensors under the model's names, with a warning if those are assumed."""

    tensors: Tensors
    warning: str | None = None
