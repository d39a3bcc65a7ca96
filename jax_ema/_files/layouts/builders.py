"""What each library's own loader expects to find in a file."""

import dataclasses
from typing import Any

import numpy as np

from jax_ema._base.errors import ArgumentError, CheckpointError
from jax_ema._base.weights.tensors import Tensor, Tensors, as_tensor
from jax_ema._base.weights.weights import Weights
from jax_ema._files.layouts import parameter_lists, torch_finders
from jax_ema._files.optimizers import chain_source

# Its loader refuses 0 for 0.0, and the reverse.
_DIFFUSERS_TYPES = {"decay": float, "min_decay": float, "update_after_step": int}


@dataclasses.dataclass(frozen=True)
class Export:
    """What `write` was given. `listed` is the names of the average, in a layout that loses them."""

    layout: str
    ema: Tensors
    online: Tensors | None
    count: int | None
    settings: dict[str, Any]
    listed: list[str] | None

    def counter(self) -> int:
        assert self.count is not None  # The table says which layouts need one.
        return self.count

    def decay(self) -> float:
        if (decay := chain_source.AverageRule.of(None, self.settings).decay) is None:
            raise CheckpointError(
                f"The {self.layout} layout stores a decay that replaces the loader's, and none is "
                """known. Pass settings={"decay": ...} (convert's --decay)."""
            )
        return float(decay)

    def parameter_list(self) -> list[Tensor]:
        return [self.ema[name] for name in self.listed or ()]

    def trained(self, key: str) -> dict[str, Tensors]:
        return {} if self.online is None else {key: self.online}


def _add_prefix(prefix: str, tensors: Tensors | None) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in (tensors or {}).items()}


def _scalars(**values: np.generic) -> Tensors:
    return {name: as_tensor(name, np.array(value)) for name, value in values.items()}


def plain(export: Export) -> Any:
    if export.online is not None:
        raise ArgumentError(
            'The "plain" layout holds one set of weights. Omit online=, or choose a layout for '
            'both, such as "dit".'
        )
    return export.ema


def dit(export: Export) -> Any:
    return export.trained("model") | {"ema": export.ema}


def timm(export: Export) -> Any:
    return export.trained("state_dict") | {"state_dict_ema": export.ema, "version": 2}


def ema_pytorch(export: Export) -> Any:
    return (
        _scalars(initted=np.True_, step=np.int64(export.counter()))
        | _add_prefix("online_model", export.online)
        | _add_prefix("ema_model", export.ema)
    )


def averaged_model(export: Export) -> Any:
    state = _scalars(n_averaged=np.int64(export.counter())) | _add_prefix("module", export.ema)
    return state if export.online is None else export.trained("model") | {"model_ema": state}


def diffusers(export: Export) -> Any:
    settings = {k: v for k, v in export.settings.items() if k in torch_finders.DIFFUSERS_SETTINGS}
    settings |= {k: exact(settings[k]) for k, exact in _DIFFUSERS_TYPES.items() if k in settings}
    shadows = export.parameter_list()
    state = {"optimization_step": export.counter(), "shadow_params": shadows}
    return settings | state | export.trained("model")


def torch_ema(export: Export) -> Any:
    return {
        "decay": export.decay(),
        "num_updates": export.count if export.settings.get("use_num_updates", True) else None,
        "shadow_params": export.parameter_list(),
        "collected_params": None,
    } | export.trained("model")


def lit_ema_names(average: Weights, online: Weights | None) -> list[str]:
    """Stable Diffusion averages its child `model`. The rest of the module has no average."""
    names = parameter_lists.choose(average)
    child = [name for name in names if name.startswith("model.")]
    trained = {} if online is None else online.tensors
    rest = (name for name in names if not name.startswith("model."))
    unaveraged = (k in trained and trained[k].identity == average.tensors[k].identity for k in rest)
    return child if child and trained and all(unaveraged) else names


def lit_ema(export: Export) -> Any:
    averaged, online = export.listed or [], export.online
    scope = "model." if online and all(name.startswith("model.") for name in averaged) else ""
    dot_free = {name.removeprefix(scope).replace(".", ""): export.ema[name] for name in averaged}
    counting = export.count is not None and export.settings.get("use_num_updates", True)
    if counting and export.counter() >= 2**31:
        raise CheckpointError(
            f"LitEma keeps its count in 32 bits, which cannot hold {export.count}. Pass "
            "count=2**31 - 1, which gives the same decay, or choose another layout."
        )
    state = _scalars(
        decay=np.float32(export.decay()), num_updates=np.int32(export.counter() if counting else -1)
    )
    if len(state | dot_free) < len(state) + len(averaged):
        raise CheckpointError(
            "Two of these weights have the same name once LitEma deletes the dots, so its layout "
            "cannot hold them. Choose another layout."
        )
    state |= dot_free
    return state if online is None else {"state_dict": online | _add_prefix("model_ema", state)}


def lightning(export: Export) -> Any:
    return {
        "epoch": 0,
        "global_step": 0,
        "pytorch-lightning_version": "2.6.0",
        "state_dict": export.ema,
        "averaging_state": _scalars(n_averaged=np.int64(export.counter())),
        "callbacks": {},  # Without this key, Lightning never shows the file to its callbacks.
        "optimizer_states": [],
        "lr_schedulers": [],
    } | export.trained("current_model_state")
