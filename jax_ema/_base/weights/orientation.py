"""Which of an adapter's layers keep their inputs first, as an embedding and GPT-2's Conv1D do.

A shape tells, unless it is square. PEFT stores one `fan_in_fan_out` for all the layers, and sets it
by the last one that it met.
"""

import collections
from collections.abc import Mapping

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.adapters import Factors
from jax_ema._base.weights.tensors import Tensor

_CONV1D_NAMES = {"c_attn", "q_attn", "c_proj", "c_fc"}  # All that transformers has.


def find_transposed(layers: Mapping[str, Factors], base: Mapping[str, Tensor]) -> set[str]:
    """`layers` are by the name of their weight in the base."""
    transposed = {name for name, factors in layers.items() if factors.is_embedding}
    known = _read_shapes({k: f for k, f in layers.items() if not f.is_embedding}, base)
    for name, answer in known.items():
        if answer or (answer is None and _settle(name, layers[name], known, base)):
            transposed.add(name)
    return transposed


def _read_shapes(
    layers: Mapping[str, Factors], base: Mapping[str, Tensor]
) -> dict[str, bool | None]:
    """For each matrix, what its own shape says, or else that of another layer of its kind."""
    matrices = [name for name in layers if len(base[name].shape) == 2]
    by_kind = _read_kinds(layers, matrices, base)
    known = {name: by_kind.get(_find_kind(name)) for name in matrices}
    for name in matrices:
        if _is_oblong(base[name]):
            known[name] = _is_transposed(base[name], layers[name].up)
    return known


def _is_oblong(weight: Tensor) -> bool:
    return len(set(weight.shape)) == len(weight.shape) == 2


def _is_transposed(weight: Tensor, outputs: Tensor) -> bool:
    """`outputs` has one row for each of the layer's outputs."""
    return weight.shape[:1] != outputs.shape[:1]


def _find_kind(name: str) -> str:
    """Layers of one name are of one class. A number in a list says nothing."""
    last = name.removesuffix(".weight").rpartition(".")[2]
    if last in _CONV1D_NAMES:
        return "c_*"
    return name if last.isdigit() else last


def _find_bias(name: str, base: Mapping[str, Tensor]) -> Tensor | None:
    return base.get(name.removesuffix("weight") + "bias")


def _read_kinds(
    layers: Mapping[str, Factors], matrices: list[str], base: Mapping[str, Tensor]
) -> dict[str, bool]:
    """For each kind whose oblong layers agree, by their factors or their biases."""
    outputs = {name: _find_bias(name, base) for name in base if name.endswith(".weight")}
    outputs |= {name: layers[name].up for name in matrices}
    seen = collections.defaultdict(set)
    for name, rows in outputs.items():
        if rows and _is_oblong(base[name]):
            seen[_find_kind(name)].add(_is_transposed(base[name], rows))
    return {kind: answers.pop() for kind, answers in seen.items() if len(answers) == 1}


def _settle(
    name: str, factors: Factors, known: Mapping[str, bool | None], base: Mapping[str, Tensor]
) -> bool:
    """By the flag, unless another layer may have set it."""
    flag = bool(factors.settings.get("fan_in_fan_out"))

    def is_named_as_flagged(layer: str) -> bool:
        return (_find_kind(layer) == "c_*") == flag

    is_anothers = not is_named_as_flagged(name) and any(map(is_named_as_flagged, known))
    if not is_anothers and (not flag) not in known.values():
        return flag
    if _find_bias(name, base) is None:
        return False  # A Conv1D always has one.
    raise CheckpointError(
        f"The adapter may mix Linear and Conv1D layers, and {name} is square, so its axes "
        "are unknown. Load the adapter with PEFT, and use merge_and_unload."
    )
