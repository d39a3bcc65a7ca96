"""A progress bar that shows only on a terminal or in a notebook."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress


@contextlib.contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function that moves the bar on by one."""
    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    with Progress(console=console, transient=True, disable=not is_seen) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=total))
