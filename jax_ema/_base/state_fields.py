"""The fields of our state and the marks in them, for live states and stored ones alike.

They are a stored format, which docs/formats.md describes.
"""

from typing import Any, NamedTuple

import numpy as np


class StateFields(NamedTuple):
    """`WeightEmaState` without JAX. A pickle has the fields in this order, without their names."""

    count: Any
    weight_ema: dict[str, Any]
    residual: dict[str, Any]
    last_decay: dict[str, Any]
    last_rate: dict[str, Any]
    filled: dict[str, Any]
    filled_residual: dict[str, Any]
    every: Any
    start: Any
    debias: Any
    offload: Any


AVERAGES = "weight_ema"  # The field by which the state is known once its class is lost.
RESIDUALS = "residual"
TREES = (AVERAGES, RESIDUALS)  # The fields that are shaped like the weights.
SETTINGS = ("every", "start", "debias")
# The float32 scalars that a new average has under its name.
FRESH = {"last_decay": 1.0, "last_rate": 0.0, "filled": 0.0, "filled_residual": 0.0}
# The attribute by which the class of an averager's state says that it is in no chain.
IS_AVERAGER = "_is_averager"

# The `offload` field has this dtype when it is on, and bool when it is off. `jax.eval_shape` drops
# values and memory kinds but keeps dtypes, so an abstract state still says where it belongs.
OFFLOADED = np.uint8

# An average that is set in mid-run gets this as its `filled_residual`. It is too small to change a
# rate, and it fades as the set value does, so it tells post-hoc averaging how much of that is left.
SET_MARK = 2.0**-60

# A link's `init` leaves this as `filled_residual`, beside a `filled` of 0. Weights are often loaded
# after `init`, so the copy that it made only holds the place of those of the first call.
# Beside a `filled` of 1, it fades as the initial weights' share of an undebiased average does.
NEW_MARK = -SET_MARK

# Once a mark has faded below this, its field is free to hold the schedule's stride: the calls from
# one on which it acts to the next. The unit is no power of 2, which a fading mark could land on.
FADED = 2.0**-90
STRIDE_UNIT = np.float32(-1e-33)


def is_new(filled: Any, filled_residual: Any) -> Any:
    """Whether an average has yet to take its start."""
    return (filled == 0) & (filled_residual == NEW_MARK)


def decode_stride(filled_residual: float) -> int | None:
    """None while a mark is fading, and if the schedule or the release did not say."""
    if not -FADED < filled_residual < 0:
        return None
    stride = round(filled_residual / float(STRIDE_UNIT))
    return stride if np.float32(stride) * STRIDE_UNIT == np.float32(filled_residual) else None
