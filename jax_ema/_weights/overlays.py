"""Puts weights or an adapter over those of a base model."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np

from jax_ema._errors import CheckpointError, describe, listing, unpaired
from jax_ema._weights import adapters, dtypes, ties
from jax_ema._weights.adapters import Factors
from jax_ema._weights.tensors import Tensor, Tensors, cast
from jax_ema._weights.weights import Weights

# diffusers renames these as it loads its older checkpoints.
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_KOHYA = {"unet": "lora_unet", "text_encoder": "lora_te", "text_encoder_2": "lora_te2"}


def overlay(base: Weights, weights: Weights) -> Weights:
    """The base, with each of the weights in its place. An adapter is folded in."""
    is_adapter = adapters.is_adapter(weights) and not adapters.is_adapter(base)
    adapter = adapters.parse(weights.tensors, weights.adapter) if is_adapter else None
    layers, whole = (adapter.layers, adapter.whole) if adapter else ({}, dict(weights.tensors))
    wanted = {f"{layer}.weight": factors.down for layer, factors in layers.items()} | whole
    homes = find_homes(wanted, base.tensors)
    placed = {name: whole[name] for name in homes if name in whole}
    strays = {name: tensor for name, tensor in wanted.items() if name not in homes}
    for twin in ties.find_twins({k: t for k, t in strays.items() if k in whole}, placed):
        del strays[twin]  # The base stores a tie once.
    reshaped = [
        f"{name}: {describe(tensor)}, and {describe(base.tensors[homes[name]])} in the base"
        for name, tensor in placed.items()
        if tensor.shape != base.tensors[homes[name]].shape
    ]
    if strays or reshaped:
        free = {name: base.tensors[name] for name in base.keys() - homes.values()}
        raise CheckpointError(
            "These weights do not fit the base. Pass the model that the run started from."
            + unpaired("not in the base", dict(list(strays.items())[:20]), free)
            + listing("different shapes", reshaped[:20])
        )
    new = {homes[name]: tensor for name, tensor in placed.items()}
    turned = _find_transposed(layers, {k: base.tensors[homes[f"{k}.weight"]] for k in layers})
    for layer, factors in layers.items():
        name = homes[f"{layer}.weight"]
        new[name] = _fold(name, new.get(name, base.tensors[name]), factors, layer in turned)
        if factors.bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in base:
                raise CheckpointError(f"The adapter has a bias for {layer}, and the base has none.")
            new[bias] = _add_bias(bias, new.get(bias, base.tensors[bias]), factors)
    rest = {name: tensor for name, tensor in base.tensors.items() if name not in new}
    twins = ties.find_twins(rest, {name: base.tensors[name] for name in new})
    tensors = {name: new.get(twins.get(name, name), t) for name, t in base.tensors.items()}
    facts = {"role": weights.role, "count": weights.count, "settings": weights.settings}
    return dataclasses.replace(base, tensors=tensors, **facts)  # type: ignore[arg-type]


def find_homes(names: Collection[str], base: Collection[str]) -> dict[str, str]:
    """Each name's spelling in the base. Either side may have a first segment more.

    A model with a head calls its body `bert` or `transformer`, and a pipeline its model `unet`.
    """
    spellings: dict[str, str] = {}
    for name in base:
        layer, _, leaf = name.rpartition(".")
        block, _, last = layer.rpartition(".")
        first, _, inner = layer.partition(".")
        fused = [
            f"{_KOHYA.get(first, first)}_{inner}",
            f"lora_te1_{inner}" * (first == "text_encoder"),
            f"lora_unet_{layer}",
        ]
        spellings |= {f"{other.replace('.', '_')}.{leaf}": name for other in fused if other}
        spellings[f"{block}.{_OLD_ATTENTION.get(last, last)}.{leaf}"] = name
    spellings |= {name: name for name in base}
    ours, theirs = ({name.partition(".")[0] + "." for name in side} for side in (names, base))
    shifts = [
        ("", ""),
        *((p, "") for p in sorted(ours)[:16]),
        *(("", p) for p in sorted(theirs)[:16]),
    ]

    def match(drop: str, add: str) -> dict[str, str]:
        tried = ((name, add + name.removeprefix(drop)) for name in names)
        found = {name: spellings.get(new) or spellings.get(name) for name, new in tried}
        return {name: home for name, home in found.items() if home}

    options = [match(*shift) for shift in shifts]
    best = max(options, key=lambda option: len(set(option.values())))
    if best is not options[0] and any(len(o) == len(best) and o != best for o in options):
        raise CheckpointError(
            "These weights fit several parts of the base. Put the part's name before each of "
            "theirs, or pass that part as the base."
        )
    return best if len(set(best.values())) == len(best) else options[0]


def _find_transposed(layers: Mapping[str, Factors], base: Tensors) -> set[str]:
    """The layers whose weight has its inputs first, as an embedding and GPT-2's Conv1D do.

    PEFT has one `fan_in_fan_out` for all layers, so it counts only where no shape tells.
    """
    told = {
        layer: base[layer].shape[0] != factors.up.shape[0]
        for layer, factors in layers.items()
        if len(set(base[layer].shape)) == len(base[layer].shape) == 2 and not factors.is_embedding
    }
    by_kind = {layer.rpartition(".")[2]: is_turned for layer, is_turned in told.items()}
    found = set()
    for layer, factors in layers.items():
        flag = bool(factors.settings.get("fan_in_fan_out")) and len(base[layer].shape) == 2
        is_turned = factors.is_embedding or told.get(layer, by_kind.get(layer.rpartition(".")[2]))
        if is_turned is None and len(base[layer].shape) == 2 and (not flag) in told.values():
            if len(set(told.values())) > 1:
                raise CheckpointError(
                    f"The base mixes Linear and Conv1D layers, and {layer} is square, so its axes "
                    "are unknown. Load the adapter with PEFT, and use merge_and_unload."
                )
            is_turned = not flag
        found |= {layer} if (flag if is_turned is None else is_turned) else set()
    return found


def _fold(name: str, weight: Tensor, factors: Factors, is_turned: bool) -> Tensor:
    down, up = factors.down, factors.up
    shape = (up.shape[0], *down.shape[1:])
    if (shape[::-1] if is_turned else shape) != weight.shape or up.size != up.shape[
        0
    ] * factors.rank:
        raise CheckpointError(
            f"The factors {describe(up)} and {describe(down)} do not make {name}, which is "
            f"{describe(weight)}. Pass the model that the run started from."
        )

    def load() -> np.ndarray:
        total = _widen(weight)
        a, b = (_widen(t).astype(total.dtype).reshape(t.shape[0], -1) for t in (down, up))
        change = a.T @ b.T if is_turned else b @ a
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
