"""A model's own names, as the caller or the file gives them."""

import dataclasses
from collections.abc import Iterable, Mapping

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import order, wrappers
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Weights, as_weights


class NamesNeeded(CheckpointError):
    """Only the caller's `like` can settle it."""


@dataclasses.dataclass(frozen=True)
class Names:
    """Each name with its tensor, if that is known. `ordered` is as in `Weights`.

    `is_stated` is for a list from the caller that no sorting has made, though it is nearly in
    alphabetical order.
    """

    tensors: Mapping[str, Tensor | None]
    ordered: bool | None
    is_stated: bool = False

    @classmethod
    def of(cls, like: Iterable[str]) -> "Names":
        names = dict.fromkeys(wrappers.checked_names(like) or ())
        is_plain = isinstance(like, Mapping) and not isinstance(like, Weights)
        if is_plain and all(hasattr(value, "dtype") for value in like.values()):  # type: ignore[attr-defined]
            like = as_weights(like)  # type: ignore[arg-type]
        if isinstance(like, Weights):
            return cls(like.tensors, like.ordered)
        if isinstance(like, set | frozenset):
            return cls(names, False)
        may_be_sorted = list(names) == sorted(names) or order.has_unusual_order(names)
        is_stated = not isinstance(like, Mapping) and not may_be_sorted
        return cls(names, order.judge(names), is_stated)

    @property
    def known(self) -> Tensors:
        """The names whose tensors are known."""
        return {name: tensor for name, tensor in self.tensors.items() if tensor}

    def unwrap(self, model: Iterable[str]) -> "Names":
        clean = wrappers.unwrap(self.tensors, model or self.tensors)
        return dataclasses.replace(self, tensors={clean[k]: t for k, t in self.tensors.items()})
