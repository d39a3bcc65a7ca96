"""Recognises the classes of PyTorch, Flax and Equinox, without importing any of them."""

import sys
from typing import Any


def get_class(module: str, name: str) -> Any:
    """For `isinstance`. If the module was never imported, it is `()`, which nothing matches."""
    return getattr(sys.modules.get(module), name, ())


def is_torch(value: Any, class_name: str) -> bool:
    return isinstance(value, get_class("torch.nn", class_name))


def is_equinox(value: Any, class_name: str, module: str = "equinox") -> bool:
    return isinstance(value, get_class(module, class_name))
