"""Python's garbage collector, which walks a large tree again and again while that is built."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that makes many small objects that all survive, such as an index, and no arrays."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def young_only() -> Iterator[None]:
    """For work that moves arrays: short-lived garbage is still freed, but no pass walks it all."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Else another thread, or an outer call, will put it back.
            gc.set_threshold(young, middle, old)
