"""The step, compiled for four virtual CPUs: its collectives, its buffers and the CPU's memory.

A CPU's temporary memory says nothing of an accelerator's. Nothing runs.
"""

import optax
import pytest
from abstract_steps import (
    OPTIONS,
    assert_shardings_come_back,
    count_device_bytes,
    make_step,
)
from support import list_collectives, mesh_of

import jax_ema

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("on_cpu")]


def compile_step(link, model, **settings):
    """The program's text, and its temporary memory in models."""
    step = make_step(link, model, mesh_of(4), **settings)
    compiled = step.compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == count_device_bytes(step.carried)  # All written in place.
    assert_shardings_come_back(step, compiled)
    return compiled.as_text(), memory.temp_size_in_bytes / step.model_bytes


@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_a_sharded_step_needs_no_collective_and_no_copy(options):
    text, temporary = compile_step(jax_ema.ema(**options), "3 leaves")
    assert not list_collectives(text)
    assert temporary <= (2.01 if options.get("compensated") else 0.01)


@pytest.mark.usual_cases("", "dtype", "compensated")
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_offload_needs_no_collective(options):
    text, _ = compile_step(jax_ema.ema(**options, offload=True), "3 leaves")
    assert not list_collectives(text)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_never_cross_a_shard(axis):
    text, _ = compile_step(jax_ema.ema(offload=True), "stacked", axis=axis)
    assert not list_collectives(text)


@pytest.mark.parametrize(
    ("options", "most"), [({}, 1.01), ({"every": 10}, 2.01), ({"offload": True}, 2.01)], ids=str
)
def test_switching_needs_at_most_two_models(options, most):
    text, temporary = compile_step(jax_ema.ema(switch_every=100, **options), "layers")
    assert not list_collectives(text)
    assert temporary <= most


@pytest.mark.usual_cases("True")
@pytest.mark.parametrize("offload", [False, True])
def test_the_average_adds_no_collective_to_forward_and_backward_passes(offload):
    alone, _ = compile_step(optax.identity(), "layers", batch=256)
    text, _ = compile_step(jax_ema.ema(offload=offload), "layers", batch=256)
    assert list_collectives(text) == list_collectives(alone) != []


def test_offload_keeps_a_branch_that_is_always_taken():
    """It lets the gradients be freed before the first fetch. The other branch is the start."""
    for offload, branches in [(False, 1), (True, 2)]:
        text, _ = compile_step(jax_ema.ema(0.9999, offload=offload), "layers", batch=256)
        assert text.count(" conditional(") == branches
