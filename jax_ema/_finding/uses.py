"""How the PyTorch model uses each of its weights."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ema._comparing import fingerprints, watching
from jax_ema._comparing.watching import as_array, locate
from jax_ema._weights import folds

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
    torch, found = watching.load_torch(), {}
    generator = torch.Generator().manual_seed(0)
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        is_parameter, leaf = isinstance(tensor, torch.nn.Parameter), name.rpartition(".")[2]
        is_matrix = sum(size > 1 for size in tensor.shape) > 1
        is_layers = ("weight" in leaf or "bias" in leaf) and id(tensor) not in tables
        is_free = (
            is_layers or tensor.min() == tensor.max() or (tensor.requires_grad and not is_matrix)
        )
        if not (is_parameter and is_free) and not leaf.startswith("running_"):
            probe = tensor.detach().float()
        elif is_matrix:
            probe = torch.randn(tensor.shape, generator=generator) * tensor[0].numel() ** -0.5
        else:
            is_added = "bias" in leaf or "mean" in leaf or not tensor.any()
            probe = torch.rand(tensor.shape, generator=generator) + (-0.5 if is_added else 0.5)
        probe = probe.to(tensor.device)
        found[name] = torch.nn.Parameter(probe, False) if is_parameter else probe
    return found


def read_state(model: Any, probes: Mapping[str, Any]) -> dict[str, Any]:
    """The model's state dict, with the probes in place of its weights."""
    own = {id(t): k for k, t in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True).items()
    return {k: probes.get(own.get(id(t), ""), t) for k, t in state if hasattr(t, "dtype")}


class UseRecorder(watching.Watcher):
    """`uses` has the names of the state dict that the inputs reach."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.uses: dict[str, Use] = {}
        self._tensors: dict[int, Any] = {}
        self._names: dict[int, list[str]] = collections.defaultdict(list)  # Several, if tied.
        self._bits: dict[int, int] = {}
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
        for bits in lineages if met else ():
            while bits and not bits & _INPUT:
                bit = bits & -bits
                self.uses.setdefault(self._name(bit), Use(len(self.uses), bit, met))
                bits ^= bit

    def _name(self, bit: int) -> str:
        """Of a tied weight's names, the one in the module that is running."""
        names = self._names[bit]
        return next((name for name in names if name.rpartition(".")[0] == self.stack[-1]), names[0])

    def operate(self, name: str, inputs: list[Any], outputs: list[Any], options: Any) -> None:
        if name not in watching.PRODUCTS:
            return
        is_conv = name == "convolution"
        operand, matrix = inputs[:2] if is_conv else inputs[-2:]
        bit, bias = self.lineage[locate(matrix)], inputs[2:] if is_conv else inputs[:-2]
        if bit not in self._names or not self.lineage[locate(operand)] & _INPUT:
            return
        use, weight = self.uses[self._name(bit)], self._tensors[bit]
        product = outputs[0].movedim(1, -1) if is_conv else outputs[0]
        count, start = product.shape[-1], 0
        axis = int(weight.shape[0] != count) if is_conv else int(matrix.stride(-2) != 1)
        if weight.ndim < 2 or (weight.ndim > 2 and not is_conv) or use.axis not in (None, axis):
            return
        if locate(matrix) == locate(weight):
            start = (matrix.storage_offset() - weight.storage_offset()) // weight.stride(axis)
        energies = np.full(weight.shape[axis], np.nan) if use.energies is None else use.energies
        if start + count <= len(energies) and np.isnan(energies[start]):
            product = (product - bias[0] if bias else product).reshape(-1, count)
            energies[start : start + count] = as_array(product.square().sum(0))
            use.axis, use.energies = axis, energies
            use.operands.append(fingerprints.take(as_array(operand)))
