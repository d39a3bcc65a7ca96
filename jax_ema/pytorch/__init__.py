"""PyTorch checkpoints and models, without PyTorch.

`read`, `write` and `strip_prefixes` need only NumPy. JAX and Flax are imported when a model is
converted.
"""

from typing import TYPE_CHECKING

from jax_ema._lazy import on_first_use

if TYPE_CHECKING:
    from jax_ema.pytorch._converting import from_flax, to_flax
    from jax_ema.pytorch._layers.kinds import Link
    from jax_ema.pytorch._layers.rules import (
        Rule,
        flatten,
        ignore,
        kind,
        rename,
        split,
        stack,
        tie,
        within,
    )
    from jax_ema.pytorch._layers.tracing import linen_rules
    from jax_ema.pytorch._names import strip_prefixes
    from jax_ema.pytorch._reading import Checkpoint, read
    from jax_ema.pytorch._resuming import resume
    from jax_ema.pytorch._writing import write

__all__ = [
    "Checkpoint",
    "Link",
    "Rule",
    "flatten",
    "from_flax",
    "ignore",
    "kind",
    "linen_rules",
    "read",
    "rename",
    "resume",
    "split",
    "stack",
    "strip_prefixes",
    "tie",
    "to_flax",
    "within",
    "write",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "_converting": ("from_flax", "to_flax"),
        "_layers.kinds": ("Link",),
        "_layers.rules": (
            "Rule",
            "flatten",
            "ignore",
            "kind",
            "rename",
            "split",
            "stack",
            "tie",
            "within",
        ),
        "_layers.tracing": ("linen_rules",),
        "_names": ("strip_prefixes",),
        "_reading": ("Checkpoint", "read"),
        "_resuming": ("resume",),
        "_writing": ("write",),
    },
)
