"""The program that a TPU's or a GPU's compiler would be given. Nothing is compiled or run.

It shows where each result is kept and whether the step calls back to Python. It does not show that
the compiler accepts the program, or how much memory the program needs.
"""

import re

import jax
import jax.export
import optax
import pytest
from abstract_steps import (
    DEVICE_KINDS,
    MODELS,
    OPTIONS,
    is_average,
    make_abstract_mesh,
    make_params,
    make_step,
)
from support import allow_float64, stepper, weights

import jax_ema

WITH_SWITCHING = [*OPTIONS, {"switch_every": 100}, {"switch_every": 100, "switch_share": 0.5}]
# The custom calls that only tell the compiler where an array belongs. A callback is not among them.
ANNOTATIONS = {"annotate_device_placement", "Sharding"}
BRANCH = re.compile(r"stablehlo\.(case|while)")  # On a GPU, a branch is a loop of one pass.


def lower_step(link, platform, count=4, **settings):
    step = make_step(link, "3 leaves", make_abstract_mesh(platform, count), **settings)
    return step.lower(platform).as_text()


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
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("options", WITH_SWITCHING, ids="-".join)
def test_only_an_offloaded_average_comes_back_on_the_host(options, offload, platform):
    text = lower_step(jax_ema.ema(**options, offload=offload), platform, on_host=offload)
    assert_placed(text, average_on_host=offload)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("platform", DEVICE_KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"every": 2, "dtype": "bfloat16"},
        {"compensated": True, "debias": True},
        {"offload": True},
    ],
    ids=str,
)
def test_a_step_without_a_mesh_is_exported_with_no_host_callback(platform, options):
    tx = optax.chain(optax.sgd(0.125), jax_ema.ema(0.75, **options))
    exported = jax.export.export(stepper(tx), platforms=[platform])((weights(), tx.init(weights())))
    assert exported.platforms == (platform,)
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())


@pytest.mark.parametrize("options", WITH_SWITCHING, ids="-".join)
def test_float32_weights_never_become_float64_where_that_is_allowed(options):
    """Accelerators are slow at float64. Without x64, JAX makes none, which would prove nothing."""
    with allow_float64():
        text = lower_step(jax_ema.ema(**options), "tpu")
    for shape in MODELS["3 leaves"].values():
        lengths = "x".join(map(str, shape))
        assert f"tensor<{lengths}xf32>" in text
        assert f"tensor<{lengths}xf64>" not in text


@pytest.mark.parametrize("platform", DEVICE_KINDS)
def test_switching_needs_a_branch_only_where_calls_are_skipped(platform):
    """In a branch, the updates of the whole model exist at once."""
    assert not BRANCH.search(lower_step(jax_ema.ema(switch_every=100), platform))
    assert BRANCH.search(lower_step(jax_ema.ema(switch_every=100, every=10), platform))


@pytest.mark.parametrize("platform", DEVICE_KINDS)
def test_shard_over_keeps_the_compiler_from_splitting_the_weights(platform):
    text = lower_step(jax_ema.ema(shard_over="x"), platform, axis=None)
    assert_placed(text, average_on_host=False)
    assert 'manual_axes={"x"}' in text


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("donate", [(), (1,), (0, 1, 2)], ids=str)
def test_the_average_stays_on_the_host_whatever_is_donated(donate):
    text = lower_step(jax_ema.ema(offload=True), "tpu", count=1, on_host=True, donate=donate)
    assert_placed(text, average_on_host=True)


@pytest.mark.parametrize("count", [1, 4])
def test_a_new_state_starts_on_the_host(count):
    params = make_params("3 leaves", make_abstract_mesh("tpu", count))
    traced = jax.jit(jax_ema.ema(offload=True).init).trace(params)
    assert_placed(traced.lower(lowering_platforms=("tpu",)).as_text(), average_on_host=True)


def test_an_average_that_was_restored_to_the_device_goes_on_there():
    with pytest.warns(jax_ema.EmaWarning, match="stays there"):
        text = lower_step(jax_ema.ema(offload=True), "tpu")
    assert_placed(text, average_on_host=False)
