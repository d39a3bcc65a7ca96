"""The `jax-ema` command: arguments and display."""

import atexit
import gc
import sys
import warnings

from jax_ema import CheckpointError, EmaWarning
from jax_ema._cli import display
from jax_ema._cli.commands import app


def main() -> None:
    """Exits with 1 for a file that cannot be used, and with 2 for wrong usage."""
    # As it exits, Python would search all modules for garbage: a tenth of `inspect`'s time.
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.simplefilter("default", EmaWarning)
        warnings.showwarning = lambda message, *_, **__: display.complain("warning", message)
        try:
            app(prog_name="jax-ema")
        except (ValueError, OSError) as error:
            display.complain("error", error)
            sys.exit(1 if isinstance(error, CheckpointError | OSError) else 2)
