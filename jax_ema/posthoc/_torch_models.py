"""Puts an average into a copy of a PyTorch module or state dict, and renews its statistics."""

import copy
import importlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax_ema._base.errors import ArgumentError
from jax_ema._base.frameworks import get_class, is_torch
from jax_ema._base.weights.weights import Weights
from jax_ema._core.statistics import EMPTY_BATCHES, Forward
from jax_ema.pytorch._converting.torch_state import to_torch


def is_module_or_state_dict(like: Any) -> bool:
    if is_torch(like, "Module") or isinstance(like, Weights):
        return True
    tensor = get_class("torch", "Tensor")
    return isinstance(like, Mapping) and any(isinstance(value, tensor) for value in like.values())


def fill_copy(like: Any, weights: Weights) -> Any:
    """A module in evaluation mode, or a state dict. It has the types and devices of `like`."""
    state = to_torch(weights, like)
    if not is_torch(like, "Module"):
        return state if isinstance(like, Weights) else _place_as(like, state)
    module = _copy(like)
    is_empty = any(parameter.is_meta for parameter in module.parameters())
    module.load_state_dict(
        _place_as(like.state_dict(), state) if is_empty else state, True, is_empty
    )
    return module.eval()


def _place_as(like: Mapping[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    for name, old in like.items():
        if isinstance(old, get_class("torch", "Tensor")):
            state[name] = state[name].to("cpu" if old.is_meta else old.device, old.dtype)
    return state


def _copy(module: Any) -> Any:
    """`deepcopy` refuses a tensor that was computed from a parameter, as `weight_norm`'s is."""
    attributes = itertools.chain.from_iterable(vars(layer).values() for layer in module.modules())
    tensors = (value for value in attributes if isinstance(value, get_class("torch", "Tensor")))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in tensors if not t.is_leaf})


def make_renewer(batches: Iterable[Any], forward: Forward | None) -> Callable[[Any], Any]:
    """`update_bn`, in place. Each call shuffles alike, so a module can be made again exactly."""
    torch = importlib.import_module("torch")
    random_state = torch.get_rng_state()

    def renew(module: Any) -> Any:
        runner = torch.nn.ModuleList([module])
        runner.forward = lambda batch: (forward or _run_input)(module, batch)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            torch.optim.swa_utils.update_bn(([batch] for batch in batches), runner)
        _require_renewed(module)
        return module.eval()

    return renew


def _run_input(module: Any, batch: Any) -> None:
    """As PyTorch's `update_bn` does, it takes the first of an input and its labels."""
    given = batch[0] if isinstance(batch, list | tuple) else batch
    if isinstance(given, get_class("torch", "Tensor")):
        given = given.to(next(itertools.chain(module.parameters(), module.buffers())).device)
    module(given)


def _require_renewed(module: Any) -> None:
    """`update_bn` has reset the statistics, so without a batch they would be 0 and 1."""
    kind = get_class("torch.nn.modules.batchnorm", "_BatchNorm")
    norms = [one for one in module.modules() if isinstance(one, kind) and one.track_running_stats]
    if norms and not any(norm.num_batches_tracked for norm in norms):
        raise ArgumentError(
            f"No batch reached a batch norm in training mode. Perhaps {EMPTY_BATCHES}"
        )
