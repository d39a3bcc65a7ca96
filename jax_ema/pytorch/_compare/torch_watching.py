"""Runs a PyTorch model, showing each module and each operation to a watcher.

Only here is torch imported, and only once the caller has handed over one of its modules. The one
private name of torch that the package uses, its dispatch mode, is in `_make_mode`.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights.tensors import as_tensor

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_PRECISION_SWITCHES = (
    *("cuda.matmul", "cudnn.conv", "cudnn.rnn"),
    *("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"),
)


def load_torch() -> Any:
    return importlib.import_module("torch")


def unwrap(model: Any) -> Any:
    if not is_torch(model, "Module"):
        raise TypeError(f"The first argument is the PyTorch module, not a {type(model).__name__}.")
    return getattr(model, "_orig_mod", model)


def find_precision(model: Any) -> float:
    """The coarsest rounding among its weights."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return max((float(load_torch().finfo(dtype).eps) for dtype in dtypes), default=0.0)


def list_tensors(value: Any, key: str = "") -> list[tuple[str, Any]]:
    """The dense tensors among a call's arguments or results, with their keys."""
    if isinstance(value, load_torch().Tensor):
        return [(key, value)] if _is_dense(value) else []
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = vars(value)
    if not isinstance(value, Mapping | tuple | list):
        return []
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [found for k, v in items for found in list_tensors(v, f"{key}.{k}".lstrip("."))]


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.numel()) and not (tensor.is_sparse or tensor.is_nested)


def _list_bare_tensors(value: Any) -> list[Any]:
    return [tensor for _, tensor in list_tensors(value)]


def locate(tensor: Any) -> int:
    """What a tensor and its views have in common."""
    return int(tensor.untyped_storage().data_ptr())


def as_array(tensor: Any) -> np.ndarray:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.asarray((tensor.float() if is_narrow else tensor).detach().cpu().resolve_conj())


def as_inputs(model: Any, inputs: Any, dtype: Any = None) -> Any:
    """Tensors of the model's own, which it may change in place."""
    if type(inputs) in (tuple, list):
        return type(inputs)(as_inputs(model, item, dtype) for item in inputs)
    if type(inputs) is dict:
        return {key: as_inputs(model, item, dtype) for key, item in inputs.items()}
    if isinstance(inputs, load_torch().Tensor):
        return inputs.detach().to(dtype if inputs.is_floating_point() else None, copy=True)
    if not hasattr(inputs, "__array__") or isinstance(inputs, np.generic):
        return inputs
    return _from_array(model, as_tensor("an input", inputs).load(), dtype)


def _from_array(model: Any, array: np.ndarray, dtype: Any) -> Any:
    torch = load_torch()
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
    if array.dtype.kind in "fV":
        return torch.tensor(array.astype(float), dtype=dtype or like.dtype, device=like.device)
    return torch.tensor(array.astype(int) if array.dtype == "int32" else array, device=like.device)


class Finished(Exception):
    """A watcher has seen enough."""


class Watcher:
    """`lineage` has, for each tensor, the union of the bits of all that it was computed from."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        self.lineage: dict[int, int] = collections.defaultdict(int)

    def start(self, inputs: list[Any], weights: Mapping[str, Any]) -> None: ...

    def enter(self, module: Any, inputs: list[Any]) -> None: ...

    def leave(self, module: Any, outputs: list[Any]) -> None: ...

    def prepare(self, name: str, inputs: list[Any], options: Mapping[str, Any]) -> None: ...

    def operate(self, name: str, inputs: list[Any], outputs: list[Any], options: Any) -> None:
        """`outputs` are the tensors that an operation made or changed, without views."""


def watch(
    model: Any, inputs: Any, watcher: Watcher, weights: Mapping[str, Any] | None = None
) -> list[tuple[str, np.ndarray]]:
    """The model's outputs, with `weights` in place of its own. Its buffers stay as they are."""
    torch, relay = load_torch(), _Relay(watcher)
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), _plain_arithmetic(torch)):
            stack.enter_context(context)
        for name, module in model.named_modules():
            hook = functools.partial(relay.enter, name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(relay.leave))
        own = {name: buffer.clone() for name, buffer in model.named_buffers()} | dict(weights or {})
        inputs = as_inputs(model, tuple(inputs))
        watcher.start(_list_bare_tensors(inputs), dict(model.named_parameters()) | own)
        try:
            with _make_mode(relay):
                output = torch.func.functional_call(model, own, inputs)
        except Finished:
            return []
    return [(key, as_array(tensor)) for key, tensor in list_tensors(output)]


class _Relay:
    """Shows a watcher each module and operation, but for the watcher's own operations."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._is_busy = watcher, False

    def enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        self._show(self._watcher.enter, module, _list_bare_tensors((args, kwargs)))
        self._watcher.stack.append(name)

    def leave(self, module: Any, args: Any, output: Any) -> None:
        self._show(self._watcher.leave, module, _list_bare_tensors(output))
        self._watcher.stack.pop()

    def operate(self, operation: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if self._is_busy or getattr(operation, "is_view", False):
            return operation(*args, **kwargs)
        watcher = self._watcher
        name, given = operation.overloadpacket.__name__, _list_bare_tensors((args, kwargs))
        self._show(watcher.prepare, name, given, kwargs)
        result = operation(*args, **kwargs)
        storages = set(map(locate, given))
        bits = functools.reduce(operator.or_, map(watcher.lineage.__getitem__, storages), 0)
        is_in_place = name.endswith("_")
        made = [t for t in _list_bare_tensors(result) if is_in_place or locate(t) not in storages]
        watcher.lineage |= dict.fromkeys(map(locate, made), bits)
        self._show(watcher.operate, name, given, made, kwargs)
        return result

    def _show(self, method: Callable[..., None], *args: Any) -> None:
        self._is_busy = True
        try:
            method(*args)
        finally:
            self._is_busy = False


def _make_mode(relay: _Relay) -> Any:
    """A context in which each of PyTorch's operations goes through the relay."""
    dispatch = importlib.import_module("torch.utils._python_dispatch")

    class Mode(dispatch.TorchDispatchMode):  # type: ignore[name-defined]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return relay.operate(func, args, kwargs or {})

    return Mode()


@contextlib.contextmanager
def _plain_arithmetic(torch: Any) -> Iterator[None]:
    """Full precision, no fused layers, and the same random numbers in every run."""
    backends = torch.backends
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack:
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        _stop_rounding(torch, stack)
        with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            yield


def _stop_rounding(torch: Any, stack: contextlib.ExitStack) -> None:
    """PyTorch has two sets of switches, and refuses to read the older once the newer was set."""
    owners = []
    for path in _PRECISION_SWITCHES:
        with contextlib.suppress(AttributeError):  # They came with PyTorch 2.9.
            owner = operator.attrgetter(path)(torch.backends)
            if owner.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                owners.append(owner)
    with contextlib.suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False
    for owner in owners:
        owner.fp32_precision = "ieee"
