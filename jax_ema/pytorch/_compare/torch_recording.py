"""Records a fingerprint of what goes into and comes out of each PyTorch module."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jax_ema.pytorch._compare import fingerprints, torch_watching
from jax_ema.pytorch._compare.torch_watching import as_array, locate

_WEIGHTED = 1  # In a lineage. Event number n has the bit `2 << n`.
_EPSILONS = ("eps", "variance_epsilon", "epsilon")
_GELUS = {"erf": -0.045500, "tanh": -0.045402, "sigmoid": -0.064341}  # Each form's value at -2.


@dataclasses.dataclass
class Event:
    """A value in the PyTorch model.

    Attributes:
        module: Whose code made it.
        reader: The module that takes it, if it is no module's output.
        pieces: The sizes and fingerprints of the parts that a port may compute apart.
        lineage: The bits of the events that it was computed from.
        source: The event that was its module's input.
        settings: What is known about how it was made: epsilon, gelu, padding or training.
        is_side: It is made without weights and no weighted layer takes it, as a rotary table.
    """

    module: str
    reader: str | None
    size: int
    fingerprint: np.ndarray
    pieces: list[list[tuple[int, np.ndarray]]]
    lineage: int
    source: int | None
    settings: dict[str, Any]
    is_side: bool

    @property
    def ancestors(self) -> int:
        """With the bit `1 << n` for event number n."""
        return self.lineage >> 1


class Recorder(torch_watching.Watcher):
    """With a `jitter`, every operation is off by about one rounding, and products by that much.

    How far that moves a value is how far a right port may differ there.
    """

    def __init__(
        self,
        advance: Callable[[], object] = lambda: None,
        jitter: float | None = None,
        only: int | None = None,
    ) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.precision = 0.0
        self.value = np.zeros(0)  # That of event number `only`, at which the run stops.
        self._advance, self._jitter, self._only = advance, jitter, only
        self._known: dict[int, dict[Any, int]] = collections.defaultdict(dict)
        self._makers: dict[int, str] = {}
        self._sources: list[int | None] = []
        self._operand: int | None = None
        self._is_random = False
        self._noise = np.random.default_rng(0).standard_normal(2**16 + 1, np.float32)

    def start(self, inputs: list[Any], weights: Mapping[str, Any]) -> None:
        is_parameter = lambda t: isinstance(t, torch_watching.load_torch().nn.Parameter)  # noqa: E731
        self.lineage |= {locate(t): _WEIGHTED for t in weights.values() if is_parameter(t)}

    def enter(self, module: Any, inputs: list[Any]) -> None:
        source = None
        if inputs and not any(True for _ in module.children()):
            source = self._record(inputs[0], self._makers.get(locate(inputs[0]), ""), "?")
            if source is not None and any(True for _ in module.parameters()):
                self.events[source].is_side = False
        self._sources.append(source)

    def leave(self, module: Any, outputs: list[Any]) -> None:
        source, name = self._sources.pop(), self.stack[-1]
        if source is not None and self.events[source].reader == "?":
            self.events[source].reader = name
        settings = _read_settings(module)
        for tensor in outputs[:2]:
            number = self._record(tensor, name, None, source, _list_cuts(module, tensor))
            if number is not None and number != source:
                self.events[number].settings |= settings
            elif number is not None and "Dropout" in type(module).__name__:
                self.events[number].settings["dropout"] = name
        self._advance()

    def prepare(self, name: str, inputs: list[Any], options: Mapping[str, Any]) -> None:
        if name == "gelu":
            maker = self._makers.get(locate(inputs[0]), "")
            self._operand = self._record(inputs[0], maker, self.stack[-1])

    def operate(self, name: str, inputs: list[Any], outputs: list[Any], options: Any) -> None:
        self._is_random |= name in ("bernoulli_", "bernoulli", "native_dropout")
        for tensor in outputs:
            self._known.pop(locate(tensor), None)
            self._makers[locate(tensor)] = self.stack[-1] if self.stack else ""
            if tensor.is_floating_point():
                self._disturb(tensor, name in torch_watching.PRODUCTS)
        if name == "gelu":
            number = self._record(outputs[0], self.stack[-1], None, self._operand)
            form = "tanh" if options.get("approximate") == "tanh" else "erf"
            self.events[number or 0].settings["gelu"] = form

    def _disturb(self, tensor: Any, is_product: bool) -> None:
        torch = torch_watching.load_torch()
        step = torch.finfo(tensor.dtype).eps
        self.precision = max(self.precision, step * is_product)
        if self._jitter is None or not tensor.is_contiguous():
            return
        flat = tensor.view(-1)
        for at in range(0, len(flat), len(self._noise)):
            chunk = flat[at : at + len(self._noise)]
            self._noise = np.roll(self._noise, 7919)
            noise = torch.from_numpy(self._noise[: len(chunk)]).to(chunk.device)
            size = chunk.abs().float()
            if is_product:  # Its error goes by the terms, however small their sum.
                size = (size + size.square().mean().sqrt()) * max(self._jitter / step, 1)
            # Whole numbers are exact, and may serve as indices or masks.
            chunk.copy_(torch.where(chunk == chunk.round(), chunk, chunk + size * noise * step / 2))

    def _record(
        self,
        tensor: Any,
        module: str,
        reader: str | None,
        source: int | None = None,
        cuts: Iterable[list[int]] = (),
    ) -> int | None:
        if not tensor.is_floating_point():
            return None
        place, view = locate(tensor), (tensor.storage_offset(), tensor.numel())
        if view not in self._known[place]:
            number = self._known[place][view] = len(self.events)
            is_wanted = self._only in (None, number)
            array, cuts = (as_array(tensor), cuts) if is_wanted else (np.zeros(1), ())
            pieces = [
                [(p.size, fingerprints.take(p)) for p in np.split(array, at, -1)] for at in cuts
            ]
            lineage, own = self.lineage[place], fingerprints.take(array)
            settings = {"training": "dropout"} if self._is_random else {}
            is_side, self._is_random = not lineage & _WEIGHTED, False
            self.events.append(
                Event(module, reader, array.size, own, pieces, lineage, source, settings, is_side)
            )
            self.lineage[place] |= 2 << number
            if number == self._only:
                self.value = array.copy()
                raise torch_watching.Finished
        return self._known[place][view]


def _list_cuts(module: Any, output: Any) -> list[list[int]]:
    """Where a port might divide this layer: in two, in three, or as grouped queries do."""
    shape: Any = getattr(getattr(module, "weight", None), "shape", ())
    if len(shape) != 2 or not min(shape) < max(shape) <= 8 * min(shape):
        return []
    narrow, wide = sorted(shape)
    cuts = ((wide / 2,), (wide / 3, 2 * wide / 3), (narrow, (narrow + wide) / 2))
    is_output = output.shape[-1:] == (wide,)
    return [list(map(int, own)) for own in set(cuts) if is_output and not any(n % 1 for n in own)]


def _read_settings(module: Any) -> dict[str, Any]:
    classes, found = " ".join(cls.__name__ for cls in type(module).__mro__), dict[str, Any]()
    if "Norm" in classes and (epsilon := _read_epsilon(module)) is not None:
        found["epsilon"] = epsilon
    if "_BatchNorm" in classes and module.running_mean is not None:
        found["training"] = "batch norm" if module.training else False
    if re.search(r"\b(Conv\dd|MaxPool\dd|AvgPool\dd)", classes):
        found["padding"] = module.padding
    if form := _find_gelu_form(module):
        found["gelu"] = form
    return found


def _read_epsilon(module: Any) -> float | None:
    if list(module.children()):
        return None
    values = (getattr(module, key, None) for key in _EPSILONS)
    return next((value for value in values if isinstance(value, float)), None)


def _find_gelu_form(module: Any) -> str | None:
    if "gelu" not in type(module).__name__.lower() or list(module.parameters()):
        return None
    value = module.forward(torch_watching.load_torch().tensor([-2.0, -2.0]))[0].item()
    return next((form for form, known in _GELUS.items() if abs(value - known) < 1e-5), None)
