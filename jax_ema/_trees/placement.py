"""Where arrays live: devices, shardings and host memory."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jax_ema._base import collector
from jax_ema._trees import rounding

HOST = "pinned_host"
_SMALL_BYTES = 2**20
_P = ParamSpec("_P")
_R = TypeVar("_R")


def transfers(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function whose very job is to move data, so that `jax.transfer_guard` lets it.

    Such work keeps many objects for each leaf, which the garbage collector is kept from walking.
    """

    @functools.wraps(function)
    def allowed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.transfer_guard("allow"), collector.young_only():
            return function(*args, **kwargs)

    return allowed


def is_array(leaf: Any) -> bool:
    """Whether a tree's leaf is an array, or JAX's stand-in for one.

    A `shape` and a `dtype` do not make one: layers, `np.float32` and Gym's spaces have both.
    """
    has_values = hasattr(type(leaf), "__array__") and hasattr(leaf, "dtype")
    return has_values or isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref)


def is_stored_array(entry: Any) -> bool:
    """Whether a checkpoint's entry, which need not be loaded, is no number or string."""
    return hasattr(entry, "shape") and hasattr(entry, "dtype")


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_impl(key: Any) -> Any:
    """The algorithm of a random key, which may be abstract."""
    found = []
    jax.eval_shape(
        lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), key.dtype)
    )
    return found[0]


def read_ref(leaf: Any) -> Any:
    """The array in a mutable `jax.Ref`, as NNX Variables hold under `ref=True`; else the leaf."""
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def keep_ref(value: Any, like: Any) -> Any:
    """The value, in a new `jax.Ref` if `like` is one."""
    return jax.new_ref(value) if isinstance(like, jax.Ref) else value


def hold(leaf: Any) -> Any:
    """The leaf's value, through which no gradient flows."""
    leaf = read_ref(leaf)
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf


def is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def on_host(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).memory_space == jax.memory.Space.Host
    return getattr(getattr(array, "sharding", None), "memory_kind", None) == HOST


def find_platform(leaves: Iterable[Any]) -> str:
    """Whether the leaves are on a "cpu", a "tpu" or a "gpu".

    Only a mesh tells a tracer's platform; without one, it is that of JAX's default device.
    """
    kind = _find_device_kind(leaves).lower()
    return next((platform for platform in ("cpu", "tpu") if kind.startswith(platform)), "gpu")


def _find_device_kind(leaves: Iterable[Any]) -> str:
    for leaf in filter(lambda leaf: isinstance(leaf, jax.Array), leaves):
        if device := getattr(jax.typeof(leaf).sharding.mesh, "abstract_device", None):
            return str(device.device_kind)
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return str(getattr(chosen, "platform", chosen) or jax.default_backend())


def has_host_memory(leaves: Iterable[Any]) -> bool:
    """Whether the leaves are on an accelerator. On a CPU, host memory is device memory.

    JAX aborts there if a donated buffer changes its kind, so a CPU must keep to one.
    """
    return find_platform(leaves) != "cpu"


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


def place_like(value: Any, like: Any, is_ours: bool = False) -> Any:
    """The value in a buffer of its own, with the dtype and placement of `like`.

    `is_ours` says that nobody else holds this NumPy array, so that it need not be copied.
    """
    if isinstance(like, jax.Ref):
        return jax.new_ref(place_like(value, like[...], is_ours))
    value = read_ref(value)
    if isinstance(value, jax.core.Tracer):
        return _place_array(_copy_as(value, like), like) if is_array(like) else to_device(value)
    if not is_array(like):
        return type(like)(value) if is_array(value) else value
    if isinstance(like, np.ndarray | np.generic):
        return np.array(value, like.dtype)
    if not is_key(like) and not isinstance(value, jax.Array):
        return _from_numpy(np.asarray(value, like.dtype), sharding_of(like), is_ours)
    return _place_array(_copy_as(value, like), like)


def place_weight(value: Any, like: Any) -> Any:
    """As `place_like`, between an average and its weight. A finite value stays finite."""
    value = read_ref(value)
    if is_array(value) and is_array(like) and value.dtype != like.dtype:
        value = rounding.clip_to_range(to_device(value), like.dtype)
    return place_like(value, like)


def _copy_as(value: Any, like: Any) -> jax.Array:
    return jnp.copy(to_device(value)) if is_key(like) else jnp.array(to_device(value), like.dtype)


def _place_array(value: jax.Array, like: Any) -> jax.Array:
    if isinstance(value, jax.core.Tracer):
        return to_host(value) if on_host(like) else value
    sharding = sharding_of(like)
    if sharding is None and value.committed:
        sharding = getattr(like, "sharding", None)
    return value if sharding is None else jax.device_put(value, sharding)


def _from_numpy(value: np.ndarray, sharding: Sharding | None, is_ours: bool) -> jax.Array:
    # On a CPU, JAX may adopt NumPy's buffer, and its owner could then change our weights.
    if value.flags.c_contiguous and not is_ours:
        value = value.copy()
    if sharding is None or sharding.is_fully_addressable:
        # Waiting bounds the host memory that is on its way. A small array is gone before the next.
        placed = jax.device_put(value, sharding)
        is_quick = is_ours and value.nbytes <= _SMALL_BYTES
        return placed if is_quick else jax.block_until_ready(placed)
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def place_key_data(data: Any, like: Any) -> jax.Array:
    """The random key that was stored as this data, where `like` is."""
    data = jax.random.key_data(data) if is_key(data) else data
    key: jax.Array = place_like(jax.random.wrap_key_data(data, impl=key_impl(like)), like)
    return key


def describe_stored(leaf: Any) -> Any:
    """What has the shape that a leaf has in storage, where a random key is its data."""
    return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf


def return_free_memory() -> None:
    """glibc keeps what other threads have freed, where this one cannot use it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
