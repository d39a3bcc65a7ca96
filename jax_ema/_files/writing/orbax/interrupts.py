"""Keeps Ctrl-C and Python's exit from cutting Orbax's writes short.

An interrupted Orbax leaves its threads running, and they make a draft again once it is deleted.
"""

import concurrent.futures.thread
import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterator

_ASKED = threading.Event()
_RUNNING: dict[int, weakref.WeakSet[concurrent.futures.Future[None]]] = {}  # By process.


def finish_before_exit(save: concurrent.futures.Future[None]) -> None:
    _RUNNING.setdefault(os.getpid(), weakref.WeakSet()).add(save)


def _wait_for_saves() -> None:
    concurrent.futures.wait(list(_RUNNING.get(os.getpid(), ())))


# Orbax needs thread pools, and Python closes those before it calls what `atexit` has. This is the
# hook by which it does so, and the later entry runs first.
threading._register_atexit(_wait_for_saves)  # type: ignore[attr-defined]


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The first Ctrl-C is raised when the block ends, and a second one at once.

    A program that handles the signal in its own way is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _ASKED.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _ASKED.is_set():
            _ASKED.clear()
            raise KeyboardInterrupt from None


def stop_if_asked() -> None:
    """For a long write, at a point where it can fail in good order."""
    if _ASKED.is_set():
        raise InterruptedError("Ctrl-C was pressed.")
