"""Orbax lists a folder by a pattern that includes its path, so `run[1]` finds `run1`'s files."""

import contextlib
import re
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from jax_ema._files.storage import addresses

_PATTERN = re.compile(r"[][*?]")


def without_patterns(name: str) -> str:
    return _PATTERN.sub(lambda match: urllib.parse.quote(match[0]), name)


@contextlib.contextmanager
def reach(folder: Path) -> Iterator[Path]:
    """A folder on a disk by a path that is no pattern: its own, or a link that lasts as long."""
    if addresses.is_remote(folder) or not _PATTERN.search(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as home:
        (link := Path(home, "link")).symlink_to(folder.absolute(), target_is_directory=True)
        yield link
