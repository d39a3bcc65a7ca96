"""The usual mistakes in carrying weights over, as changes to try on the PyTorch side.

If PyTorch agrees with the port once it makes a mistake, that is the port's mistake.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._comparing import watching
from jax_ema._comparing.recording import Event

Trial = tuple[str, dict[str, Any]]  # The cause, and the weights to exchange.
_ROTARY_BASES = (1e4, 1e5, 5e5, 1e6)


def list_trials(model: Any, module: str, events: list[Event]) -> Iterator[Trial]:
    """For the layers in a module or, if it has no children, beside it."""
    has_children = any(True for _ in model.get_submodule(module).children())
    scope = module if has_children else module.rpartition(".")[0]
    weights = dict(model.get_submodule(scope).named_parameters(scope))
    matrices = {k: w for k, w in weights.items() if k.endswith("weight") and w.ndim > 1}
    # The module's own come first, then those that ran most lately.
    order = {e.module: number for number, e in enumerate(events)} | {module: len(events)}
    names = sorted(matrices, key=lambda name: -order.get(_layer(name), -1))[:6]
    for name in names:
        if matrices[name].shape[0] == matrices[name].shape[1]:
            text = f"The square kernel of {_layer(name) or name} is transposed in the port."
            yield text, {name: matrices[name].transpose(0, 1)}
    for a, b in itertools.combinations(sorted(names, key=list(matrices).index), 2):
        if matrices[a].shape == matrices[b].shape:
            pairs = [(a, b), (b, a), (_bias(a), _bias(b)), (_bias(b), _bias(a))]
            swapped = {x: weights[y] for x, y in pairs if x in weights and y in weights}
            yield (
                f"{_layer(a)} and {_layer(b).removeprefix(scope + '.')} are swapped in the port.",
                swapped,
            )
    for name, table in model.named_buffers():
        for base in _ROTARY_BASES if name.endswith(".inv_freq") else ():
            text = f"The port's rotary base is {base:g}, and that of {_layer(name)} is not."
            yield text, {name: table.new_tensor(base ** -(np.arange(len(table)) / len(table)))}
    sources = {event.module: event.source for event in events}
    groups = collections.defaultdict(list)
    for name in filter(names.__contains__, matrices):
        groups[sources.get(_layer(name), name)].append(name)
    for group in groups.values():
        yield from _reorder_outputs(model, group, weights)


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _bias(name: str) -> str:
    return name.removesuffix("weight") + "bias"


def _reorder_outputs(model: Any, group: list[str], weights: Mapping[str, Any]) -> Iterator[Trial]:
    """`group` are the matrices that read one input, such as q, k and v or their fused form."""
    torch = watching.load_torch()
    axis = int(type(model.get_submodule(_layer(group[0]))).__name__ == "Conv1D")
    if len({weights[name].movedim(axis, 0).shape[1:] for name in group}) > 1:
        return
    sizes = [weights[name].shape[axis] for name in group]
    first, *others = (_layer(name) or name for name in group)
    layers = ", ".join([first, *(other.rpartition(".")[2] for other in others)])
    for text, order in _list_orders(sizes):
        changed: dict[str, Any] = {}
        for names, along in ((group, axis), (list(map(_bias, group)), 0)):
            if all(name in weights for name in names):
                rows = torch.cat([weights[name] for name in names], along).movedim(along, 0)
                parts = rows[order].movedim(0, along).split(sizes, along)
                changed |= zip(names, parts, strict=True)
        yield text.format(layers), changed


def _list_orders(sizes: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    rows = np.arange(sum(sizes))
    for count in (3, 2) if len(sizes) == 1 else (len(sizes),) * (len(set(sizes)) == 1):
        size, rest = divmod(len(rows), count)
        for order in [] if rest or sizes[1:] else list(itertools.permutations(range(count)))[1:]:
            text = f"The {count} parts of {{}} are swapped in the port, to the order {list(order)}."
            yield text, rows.reshape(count, -1)[list(order)].ravel()
        for heads in (n for n in range(2, 65) if not rest and size % n == 0):
            text = (
                f"The outputs of {{}} are interleaved over {heads} heads on one side only. "
                f"Pass heads={heads} to split or fuse, or use reorder."
            )
            yield text, rows.reshape(count, heads, -1).swapaxes(0, 1).ravel()
            yield text, rows.reshape(heads, count, -1).swapaxes(0, 1).ravel()
    for width in range(4, 257, 2) if len(sizes) == 3 else ():
        if sizes[0] % width == sizes[1] % width == 0:
            turned, kept = np.split(rows, [sizes[0] + sizes[1]])
            text = (
                f"The rotary embedding pairs the outputs of {{}} in another way, in heads of "
                f"{width}: neighbours on one side, and halves on the other. Use reorder."
            )
            for shape in ((-1, 2, width // 2), (-1, width // 2, 2)):
                yield text, np.append(turned.reshape(shape).swapaxes(1, 2), kept)
