"""Averaged model weights for JAX.

Each name is imported on first use: training does not load Orbax or Flax, and reading a PyTorch
file does not load JAX.
"""

from typing import TYPE_CHECKING

from jax_ema._base.errors import CheckpointError, EmaWarning
from jax_ema._base.lazy import on_first_use

if TYPE_CHECKING:
    from jax_ema import checkpoint, posthoc, presets, pytorch, schedules
    from jax_ema._base.weights.distances import diff
    from jax_ema._base.weights.sums import merge
    from jax_ema._base.weights.weights import Weights
    from jax_ema._core.link import Averager, averager, ema
    from jax_ema._core.metrics import ema_metrics
    from jax_ema._core.readers import ema_model, ema_params
    from jax_ema._core.setting import set_ema
    from jax_ema._core.state import WeightEmaState
    from jax_ema._core.statistics import update_bn
    from jax_ema._files.reading.reading import read
    from jax_ema._files.reading.views.checkpoint import Checkpoint
    from jax_ema._files.writing.writing import write
    from jax_ema.pytorch._converting.converting import convert

__version__ = "0.3.0"

__all__ = [
    "Averager",
    "Checkpoint",
    "CheckpointError",
    "EmaWarning",
    "WeightEmaState",
    "Weights",
    "averager",
    "checkpoint",
    "convert",
    "diff",
    "ema",
    "ema_metrics",
    "ema_model",
    "ema_params",
    "merge",
    "posthoc",
    "presets",
    "pytorch",
    "read",
    "schedules",
    "set_ema",
    "update_bn",
    "write",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "_core.link": ("Averager", "averager", "ema"),
        "_core.metrics": ("ema_metrics",),
        "_core.readers": ("ema_model", "ema_params"),
        "_core.setting": ("set_ema",),
        "_core.state": ("WeightEmaState",),
        "_core.statistics": ("update_bn",),
        "_files.reading.views.checkpoint": ("Checkpoint",),
        "_files.reading.reading": ("read",),
        "_files.writing.writing": ("write",),
        "pytorch._converting.converting": ("convert",),
        "_base.weights.distances": ("diff",),
        "_base.weights.sums": ("merge",),
        "_base.weights.weights": ("Weights",),
    },
)
