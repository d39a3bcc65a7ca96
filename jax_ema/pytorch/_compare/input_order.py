"""Finds a layer whose input has PyTorch's values in another order, which a fingerprint hides."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ema.pytorch._compare import fingerprints
from jax_ema.pytorch._compare.port_tracing import Trace

_MOST_CANDIDATES = 4


def list_orders(theirs: np.ndarray, axis: int, trace: Trace, limit: float) -> Iterator[np.ndarray]:
    """Guesses at where the port has each of PyTorch's features, if not in the same place."""
    wanted, width = fingerprints.take(theirs), theirs.shape[axis]
    candidates: list[np.ndarray] = []

    def see(at: int, values: list[Any]) -> None:
        for value in values:
            is_alike = value.size == theirs.size and value.shape[-1:] == (width,)
            if is_alike and fingerprints.distance(wanted, fingerprints.take(value)) <= limit:
                candidates[:] = [np.asarray(value), *candidates][:_MOST_CANDIDATES]

    see(-1, trace.arguments)
    trace.program.run(trace.arguments, see)
    for ours in candidates:
        order = np.empty(width, int)
        order[_rank_features(theirs, axis)] = _rank_features(ours, -1)
        if (order != np.arange(width)).any():
            yield order


def _rank_features(array: np.ndarray, axis: int) -> np.ndarray:
    """By a figure that does not depend on the order of the other axes."""
    rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(float)
    return np.argsort(rows.mean(1) + rows.std(1), stable=True)


def describe(order: np.ndarray, layer: str) -> str:
    """Features that are nearly equal may be misplaced in `order`, so most of it must fit."""
    plain = np.arange(len(order))
    exchanged, woven = np.roll(plain, len(order) // 2), np.append(plain[::2], plain[1::2])
    usual = {
        "its halves are exchanged, as sine and cosine are in some timestep embeddings": exchanged,
        "one side interleaves two halves, as sine and cosine, and the other does not": woven,
        "it is reversed, as BGR is to RGB": plain[::-1],
    }
    fitting = (
        text
        for text, known in usual.items()
        if max(np.mean(order == known), np.mean(order == np.argsort(known))) > 0.5
    )
    how = next(fitting, "a flatten or a concatenation may take the axes in another order")
    return f"The input of {layer} has the right values in another order in the port: {how}."
