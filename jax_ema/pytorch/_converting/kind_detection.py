"""Tells a layer's kind from its class or, where it has none, from its leaves' names."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema.checkpoint._filling.models import class_names
from jax_ema.pytorch._converting import kinds
from jax_ema.pytorch._converting.kinds import Kind, Shapes


def _always(kind: Kind) -> Callable[[Any], Kind]:
    return lambda layer: kind


def _general(inputs: Any, outputs: Any) -> Kind:
    return functools.partial(
        kinds.linear, inputs=int(np.size(inputs)), outputs=int(np.size(outputs))
    )


_GATES: dict[Kind, tuple[str, ...]] = {
    kinds.lstm: ("ii", "hi", "ig", "hg"),
    kinds.gru: ("ir", "hr", "in", "hn"),
}
_NORMS = ("BatchNorm", "LayerNorm", "GroupNorm", "InstanceNorm", "RMSNorm")
# By package and class name, so that Equinox need not be installed. NNX and Linen share entries.
_CLASSES: dict[str, Callable[[Any], Kind]] = {
    **{f"flax.{name}": _always(kinds.norm) for name in _NORMS},
    "flax.Linear": _always(kinds.linear),
    "flax.Dense": _always(kinds.linear),
    "flax.LinearGeneral": lambda layer: _general(layer.axis, layer.out_features),
    "flax.DenseGeneral": lambda layer: _general(layer.axis, layer.features),
    "flax.Einsum": lambda layer: functools.partial(kinds.einsum, formula=layer.einsum_str),
    "flax.Conv": _always(kinds.conv),
    "flax.ConvTranspose": lambda layer: (
        kinds.conv if layer.transpose_kernel else kinds.conv_transpose
    ),
    "flax.Embed": _always(kinds.embedding),
    "flax.PReLU": _always(kinds.prelu),
    "flax.MultiHeadAttention": _always(kinds.attention),
    "flax.MultiHeadDotProductAttention": _always(kinds.attention),
    "flax.LSTMCell": _always(kinds.lstm),
    "flax.OptimizedLSTMCell": _always(kinds.lstm),
    "flax.GRUCell": _always(kinds.gru),
    "equinox.Conv": _always(kinds.equinox_conv),
    "equinox.ConvTranspose": lambda m: functools.partial(
        kinds.equinox_conv, transposed_groups=m.groups
    ),
    "equinox.BatchNorm": lambda m: functools.partial(kinds.equinox_batch_norm, momentum=m.momentum),
    "equinox.PReLU": _always(kinds.prelu),
    "equinox.MultiheadAttention": _always(kinds.equinox_attention),
    "equinox.LSTMCell": _always(kinds.equinox_cell),
    "equinox.GRUCell": _always(kinds.equinox_cell),
}


def of_class(layer: Any) -> Kind:
    return next(
        (_CLASSES[name](layer) for name in class_names(layer) if name in _CLASSES), kinds.bare
    )


def of_leaves(name: str, shapes: Shapes, is_blind: bool) -> Kind:
    """The kind of a layer that has no class, as in Linen variables, from its leaves' names.

    `is_blind` says that there is no state dict whose shapes would show a mistake.
    """
    if compound := _find_compound_kind(shapes):
        return compound
    kernel = shapes.get("kernel", ())
    if len(kernel) < 2:
        return _find_kernelless_kind(set(shapes))
    if len(kernel) == 2:
        return kinds.linear
    if may_be_transposed(name, kernel) or (is_blind and name.startswith("ConvTranspose_")):
        raise CheckpointError(
            f"its kernel {list(kernel)} fits a Conv and a ConvTranspose alike. Pass "
            'rules=linen_rules(module, *inputs) or kind(name, "conv"); for NNX, pass the '
            "model in place of its state."
        )
    return kinds.conv


def may_be_transposed(name: str, kernel: tuple[int, ...]) -> bool:
    """Whether a layer's name and its kernel's shape fit a Conv and a ConvTranspose alike."""
    return kernel[-1] == kernel[-2] and not name.startswith("Conv_")


def _find_compound_kind(shapes: Shapes) -> Kind | None:
    """Attention and recurrent cells, which are known by their inner layers."""
    if all(len(shapes.get(f"{at}.kernel", ())) == 3 for at in ("query", "key", "value", "out")):
        return kinds.attention
    if "dense_i.kernel" in shapes and len(hidden := shapes.get("dense_h.kernel", ())) == 2:
        return {3 * hidden[0]: kinds.gru, 4 * hidden[0]: kinds.lstm}.get(hidden[1], kinds.bare)
    for kind, gates in _GATES.items():
        if all(f"{gate}.kernel" in shapes for gate in gates):
            return kind
    return None


def _find_kernelless_kind(leaves: set[str]) -> Kind:
    if leaves == {"embedding"}:
        return kinds.embedding
    if leaves == {"negative_slope"}:
        return kinds.prelu
    return kinds.norm if leaves <= {"scale", "bias", "mean", "var"} else kinds.bare
