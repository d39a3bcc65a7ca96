"""The step, compiled for four H100s by XLA's GPU compiler. Nothing runs, so it needs no card.

It needs the `gpu-compiler` extra. With `-s`, the tests print the figures in docs/benchmarks.md.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from abstract_steps import (
    OFFLOADED,
    OPTIONS,
    assert_shardings_come_back,
    count_device_bytes,
    make_abstract_mesh,
    make_step,
)
from jax.experimental import topologies
from jax.extend import backend
from jaxlib import xla_client
from support import list_collectives

import jax_ema

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.optimized]
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}"""


class Program(NamedTuple):
    """The sizes are for each device, as a share of its part of the model."""

    collectives: list[str]
    temporary: float
    on_host: float


@pytest.fixture(scope="module")
def gpus():
    jax.devices()  # Finds the plugin.
    xla_client.initialize_pjrt_plugin("cuda")
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x4")
    return topology.devices


def compile_step(gpus, link, model, count=4, **settings):
    """JAX drops memory kinds on devices that only compile, so their client is called directly."""
    step = make_step(link, model, make_abstract_mesh("cuda", count), **settings)
    options = backend.get_compile_options(1, count, np.arange(count)[None])
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.allow_spmd_sharding_propagation_to_output = [True] * len(step.carried)
    devices = xla_client.DeviceList(tuple(gpus[:count]))
    compiled = gpus[0].client.compile(step.lower("cuda").compiler_ir(), devices, options)
    memory = compiled.get_compiled_memory_stats()
    # Results that came back whole on each device, or in new buffers, would not add up to this.
    in_place = memory.alias_size_in_bytes + memory.host_alias_size_in_bytes
    assert in_place == count_device_bytes(step.carried)
    program = Program(
        list_collectives(compiled.hlo_modules()[0].to_string()),
        memory.temp_size_in_bytes / step.model_bytes,
        memory.host_output_size_in_bytes / step.model_bytes,
    )
    print(f"{program.temporary:.3f} models of temporary memory")
    return program


@pytest.mark.usual_cases(
    "-False", "every-start-False", "dtype-False", "compensated-False", "-True", "dtype-True"
)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_a_sharded_step_needs_no_collective_and_little_memory(gpus, options, offload):
    link = jax_ema.ema(**options, offload=offload)
    program = compile_step(gpus, link, "3 leaves", on_host=offload)
    assert not program.collectives
    assert (program.on_host > 0) == offload
    assert program.temporary <= (0.15 if offload else 0.02)


@pytest.mark.usual_cases("140 leaves-4-0", "stacked-4-1", "odd-1-0")
@pytest.mark.parametrize(("model", "count", "axis"), OFFLOADED)
def test_offload_keeps_little_on_the_device(gpus, model, count, axis):
    link = jax_ema.ema(offload=True, every=10)
    program = compile_step(gpus, link, model, count, axis=axis, on_host=True)
    assert not program.collectives
    assert program.on_host == pytest.approx(1, abs=0.01)
    assert program.temporary <= 0.15


@pytest.mark.parametrize(
    ("options", "most"), [({}, 0.02), ({"every": 10}, 2.2), ({"offload": True}, 2.2)], ids=str
)
def test_switching_needs_memory_only_in_a_branch(gpus, options, most):
    link = jax_ema.ema(switch_every=100, **options)
    program = compile_step(gpus, link, "layers", on_host="offload" in options)
    assert not program.collectives
    assert program.temporary <= most


@pytest.mark.usual_cases("256")
@pytest.mark.parametrize("batch", [256, 4096])
def test_offload_with_forward_and_backward_passes(gpus, batch):
    alone = compile_step(gpus, optax.identity(), "layers", 1, batch=batch)
    program = compile_step(gpus, jax_ema.ema(offload=True), "layers", 1, batch=batch, on_host=True)
    assert program.temporary <= alone.temporary + 0.5


def compile_data_parallel_step(gpus, link, kind):
    """The weights are replicated, and the average lies where the link's own `init` puts it."""
    mesh = jax.sharding.Mesh(np.array(gpus), ("x",), (getattr(jax.sharding.AxisType, kind),))
    step = make_step(link, "layers", mesh, axis=None, batch=256)
    init = jax.jit(link.init, keep_unused=True).lower(step.params).compile()
    adam, ours = step.state
    ours = jax.tree.map(lambda leaf, at: leaf.update(sharding=at), ours, init.output_shardings)
    step = dataclasses.replace(step, state=(adam, ours))
    return step, step.compile()


@pytest.fixture(scope="module", params=["Auto", "Explicit"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def adamw_alone(gpus, kind):
    return compile_data_parallel_step(gpus, optax.identity(), kind)[1]


@pytest.mark.usual_cases("Auto-", "Auto-every-start", "Explicit-")
@pytest.mark.parametrize("options", OPTIONS[:4], ids="-".join)
def test_shard_over_keeps_a_quarter_and_communicates_no_more(gpus, kind, adamw_alone, options):
    link = jax_ema.ema(**options, shard_over="x")
    step, compiled = compile_data_parallel_step(gpus, link, kind)
    assert list_collectives(compiled.as_text()) == list_collectives(adamw_alone.as_text()) != []
    assert_shardings_come_back(step, compiled)
    ours, usual = compiled.memory_analysis(), adamw_alone.memory_analysis()
    stored = (ours.output_size_in_bytes - usual.output_size_in_bytes) / step.model_bytes
    temporary = (ours.temp_size_in_bytes - usual.temp_size_in_bytes) / step.model_bytes
    print(f"{stored:.3f} models are stored, with {temporary:.3f} more of temporary memory")
    assert stored <= 0.26
