"""Runs a PyTorch model, showing each module and each operation to a watcher.

Only here is torch imported, and only once the caller has handed over one of its modules.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_ema._weights.tensors import as_tensor

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


def load_torch() -> Any:
    return importlib.import_module("torch")


def unwrap(model: Any) -> Any:
    if not isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        raise TypeError(f"The first argument is the PyTorch module, not a {type(model).__name__}.")
    return getattr(model, "_orig_mod", model)


def find_precision(model: Any) -> float:
    """The coarsest rounding among its weights."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return max((float(load_torch().finfo(dtype).eps) for dtype in dtypes), default=0.0)


def list_tensors(value: Any, key: str = "") -> list[tuple[str, Any]]:
    """The dense tensors among a call's arguments or results, with their keys."""
    if isinstance(value, load_torch().Tensor):
        return [(key, value)] if value.numel() and not (value.is_sparse or value.is_nested) else []
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = vars(value)
    if not isinstance(value, Mapping | tuple | list):
        return []
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [found for k, v in items for found in list_tensors(v, f"{key}.{k}".lstrip("."))]


def locate(tensor: Any) -> int:
    """What a tensor and its views have in common."""
    return int(tensor.untyped_storage().data_ptr())


def as_array(tensor: Any) -> np.ndarray:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.asarray((tensor.float() if is_narrow else tensor).detach().cpu().resolve_conj())


def as_inputs(model: Any, inputs: Any, dtype: Any = None) -> Any:
    """Tensors of the model's own, which it may change in place."""
    torch = load_torch()
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
    if type(inputs) in (tuple, list):
        return type(inputs)(as_inputs(model, item, dtype) for item in inputs)
    if type(inputs) is dict:
        return {key: as_inputs(model, item, dtype) for key, item in inputs.items()}
    if isinstance(inputs, torch.Tensor):
        return inputs.detach().to(dtype if inputs.is_floating_point() else None, copy=True)
    if not hasattr(inputs, "__array__") or isinstance(inputs, np.generic):
        return inputs
    array = as_tensor("an input", inputs).load()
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
    torch, is_busy = load_torch(), False
    dispatch = importlib.import_module("torch.utils._python_dispatch")

    def show(method: Callable[..., None], *args: Any) -> None:
        nonlocal is_busy
        is_busy = True
        try:
            method(*args)
        finally:
            is_busy = False

    def tensors(value: Any) -> list[Any]:
        return [tensor for _, tensor in list_tensors(value)]

    class Mode(dispatch.TorchDispatchMode):  # type: ignore[name-defined]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if is_busy or getattr(func, "is_view", False):
                return func(*args, **kwargs or {})
            name, given = func.overloadpacket.__name__, tensors((args, kwargs))
            show(watcher.prepare, name, given, kwargs or {})
            result = func(*args, **kwargs or {})
            places = {locate(tensor) for tensor in given}
            bits = functools.reduce(operator.or_, map(watcher.lineage.__getitem__, places), 0)
            made = [t for t in tensors(result) if name.endswith("_") or locate(t) not in places]
            watcher.lineage |= {locate(tensor): bits for tensor in made}
            show(watcher.operate, name, given, made, kwargs or {})
            return result

    def enter(name: str, module: Any, args: Any, kwargs: Any) -> None:
        show(watcher.enter, module, tensors((args, kwargs)))
        watcher.stack.append(name)

    def leave(module: Any, args: Any, output: Any) -> None:
        show(watcher.leave, module, tensors(output))
        watcher.stack.pop()

    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), _plain_arithmetic(torch)):
            stack.enter_context(context)
        for name, module in model.named_modules():
            hook = functools.partial(enter, name)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        own = {name: buffer.clone() for name, buffer in model.named_buffers()} | dict(weights or {})
        everything = dict(model.named_parameters()) | own
        inputs = as_inputs(model, tuple(inputs))
        watcher.start(tensors(inputs), everything)
        try:
            with Mode():
                output = torch.func.functional_call(model, own, inputs)
        except Finished:
            return []
    return [(key, as_array(tensor)) for key, tensor in list_tensors(output)]


@contextlib.contextmanager
def _plain_arithmetic(torch: Any) -> Iterator[None]:
    """Full precision, no fused layers, and the same random numbers in every run."""
    precision, is_fast = (
        torch.get_float32_matmul_precision(),
        torch.backends.mha.get_fastpath_enabled(),
    )
    rounds_convolutions = torch.backends.cudnn.allow_tf32
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.mha.set_fastpath_enabled(is_fast)
        torch.backends.cudnn.allow_tf32 = rounds_convolutions
