"""One Zarr array in a TensorStore, as a lazy tensor. It needs neither Orbax nor JAX."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.formats.orbax import folders
from jax_ema._files.storage import addresses, failures, limits
from jax_ema._files.storage.remote import Replaced
from jax_ema._files.storage.spans import Span


@functools.cache
def _get_first_user() -> int:
    return os.getpid()


def require_no_fork(folder: Path) -> None:
    """TensorStore ends a forked child that uses it after its parent has."""
    if _get_first_user() != os.getpid():
        raise failures.Unavailable(
            f"A forked process cannot use {folder}, since its parent has used TensorStore. Start "
            'the process with "spawn", or read the weights before the fork.'
        )


def open_store(folder: Path) -> Any:
    base = _describe(folder)
    packed = (folder / "manifest.ocdbt").exists()
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 2**23}})
    spec = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"} if packed else base
    return tensorstore.KvStore.open(spec, context=context).result()


def _describe(folder: Any) -> Any:
    scheme = addresses.scheme(folder)
    if not scheme:
        return {"driver": "file", "path": f"{folder.resolve()}/"}
    bucket, _, inside = folder.path.partition("/")
    address = {"bucket": bucket, "path": f"{inside}/"}
    if scheme in ("gs", "gcs"):
        return {"driver": "gcs"} | address
    if scheme == "s3":
        client = folder.fs.s3.meta
        is_amazon = client.endpoint_url.endswith(".amazonaws.com")
        own = {"endpoint": client.endpoint_url, "aws_region": client.region_name or "us-east-1"}
        return {"driver": "s3"} | address | ({} if is_amazon else own)
    raise CheckpointError(
        f"A folder of arrays cannot be read from {scheme}://. Copy {folder} to a disk."
    )


def begin_open(
    store: Any, spec: dict[str, Any], checkpoint: Path, witness: Span
) -> Callable[[], Tensor]:
    """Starts opening an array, so that a bucket gets all the requests at once.

    `witness` is a file that a new save at the same path would replace.
    """
    opener = functools.partial(tensorstore.open, spec, kvstore=store, read=True)
    opening = opener()

    def finish() -> Tensor:
        array = opening.result()
        dtype, shape = array.dtype.numpy_dtype, tuple(array.shape)
        chunk = tuple(int(size or 1) for size in array.chunk_layout.read_chunk.shape or ())
        limits.within(math.prod(shape), 2**48, "elements in one tensor")
        chunks = math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=False))
        limits.within(chunks, limits.CHUNKS, "chunks in one array")
        load = functools.partial(_load, opener, math.prod(chunk), checkpoint, witness)
        return Tensor(dtype, shape, load, region=load)

    return finish


def _load(
    opener: Callable[[], Any],
    chunk: int,
    checkpoint: Path,
    witness: Span,
    slices: tuple[slice, ...] = (),
) -> np.ndarray:
    with reading(checkpoint, witness):
        array = opener().result()[slices]
        _require_memory(max(array.size, chunk) * array.dtype.numpy_dtype.itemsize, checkpoint)
        return np.asarray(array.read().result())


def _require_memory(size: int, checkpoint: Path) -> None:
    """TensorStore ends the process if it cannot allocate, so NumPy is asked first."""
    try:
        if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf(
            "SC_PAGE_SIZE"
        ):
            raise MemoryError
        np.empty(size, np.uint8)
    except MemoryError:
        raise failures.Unavailable(
            f"{checkpoint} declares an array of {size:,} bytes, which does not fit in memory. If "
            "that size is right, read it on a larger machine, or sharded with load_ema."
        ) from None


@contextlib.contextmanager
def reading(checkpoint: Path, witness: Span) -> Iterator[None]:
    """Reports a replacement as that, and a failure that has no cause outside as damage."""
    require_no_fork(checkpoint)
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # A damaged index or store raises nearly any type.
        failures.raise_if_outside(checkpoint, error)
        raise folders.damaged(checkpoint, error) from error
    finally:
        try:
            witness.require_unchanged()
        except Replaced:
            raise Replaced(checkpoint) from None
