"""PyTorch names that stand for other names: tied weights and weight-norm pairs."""

import functools
from collections.abc import Collection, Mapping

import numpy as np

from jax_ema._layers.rules import Tie
from jax_ema._weights.tensors import Tensor

_WEIGHT_NORM = (
    ("{head}{leaf}_g", "{head}{leaf}_v"),
    ("{head}parametrizations.{leaf}.original0", "{head}parametrizations.{leaf}.original1"),
)


def tied_pairs(ties: list[Tie], names: Collection[str], prefix: str) -> list[tuple[str, str]]:
    """The ties as whole names, in both directions. A tie may name layers, or omit the prefix."""
    pairs = []
    for tie in ties:
        forms = (f"{p}{{}}{s}" for p in ("", prefix + ".") for s in ("", ".weight"))
        spelled = ((form.format(tie.a), form.format(tie.b)) for form in forms)
        for a, b in [pair for pair in spelled if pair[0] in names or pair[1] in names][:1]:
            pairs += [(a, b), (b, a)]
    return pairs


def weight_norms(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each weight that is stored as a length and a direction, with those two names."""
    found = {}
    for name in names:
        if name.endswith(("_g", ".original0")):
            weight = name.removesuffix("_g").removesuffix(".original0")
            head, dot, leaf = weight.rpartition(".")
            head = (head + dot).removesuffix("parametrizations.")
            for length, direction in _WEIGHT_NORM:
                pair = length.format(head=head, leaf=leaf), direction.format(head=head, leaf=leaf)
                if pair[0] == name and pair[1] in names and head + leaf not in names:
                    found[head + leaf] = pair
    return found


def length_of(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The norm over the axes on which the stored length has size 1."""
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1) if shape else None
    return np.sqrt(np.square(weight.astype(np.float64)).sum(axes, keepdims=True)).reshape(shape)


def completed(
    tensors: Mapping[str, Tensor],
    pairs: list[tuple[str, str]],
    norms: Mapping[str, tuple[str, str]],
) -> dict[str, Tensor]:
    """The tensors, with each weight-norm pair folded and each absent twin filled in."""

    def fold(length: Tensor, direction: Tensor) -> np.ndarray:
        v = direction.load().astype(np.float64)
        weight: np.ndarray = v * (length.load().astype(np.float64) / length_of(v, length.shape))
        return weight

    found = dict(tensors)
    for name, (g, v) in norms.items():
        load = functools.partial(fold, tensors[g], tensors[v])
        found[name] = Tensor(tensors[v].dtype, tensors[v].shape, load)
    for _ in range(2):  # Twice, for a chain of ties.
        found |= {b: found[a] for a, b in pairs if a in found and b not in found}
    return found
