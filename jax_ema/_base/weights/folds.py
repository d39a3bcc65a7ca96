"""Weights that PyTorch stores in parts: under weight norm, and under spectral norm."""

import functools
from collections.abc import Collection, Mapping

import numpy as np

from jax_ema._base.weights.tensors import Shape, Tensor, Tensors, cast

_WEIGHT_NORM = (
    ("{head}{leaf}_g", "{head}{leaf}_v"),
    ("{head}parametrizations.{leaf}.original0", "{head}parametrizations.{leaf}.original1"),
)
# The ends of the names of the weight before its division, and of its two singular vectors.
_SPECTRAL_NORM = (
    ("weight_orig", "weight_u", "weight_v"),
    tuple(f"parametrizations.weight.{end}" for end in ("original", "0._u", "0._v")),
)
SPECTRAL_LEAVES = ("weight_orig", "original")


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


def unfold_weight_norm(weight: Tensor, length: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A length and a direction that stand for the weight, and are of these two's kind."""

    def load_direction() -> np.ndarray:
        stored = cast("A weight under weight norm", weight.load(), direction.dtype)
        # PyTorch divides by its norm, so a row of zeros needs some direction.
        return np.where(length_of(stored, length.shape) == 0, np.ones((), stored.dtype), stored)

    return (
        Tensor(length.dtype, length.shape, lambda: length_of(weight.load(), length.shape)),
        Tensor(direction.dtype, direction.shape, load_direction),
    )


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


def spectral_norms(names: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Each weight that is stored under spectral norm, with the names of its three parts."""
    found = {}
    for name in names:
        if not name.endswith(SPECTRAL_LEAVES):
            continue
        for ends in _SPECTRAL_NORM:
            head = name.removesuffix(ends[0])
            parts = tuple(head + end for end in ends)
            if parts[0] == name and all(part in names for part in parts):
                found[head + "weight"] = parts
    return found


def spell_spectral(name: str) -> list[str]:
    """What spectral norm would call a weight, before its division."""
    if not f".{name}".endswith(".weight"):
        return []
    return [name.removesuffix("weight") + ends[0] for ends in _SPECTRAL_NORM]


def fold_as_in(wanted: Collection[str], tensors: Tensors) -> Tensors:
    """The tensors, with spectral norm folded into each weight that `wanted` has whole."""
    norms = {k: parts for k, parts in spectral_norms(tensors).items() if k in wanted}
    if not norms:
        return tensors
    owners = {part: weight for weight, parts in norms.items() for part in parts}
    folded = {
        k: _fold_spectral_norm(*map(tensors.__getitem__, parts)) for k, parts in norms.items()
    }
    names = (owners.get(name, name) for name in tensors)
    return {name: folded.get(name) or tensors[name] for name in names}


def _fold_spectral_norm(original: Tensor, u: Tensor, v: Tensor) -> Tensor:
    def load() -> np.ndarray:
        weight = original.load().astype(np.float64)
        # A transposed convolution has its outputs on the second axis.
        rows = weight if weight.shape[0] == u.size else weight.swapaxes(0, 1)
        largest = u.load().astype(float) @ rows.reshape(u.size, -1) @ v.load().astype(float)
        return np.asarray(weight / largest, original.dtype)

    return Tensor(original.dtype, original.shape, load)
