"""Imports a package's public names when they are first used."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(
    package: str, homes: Mapping[str, tuple[str, ...]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns `__getattr__` and `__dir__`. A public name that has no home is a submodule."""
    module = sys.modules[package]
    home_of = {name: home for home, names in homes.items() for name in names}

    def fetch(name: str) -> Any:
        if name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(f"jax_ema.{home_of.get(name, name)}")
        value = getattr(home, name) if name in home_of else home
        setattr(module, name, value)
        return value

    return fetch, lambda: sorted(module.__all__)
