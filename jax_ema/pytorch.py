"""PyTorch checkpoints and models, without PyTorch.

`read`, `write` and `strip_prefixes` need only NumPy. JAX and Flax are imported when a model is
converted.
"""

from typing import TYPE_CHECKING

from jax_ema._convert.kinds import Link
from jax_ema._convert.rules import (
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
from jax_ema._lazy import on_first_use
from jax_ema._read.checkpoint import Checkpoint
from jax_ema._read.parts import Part
from jax_ema._read.reading import read
from jax_ema._weights.wrappers import strip_prefixes
from jax_ema._write.bases import merge_adapter
from jax_ema._write.writing import LAYOUTS, write

if TYPE_CHECKING:
    from jax_ema._compare.comparing import compare
    from jax_ema._compare.comparison import Comparison
    from jax_ema._convert.converting import from_flax, to_flax
    from jax_ema._convert.linen_tracing import linen_rules
    from jax_ema._find_rules.finding import find_rules
    from jax_ema._runs.exporting import export_run
    from jax_ema._runs.resuming import resume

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
        "_compare.comparing": ("compare",),
        "_compare.comparison": ("Comparison",),
        "_find_rules.finding": ("find_rules",),
        "_convert.linen_tracing": ("linen_rules",),
        "_convert.converting": ("from_flax", "to_flax"),
        "_runs.exporting": ("export_run",),
        "_runs.resuming": ("resume",),
    },
)
