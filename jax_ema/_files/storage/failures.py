"""Tells a failure of the machine from a fault in a file. Only the second is damage."""

import errno
import re
from collections.abc import Iterator

from jax_ema._base.errors import CheckpointError

_NO_MEMORY = "there is not enough memory. Free some, or shard the target over more devices"
_NO_RIGHT = "permission is denied. Check the owner and the mode of its files, or the credentials"
_NO_HANDLES = "this process has too many open files or threads. Close some, or raise its limits"
_NO_ANSWER = "the storage did not answer. Check the disk or the connection, and try again"
_BY_ERRNO = {
    errno.ENOMEM: _NO_MEMORY,
    **dict.fromkeys((errno.EACCES, errno.EPERM), _NO_RIGHT),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), _NO_HANDLES),
    **dict.fromkeys((errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN), _NO_ANSWER),
}
# TensorStore, XLA and Python's threads say the cause only in words.
_BY_TEXT = {
    r"Too many open files|can't start new thread": _NO_HANDLES,
    r"\b(RESOURCE_EXHAUSTED:|Out of memory)": _NO_MEMORY,
    r"\b(PERMISSION_DENIED|UNAUTHENTICATED):": _NO_RIGHT,
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):": _NO_ANSWER,
}


class Unavailable(CheckpointError):
    """A file could not be read for a cause outside it."""


def raise_if_outside(path: object, error: BaseException) -> None:
    """Raises `Unavailable` if the error, or one behind it, has such a cause."""
    for cause in filter(None, map(_find_cause, _list_chain(error))):
        raise Unavailable(f"Cannot read {path}: {cause}. ({str(error)[:200]})") from error


def _list_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _find_cause(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return _NO_MEMORY
    if isinstance(error, ConnectionError | TimeoutError):
        return _NO_ANSWER
    if isinstance(error, OSError) and error.errno in _BY_ERRNO:
        return _BY_ERRNO[error.errno]
    return next((cause for text, cause in _BY_TEXT.items() if re.search(text, str(error))), None)
