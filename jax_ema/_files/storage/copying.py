"""Copies bytes from any address, a piece at a time."""

from pathlib import Path
from typing import BinaryIO

from jax_ema._files.storage import addresses, hub
from jax_ema._files.storage.drafts import Writer
from jax_ema._files.storage.spans import Span, reading

_PIECE_BYTES = 2**26


def copy_file(path: Path) -> Writer:
    def write(stream: BinaryIO) -> None:
        with reading(path):
            file = Span.of(Path(hub.download(path)) if addresses.scheme(path) == "hf" else path)
        copy_span(file, stream)

    return write


def copy_span(span: Span, stream: BinaryIO) -> None:
    for start in range(0, span.size, _PIECE_BYTES):
        with reading(span.path):
            data = span.read(start, min(_PIECE_BYTES, span.size - start))
        stream.write(data.data)
