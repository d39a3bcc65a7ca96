"""What belongs with a model, going by the keys: its optimizer, or its batch statistics."""

import collections
from collections.abc import Mapping

from jax_ema._base.network_keys import list_own_words, split_shared
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index.locations import last


class Neighbours:
    """The tensors that a checkpoint has outside one model, which lies at `location`."""

    def __init__(self, rest: Mapping[str, Tensor], location: str) -> None:
        self._location = location
        self._by_last_key: dict[str, Tensors] = collections.defaultdict(dict)
        for key, tensor in rest.items():
            self._by_last_key[last(key)][key] = tensor

    def find(self, name: str) -> Tensors:
        """The nearest tensors whose names end so, each by the location at which the name begins.

        `student_params` is nearer to `student_stats` than to `batch_stats`.
        """
        ranked: dict[tuple[int, int], Tensors] = collections.defaultdict(dict)
        for key, tensor in self._by_last_key.get(last(name), {}).items():
            if f".{key}".endswith(f".{name}"):
                holder = key[: -len(name)].rstrip(".")
                shared, ours, theirs = split_shared(self._location, holder)
                ranked[shared, -len(list_own_words(ours) ^ list_own_words(theirs))][holder] = tensor
        return ranked[max(ranked)] if ranked else {}


def take_same(options: Mapping[str, Tensor]) -> Tensor | None:
    """The tensor that all of them are, if they are equal. It reads them to find out."""
    first, *others = options.values()
    return first if all(map(first.equals, others)) else None
