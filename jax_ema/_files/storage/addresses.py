"""Local paths and URLs, as one type of path."""

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import web

Address = str | os.PathLike[str]
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "hf": "hub",
    "http": "http",
    "https": "http",
}


def resolve(address: Address) -> Path:
    """A URL becomes a `UPath`, which has the methods of a `Path`."""
    if is_remote(address):
        return address  # type: ignore[return-value]
    text = os.fspath(address)
    if "://" not in text and text.partition(":/")[0] in _EXTRAS:  # pathlib has dropped a slash.
        text = text.replace(":/", "://", 1)
    return _open_url(text) if "://" in text else Path(text).expanduser()


def _open_url(text: str) -> Path:
    from upath import UPath

    protocol = text.partition("://")[0]
    options: dict[str, Any] = {}
    if text.startswith("hf://buckets/"):
        raise CheckpointError(
            f"{text} is in a Hugging Face bucket, and hf://buckets/ is not supported. Copy it to a "
            "disk with `hf buckets sync`, or pass a repository."
        )
    try:
        if protocol.lower() in ("http", "https"):
            text, options = web.split(text)
        path: Any = UPath(text, **options)
        path.fs.invalidate_cache()
    except ImportError as error:
        extra = f"this package's `{_EXTRAS[protocol]}` extra" if protocol in _EXTRAS else "it"
        raise CheckpointError(
            f"{protocol}:// needs a driver ({error}). Install {extra}."
        ) from error
    except ValueError as error:
        raise CheckpointError(
            f"Cannot open this {protocol} URL: {_redact(error)}. Pass a path or an fsspec URL."
        ) from None
    return Path(path.path) if path.protocol in ("", "file") else path


def is_remote(path: object) -> bool:
    return bool(getattr(path, "protocol", None))


def scheme(path: Path) -> str:
    return getattr(path, "protocol", "")


def is_folder(path: Path) -> bool:
    """A web server has no folders, though fsspec takes any page with links for one."""
    if scheme(path).startswith("http") or (is_remote(path) and is_file(path)):
        return False
    return path.is_dir()


def absolute(address: Address) -> Path:
    """With symbolic links followed."""
    path = resolve(address)
    return path if is_remote(path) else Path(os.path.realpath(path))


def forget(path: Path) -> None:
    """Drops the listings that a driver has kept."""
    if is_remote(path):
        path.fs.invalidate_cache()  # type: ignore[attr-defined]


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Tells a failure of the network or of the credentials from a damaged file."""
    try:
        yield
    except Exception as error:  # Each driver has errors of its own.
        if isinstance(error, CheckpointError) or not is_remote(path):
            raise
        # The driver's own error may have the whole URL, so it is not chained.
        raise CheckpointError(f"Cannot reach {path}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    # fsspec reports every failed http request as a missing file, with the true cause behind it.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    status = getattr(cause or error, "status", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        return (
            f"access was refused ({status or _redact(error)}). Check the credentials, or whether a "
            "signed URL has expired. Without the right to list, pass a file and not a folder."
        )
    if isinstance(error, FileNotFoundError) and (
        status in (404, 410) or not _is_web_failure(cause)
    ):
        return "it is not there. Check the URL."
    kind = type(cause or error).__name__
    return f"{kind}: {_redact(cause or error)}. Check the URL, the connection and the credentials."


def _is_web_failure(error: BaseException | None) -> bool:
    return type(error).__module__.startswith(("aiohttp", "asyncio")) or isinstance(
        error, TimeoutError
    )


def _redact(error: BaseException) -> str:
    """The error's text, without any URL's query or credentials."""
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]*", "", str(error))[:300]


def show(address: Address) -> str:
    """An address as it may be printed."""
    return web.hide_secrets(str(address))


def join(folder: Path, name: str) -> Path:
    """A name from a file, below a folder. fsspec would read `::` in it as a chain of drivers."""
    if scheme(folder).startswith("http"):
        return folder / urllib.parse.quote(name)
    return folder / name


def is_file(path: Path) -> bool:
    """For a file that is only looked for. Without the right to list, a bucket refuses to say."""
    try:
        return path.exists() if scheme(path).startswith("http") else path.is_file()
    except PermissionError:
        return False


def list_folder(folder: Path) -> list[Path]:
    """Its files and folders, in order. A pipe, a socket or a device would never end a read."""
    children = sorted(folder.iterdir())
    if is_remote(folder):
        return children
    return [child for child in children if child.is_file() or child.is_dir() or not child.exists()]


def find_sibling(path: Path, name: str) -> Path | None:
    """The file of this name in the same folder, if there is one."""
    if not path.name:
        return None
    sibling = path.with_name(name)
    return sibling if is_file(sibling) else None
