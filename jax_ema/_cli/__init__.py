"""The `jax-ema` command: arguments and display."""

import atexit
import gc
import io
import os
import sys
import warnings

from jax_ema import CheckpointError, EmaWarning
from jax_ema._base import collector
from jax_ema._base.errors import ArgumentError

with collector.paused():
    from jax_ema._cli import display
    from jax_ema._cli.commands import app

    gc.freeze()  # The modules live until the end, and walking them is 5% of `inspect`'s time.


def main() -> None:
    """Exits with 1 for a file that cannot be used, and with 2 for wrong usage.

    Any other error is a fault of this package, and shows its traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that it cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    # As it exits, Python would search all modules for garbage: a tenth of `inspect`'s time.
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.simplefilter("default", EmaWarning)
        warnings.showwarning = lambda message, *_, **__: display.complain("warning", message)
        try:
            try:
                app(prog_name="jax-ema")
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # As under `| head`. Python would try to flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (ArgumentError, CheckpointError, OSError) as error:
            display.complain("error", error)
            sys.exit(2 if isinstance(error, ArgumentError) else 1)
