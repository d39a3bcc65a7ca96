"""Puts weights or an adapter over those of a base model."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jax_ema._base.errors import CheckpointError, describe, listing, unpaired
from jax_ema._base.weights import adapters, base_names, dtypes, orientation, ties
from jax_ema._base.weights.adapters import Adapter, Factors
from jax_ema._base.weights.tensors import Tensor, Tensors, cast
from jax_ema._base.weights.weights import Weights

CONVERT_FIRST = (
    "They have Flax's names and axes. Convert them first, with pytorch.from_flax (--model)."
)


def overlay(base: Weights, weights: Weights) -> Weights:
    """The base, with each of the weights in its place. An adapter is folded in.

    Factors change only their own layer, even a tied one. Where PEFT ties them, it stores both.
    """
    adapter, noted = Adapter({}, dict(weights.tensors)), weights._origin.notes
    if adapters.is_adapter(weights) and not adapters.is_adapter(base):
        adapter, noted = adapters.parse(weights.tensors, weights.adapter), {}
    is_unconverted = weights.framework == "jax" and base.framework != "jax"
    homes = _find_homes(adapter, base.tensors, CONVERT_FIRST if is_unconverted else None)
    replaced = {homes[name]: t for name, t in adapter.whole.items() if name in homes}
    layers = {homes[f"{layer}.weight"]: factors for layer, factors in adapter.layers.items()}

    new = replaced | _follow_ties(adapter, homes, replaced, base.tensors)
    new |= _fold_all(layers, {**base.tensors, **new})
    origin = dataclasses.replace(
        base._origin,
        notes={**base._origin.notes, **noted},
        from_base=frozenset(base.keys() - new.keys()),
    )
    return dataclasses.replace(
        base,
        tensors={**base.tensors, **new},
        role=weights.role,
        count=weights.count,
        settings=weights.settings,
        _origin=origin,
    )


def _find_homes(adapter: Adapter, base: Mapping[str, Tensor], cause: str | None) -> dict[str, str]:
    """Each weight's name in the base. Only the second name of a tie may have none.

    `cause` is why they would not fit, if that is known.
    """
    wanted = {f"{layer}.weight": factors.down for layer, factors in adapter.layers.items()}
    homes = base_names.find_homes(wanted | adapter.whole, base)
    placed = {name: tensor for name, tensor in adapter.whole.items() if name in homes}
    unplaced = {name: tensor for name, tensor in adapter.whole.items() if name not in homes}
    spared = {*homes, *(ties.find_twins(unplaced, placed).keys() - wanted.keys())}
    strays = {name: t for name, t in (wanted | unplaced).items() if name not in spared}
    _require_fit(strays, placed, homes, base, cause)
    return homes


def _require_fit(
    strays: Tensors,
    placed: Tensors,
    homes: Mapping[str, str],
    base: Mapping[str, Tensor],
    cause: str | None,
) -> None:
    reshaped = [
        f"{name}: {describe(tensor)}, and {describe(base[homes[name]])} in the base"
        for name, tensor in placed.items()
        if tensor.shape != base[homes[name]].shape
    ]
    if not strays and not reshaped:
        return
    free = {name: base[name] for name in base.keys() - homes.values()}
    cause = cause or base_names.explain_strays(strays, 0 < len(strays) <= len(free))
    raise CheckpointError(
        f"These weights do not fit the base. {cause}"
        + unpaired("not in the base", strays, free)
        + listing("different shapes", reshaped)
    )


def _follow_ties(
    adapter: Adapter, homes: Mapping[str, str], replaced: Tensors, base: Mapping[str, Tensor]
) -> Tensors:
    """The new value of each name that is tied to a replaced one. PEFT unties what it copies."""
    rest = {name: tensor for name, tensor in base.items() if name not in replaced}
    twins = ties.find_twins(rest, {name: base[name] for name in replaced})
    given_as = {home: name for name, home in homes.items()}
    return {
        name: replaced[twin]
        for name, twin in twins.items()
        if not _is_trained_copy(adapter, given_as[twin], base[twin])
    }


def _is_trained_copy(adapter: Adapter, name: str, original: Tensor) -> bool:
    if adapter.copied is None and not adapter.whole[name].equals(original):
        raise CheckpointError(
            f"The base ties {name} to another weight, and it is unknown whether the run kept that "
            "tie. Pass adapter_config= (--adapter-config), the run's adapter_config.json."
        )
    return adapter.is_copied(name)


def _fold_all(layers: Mapping[str, Factors], base: Mapping[str, Tensor]) -> Tensors:
    transposed = orientation.find_transposed(layers, base)
    folded = {}
    for name, factors in layers.items():
        folded[name] = _fold(name, base[name], factors, name in transposed)
        if factors.bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in base:
                raise CheckpointError(f"The adapter has a bias for {name}, and the base has none.")
            folded[bias] = _add_bias(bias, base[bias], factors)
    return folded


def _fold(name: str, weight: Tensor, factors: Factors, is_transposed: bool) -> Tensor:
    down, up = factors.down, factors.up
    shape = (up.shape[0], *down.shape[1:])
    has_rank = up.size == up.shape[0] * factors.rank
    if (shape[::-1] if is_transposed else shape) != weight.shape or not has_rank:
        raise CheckpointError(
            f"The factors {describe(up)} and {describe(down)} do not make {name}, which is "
            f"{describe(weight)}. Pass the model that the run started from."
        )

    def load() -> np.ndarray:
        total = _widen(weight)
        a, b = (_widen(t).astype(total.dtype).reshape(t.shape[0], -1) for t in (down, up))
        change = a.T @ b.T if is_transposed else b @ a
        change *= factors.scale
        total += change.reshape(weight.shape)
        return cast(name, total, weight.dtype)

    return Tensor(weight.dtype, weight.shape, load)


def _add_bias(name: str, bias: Tensor, factors: Factors) -> Tensor:
    def load(extra: Tensor) -> np.ndarray:
        return cast(name, _widen(bias) + factors.scale * _widen(extra), bias.dtype)

    return Tensor(bias.dtype, bias.shape, functools.partial(load, factors.bias or bias))


def _widen(tensor: Tensor) -> np.ndarray:
    if not dtypes.is_float(tensor.dtype) or tensor.dtype.itemsize == 1:
        raise CheckpointError(
            f"A quantised weight ({tensor.dtype}) cannot take an adapter. Pass the base in floats."
        )
    return tensor.load().astype("f8" if tensor.dtype.itemsize == 8 else "f4")
