"""Local paths and URLs, as one type of path."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError

Location = str | os.PathLike[str]
_URL = re.compile(r"([a-z][a-z0-9+]+):/", re.IGNORECASE)
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "hf": "hub",
    "http": "http",
    "https": "http",
}


def resolve(location: Location) -> Path:
    """A URL becomes a `UPath`, which has the methods of a `Path`."""
    if is_remote(location):
        return location  # type: ignore[return-value]
    text = os.fspath(location)
    url = _URL.match(text)
    if not url or (url[1] + "://" not in text and url[1] not in _EXTRAS):
        return Path(text).expanduser()
    if not text.startswith(url[1] + "://"):  # pathlib has swallowed a slash.
        text = text.replace(":/", "://", 1)
    if url[1] == "file":
        return Path(text.removeprefix("file://"))
    from upath import UPath

    try:
        path: Any = UPath(text)
        path.fs.invalidate_cache()
    except ImportError as error:
        extra = f"this package's `{_EXTRAS[url[1]]}` extra" if url[1] in _EXTRAS else "it"
        raise CheckpointError(f"{url[1]}:// needs a driver ({error}). Install {extra}.") from error
    except ValueError as error:
        raise CheckpointError(
            f"Cannot open {text}: {error}. Pass a path or an fsspec URL."
        ) from error
    return path


def is_remote(path: object) -> bool:
    return bool(getattr(path, "protocol", None))


def scheme(path: Path) -> str:
    return getattr(path, "protocol", "")


def is_folder(path: Path) -> bool:
    """A web server has no folders, though fsspec takes any page with links for one."""
    return not scheme(path).startswith("http") and path.is_dir()


def absolute(location: Location) -> Path:
    """With symbolic links followed."""
    path = resolve(location)
    return path if is_remote(path) else Path(os.path.realpath(path))


def forget(path: Path) -> None:
    """Drops the listings that a driver has kept."""
    if is_remote(path):
        path.fs.invalidate_cache()  # type: ignore[attr-defined]


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            path.fs.rm(path.path, recursive=True)  # type: ignore[attr-defined]
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Tells a failure of the network or of the credentials from a damaged file."""
    try:
        yield
    except Exception as error:  # Each driver has errors of its own.
        if isinstance(error, CheckpointError) or not is_remote(path):
            raise
        cause = "it is not there" if isinstance(error, FileNotFoundError) else f"{error!r:.300}"
        raise CheckpointError(
            f"Cannot reach {path}: {cause}. Check the URL, the connection and the credentials."
        ) from error
