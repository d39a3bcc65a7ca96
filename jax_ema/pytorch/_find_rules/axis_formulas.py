"""The ways in which a leaf's axes might come from a PyTorch tensor's, likeliest first."""

import itertools
import math
import string
from collections.abc import Iterator

from jax_ema._base.weights.tensors import Shape
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.plan import squeeze

Factor = tuple[str, int]


def list_formulas(torch: Shape, flax: Shape, axis: int | None) -> Iterator[Formula]:
    """`axis` is a matrix's axis of outputs."""
    names = ["out", "in", "y", "x", "z"] if axis is not None else list(string.ascii_lowercase)
    if axis and len(squeeze(torch)) > 1:
        names[:2] = "in", "out"
    is_divided = len(squeeze(torch)) < len(squeeze(flax))
    return _list_divisions(torch, flax, names) if is_divided else _list_moves(torch, flax, names)


def _list_moves(torch: Shape, flax: Shape, names: list[str]) -> Iterator[Formula]:
    """The leaf's axes are PyTorch's, perhaps moved and merged."""
    factors = list(zip(names, squeeze(torch), strict=False))
    orders = itertools.permutations(factors) if len(squeeze(torch)) <= 5 else [factors]
    for order in orders:
        if (groups := _group(list(order), flax)) is not None:
            yield _write(_group(factors, torch) or [], groups)


def _list_divisions(torch: Shape, flax: Shape, names: list[str]) -> Iterator[Formula]:
    """PyTorch's axes are divided, and each one's factors stay in order."""
    theirs, ours = squeeze(torch), squeeze(flax)
    for owners in itertools.product(range(len(theirs)), repeat=len(ours)):
        factors = list(zip(_label(owners, names), ours, strict=True))
        parts: list[list[Factor]] = [[] for _ in theirs]
        for owner, factor in zip(owners, factors, strict=True):
            parts[owner].append(factor)
        if tuple(math.prod(size for _, size in part) for part in parts) == theirs:
            merged = _group(list(itertools.chain(*parts)), torch)
            yield _write(merged or [], _group(factors, flax) or [])


def _label(owners: tuple[int, ...], names: list[str]) -> Iterator[str]:
    """Each factor's name: its axis's, with a number if that has several."""
    for position, owner in enumerate(owners):
        number = owners[:position].count(owner) + 1
        yield f"{names[owner]}{number}" if owners.count(owner) > 1 else names[owner]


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
    sizes = [size for size in sizes if outputs % size == 0]
    yield from _list_rotary_orders(sizes)
    yield from _list_head_orders(sizes, outputs)
    yield from (Formula.parse("a b -> b a", {"a": size}) for size in sizes if size < outputs)


def _list_rotary_orders(sizes: list[int]) -> Iterator[Formula]:
    for size in sizes:
        if size % 2 == 0 and 2 < size <= 512:
            rotary = {"half": 2, "i": size // 2}
            yield Formula.parse("head half i -> head i half", rotary)
            yield Formula.parse("head i half -> head half i", rotary)


def _list_head_orders(sizes: list[int], outputs: int) -> Iterator[Formula]:
    for heads, parts in itertools.product(sizes, (3, 2)):
        if outputs % (heads * parts) == 0:
            yield Formula.parse("part head i -> head part i", {"part": parts, "head": heads})
            yield Formula.parse("head part i -> part head i", {"part": parts, "head": heads})
    for count, size in itertools.permutations(sizes, 2):  # Groups of queries, tiled or repeated.
        if outputs % (size * count) == 0 and outputs > size * count and size > count:
            yield Formula.parse("a b i -> b a i", {"a": count, "i": size})


def list_input_orders(factors: Shape) -> Iterator[Formula]:
    """Other orders for a layer's inputs, which the port merged from these axes."""
    names = "abcd"[: len(factors)]
    orders = list(itertools.permutations(names))[1:] if len(factors) <= 4 else []
    for order in sorted(orders, key=lambda order: order != (names[-1], *names[:-1])):
        sizes = dict(zip(names[1:], factors[1:], strict=True))
        yield Formula.parse(f"{' '.join(order)} -> {' '.join(names)}", sizes)


def list_part_orders(count: int) -> Iterator[Formula]:
    """Other orders for equal parts, as scale and shift. Groups of two or three move alike."""
    orders: list[list[int]] = []
    for size in (size for size in (2, 3) if count % size == 0):
        groups = range(0, count, size)
        for inner in itertools.permutations(range(size)):
            orders += [
                [start + n for start in own for n in inner] for own in (groups, groups[::-1])
            ]
    if count == 4:
        orders += map(list, itertools.permutations(range(count)))
    for order in list(dict.fromkeys(map(tuple, orders)))[1:]:
        yield Formula.parse("part i -> part i", {"part": order})
