"""Which of a checkpoint's tensors a PyTorch optimizer trains, by the shapes of its state.

It keeps state only for the parameters that have had a gradient. Optax keeps it for frozen ones too,
so its states say nothing here.
"""

import collections
from collections.abc import Iterable, Iterator

from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Shape, Tensor
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within_any, join
from jax_ema._files.optimizers import optimizer_states

Shapes = collections.Counter[Shape]


def must_train(candidate: Candidate) -> bool:
    """Whether an optimizer has more weights of each of its shapes than the rest of the file has."""
    index, own = candidate.index, _count_parameters(candidate)
    enough = [stepped for stepped in _list_stepped(index) if own and own <= stepped]
    if not enough:
        return False
    states = optimizer_states.locate(index)
    rest = _count(
        tensor
        for name, tensor in Candidate(index, "").tensors.items()
        if tensor.shape in own and not order.is_statistic(name)
        if join(index.base, name) not in candidate.full_names and not is_within_any(name, states)
    )
    return any(all(stepped[shape] > rest[shape] for shape in own) for stepped in enough)


def trains_just(candidate: Candidate) -> bool:
    """Whether an optimizer has state in the shapes of its parameters, and in no others."""
    return _count_parameters(candidate) in _list_stepped(candidate.index)


def has_stepped(index: Index) -> bool:
    """Whether any optimizer there keeps state."""
    return any(any(optimizer.slots) for optimizer in optimizer_states.read_all(index))


def _list_stepped(index: Index) -> Iterator[Shapes]:
    for optimizer in () if index.is_jax else optimizer_states.read_all(index):
        yield collections.Counter(shape for shape in optimizer.shapes() if shape is not None)


def _count_parameters(candidate: Candidate) -> Shapes:
    return _count(candidate.tensors[name] for name in order.possible_parameters(candidate.tensors))


def _count(tensors: Iterable[Tensor]) -> Shapes:
    return collections.Counter(tensor.shape for tensor in tensors)
