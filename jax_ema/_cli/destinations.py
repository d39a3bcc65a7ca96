"""Where a command writes the weights that it has made."""

import dataclasses
from pathlib import Path

import jax_ema
from jax_ema import Weights
from jax_ema._base.weights.weights import Framework
from jax_ema._cli import display
from jax_ema._files.layouts import table
from jax_ema._files.writing import writing


def find_framework(path: str, layout: str) -> Framework:
    """The one to which `--model` converts."""
    is_orbax = not table.get(layout).is_folder and not Path(path).suffix[1:].isalpha()
    return "jax" if is_orbax else "pytorch"


@dataclasses.dataclass(frozen=True)
class Destination:
    path: str
    dtype: str | None
    force: bool
    layout: str
    base: str | None

    def check(self, weights: Weights) -> None:
        """Raises what writing weights like these would raise before its first byte."""
        writing.rehearse(self.path, weights, self.layout, self.base, self.dtype, self.force)

    def write(self, title: str, weights: Weights) -> None:
        with display.progress(title, weights) as (watched,):
            borrowed = jax_ema.write(
                self.path,
                watched,
                dtype=self.dtype,
                overwrite=self.force,
                layout=self.layout,
                base=self.base,
            )
        display.written(weights, self.path, self.base, borrowed)
