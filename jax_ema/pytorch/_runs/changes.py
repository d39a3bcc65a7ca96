"""What `resume` finds to differ from the run in the file, and what the caller has changed."""

from collections.abc import Iterable
from typing import NamedTuple

from jax_ema._base.errors import CheckpointError, listing

# Beside these, `changed=` takes any key of the file's optimizer that is not understood.
NAMES = (
    *("learning_rate", "weight_decay", "betas", "eps", "momentum", "nesterov", "dampening"),
    *("alpha", "maximize", "optimizer", "frozen", "steps", "decay"),
)


class Difference(NamedTuple):
    """`name` is what `changed=` calls it."""

    name: str
    text: str


def require_named(found: list[Difference], changed: str | Iterable[str], keys: set[str]) -> None:
    """`keys` are those of the file's optimizer that are not understood."""
    named = [changed] if isinstance(changed, str) else list(changed)
    if unknown := [name for name in named if name not in NAMES and name not in keys]:
        raise ValueError(f"changed= takes {', '.join(NAMES)}, and not {unknown[0]!r}.")
    if unnamed := [difference for difference in found if difference.name not in named]:
        needed = tuple(dict.fromkeys([*named, *(difference.name for difference in unnamed)]))
        raise CheckpointError(
            "tx would not go on as the run in the file did. `jax-ema inspect` prints the closest "
            f"chain. If you mean to change the run, pass changed={needed}."
            + listing("differences", dict.fromkeys(difference.text for difference in unnamed))
        )


def show_names(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]
