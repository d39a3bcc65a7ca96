"""The program that a TPU's or a GPU's compiler would be given. Nothing is compiled or run.

It shows where each result is kept and whether the step calls back to Python. It does not show that
the compiler accepts the program, or how much memory the program needs.
"""

import inspect
import re

import jax
import optax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jax_ema
from jax_ema._core import placement

needs_host_memory = pytest.mark.skipif(
    jax.__version_info__ < placement.HOST_NEEDS, reason="It needs host memory."
)
DEVICE_KINDS = {"tpu": "TPU v5 lite", "cuda": "NVIDIA H100"}
SHAPES = {"sliced": (4096, 4096), "small": (256, 256), "bias": (1024,)}
OPTIONS = [
    {},
    {"every": 10, "start": 5},
    {"debias": True},
    {"dtype": "bfloat16"},
    {"compensated": True},
    {"switch_every": 100},
    {"mask": lambda params: {name: leaf.ndim > 1 for name, leaf in params.items()}},
    {"decay": jax_ema.presets.ema_pytorch()},
    {"decay": {"a": 0.99, "b": jax_ema.schedules.power(sigma_rel=0.1)}},
]
# The custom calls that only tell the compiler where an array belongs. A callback is not among them.
ANNOTATIONS = {"annotate_device_placement", "Sharding"}


def make_mesh(platform, count=4):
    fields = {"device_kind": DEVICE_KINDS[platform], "num_cores": 1, "platform": platform}
    known = inspect.signature(AbstractDevice).parameters  # Older versions have no `platform`.
    device = AbstractDevice(**{name: fields[name] for name in known})
    return AbstractMesh((count,), ("x",), (AxisType.Auto,), abstract_device=device)


def make_leaf(shape, dtype, mesh, is_split=True, memory_kind=None):
    spec = jax.P("x") if shape and is_split else jax.P()
    sharding = jax.NamedSharding(mesh, spec, memory_kind=memory_kind)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def is_average(name):
    return bool(re.search(r"\.(weight_ema|residual)\[", name))


def lower(function, inputs, platform):
    return function.trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


def lower_step(link, platform, *, count=4, on_host=False, replicated=False, donate=(0, 1)):
    """An AdamW step that is given gradients. `replicated` leaves all but the average whole."""
    tx, mesh = optax.chain(optax.adamw(1e-3), link), make_mesh(platform, count)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def place(path, leaf):
        if is_average(jax.tree_util.keystr(path)):
            kind = "pinned_host" if on_host else None
            return make_leaf(leaf.shape, leaf.dtype, mesh, memory_kind=kind)
        return make_leaf(leaf.shape, leaf.dtype, mesh, is_split=not replicated)

    params = {name: make_leaf(shape, "f4", mesh, not replicated) for name, shape in SHAPES.items()}
    state = jax.tree.map_with_path(place, jax.eval_shape(tx.init, params))
    return lower(jax.jit(step, donate_argnums=donate), (params, state, params), platform)


def assert_placed(text, *, average_on_host):
    """Nothing but the average may come back in host memory, and nothing calls back to Python."""
    results = re.findall(
        r'jax\.result_info = "([^"]*)"(, mhlo\.memory_kind = "pinned_host")?', text
    )
    averages = {name for name, _ in results if is_average(name)}
    assert averages
    assert {name for name, on_host in results if on_host} == (
        averages if average_on_host else set()
    )
    assert set(re.findall(r"custom_call @(\w+)", text)) <= ANNOTATIONS


@pytest.mark.parametrize("platform", DEVICE_KINDS)
@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=needs_host_memory)])
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_only_an_offloaded_average_comes_back_on_the_host(options, offload, platform):
    text = lower_step(jax_ema.ema(**options, offload=offload), platform, on_host=offload)
    assert_placed(text, average_on_host=offload)


@pytest.mark.parametrize("platform", DEVICE_KINDS)
def test_shard_over_keeps_the_compiler_from_splitting_the_weights(platform):
    text = lower_step(jax_ema.ema(shard_over="x"), platform, replicated=True)
    assert_placed(text, average_on_host=False)
    assert 'manual_axes={"x"}' in text


@needs_host_memory
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("donate", [(), (1,), (0, 1, 2)], ids=str)
def test_the_average_stays_on_the_host_whatever_is_donated(donate):
    text = lower_step(jax_ema.ema(offload=True), "tpu", count=1, on_host=True, donate=donate)
    assert_placed(text, average_on_host=True)


@needs_host_memory
@pytest.mark.parametrize("count", [1, 4])
def test_a_new_state_starts_on_the_host(count):
    mesh = make_mesh("tpu", count)
    params = {name: make_leaf(shape, "f4", mesh) for name, shape in SHAPES.items()}
    text = lower(jax.jit(jax_ema.ema(offload=True).init), (params,), "tpu")
    assert_placed(text, average_on_host=True)


@needs_host_memory
def test_an_average_that_was_restored_to_the_device_goes_on_there():
    with pytest.warns(jax_ema.EmaWarning, match="stays there"):
        text = lower_step(jax_ema.ema(offload=True), "tpu")
    assert_placed(text, average_on_host=False)
