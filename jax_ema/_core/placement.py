"""Where arrays live: devices, shardings and host memory."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding
from jaxlib import xla_client

HOST = "pinned_host"
HOST_NEEDS = (0, 10, 2)  # Earlier versions of JAX lose an array's memory kind in a branch.


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_impl(key: Any) -> Any:
    """The algorithm of a random key, which may be abstract."""
    found = []
    jax.eval_shape(
        lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), key.dtype)
    )
    return found[0]


def is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def on_host(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).memory_space == jax.memory.Space.Host
    return getattr(getattr(array, "sharding", None), "memory_kind", None) == HOST


def has_host_memory(leaves: Iterable[Any]) -> bool:
    """Whether the leaves are on an accelerator. On a CPU, host memory is device memory.

    JAX aborts there if a donated buffer changes its kind, so a CPU must keep to one. Only a mesh
    tells a tracer's platform; without one, it is any accelerator that this process has loaded.
    """
    for leaf in filter(lambda leaf: isinstance(leaf, jax.Array), leaves):
        if device := getattr(jax.typeof(leaf).sharding.mesh, "abstract_device", None):
            return bool(device.device_kind != "cpu")
    compiles_for_tpu = xla_client.pjrt_plugin_loaded("tpu") and xla_client.pjrt_plugin_initialized(
        "tpu"
    )
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (
        getattr(chosen, "platform", chosen) or jax.default_backend()
    ) != "cpu" or compiles_for_tpu


def require_host_memory() -> None:
    if jax.__version_info__ < HOST_NEEDS:
        raise ValueError(
            f"On an accelerator, offload needs jax {'.'.join(map(str, HOST_NEEDS))} or later, and "
            f"this is {jax.__version__}. Upgrade it, or omit offload."
        )


def to_host(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Host)


def to_device(array: Any, always: bool = False) -> Any:
    """An array on the host often traces as one on the device. `always` moves it regardless."""
    return jax.device_put(array, jax.memory.Space.Device) if always or on_host(array) else array


def sharding_of(leaf: Any) -> Sharding | None:
    """The sharding that the leaf is committed to, or None if JAX may still move it."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        if sharding.mesh.empty:
            return None
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            raise ValueError(
                "The abstract target names mesh axes but no devices. Make this call inside "
                "`with jax.set_mesh(mesh):`, or give the target shardings over a concrete mesh."
            )
        return NamedSharding(mesh, sharding.spec)
    return sharding


def describe(leaf: Any) -> jax.ShapeDtypeStruct:
    """All that `place_like` needs of a leaf, without its memory."""
    sharding = leaf.sharding if on_host(leaf) else sharding_of(leaf)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def replicated(leaves: Iterable[Any]) -> Sharding | None:
    """A sharding that puts a whole copy on every device of the leaves, if they agree on those."""
    shardings = [s for s in map(sharding_of, leaves) if s is not None]
    if not shardings or any(s.device_set != shardings[0].device_set for s in shardings):
        return None
    if isinstance(shardings[0], NamedSharding):
        return NamedSharding(shardings[0].mesh, jax.P())
    devices = shardings[0].device_set
    return jax.sharding.SingleDeviceSharding(*devices) if len(devices) == 1 else None


def place_like(value: Any, like: Any) -> Any:
    """The value in a buffer of its own, with the dtype and placement of `like`."""
    if not is_array(like):
        if isinstance(value, jax.core.Tracer):
            return to_device(value)
        return type(like)(value) if is_array(value) else value
    if isinstance(like, np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer):
        return np.array(value, like.dtype)
    if is_key(like):
        value = jnp.copy(to_device(value))
    elif isinstance(value, jax.Array):
        value = jnp.array(to_device(value), like.dtype)
    else:
        value = np.asarray(value, like.dtype)
    sharding = sharding_of(like)
    if isinstance(value, jax.core.Tracer):
        return to_host(value) if on_host(like) else value
    if sharding is None and getattr(value, "committed", False):
        sharding = getattr(like, "sharding", None)
    if isinstance(value, np.ndarray):
        return _from_numpy(value, sharding)
    return value if sharding is None else jax.device_put(value, sharding)


def _from_numpy(value: np.ndarray, sharding: Sharding | None) -> jax.Array:
    # On a CPU, JAX may adopt NumPy's buffer, and its owner could then change our weights.
    if value.flags.c_contiguous:
        value = value.copy()
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(value, sharding).block_until_ready()
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
