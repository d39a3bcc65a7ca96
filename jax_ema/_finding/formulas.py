"""The ways in which a leaf's axes might come from a PyTorch tensor's, likeliest first."""

import itertools
import math
import string
from collections.abc import Iterator

from jax_ema._layers.axes import Formula
from jax_ema._layers.plan import squeeze
from jax_ema._weights.tensors import Shape

Factor = tuple[str, int]


def list_formulas(torch: Shape, flax: Shape, axis: int | None) -> Iterator[Formula]:
    """`axis` is a matrix's axis of outputs."""
    theirs, ours = squeeze(torch), squeeze(flax)
    names = ["out", "in", "y", "x", "z"] if axis is not None else list(string.ascii_lowercase)
    if axis and len(theirs) > 1:
        names[:2] = "in", "out"
    if len(theirs) >= len(ours):  # The leaf's axes are PyTorch's, perhaps moved and merged.
        factors = list(zip(names, theirs, strict=False))
        orders = itertools.permutations(factors) if len(factors) == len(theirs) <= 5 else [factors]
        for order in orders:
            if (groups := _group(list(order), flax)) is not None:
                yield _write(_group(factors, torch) or [], groups)
        return
    # PyTorch's axes are divided, and each one's factors stay in order.
    for homes in itertools.product(range(len(theirs)), repeat=len(ours)):
        labels = [
            names[home] + (str(homes[:n].count(home) + 1) if homes.count(home) > 1 else "")
            for n, home in enumerate(homes)
        ]
        factors = list(zip(labels, ours, strict=True))
        parts = [
            [f for f, h in zip(factors, homes, strict=True) if h == n] for n in range(len(theirs))
        ]
        if tuple(math.prod(size for _, size in part) for part in parts) == theirs:
            merged = _group([factor for part in parts for factor in part], torch)
            yield _write(merged or [], _group(factors, flax) or [])


def _group(factors: list[Factor], shape: Shape) -> list[list[Factor]] | None:
    """The factors, in order, divided among the axes."""
    groups, rest = [], list(factors)
    for size in shape:
        group: list[Factor] = []
        while rest and math.prod(n for _, n in group) < size:
            group.append(rest.pop(0))
        if math.prod(n for _, n in group) != size:
            return None
        groups.append(group)
    return None if rest else groups


def _write(torch: list[list[Factor]], flax: list[list[Factor]]) -> Formula:
    def spell(group: list[Factor]) -> str:
        text = " ".join(name for name, _ in group)
        return f"({text})" if group[1:] else text or "1"

    # `in` cannot be a keyword argument, so its size is the one that is left to be worked out.
    spare = (sorted(group, key=lambda factor: factor[0] != "in")[1:] for group in flax)
    text = " -> ".join(" ".join(map(spell, side)) for side in (torch, flax))
    return Formula.parse(text, dict(factor for group in spare for factor in group))


def list_output_orders(sizes: list[int], outputs: int) -> Iterator[Formula]:
    """Other orders for a layer's outputs, which the port later divides into axes of `sizes`."""
    sizes = [size for size in sizes if outputs % size == 0 and size <= outputs]
    for size in (size for size in sizes if size % 2 == 0 and 2 < size <= 512):
        rotary = {"half": 2, "i": size // 2}
        yield Formula.parse("head half i -> head i half", rotary)
        yield Formula.parse("head i half -> head half i", rotary)
    for heads, parts in itertools.product(sizes, (3, 2)):
        if outputs % (heads * parts) == 0:
            yield Formula.parse("part head i -> head part i", {"part": parts, "head": heads})
            yield Formula.parse("head part i -> part head i", {"part": parts, "head": heads})
    for count, size in itertools.permutations(sizes, 2):  # Groups of queries, tiled or repeated.
        if outputs % (size * count) == 0 and outputs > size * count and size > count:
            yield Formula.parse("a b i -> b a i", {"a": count, "i": size})
    for size in (size for size in sizes if size < outputs):
        yield Formula.parse("a b -> b a", {"a": size})


def list_input_orders(factors: Shape) -> Iterator[Formula]:
    """Other orders for a layer's inputs, which the port merged from these axes."""
    names = "abcd"[: len(factors)]
    orders = list(itertools.permutations(names))[1:] if len(factors) <= 4 else []
    for order in sorted(orders, key=lambda order: order != (names[-1], *names[:-1])):
        sizes = dict(zip(names[1:], factors[1:], strict=True))
        yield Formula.parse(f"{' '.join(order)} -> {' '.join(names)}", sizes)
