"""Reads what `numpy.savez` writes. An array of objects is never unpickled."""

import dataclasses
import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_ema._base.weights import dtypes, tensors
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._base.weights.weights import Framework
from jax_ema._files.formats import zips
from jax_ema._files.formats.views import view
from jax_ema._files.storage import limits

_HEADER_BYTES = 2**12


def read(members: list[zips.Member]) -> dict[str, Any]:
    """The arrays, nested at each `/` in their names."""
    root: dict[str, Any] = {}
    for member in members:
        *above, last = member.info.filename.removesuffix(".npy").split("/")
        limits.within(len(above), limits.NESTING, "levels of nesting")
        node = functools.reduce(lambda inner, key: inner.setdefault(key, {}), above, root)
        limits.require(isinstance(node, dict) and last not in node, "two arrays share a name")
        node[last] = _array(member)
    return root


@dataclasses.dataclass(frozen=True)
class _Body:
    """A record after its header."""

    member: zips.Member
    start: int

    @property
    def path(self) -> Any:
        return self.member.path

    @property
    def size(self) -> int:
        return self.member.size - self.start

    def find_bytes(self, start: int, size: int) -> Any:
        return self.member.find_bytes(start, size)

    def read(self, start: int, size: int) -> np.ndarray:
        if size == self.size:  # With the header, so that the checksum applies.
            return self.member.read(0, self.member.size)[self.start :]
        return self.member.read(self.start + start, size)

    def read_parts(self, start: int, size: int, step: int) -> Iterator[np.ndarray]:
        return self.member.read_parts(self.start + start, size, step, head=self.start)


def _array(member: zips.Member) -> Tensor | Unreadable | None:
    head = io.BytesIO(member.read(0, min(member.size, _HEADER_BYTES)).data)
    npy = np.lib.format
    parse = npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
    shape, fortran, stored = parse(head)
    if stored.kind in "SU":
        return None
    # NumPy has no code for bfloat16, and stores it as two raw bytes.
    name = "bfloat16" if stored == np.dtype("V2") else stored.name
    if name not in dtypes.BY_NAME:
        return Unreadable(f"it is not an array of numbers ({name}); save each array by name")
    flat = view(_Body(member, head.tell()), dtypes.BY_NAME[name], shape[::-1] if fortran else shape)
    flat = flat if stored.isnative else tensors.apply(np.ndarray.byteswap, flat)
    if fortran:
        return Tensor(flat.dtype, shape, lambda: flat.load().T.copy())
    return dataclasses.replace(flat, stretch=None) if member.info.compress_type else flat


def find_framework(names: list[str]) -> Framework | None:
    if any(name.endswith((".weight.npy", ".bias.npy")) for name in names):
        return None
    return "jax" if any("/" in name or "kernel" in name for name in names) else None
