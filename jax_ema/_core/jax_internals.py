"""What JAX has no public way to tell. Nothing private is touched before it is asked for."""

import importlib
from typing import Any

import jax


def get_mesh() -> Any:
    """The mesh of `jax.set_mesh`, which may be empty. JAX 0.7 has only a private name for this."""
    if hasattr(jax.sharding, "get_mesh"):
        return jax.sharding.get_mesh()
    return importlib.import_module("jax._src.mesh").get_concrete_mesh()
