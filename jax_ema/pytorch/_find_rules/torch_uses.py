"""How the PyTorch model uses each of its weights."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._base.weights import folds
from jax_ema.pytorch._compare import fingerprints, torch_watching
from jax_ema.pytorch._compare.torch_watching import as_array, locate

_INPUT = 1  # In a lineage. Each weight has a bit of its own.


@dataclasses.dataclass
class Use:
    """A weight's first meeting with the inputs.

    Attributes:
        bit: Its own, in `lineage`.
        lineage: The weights that what it meets was computed from.
        axis: For a matrix or a kernel: its axis of outputs.
        operands: The fingerprint of what it multiplies, or one for each of its parts.
        energies: The sum of squares of each output, before any bias.
    """

    order: int
    bit: int
    lineage: int
    axis: int | None = None
    operands: list[np.ndarray] = dataclasses.field(default_factory=list)
    energies: np.ndarray | None = None


def make_probes(model: Any) -> dict[str, Any]:
    """Float32 weights under which any mix-up shows.

    A new model's biases and scales are all alike, and a trained one's may be too small to matter.
    Tables and frozen parameters stay as they are, since a port may compute them.
    """
    torch, found = torch_watching.load_torch(), {}
    generator = torch.Generator().manual_seed(0)
    tables = _list_tables(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        is_parameter, leaf = isinstance(tensor, torch.nn.Parameter), name.rpartition(".")[2]
        is_free = is_parameter and _is_free(tensor, leaf, id(tensor) in tables)
        probe = _draw(tensor, leaf, generator) if is_free or leaf.startswith("running_") else tensor
        found[name] = _as_probe(probe, tensor)
    return found


def list_learned(model: Any) -> set[str]:
    """The parameters that no port can compute: all but the frozen tables."""
    tables = _list_tables(model)
    return {
        name
        for name, tensor in model.named_parameters(remove_duplicate=False)
        if tensor.numel()
        and (
            tensor.requires_grad or _is_free(tensor, name.rpartition(".")[2], id(tensor) in tables)
        )
    }


def _list_tables(model: Any) -> set[int]:
    embedding = torch_watching.load_torch().nn.Embedding
    return {id(m.weight) for m in model.modules() if isinstance(m, embedding)}


def _as_probe(values: Any, like: Any) -> Any:
    parameter = torch_watching.load_torch().nn.Parameter
    probe = values.detach().float().to(like.device)
    return parameter(probe, False) if isinstance(like, parameter) else probe


def _is_matrix(tensor: Any) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def _is_free(parameter: Any, leaf: str, is_table: bool) -> bool:
    """Whether a port must take this parameter from the state dict, and cannot compute it."""
    is_layers = ("weight" in leaf or "bias" in leaf) and not is_table
    is_trained = parameter.requires_grad and (not _is_matrix(parameter) or _is_stack(parameter))
    return bool(is_layers or parameter.min() == parameter.max() or is_trained)


def _is_stack(tensor: Any) -> bool:
    return bool(tensor.ndim == 3 and min(tensor.shape) > 1)


def _draw(like: Any, leaf: str, generator: Any) -> Any:
    """Random values of the size that suits a matrix, a term that is added, or a factor."""
    torch = torch_watching.load_torch()
    if _is_matrix(like):
        inputs = like.shape[-1] if _is_stack(like) and "weight" not in leaf else like[0].numel()
        return torch.randn(like.shape, generator=generator) * inputs**-0.5
    is_added = "bias" in leaf or "mean" in leaf or not like.any()
    return torch.rand(like.shape, generator=generator) + (-0.5 if is_added else 0.5)


def read_state(model: Any, probes: Mapping[str, Any]) -> dict[str, Any]:
    """The model's state dict, with the probes in place of its weights."""
    own = {id(t): k for k, t in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True).items()
    return {k: probes.get(own.get(id(t), ""), t) for k, t in state if hasattr(t, "dtype")}


class UseRecorder(torch_watching.Watcher):
    """`uses` has the names of the state dict that the inputs reach."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.uses: dict[str, Use] = {}
        self._tensors: dict[int, Any] = {}
        self._names: dict[int, list[str]] = collections.defaultdict(list)  # Several, if tied.
        self._bits: dict[int, int] = {}
        self._is_learned = False  # Of the operation that is running.
        folded = {part: name for name, pair in folds.weight_norms(state).items() for part in pair}
        firsts: dict[Any, int] = {}
        for name, tensor in state.items():
            if tensor.numel():
                bit = firsts.setdefault(folded.get(name, locate(tensor)), 2 << len(firsts))
                self._bits[locate(tensor)] = bit
                self._names[bit].append(folded.get(name, name))
                self._tensors[bit] = max(
                    self._tensors.get(bit, tensor), tensor, key=lambda t: t.numel()
                )

    def start(self, inputs: list[Any], weights: Mapping[str, Any]) -> None:
        self.lineage |= self._bits | {locate(tensor): _INPUT for tensor in inputs}

    def prepare(self, name: str, inputs: list[Any], options: Mapping[str, Any]) -> None:
        lineages = [self.lineage[locate(tensor)] for tensor in inputs]
        met = functools.reduce(operator.or_, (bits for bits in lineages if bits & _INPUT), 0)
        self._is_learned = not met and self._projects_learned(name, inputs)
        if self._is_learned:
            met = _INPUT | self.lineage[locate(inputs[-2])]
            lineages = [lineages[-2], *lineages]
        if not met:
            return
        for bits in lineages:
            while bits and not bits & _INPUT:
                bit = bits & -bits
                self.uses.setdefault(self._name(bit), Use(len(self.uses), bit, met))
                bits ^= bit

    def _projects_learned(self, name: str, inputs: list[Any]) -> bool:
        """Whether a layer multiplies something learned, as a query for pooling, and no input."""
        if name not in torch_watching.PRODUCTS or name == "convolution" or len(inputs) < 2:
            return False
        operand, matrix = (self.lineage[locate(tensor)] for tensor in inputs[-2:])
        theirs = [names[0] for bit, names in self._names.items() if bit & operand]
        if not theirs or matrix not in self._names:
            return False
        is_of_layers = all(name.endswith("weight") for name in theirs) and operand in self._names
        is_of_adapter = any("lora" in name.lower() for name in (*theirs, *self._names[matrix]))
        return not is_of_layers and not is_of_adapter

    def _name(self, bit: int) -> str:
        """Of a tied weight's names, the one in the module that is running."""
        names = self._names[bit]
        return next((name for name in names if name.rpartition(".")[0] == self.stack[-1]), names[0])

    def operate(self, name: str, inputs: list[Any], outputs: list[Any], options: Any) -> None:
        if name not in torch_watching.PRODUCTS or len(inputs) < 2 or not outputs:
            return  # An expert that got no token has empty tensors, which are not listed.
        product = _Product.of(name, inputs, outputs[0])
        bit = self.lineage[locate(product.matrix)]
        if self._is_learned:
            self.lineage[locate(outputs[0])] |= _INPUT
        if bit in self._names and (
            self._is_learned or self.lineage[locate(product.operand)] & _INPUT
        ):
            use, weight = self.uses[self._name(bit)], self._tensors[bit]
            axis = product.find_output_axis(weight)
            if axis is not None and use.axis in (None, axis):
                _record(use, weight, axis, product)


@dataclasses.dataclass(frozen=True)
class _Product:
    """A multiplication or a convolution. `result` has the outputs on its last axis."""

    operand: Any
    matrix: Any
    biases: list[Any]
    result: Any
    is_convolution: bool

    @classmethod
    def of(cls, name: str, inputs: list[Any], output: Any) -> "_Product":
        if name == "convolution":
            return cls(inputs[0], inputs[1], inputs[2:], output.movedim(1, -1), True)
        return cls(inputs[-2], inputs[-1], inputs[:-2], output, False)

    def find_output_axis(self, weight: Any) -> int | None:
        if weight.ndim < 2:
            return None
        if self.is_convolution:
            return int(weight.shape[0] != self.result.shape[-1])
        return int(self.matrix.stride(-2) != 1) if weight.ndim == 2 else None


def _record(use: Use, weight: Any, axis: int, product: _Product) -> None:
    """Adds the energies of the outputs that this product gives, which may be only some."""
    count, start = product.result.shape[-1], 0
    if locate(product.matrix) == locate(weight):
        start = (product.matrix.storage_offset() - weight.storage_offset()) // weight.stride(axis)
    energies = np.full(weight.shape[axis], np.nan) if use.energies is None else use.energies
    if start + count <= len(energies) and np.isnan(energies[start]):
        result = product.result - product.biases[0] if product.biases else product.result
        energies[start : start + count] = as_array(result.reshape(-1, count).square().sum(0))
        use.axis, use.energies = axis, energies
        use.operands.append(fingerprints.take(as_array(product.operand)))
