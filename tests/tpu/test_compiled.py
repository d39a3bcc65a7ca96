"""What the TPU compiler makes of a step. It needs jax[tpu]; .ci/run has an environment for it."""

import re

from compiling import MODELS, compile_replicated_step, compile_step, place  # isort: skip  It goes first.

import jax
import optax
import pytest

import jax_ema

COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
OPTIONS = [
    {},
    {"every": 10, "start": 5},
    {"debias": True},
    {"dtype": "bfloat16"},
    {"compensated": True},
    {"mask": lambda params: {name: leaf.ndim > 1 for name, leaf in params.items()}},
    {"decay": jax_ema.presets.ema_pytorch()},
    {"decay": {"a": 0.99, "b": jax_ema.schedules.power(sigma_rel=0.1)}},
]


def memory_kinds(compiled):
    state = compiled.output_shardings[1][1]
    return {s.memory_kind for s in jax.tree.leaves((state.weight_ema, state.residual))}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_every_option_sharded(options, offload):
    compiled, temporary = compile_step(jax_ema.ema(**options, offload=offload), "14 leaves", axis=0)
    print(f"{temporary:.3f}")
    assert not COLLECTIVE.search(compiled.as_text())
    assert memory_kinds(compiled) == {"pinned_host" if offload else "device"}
    assert temporary <= (0.15 if offload else 0.02)


# In a branch, the updates of the whole model exist at once. That is 1 model, and with offload the
# leaves in flight come on top: 1.16 was measured.
@pytest.mark.parametrize(
    ("options", "most"), [({}, 0.02), ({"every": 10}, 1.25), ({"offload": True}, 1.25)], ids=str
)
def test_switching_costs_at_most_the_updates(options, most):
    link = jax_ema.ema(switch_every=100, **options)
    compiled, temporary = compile_step(link, "140 leaves", axis=0)
    print(f"{temporary:.3f}")
    assert not COLLECTIVE.search(compiled.as_text())
    assert temporary <= most


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    ("model", "axis"),
    [
        ("140 leaves", None),
        ("140 leaves", 0),
        *(("stacked", a) for a in (None, 0, 1, 2)),
        ("odd", None),
    ],
)
def test_offload_keeps_little_in_flight(model, axis, every):
    compiled, temporary = compile_step(jax_ema.ema(offload=True, every=every), model, axis)
    print(f"{temporary:.3f}")
    assert memory_kinds(compiled) == {"pinned_host"}
    assert not COLLECTIVE.search(compiled.as_text())
    assert temporary <= 0.15


def test_offload_of_a_smaller_model():
    """0.16 was measured: about 25 MB on each device does not shrink with the model."""
    _, temporary = compile_step(jax_ema.ema(offload=True), "252M", axis=0)
    print(f"{temporary:.3f}")
    assert temporary <= 0.17


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("options", OPTIONS[:4], ids="-".join)
def test_each_replica_keeps_a_quarter_and_communicates_no_more(kind, options):
    def list_collectives(compiled):
        return sorted(re.findall(rf" ({COLLECTIVE.pattern})[\w-]*\(", compiled.as_text()))

    alone, _ = compile_replicated_step(optax.identity(), kind)
    whole, _ = compile_replicated_step(jax_ema.ema(**options), kind)
    split, inputs = compile_replicated_step(jax_ema.ema(**options, shard_over="data"), kind)
    added = (
        split.memory_analysis().argument_size_in_bytes
        - alone.memory_analysis().argument_size_in_bytes
    )
    models = added / sum(4 * leaf.size for leaf in inputs[0].values())
    print(f"{models:.3f}")
    assert models <= 0.26
    assert list_collectives(split) == list_collectives(whole) != []
    for before, after in zip(
        jax.tree.leaves(inputs), jax.tree.leaves(split.output_shardings), strict=True
    ):
        assert after.is_equivalent_to(before.sharding, before.ndim)


@pytest.mark.parametrize(("batch", "extra"), [(256, 0.25), (1024, 0.5), (4096, 0.25)])
def test_offload_with_forward_and_backward_passes(batch, extra):
    _, alone = compile_step(optax.identity(), "80 leaves", batch=batch, on_host=False)
    _, temporary = compile_step(jax_ema.ema(offload=True), "80 leaves", batch=batch)
    print(f"{alone:.3f} {temporary:.3f}")
    assert temporary <= alone + extra


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("donate", [(), (1,), (0, 1, 2)])
def test_any_donation_compiles(donate):
    compiled, _ = compile_step(jax_ema.ema(offload=True), "14 leaves", donate=donate)
    assert memory_kinds(compiled) == {"pinned_host"}


def test_an_average_that_was_restored_to_the_device_goes_on_there():
    with pytest.warns(jax_ema.EmaWarning, match="stays there"):
        compiled, _ = compile_step(jax_ema.ema(offload=True), "14 leaves", axis=0, on_host=False)
    assert memory_kinds(compiled) == {"device"}
    with pytest.raises(jax.errors.JaxRuntimeError, match="not in host memory"):
        compile_step(jax_ema.ema(offload=True), "14 leaves", on_host=False)


@pytest.mark.parametrize("axis", [None, 0])
def test_a_new_state_starts_on_the_host(axis):
    shapes = MODELS["14 leaves"]
    params = {k: jax.ShapeDtypeStruct(s, "f4", sharding=place(s, axis)) for k, s in shapes.items()}
    state = jax.jit(jax_ema.ema(offload=True).init).lower(params).compile().output_shardings
    assert {s.memory_kind for s in jax.tree.leaves(state.weight_ema)} == {"pinned_host"}
