"""What errors and warnings tell the caller to pass."""

from jax_ema._base.errors import listing
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.reading.pairing import mirrors

_FLAGS = {"ema": "--ema-at", "online": "--online-at"}


def write_layout(**copies: Candidate | None) -> str:
    """The argument and the flags that name these copies, `ema` and `online`."""
    layout = {role: str(copy) for role, copy in copies.items() if copy is not None}
    flags = " ".join(f"{_FLAGS[role]} {location!r}" for role, location in layout.items())
    return f"layout={layout} ({flags})"


def list_near_copies(model: Candidate, *known: Candidate) -> str:
    """The other copies that the caller may mean, for the end of a message."""
    others = (copy for copy in mirrors.list_near(model) if not any(map(copy.overlaps, known)))
    return listing(f"near copies of {model}", map(str, others))
