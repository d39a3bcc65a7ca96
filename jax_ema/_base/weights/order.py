"""Whether an order of names can be the model's, and which names in it are parameters."""

import collections
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Shape, Tensor

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PARAMETER = re.compile(r"(.*_)?(weight|bias)(?!_u$)(_\w*)?|original\d*")
# Whole names that PyTorch's own layers and well-known models give only to buffers.
_BUFFERS = (
    *("weight_u", "_u", "_v"),  # Spectral norm's vectors.
    *("inv_freq", "cos_cached", "sin_cached", "freqs_cis"),  # Rotary tables.
    *("attn_mask", "causal_mask", "masked_bias"),
)


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in STATISTICS


def sounds_like_parameter(name: str) -> bool:
    """Whether PyTorch's own layers call a parameter so. Any other name may be a buffer's."""
    return bool(_PARAMETER.fullmatch(name.rpartition(".")[2]))


def is_layer_weight(name: str) -> bool:
    """Whether it has the name of a plain layer's weight, in PyTorch, Flax or Haiku."""
    return name.rpartition(".")[2] in ("weight", "bias", "kernel", "embedding", "w")


def is_known_buffer(name: str, shape: Shape) -> bool:
    """Whether a floating tensor cannot be a parameter. Of most, only their module can tell."""
    is_causal_mask = f".{name}".endswith(".attn.bias") and len(shape) == 4 and shape[:2] == (1, 1)
    return is_causal_mask or name.rpartition(".")[2] in _BUFFERS


def possible_parameters(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names that `named_parameters()` may list: no integers, statistics or second ties."""
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        if _may_be_parameter(name, tensor):
            first.setdefault(tensor.identity, name)
    return list(first.values())


def has_parameters(tensors: Mapping[str, Tensor]) -> bool:
    return any(itertools.starmap(_may_be_parameter, tensors.items()))


def _may_be_parameter(name: str, tensor: Tensor) -> bool:
    return dtypes.is_inexact(tensor.dtype) and not is_statistic(name)


def judge(tensors: Mapping[str, Tensor | None]) -> bool | None:
    """True unless the order is only alphabetical, which the model's may or may not be."""
    by_type = collections.defaultdict(list)  # safetensors sorts by type first.
    for name, tensor in tensors.items():
        by_type[tensor and tensor.dtype].append(name)
    pairs = (pair for names in by_type.values() for pair in itertools.pairwise(names))
    return None if all(itertools.starmap(_may_be_sorted, pairs)) else True


def rank_certainty(ordered: bool | None) -> int:
    """Higher where it is surer that an order is the model's."""
    return (False, None, True).index(ordered)


def hanging(shapes: Mapping[str, Shape]) -> list[str]:
    """The names that could change places in a list without any shape giving it away."""
    groups = collections.defaultdict(list)
    for name, shape in shapes.items():
        groups[shape].append(name)
    doubtful = {name for names in groups.values() for name in list_unsettled(names)}
    return [name for name in shapes if name in doubtful]


def list_unsettled(names: Sequence[str]) -> list[str]:
    """The names whose place follows neither from a layer's number nor from a tensor's kind."""
    doubtful = {k for pair in itertools.pairwise(names) if not _is_usual_order(*pair) for k in pair}
    return [name for name in names if name in doubtful]


def has_unusual_order(names: Iterable[str]) -> bool:
    """Whether a bias precedes its weight or a layer its forerunner, as sorting leaves them."""
    return any(_is_usual_order(b, a) for a, b in itertools.pairwise(names))


def _fork(a: str, b: str) -> tuple[list[str], list[str]]:
    """The segments of each name from the first in which they differ."""
    left, right = a.split("."), b.split(".")
    shared = min(shared_start(left, right), len(left) - 1, len(right) - 1)
    return left[shared:], right[shared:]


def _may_be_sorted(a: str, b: str) -> bool:
    """A sorted Flax tree still gives a layer's own tensors first, and in PyTorch's order."""
    left, right = _fork(a, b)
    own = [side[0] for side in (left, right) if len(side) == 1]
    if len(own) == 1 or any(sounds_like_parameter(name) or is_statistic(name) for name in own):
        return True
    return a < b or left < right or _is_usual_order(a, b)


def _is_usual_order(a: str, b: str) -> bool:
    """A weight comes before its bias, and numbered layers count upward."""
    left, right = (re.split(r"([0-9]{1,18})", side[0]) for side in _fork(a, b))
    if left[::2] == right[::2]:
        return list(map(int, left[1::2])) < list(map(int, right[1::2]))
    return left == ["weight"] and right == ["bias"]


def shared_start(*names: Iterable[str]) -> int:
    """How many leading segments the names have in common."""
    agreeing = (len(set(segments)) == 1 for segments in zip(*names, strict=False))
    return sum(itertools.takewhile(bool, agreeing))


def first_fit(wanted: Sequence[Shape | None], available: Sequence[Shape]) -> list[int] | None:
    """The earliest places at which the shapes stand, in order. None in `wanted` fits any shape."""
    remaining = enumerate(available)
    places = [next((i for i, s in remaining if shape in (None, s)), -1) for shape in wanted]
    return None if -1 in places else places


def only_fit(wanted: Sequence[Shape | None], available: Sequence[Shape]) -> list[int] | None:
    """`first_fit`, if no shape could stand anywhere else."""
    early, late = first_fit(wanted, available), first_fit(wanted[::-1], available[::-1])
    if early is None or late is None:
        return None
    places = zip(wanted, early, reversed(late), strict=True)
    return early if all(s is None or a + b == len(available) - 1 for s, a, b in places) else None
