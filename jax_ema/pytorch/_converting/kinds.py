"""The table of layer kinds. Each says how its tensors correspond, in both directions."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError

Shapes = Mapping[str, tuple[int, ...]]
# A pattern for a PyTorch name, and the tensor's place in it if several are packed there.
Spelling = tuple[str, int | None]
_OF_A_CELL = (("{}", None), ("{}_l0", None))


def _same(array: np.ndarray) -> np.ndarray:
    """Leaves the array as it is."""
    return array


@dataclasses.dataclass(frozen=True)
class Link:
    """How some of a layer's PyTorch tensors correspond to some of its Flax leaves.

    A list of links is a layer kind, for `kind`. A link applies where the layer has its leaves.

    >>> from jax_ema.pytorch import Link
    >>> offset_norm = [Link("weight", "scale", lambda w: w + 1, lambda scale: scale - 1)]

    Attributes:
        torch: A name, or several, relative to the layer.
        flax: Likewise.
        to_flax: From NumPy arrays, one for each PyTorch name, to one for each Flax name.
        to_torch: The reverse. A link that has only one of the two refuses the other direction.
    """

    torch: str | tuple[str, ...]
    flax: str | tuple[str, ...]
    to_flax: Callable[..., Any] = _same
    to_torch: Callable[..., Any] = _same


@dataclasses.dataclass(frozen=True)
class Spelled(Link):
    """A link whose tensors PyTorch names in several ways. The first is the one to export."""

    spellings: tuple[Spelling, ...] = (("{}", None),)
    packed_axis: int = 0
    scale: float = 1  # The factor that `to_flax` applies, besides moving axes.


def missing_direction(link: Link) -> str | None:
    """The name of the function that a one-way link was not given."""
    absent = [name for name in ("to_flax", "to_torch") if getattr(link, name) is _same]
    return absent[0] if len(absent) == 1 else None


Kind = Callable[[Shapes], Iterator[Link]]


def _kernel(shapes: Shapes, name: str = "kernel", rank: int | None = None) -> tuple[int, ...]:
    shape = shapes.get(name, (0,) * (rank or 2))
    if rank is not None and len(shape) != rank:
        raise CheckpointError(
            f"its {name} has the shape {list(shape)}, where its kind has {rank} axes. For blocks "
            "that are stacked for scan, add a stack(...) rule."
        )
    return shape


def _dense(shapes: Shapes, at: str = "", inputs: int = 1, conv1d: bool = False) -> list[Spelled]:
    """A matrix and its bias. Flax may split either of the matrix's axes into several."""
    shape = shapes.get(f"{at}kernel", ())
    matrix = math.prod(shape[:inputs]), math.prod(shape[inputs:])
    turn: Callable[..., Any] = _same if conv1d else np.transpose
    weight = Spelled(
        f"{at}weight",
        f"{at}kernel",
        lambda w: turn(w).reshape(shape),
        lambda k: turn(k.reshape(matrix)),
        packed_axis=int(conv1d),
    )
    return [
        weight,
        Spelled(f"{at}bias", f"{at}bias", lambda b: b.reshape(shape[inputs:]), np.ravel),
    ]


def linear(
    shapes: Shapes, inputs: int = 1, outputs: int = 1, conv1d: bool = False
) -> Iterator[Link]:
    _kernel(shapes, rank=inputs + outputs)
    yield from _dense(shapes, "", inputs, conv1d)


def flattened(shapes: Shapes, features: tuple[int, ...]) -> Iterator[Link]:
    """PyTorch flattens channels first, and Flax channels last."""
    size, out = _kernel(shapes, rank=2)
    if size not in (0, math.prod(features)):
        raise CheckpointError(f"it takes {size} inputs, which is not the product of {features}.")
    channels, *space = features
    yield Link(
        "weight",
        "kernel",
        lambda w: np.moveaxis(w.reshape(out, *features), 1, -1).reshape(out, size).T,
        lambda k: np.moveaxis(k.T.reshape(out, *space, channels), -1, 1).reshape(out, size),
    )


def einsum(shapes: Shapes, formula: str | None) -> Iterator[Link]:
    """A `Linear` whose inputs are the axes that the formula sums over, in the input's order."""
    if (axes := _split_einsum(formula or "")) is None:
        return
    kernel, outputs, inputs = axes
    order = [kernel.index(letter) for letter in (*outputs, *inputs)]
    shape = [_kernel(shapes, rank=len(kernel))[axis] for axis in order]
    yield Link(
        "weight",
        "kernel",
        lambda w: w.reshape(shape).transpose(np.argsort(order)),
        lambda k: k.transpose(order).reshape(math.prod(shape[: len(outputs)]), -1),
    )
    yield Link("bias", "bias", lambda b: b.reshape(shapes["bias"]), np.ravel)


def _split_einsum(formula: str) -> tuple[str, list[str], list[str]] | None:
    """The kernel's axes, and those of them that are outputs and inputs.

    None if it is no single `Linear`, as with an axis of experts, which both sides have.
    """
    match = re.fullmatch(r"([\w.]+),(\w+)(?:->([\w.]*))?", formula.replace(" ", ""))
    if match is None:
        return None
    given, kernel, result = match.groups()
    if result and any((letter in given) == (letter in result) for letter in kernel):
        return None
    made = set(kernel) - set(given)
    outputs = list(filter(made.__contains__, result or sorted(kernel)))
    return kernel, outputs, [letter for letter in given if letter in kernel]


def lora(shapes: Shapes, scale: float) -> Iterator[Link]:
    """`nnx.LoRA`, with or without a linear base, or `nnx.LoRALinear`."""
    at = "lora." if "lora.lora_a" in shapes else ""
    for letter, factor in (("A", 1), ("B", scale)):
        yield Spelled(
            f"lora_{letter}.default.weight",
            f"{at}lora_{letter.lower()}",
            lambda w, factor=factor: _times(w.T, factor),
            lambda k, factor=factor: _times(k.T, 1 / factor),
            spellings=(("{}", None), (f"lora_{letter}.weight", None)),
            scale=factor,
        )
    base = "" if at else "base_module."
    if len(shapes.get(f"{base}kernel", ())) == 2:
        for link, leaf in zip(_dense(shapes, base), ("weight", "bias"), strict=True):
            spellings = (("{}", None), (leaf, None))
            yield dataclasses.replace(link, torch=f"base_layer.{leaf}", spellings=spellings)


def _times(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else (array.astype(np.float64) * factor).astype(array.dtype)


def conv(shapes: Shapes) -> Iterator[Link]:
    """(out, in, *space) and (*space, in, out). It also serves `transpose_kernel=True`."""
    ends = (0, 1), (-1, -2)
    yield Link(
        "weight", "kernel", lambda w: np.moveaxis(w, *ends), lambda k: np.moveaxis(k, *ends[::-1])
    )


def _flipped(weight: np.ndarray) -> np.ndarray:
    return np.flip(weight, tuple(range(2, weight.ndim)))


def conv_transpose(shapes: Shapes) -> Iterator[Link]:
    """(in, out, *space) and (*space, in, out), with space reversed."""
    yield Link(
        "weight",
        "kernel",
        lambda w: np.moveaxis(_flipped(w), (0, 1), (-2, -1)),
        lambda k: _flipped(np.moveaxis(k, (-2, -1), (0, 1))),
    )


def embedding(shapes: Shapes) -> Iterator[Link]:
    yield Link("weight", "embedding")


# Flax does not count batches. A link without leaves is optional on import.
_BATCH_COUNT = Link("num_batches_tracked", (), lambda count: (), lambda: np.zeros((), np.int64))


def norm(shapes: Shapes) -> Iterator[Link]:
    yield from (Link("weight", "scale"), Link("bias", "bias"))
    if "mean" in shapes and "var" in shapes:
        yield from (Link("running_mean", "mean"), Link("running_var", "var"), _BATCH_COUNT)


def offset_norm(shapes: Shapes) -> Iterator[Link]:
    """PyTorch's layer multiplies by one plus its weight, as Gemma's does."""
    yield Link("weight", "scale", lambda w: w.astype(np.float64) + 1, lambda scale: scale - 1)


def prelu(shapes: Shapes) -> Iterator[Link]:
    yield Link("weight", "negative_slope", lambda w: w.reshape(shapes["negative_slope"]), np.ravel)


def _projections(
    links: list[list[Spelled]], packed: bool, conv1d: bool = False, grouped: bool = False
) -> Iterator[Link]:
    """Gives the links of query, key, value and output the names that PyTorch models use.

    `MultiheadAttention` cannot group its queries, so that form is exported under Llama's names.
    """
    for part, (letter, pair) in enumerate(zip("qkvo", links, strict=True)):
        for link, leaf in zip(pair, ("weight", "bias"), strict=True):
            llama: Spelling = (f"{letter}_proj.{leaf}", None)
            spellings = [llama] if grouped and not conv1d else []
            if letter == "o":
                spellings += _spell_output(leaf, conv1d)
            else:
                spellings += _spell_input(letter, leaf, part, packed, conv1d)
            yield dataclasses.replace(link, spellings=(*spellings, llama, ("{}", None)))


def _spell_output(leaf: str, conv1d: bool) -> list[Spelling]:
    layers = ["out_proj", "to_out.0", "proj"]
    return [(f"{name}.{leaf}", None) for name in (["c_proj", *layers] if conv1d else layers)]


def _spell_input(letter: str, leaf: str, part: int, packed: bool, conv1d: bool) -> list[Spelling]:
    spellings: list[Spelling] = []
    if conv1d:
        spellings.append((f"c_attn.{leaf}", part))
    if packed or leaf == "bias":
        spellings.append((f"in_proj_{leaf}", part))
    return [
        *spellings,
        (f"{letter}_proj_{leaf}", None),
        (f"to_{letter}.{leaf}", None),
        (f"qkv.{leaf}", part),
        (f"qkv_proj.{leaf}", part),
    ]


def attention(shapes: Shapes, conv1d: bool = False) -> Iterator[Link]:
    names = ("query.", "key.", "value.", "out.")
    kernels = [_kernel(shapes, f"{at}kernel", 3) for at in names]
    links = [_dense(shapes, at, 2 if at == "out." else 1, conv1d) for at in names]
    return _projections(links, len(set(kernels[:3])) == 1, conv1d, kernels[0][1] != kernels[1][1])


def _recurrent(torch: str | tuple[str, ...], flax: Any, *functions: Any) -> Link:
    """A cell's tensors, which a one-layer `LSTM` or `GRU` module spells with a suffix."""
    return Spelled(torch, flax, *functions, spellings=_OF_A_CELL)  # type: ignore[misc]


def spell_as_layer(link: Link) -> Link:
    """A cell's link, which is to export the names with that suffix."""
    if isinstance(link, Spelled) and link.spellings == _OF_A_CELL:
        return dataclasses.replace(link, spellings=_OF_A_CELL[::-1])
    return link


def _gate_names(shapes: Shapes, side: str, gates: str, leaf: str) -> tuple[str, ...]:
    """Flax has one dense layer for all gates, or one for each. NNX spells `if` as `if_`."""
    if f"dense_{side}.kernel" in shapes:
        return (f"dense_{side}.{leaf}",)
    names = (side + gate for gate in gates)
    return tuple(
        f"{name}_.{leaf}" if f"{name}_.kernel" in shapes else f"{name}.{leaf}" for name in names
    )


def _gate_kernels(shapes: Shapes, gates: str) -> Iterator[Link]:
    for side in "ih":
        names = _gate_names(shapes, side, gates, "kernel")
        yield _recurrent(
            f"weight_{side}h",
            names,
            lambda w, names=names: tuple(np.split(w.T, len(names), axis=1)),
            lambda *kernels: np.concatenate(kernels, axis=1).T,
        )


def _summed_biases(names: tuple[str, ...]) -> Link:
    """PyTorch has two biases for each gate, and only their sum matters."""
    return _recurrent(
        ("bias_ih", "bias_hh"),
        names,
        lambda ih, hh: tuple(np.split(_total(ih, hh), len(names))),
        lambda *biases: (np.concatenate(biases), np.zeros_like(np.concatenate(biases))),
    )


def _total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(np.float64) + b.astype(np.float64)


def lstm(shapes: Shapes) -> Iterator[Link]:
    yield from _gate_kernels(shapes, "ifgo")
    yield _summed_biases(_gate_names(shapes, "h", "ifgo", "bias"))


def _gru_biases(names: tuple[str, ...], apart: str | None) -> Link:
    """The reset gate multiplies the last third of `bias_hh`, so that cannot join the sum."""

    def to_flax(ih: np.ndarray, hh: np.ndarray) -> tuple[np.ndarray, ...]:
        n = len(hh) // 3
        summed = np.split(np.concatenate([_total(ih, hh)[: 2 * n], ih[2 * n :]]), len(names))
        if apart is None and hh[2 * n :].any():
            raise CheckpointError(
                "nnx.GRUCell has no place for the last third of bias_hh. Give it one with "
                "`cell.dense_h = nnx.Linear(hidden, 3 * hidden, rngs=rngs)`."
            )
        return (*summed, hh[2 * n :]) if apart else tuple(summed)

    def to_torch(*biases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ih = np.concatenate(biases[: len(names)])
        hh = np.zeros_like(ih)
        hh[2 * len(ih) // 3 :] = biases[-1] if apart else 0
        return ih, hh

    return _recurrent(
        ("bias_ih", "bias_hh"), (*names, apart) if apart else names, to_flax, to_torch
    )


def gru(shapes: Shapes) -> Iterator[Link]:
    yield from _gate_kernels(shapes, "rzn")
    if "dense_h.bias" in shapes:
        yield from (_recurrent(f"bias_{side}h", f"dense_{side}.bias") for side in "ih")
    else:
        apart = "hn.bias" if "hn.bias" in shapes else None
        yield _gru_biases(_gate_names(shapes, "i", "rzn", "bias"), apart)


def bare(shapes: Shapes) -> Iterator[Link]:
    """Leaves that no link claims keep their names and axes."""
    return iter(())


def equinox_conv(shapes: Shapes, transposed_groups: int | None = None) -> Iterator[Link]:
    def regroup(weight: np.ndarray) -> np.ndarray:  # Its own inverse.
        grouped = weight.reshape(transposed_groups or 1, -1, *weight.shape[1:]).swapaxes(1, 2)
        return _flipped(grouped.reshape(-1, *grouped.shape[2:]))

    convert = regroup if transposed_groups else _same
    yield Link("weight", "weight", convert, convert)
    yield Link("bias", "bias", lambda b: b.reshape(shapes["bias"]), np.ravel)


def equinox_attention(shapes: Shapes) -> Iterator[Link]:
    names = ("query_proj", "key_proj", "value_proj", "output_proj")
    links = [
        [Spelled(f"{at}.{leaf}", f"{at}.{leaf}") for leaf in ("weight", "bias")] for at in names
    ]
    return _projections(links, len({shapes[f"{at}.weight"] for at in names[:3]}) == 1)


def equinox_cell(shapes: Shapes) -> Iterator[Link]:
    yield from (_recurrent(name, name) for name in ("weight_ih", "weight_hh"))
    yield _gru_biases(("bias",), "bias_n") if "bias_n" in shapes else _summed_biases(("bias",))


def equinox_batch_norm(shapes: Shapes, momentum: float) -> Iterator[Link]:
    """Its "batch" mode divides the statistics by `1 - momentum ** count`."""

    def debiased(mean: Any, var: Any, count: Any) -> tuple[Any, ...]:
        share = 1 - momentum ** int(count) if count else 1
        return (mean / share).astype(mean.dtype), (var / share).astype(var.dtype)

    stats = ("running_mean", "running_var")
    yield Link(
        stats,
        ("ema_state_index.0", "ema_state_index.1", "ema_first_time_index"),
        lambda mean, var: (mean, var, np.array(False)),
        lambda mean, var, first_time: (mean, var),
    )
    yield Link(
        stats,
        ("batch_state_index.0", "batch_state_index.1", "batch_counter"),
        lambda mean, var: (mean, var, np.array(2**30)),
        debiased,
    )
    yield _BATCH_COUNT


KINDS: dict[str, Kind] = {
    "linear": linear,
    "gpt2_conv1d": functools.partial(linear, conv1d=True),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "embedding": embedding,
    "norm": norm,
    "offset_norm": offset_norm,
    "attention": attention,
    "gpt2_attention": functools.partial(attention, conv1d=True),
    "lstm": lstm,
    "gru": gru,
    "bare": bare,
}
