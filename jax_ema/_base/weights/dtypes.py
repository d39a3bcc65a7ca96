"""Element types, under their names in NumPy, PyTorch and safetensors."""

import dataclasses
import functools
import importlib
from typing import Any

import numpy as np

from jax_ema._base.errors import ArgumentError

# The name in NumPy and PyTorch: (PyTorch's storage class, the safetensors code).
_TABLE = {
    "float64": ("DoubleStorage", "F64"),
    "float32": ("FloatStorage", "F32"),
    "float16": ("HalfStorage", "F16"),
    "bfloat16": ("BFloat16Storage", "BF16"),
    "float8_e4m3fn": (None, "F8_E4M3"),
    "float8_e4m3fnuz": (None, "F8_E4M3FNUZ"),
    "float8_e5m2": (None, "F8_E5M2"),
    "float8_e5m2fnuz": (None, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (None, "F8_E8M0"),
    "complex128": ("ComplexDoubleStorage", None),
    "complex64": ("ComplexFloatStorage", "C64"),
    "int64": ("LongStorage", "I64"),
    "int32": ("IntStorage", "I32"),
    "int16": ("ShortStorage", "I16"),
    "int8": ("CharStorage", "I8"),
    "uint64": (None, "U64"),
    "uint32": (None, "U32"),
    "uint16": (None, "U16"),
    "uint8": ("ByteStorage", "U8"),
    "bool": ("BoolStorage", "BOOL"),
}


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """Stands for a type of ml_dtypes, whose import can take most of a second, until data is read.

    NumPy takes any object with a `dtype` in place of that dtype.
    """

    name: str
    itemsize: int
    kind: str = "V"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), self.name))

    def __str__(self) -> str:
        return self.name


BY_NAME: dict[str, Any] = {
    name: np.dtype(name) if hasattr(np, name) else _Deferred(name, 2 if name == "bfloat16" else 1)
    for name in _TABLE
}
STORAGE_CLASS = {name: storage for name, (storage, _) in _TABLE.items() if storage}
SAFETENSORS_CODE = {name: code for name, (_, code) in _TABLE.items() if code}
_FLOATS = [name for name in _TABLE if "float" in name]


@functools.cache  # NumPy works out a type's name anew each time.
def is_float(dtype: np.dtype) -> bool:
    return dtype.name in _FLOATS


@functools.cache
def is_inexact(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.name.startswith("complex")


def float_dtype(dtype: Any) -> np.dtype:
    """The floating type that a name, or a NumPy, JAX or PyTorch type, stands for."""
    name = str(dtype).removeprefix("torch.")
    try:
        found = np.dtype(BY_NAME.get(name, dtype))
    except TypeError:
        found = np.dtype(object)
    if not is_float(found):
        raise ArgumentError(f"dtype must be one of {_FLOATS}, not {dtype!r}.")
    return found
