"""Element types, under their names in NumPy, PyTorch and safetensors."""

from typing import Any

import ml_dtypes
import numpy as np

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

BY_NAME: dict[str, np.dtype] = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _TABLE}
STORAGE_CLASS = {BY_NAME[name]: storage for name, (storage, _) in _TABLE.items() if storage}
SAFETENSORS_CODE = {BY_NAME[name]: code for name, (_, code) in _TABLE.items() if code}
_FLOATS = frozenset(dtype for name, dtype in BY_NAME.items() if "float" in name)


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOATS


def is_inexact(dtype: np.dtype) -> bool:
    return dtype in _FLOATS or dtype.kind == "c"


def float_dtype(dtype: Any) -> np.dtype:
    """The floating type that a name, or a NumPy, JAX or PyTorch type, stands for."""
    name = str(dtype).removeprefix("torch.")
    try:
        found = BY_NAME[name] if name in BY_NAME else np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if not is_float(found):
        raise ValueError(f"dtype must be one of {sorted(map(str, _FLOATS))}, not {dtype!r}.")
    return found
