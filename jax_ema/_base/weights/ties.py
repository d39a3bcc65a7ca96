"""Names that are one weight: by their storage or, where a copy has cut that, by their values."""

import collections
from collections.abc import Mapping

from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor


def by_storage(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for name, tensor in tensors.items():
        groups[tensor.identity].append(name)
    return [names for names in groups.values() if names[1:] and tensors[names[0]].size]


def find_twins(these: Mapping[str, Tensor], among: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of `these` that is tied to one of `among`, that one's name."""
    homes = {tensor.identity: name for name, tensor in among.items()} if these else {}
    twins = {name: homes[t.identity] for name, t in these.items() if t.identity in homes}
    return twins | by_value({k: t for k, t in these.items() if k not in twins}, among)


def by_value(these: Mapping[str, Tensor], among: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of `these` that has one, the first other name in `among` with the same bits.

    Weights that were trained apart never agree. Constants do, so they count for nothing.
    """
    marks = _mark_comparable(these, among)
    first: dict[object, str] = {}
    for name in filter(marks.__contains__, among):
        first.setdefault(marks[name], name)
    alike = {name: first[marks[name]] for name in these if marks.get(name) and marks[name] in first}
    return {a: b for a, b in alike.items() if a != b and these[a].equals(among[b])}


def _mark_comparable(these: Mapping[str, Tensor], among: Mapping[str, Tensor]) -> dict[str, object]:
    """A mark for each tensor whose shape both sides have. Equal tensors have equal marks."""
    shapes = {tensor.shape for tensor in these.values() if dtypes.is_inexact(tensor.dtype)}
    shapes &= {tensor.shape for tensor in among.values()}
    return {name: _mark(t) for name, t in {**among, **these}.items() if t.shape in shapes}


def _mark(tensor: Tensor) -> object:
    values = tensor.sample(256)
    return (tensor.shape, hash(values.tobytes())) if (values != values[:1]).any() else None
