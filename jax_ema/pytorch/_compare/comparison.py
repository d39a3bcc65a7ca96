"""The result of `compare`."""

import dataclasses
from typing import NamedTuple

from jax_ema._base.errors import printable_lines


class Row(NamedTuple):
    label: str
    distance: float
    verdict: str


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Whether a port matches its PyTorch model and, if not, where they part. Print it.

    Attributes:
        ok: The outputs agree element by element, a wrong port's would not, and no setting is known
            to differ.
        first: The dotted name of the PyTorch module where they part, or None.
        line: The `file:line` of the port's code at that place, or None.
        cause: The likely cause, or None.
        error: The outputs' largest difference, as a share of the element's plus the typical size.
        tolerance: The most that rounding explains, or the caller's own limit.
    """

    ok: bool
    first: str | None
    line: str | None
    cause: str | None
    error: float
    tolerance: float
    _rows: tuple[Row, ...] = ()
    _notes: tuple[str, ...] = ()
    _is_proved: bool = False  # The port's code differs, wherever its weights come from.
    _is_open: bool = False  # The outputs agree, and prove nothing.

    def __bool__(self) -> bool:
        return self.ok

    def _state_verdict(self) -> str:
        if self.ok:
            return "The port matches."
        if self._is_open:
            return "The outputs cannot show whether the port matches."
        place = self.first or "the model's own forward"
        return f"The port parts from PyTorch at {place}."

    def __repr__(self) -> str:
        sizes = f"The outputs differ by {self.error:.1e}, and may by {self.tolerance:.1e}."
        lines = [f"{self._state_verdict()} {sizes}"]
        width = max((len(row.label) for row in self._rows), default=0)
        for label, distance, verdict in self._rows:
            figure = f"{distance:.1e}" if distance < 1e3 else "-"
            lines.append(f"  {label:{width}}  {figure:>7}  {verdict}")
        if self.line:
            lines.append(f"In the port: {self.line}")
        if self.cause:
            lines.append(f"Likely cause: {self.cause}")
        return printable_lines("\n".join([*lines, *self._notes]))
