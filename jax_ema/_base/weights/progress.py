"""Progress bars that show only on a terminal or in a notebook."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def track(items: Collection[_Item], title: str) -> Iterable[_Item]:
    """The items, each of which moves the bar on by one."""
    from rich import progress

    return progress.track(items, title, **_make_options())


@contextlib.contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function that moves the bar on by one."""
    from rich import progress

    with progress.Progress(**_make_options()) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=total))


def make_reporter(is_wanted: bool | None) -> Callable[[str], None]:
    """Prints lines in place of a bar, around a caller's code that may have a bar of its own."""
    is_shown = not _make_options()["disable"] if is_wanted is None else is_wanted
    return functools.partial(print, file=sys.stderr, flush=True) if is_shown else lambda line: None


def _make_options() -> dict[str, Any]:
    from rich.console import Console

    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    return {"console": console, "transient": True, "disable": not is_seen}
