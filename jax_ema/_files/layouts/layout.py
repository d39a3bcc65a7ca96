"""What an entry in the table of layouts can say."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax_ema._base.weights.weights import Weights
from jax_ema._files.index.index import Index
from jax_ema._files.layouts.builders import Export
from jax_ema._files.layouts.claims import Claim, Finding

Finder = Callable[[Index], Sequence[Finding]]


def _find_nothing(index: Index) -> list[Finding]:
    return []


@dataclasses.dataclass(frozen=True)
class Layout:
    """A project's way of arranging a checkpoint. No code outside the table tests its name.

    Reading:
        find: The claims that the project's keys make. It gives none for another project's file.
        trees: Whose trees it is looked for in.
        describes: Makes it a general layout, which claims nothing and only gives its name to the
            averages that other evidence has found, if it fits them.

    Checks:
        is_unset_at_zero: With a count of 0, the average holds whatever it was made with.
        overwrites_trained: A save may have the average in place of the trained weights too.
        may_be_plain_mean: It also serves for SWA, so an average called "ema" comes before it.
        is_ours: This package kept the average, so its values need no check and its names stand.

    Counting:
        preset: Its rule in `jax_ema.presets`.
        counts: What its counter counts: every step; only the steps on which the average acts, as
            "strides" if the settings have the stride and else as "updates"; or calls that a script
            may make at any time.

    Writing:
        build: What the project's own loader expects to find in a file.
        needs_count: Its loader takes a count of 0 to mean that the average has yet to begin.
        lists: For a layout that loses the average's names, chooses them from the two copies.
        sole_key: Where it puts weights that are no average, if it can hold those.
        holds: How many copies one write takes: the average with its trained weights, one set of
            weights, or one for each component of a pipeline.
        is_folder: It is a folder, which `write` lays out.
    """

    find: Finder = _find_nothing
    trees: tuple[Literal["pytorch", "jax"], ...] = ("pytorch",)
    describes: Callable[[Index, Sequence[Claim]], bool] | None = None

    is_unset_at_zero: bool = False
    overwrites_trained: bool = False
    may_be_plain_mean: bool = False
    is_ours: bool = False

    preset: str | None = None
    counts: Literal["steps", "strides", "updates", "calls"] = "calls"

    build: Callable[[Export], Any] | None = None
    needs_count: bool = False
    lists: Callable[[Weights, Weights | None], list[str]] | None = None
    sole_key: str | None = None
    holds: Literal["both", "one", "components"] = "both"
    is_folder: bool = False
