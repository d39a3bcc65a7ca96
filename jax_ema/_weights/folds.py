"""Weights that PyTorch stores as a length and a direction."""

import functools
from collections.abc import Collection, Mapping

import numpy as np

from jax_ema._weights.tensors import Shape, Tensor, Tensors

_WEIGHT_NORM = (
    ("{head}{leaf}_g", "{head}{leaf}_v"),
    ("{head}parametrizations.{leaf}.original0", "{head}parametrizations.{leaf}.original1"),
)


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


def length_of(weight: np.ndarray, shape: Shape) -> np.ndarray:
    """The norm over the axes on which the stored length has size 1."""
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1) if shape else None
    return np.sqrt(np.square(weight.astype(np.float64)).sum(axes, keepdims=True)).reshape(shape)


def fold_weight_norms(tensors: Mapping[str, Tensor]) -> Tensors:
    """The weight that each such pair stands for."""

    def fold(length: Tensor, direction: Tensor) -> np.ndarray:
        v = direction.load().astype(np.float64)
        weight: np.ndarray = v * (length.load().astype(np.float64) / length_of(v, length.shape))
        return weight

    pairs = {name: (tensors[g], tensors[v]) for name, (g, v) in weight_norms(tensors).items()}
    return {
        k: Tensor(v.dtype, v.shape, functools.partial(fold, g, v)) for k, (g, v) in pairs.items()
    }
