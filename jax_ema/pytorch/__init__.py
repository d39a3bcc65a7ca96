"""PyTorch checkpoints and models, without PyTorch.

`read`, `write` and `strip_prefixes` need only NumPy. JAX and Flax are imported when a model is
converted, and PyTorch when it is asked for its own tensors.
"""

from typing import TYPE_CHECKING

from jax_ema._base.lazy import on_first_use
from jax_ema._base.weights.wrappers import strip_prefixes
from jax_ema._files.reading.reading import read
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.reading.views.parts import Part
from jax_ema._files.writing.bases import merge_adapter
from jax_ema._files.writing.writing import LAYOUTS, write
from jax_ema.pytorch._converting.kinds import Link
from jax_ema.pytorch._converting.rules import (
    Rule,
    flatten,
    fuse,
    ignore,
    kind,
    lora,
    rearrange,
    rename,
    reorder,
    split,
    stack,
    tie,
    within,
    zeros,
)
from jax_ema.pytorch._converting.torch_state import to_torch

if TYPE_CHECKING:
    from jax_ema.pytorch._compare.comparing import compare
    from jax_ema.pytorch._compare.comparison import Comparison
    from jax_ema.pytorch._converting.converting import from_flax, to_flax
    from jax_ema.pytorch._converting.linen_tracing import linen_rules
    from jax_ema.pytorch._find_rules.finding import find_rules
    from jax_ema.pytorch._runs.exporting import export_run
    from jax_ema.pytorch._runs.resuming import resume

__all__ = [
    "LAYOUTS",
    "Checkpoint",
    "Comparison",
    "Link",
    "Part",
    "Rule",
    "compare",
    "export_run",
    "find_rules",
    "flatten",
    "from_flax",
    "fuse",
    "ignore",
    "kind",
    "linen_rules",
    "lora",
    "merge_adapter",
    "read",
    "rearrange",
    "rename",
    "reorder",
    "resume",
    "split",
    "stack",
    "strip_prefixes",
    "tie",
    "to_flax",
    "to_torch",
    "within",
    "write",
    "zeros",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "pytorch._compare.comparing": ("compare",),
        "pytorch._compare.comparison": ("Comparison",),
        "pytorch._find_rules.finding": ("find_rules",),
        "pytorch._converting.linen_tracing": ("linen_rules",),
        "pytorch._converting.converting": ("from_flax", "to_flax"),
        "pytorch._runs.exporting": ("export_run",),
        "pytorch._runs.resuming": ("resume",),
    },
)
