"""PyTorch checkpoints and models, without PyTorch.

`read`, `write` and `strip_prefixes` need only NumPy. JAX and Flax are imported when a model is
converted.
"""

from typing import TYPE_CHECKING

from jax_ema._layers.kinds import Link
from jax_ema._layers.rules import (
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
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.parts import Part
from jax_ema._layouts.publishing import merge_adapter
from jax_ema._layouts.reading import read
from jax_ema._layouts.writing import LAYOUTS
from jax_ema._layouts.writing import write_file as write
from jax_ema._lazy import on_first_use
from jax_ema._weights.wrappers import strip_prefixes

if TYPE_CHECKING:
    from jax_ema._comparing.comparing import compare
    from jax_ema._comparing.reports import Comparison
    from jax_ema._finding.finding import find_rules
    from jax_ema._layers.tracing import linen_rules
    from jax_ema._porting.converting import from_flax, to_flax
    from jax_ema._porting.exporting import export_run
    from jax_ema._porting.resuming import resume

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
    "within",
    "write",
    "zeros",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "_comparing.comparing": ("compare",),
        "_comparing.reports": ("Comparison",),
        "_finding.finding": ("find_rules",),
        "_layers.tracing": ("linen_rules",),
        "_porting.converting": ("from_flax", "to_flax"),
        "_porting.exporting": ("export_run",),
        "_porting.resuming": ("resume",),
    },
)
