"""The usual mistakes in carrying weights over, as changes to try on the PyTorch side.

If PyTorch agrees with the port once it makes a mistake, that is the port's mistake.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema.pytorch._compare import torch_watching
from jax_ema.pytorch._compare.torch_recording import Event

Trial = tuple[str, dict[str, Any]]  # The cause, and the weights to exchange.
_ROTARY_BASES = (1e4, 1e5, 5e5, 1e6)
_SUSPECTS = 6
_MOST_HEADS, _WIDEST_HEAD = 64, 256


def list_trials(model: Any, module: str, events: list[Event]) -> Iterator[Trial]:
    """For the layers in a module or, if it has no children, beside it."""
    scope = module if list(model.get_submodule(module).children()) else _layer(module)
    weights = dict(model.get_submodule(scope).named_parameters(scope))
    matrices = [name for name, w in weights.items() if name.endswith("weight") and w.ndim > 1]
    # The module's own come first, then those that ran most lately.
    order = {e.module: number for number, e in enumerate(events)} | {module: len(events)}
    suspects = sorted(matrices, key=lambda name: -order.get(_layer(name), -1))[:_SUSPECTS]
    in_model_order = sorted(suspects, key=matrices.index)
    yield from _transpose(suspects, weights)
    yield from _flip(suspects, weights)
    yield from _swap(in_model_order, weights, scope)
    yield from _change_rotary_base(model)
    for group in _group_by_input(in_model_order, events):
        yield from _reorder_outputs(model, group, weights)


def _transpose(names: list[str], weights: Mapping[str, Any]) -> Iterator[Trial]:
    for name in names:
        if weights[name].shape[0] == weights[name].shape[1]:
            text = f"The square kernel of {_layer(name) or name} is transposed in the port."
            yield text, {name: weights[name].transpose(0, 1)}


def _flip(names: list[str], weights: Mapping[str, Any]) -> Iterator[Trial]:
    for name in names:
        if space := list(range(2, weights[name].ndim)):
            text = (
                f"The kernel of {_layer(name) or name} is mirrored in the port. Flax's "
                'ConvTranspose needs the kind "conv_transpose", unless transpose_kernel is set.'
            )
            yield text, {name: weights[name].flip(space)}


def _swap(names: list[str], weights: Mapping[str, Any], scope: str) -> Iterator[Trial]:
    for a, b in itertools.combinations(names, 2):
        if weights[a].shape == weights[b].shape:
            pairs = [(a, b), (b, a), (_bias(a), _bias(b)), (_bias(b), _bias(a))]
            text = f"{_layer(a)} and {_layer(b).removeprefix(scope + '.')} are swapped in the port."
            yield text, {x: weights[y] for x, y in pairs if x in weights and y in weights}


def _change_rotary_base(model: Any) -> Iterator[Trial]:
    tables = [(name, table) for name, table in model.named_buffers() if name.endswith(".inv_freq")]
    for (name, table), base in itertools.product(tables, _ROTARY_BASES):
        text = f"The port's rotary base is {base:g}, and that of {_layer(name)} is not."
        yield text, {name: table.new_tensor(base ** -(np.arange(len(table)) / len(table)))}


def _group_by_input(names: list[str], events: list[Event]) -> list[list[str]]:
    sources = {event.module: event.source for event in events}
    groups = collections.defaultdict(list)
    for name in names:
        groups[sources.get(_layer(name), name)].append(name)
    return list(groups.values())


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _bias(name: str) -> str:
    return name.removesuffix("weight") + "bias"


def _reorder_outputs(model: Any, group: list[str], weights: Mapping[str, Any]) -> Iterator[Trial]:
    """`group` are the matrices that read one input, such as q, k and v or their fused form."""
    layer = model.get_submodule(_layer(group[0]))
    axis = int(type(layer).__name__ == "Conv1D" or getattr(layer, "transposed", False) is True)
    if len({weights[name].movedim(axis, 0).shape[1:] for name in group}) > 1:
        return
    sizes = [weights[name].shape[axis] for name in group]
    first, *others = (_layer(name) or name for name in group)
    layers = ", ".join([first, *(other.rpartition(".")[2] for other in others)])
    for text, order in _list_orders(sizes):
        changed = _reorder_rows(group, weights, sizes, order, axis)
        yield (
            text.format(layers),
            changed | _reorder_rows(list(map(_bias, group)), weights, sizes, order, 0),
        )


def _reorder_rows(
    names: list[str], weights: Mapping[str, Any], sizes: list[int], order: np.ndarray, axis: int
) -> dict[str, Any]:
    if [weights[name].shape[axis:][:1] for name in names if name in weights] != [
        (n,) for n in sizes
    ]:
        return {}  # Some have no bias, or one that is not a value for each row.
    rows = torch_watching.load_torch().cat([weights[name] for name in names], axis).movedim(axis, 0)
    return dict(zip(names, rows[order].movedim(0, axis).split(sizes, axis), strict=True))


def _list_orders(sizes: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Other orders for the outputs of layers of these sizes, or of one that packs several."""
    rows = np.arange(sum(sizes))
    if len(sizes) == 1:
        for count in (count for count in (3, 2) if len(rows) % count == 0):
            yield from _swap_parts(rows, count)
            yield from _interleave_heads(rows, count)
    elif len(set(sizes)) == 1:
        yield from _interleave_heads(rows, len(sizes))
    if len(sizes) == 3:
        yield from _pair_rotary_outputs(rows, sizes[0], sizes[1])


def _swap_parts(rows: np.ndarray, count: int) -> Iterator[tuple[str, np.ndarray]]:
    for order in list(itertools.permutations(range(count)))[1:]:
        text = f"The {count} parts of {{}} are swapped in the port, to the order {list(order)}."
        yield text, rows.reshape(count, -1)[list(order)].ravel()


def _interleave_heads(rows: np.ndarray, count: int) -> Iterator[tuple[str, np.ndarray]]:
    for heads in range(2, _MOST_HEADS + 1):
        if len(rows) % (count * heads) == 0:
            text = (
                f"The outputs of {{}} are interleaved over {heads} heads on one side only. "
                f"Pass heads={heads} to split or fuse, or use reorder."
            )
            yield text, rows.reshape(count, heads, -1).swapaxes(0, 1).ravel()
            yield text, rows.reshape(heads, count, -1).swapaxes(0, 1).ravel()


def _pair_rotary_outputs(
    rows: np.ndarray, queries: int, keys: int
) -> Iterator[tuple[str, np.ndarray]]:
    turned, kept = np.split(rows, [queries + keys])
    for width in range(4, _WIDEST_HEAD + 1, 2):
        if queries % width == keys % width == 0:
            text = (
                f"The rotary embedding pairs the outputs of {{}} in another way, in heads of "
                f"{width}: neighbours on one side, and halves on the other. Use reorder."
            )
            for shape in ((-1, 2, width // 2), (-1, width // 2, 2)):
                yield text, np.append(turned.reshape(shape).swapaxes(1, 2), kept)
