"""What a mean of LoRA adapters is worth: the mean of their products, and not of their factors."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import adapters
from jax_ema._base.weights.tensors import Tensor, as_tensor
from jax_ema._base.weights.weights import Weights

_FOLD = (
    "Pass --base to jax-ema merge, which folds each into the base. In Python, merge the results of "
    "pytorch.merge_adapter(base, adapter)."
)
_FOLD_ELSEWHERE = "Fold each into its base with the library that trained it, and merge the results."


def require_one_scale(sets: Sequence[Weights]) -> None:
    """An adapter's factors mean something only with its scale, and the result can have just one."""
    scales = {n: own for n, one in enumerate(sets, 1) if (own := _find_scales(one))}
    first, *others = list(scales.values()) or [{}]
    for layer, scale in first.items():
        if any(other[layer] != scale for other in others):
            lines = (f"source {number}: {own[layer]:g}" for number, own in scales.items())
            raise CheckpointError(
                "These adapters have different scales, so their factors cannot be averaged. "
                f"{_FOLD}{listing(f'the scale of {layer}', lines)}"
            )


def _find_scales(weights: Weights) -> dict[str, float]:
    """By layer. There are none if they are not stored, or if the adapter is no plain LoRA."""
    if adapters.is_adapter(weights):
        with contextlib.suppress(CheckpointError):
            layers = adapters.parse(weights.tensors, weights.adapter).layers
            return {name: factors.scale for name, factors in layers.items()}
    return {}


def require_small_gap(sets: Sequence[Weights], shares: np.ndarray, max_gap: float) -> None:
    if len(sets) < 2 or max_gap == math.inf:
        return
    if (gap := _measure_gap(sets, shares / shares.sum())) > max_gap:
        raise CheckpointError(
            f"Averaging these adapters' factors would be {gap:.1%} off the average of the changes "
            "that they make, as happens when they start from different seeds. "
            + (_FOLD if _can_fold(sets[-1]) else _FOLD_ELSEWHERE)
            + f" To accept that gap, raise max_gap= (--max-gap) from {max_gap:g}."
        )


def _can_fold(weights: Weights) -> bool:
    """Its scale need not be stored, since the caller can give it."""
    return bool(_find_scales(dataclasses.replace(weights, adapter=weights.adapter or {})))


def _measure_gap(sets: Sequence[Weights], shares: np.ndarray) -> float:
    """From the product of the mean factors to the mean of the products, relative to the latter.

    The norms are Frobenius norms, over all layers.
    """
    scales = next(filter(None, map(_find_scales, reversed(sets))), {})
    squares = np.zeros(2)
    for pair in adapters.list_pairs(sets[-1].tensors):
        downs, ups = zip(*map(pair.load, sets), strict=True)
        squares += scales.get(pair.layer, 1.0) ** 2 * _measure_layer(downs, ups, shares)
    gap, size = squares.tolist()
    if size > 0:
        return math.sqrt(max(gap, 0) / size)  # Rounding may leave a tiny square below zero.
    return math.inf if gap > 0 else 0.0


def _measure_layer(
    downs: Sequence[np.ndarray], ups: Sequence[np.ndarray], shares: np.ndarray
) -> np.ndarray:
    """The squared norms of the gap, and of the mean of the products.

    With the factors side by side, that mean is `up @ down`. The gap is the same product once the
    mean of the `downs` is taken from each. A low rank spares making either matrix, since the
    squared norm of `a @ b` is the inner product of `a.T @ a` and `b @ b.T`.
    """
    down = np.concatenate(downs)
    up = np.concatenate([own * share for own, share in zip(ups, shares, strict=True)], 1)

    def centre(rows: np.ndarray) -> np.ndarray:
        blocks = rows.reshape(len(shares), -1)
        return np.reshape(blocks - shares @ blocks, rows.shape)

    if len(down) >= min(len(up), down.shape[1]):
        return np.array([np.square(up @ own).sum() for own in (centre(down), down)])
    left, right = up.T @ up, down @ down.T
    return np.array([np.vdot(left, own) for own in (centre(centre(right).T), right)])


def stack(mean: Weights, sets: Sequence[Weights], shares: np.ndarray) -> Weights:
    """`mean` with all the sets' factors side by side, so that its product is the mean of theirs.

    Each layer gets an alpha that makes its scale 1. The result is for folding into a base.
    """
    parsed = [adapters.parse(one.tensors, one.adapter).layers for one in sets]
    tensors, shares = dict(mean.tensors), shares / shares.sum()
    for pair in adapters.list_pairs(mean.tensors):
        layers = [own[pair.layer] for own in parsed]
        scales = shares * [layer.scale for layer in layers]
        down = _join([layer.down for layer in layers], np.ones(len(layers)), 0)
        tensors |= {pair.down: down, pair.up: _join([layer.up for layer in layers], scales, 1)}
        if biases := [layer.bias for layer in layers if layer.bias]:
            tensors[pair.up.removesuffix("weight") + "bias"] = _add(biases, scales)
        alpha = 1 / dataclasses.replace(layers[-1], down=down, alpha=1).scale
        tensors[f"{pair.layer}.alpha"] = as_tensor("alpha", np.array(alpha))
    return dataclasses.replace(mean, tensors=tensors)


def _load_scaled(parts: list[Tensor], scales: np.ndarray) -> list[np.ndarray]:
    return [part.load().astype("f8") * scale for part, scale in zip(parts, scales, strict=True)]


def _join(parts: list[Tensor], scales: np.ndarray, axis: int) -> Tensor:
    shape = [size * len(parts) if at == axis else size for at, size in enumerate(parts[0].shape)]
    load = functools.partial(_load_scaled, parts, scales)
    return Tensor(np.dtype("f8"), tuple(shape), lambda: np.concatenate(load(), axis))


def _add(parts: list[Tensor], scales: np.ndarray) -> Tensor:
    return Tensor(np.dtype("f8"), parts[0].shape, lambda: np.sum(_load_scaled(parts, scales), 0))
