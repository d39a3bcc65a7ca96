"""How the run that is restored differs from the one that was saved."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling.selecting import Patterns

Leaves = dict[Path, Any]


@dataclasses.dataclass(frozen=True)
class Adoption:
    """An average that a run kept by itself, on its way into the links of `like`.

    Attributes:
        location: Its holder in the checkpoint, with dots between the levels.
        count: The calls that it has seen.
        load: Given the leaves of one average of a link and its name, gives their values.
    """

    location: str
    count: int
    load: Callable[[Leaves, str], Leaves]


@dataclasses.dataclass(frozen=True)
class Changes:
    """All but the last two are `restore`'s arguments.

    `find_other_average` gives the location of an average that the run kept by itself, if any.
    """

    init_ema_from: str | None = None
    ema_into: str | Mapping[str, str] | None = None
    ignore: str | Iterable[str] = ()
    fresh: Patterns = ()
    resized: Patterns = ()
    optimizer: bool = True
    online: str | None = None
    adoption: Adoption | None = None
    find_other_average: Callable[[], str | None] = lambda: None

    @property
    def starts_averages(self) -> bool:
        return self.init_ema_from is not None or self.adoption is not None
