"""Writes files so that a failure leaves what was there before."""

import contextlib
import io
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jax_ema._errors import CheckpointError

Writer = Callable[[BinaryIO], object]


class _Draft(io.BufferedWriter):
    """Sends large writes on to the disk at once, so that the final fsync has little to wait for."""

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if count > 2**22 and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return count


def replace_files(files: Mapping[Path, Writer]) -> None:
    """Writes every file beside its destination, and only then moves them into place."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, write in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with _Draft(io.FileIO(drafts[path], "x")) as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise CheckpointError(
            f"Writing {path} failed, and what was there is unchanged: {error.strerror}. "
            "Check the path, the permissions and the free space."
        ) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
