"""Where an average starts: at the weights of the link's first call."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import (
    Net,
    assert_close,
    assert_same,
    gradients,
    mesh_of,
    nnx_step,
    reference,
    repeat,
    spread,
    stepper,
    train,
    weights,
)

import jax_ema
from jax_ema import checkpoint, posthoc, presets
from jax_ema._trees import placement

OPTIONS = [
    {},
    {"every": 3},
    {"start": 1},
    {"debias": True, "every": 3},
    {"dtype": "bfloat16"},
    {"dtype": "bfloat16", "compensated": True},
    {"offload": True},
    {"switch_every": 2},
    {"mask": {"dense": True, "scale": False}},
    {"decay": {"a": 0.9, "b": presets.mmengine(interval=2)}},
]


def chain(**options):
    return optax.chain(optax.sgd(0.125), jax_ema.ema(**{"decay": 0.75} | options))


def loaded_run(tx):
    return {"params": weights(), "opt_state": tx.init(weights(seed=1))}


@pytest.mark.optimized
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_the_weights_that_init_saw_leave_no_trace(options):
    tx = chain(**options)
    step, other = stepper(tx), jax.tree.map(lambda w: w * jnp.inf, weights(seed=1))
    for calls in (1, 4):
        found = repeat(step, (weights(), tx.init(other)), calls)
        assert_same(found, repeat(step, (weights(), tx.init(weights())), calls))


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"every": 2, "switch_every": 4}], ids=str)
def test_the_forms_for_a_gpu_give_the_same_values_and_gradients(options, monkeypatch):
    """They are a select in place of the start's branch, and loops in place of the others."""

    def run(params):
        tx = chain(**options)
        state = tx.init(weights(seed=1))
        for _ in range(4):
            updates, state = tx.update(gradients(params), state, params)
            params = optax.apply_updates(params, updates)
        return jax_ema.ema_params(state)["scale"].sum() + params["scale"].sum()

    expected = jax.jit(jax.value_and_grad(run))(weights())
    monkeypatch.setattr(placement, "find_platform", lambda leaves: "gpu")
    assert ("while" in str(jax.make_jaxpr(run)(weights()))) == ("every" in options)
    assert_close(jax.jit(jax.value_and_grad(run))(weights()), expected, 1e-6)


@pytest.mark.optimized
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_weights_may_be_sharded_or_split_when_they_are_loaded(kind):
    mesh, expected = mesh_of(4, kind), jax_ema.ema_params(train(chain(), weights(), 2))
    found = repeat(stepper(chain()), (spread(weights(), mesh), chain().init(weights(seed=1))), 2)
    assert_same(jax_ema.ema_params(found), expected)
    tx = chain(shard_over="x")
    first, loaded = jax.device_put((weights(seed=1), weights()), jax.NamedSharding(mesh, jax.P()))
    assert_same(jax.jit(jax_ema.ema_params)(tx.init(first), loaded), weights())
    assert_same(jax_ema.ema_params(repeat(stepper(tx), (loaded, tx.init(first)), 2)), expected)


@pytest.mark.usefixtures("on_cpu")
def test_inside_shard_map_init_may_see_constants():
    @jax.shard_map(mesh=mesh_of(4), in_specs=jax.P("x"), out_specs=jax.P("x"))
    def run(params):
        link = jax_ema.ema(0.5)
        return jax_ema.ema_params(link.update(2 * params, link.init(jnp.zeros(2)), params)[1])

    assert_close(jax.jit(run)(jnp.arange(8.0)), 2 * np.arange(8))


def test_an_nnx_model_that_is_updated_after_its_optimizer_was_made():
    model, pretrained = Net(1), nnx.state(Net(2), nnx.Param)
    optimizer = nnx.Optimizer(model, chain(), wrt=nnx.Param)
    nnx.update(model, pretrained)
    history = [np.array(model.layers[0].kernel[...])]
    assert_same(nnx.state(jax_ema.ema_model(optimizer, model), nnx.Param), pretrained)
    for _ in range(2):
        nnx_step(model, optimizer)
        history.append(np.array(model.layers[0].kernel[...]))
    found = jax_ema.ema_model(optimizer, model).layers[0].kernel[...]
    assert_close(found, reference(history, 0.75))


def test_an_equinox_model_that_replaces_the_first():
    first, model = (eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)) for seed in (0, 1))
    params, tx = eqx.filter(model, eqx.is_array), chain()
    state = tx.init(eqx.filter(first, eqx.is_array))
    assert_same(jax_ema.ema_model(state, model).layers[0].weight, model.layers[0].weight)
    _, state = eqx.filter_jit(tx.update)(params, state, model)
    assert_close(jax_ema.ema_params(state).layers[0].weight, (1 - 1 / 32) * model.layers[0].weight)


@pytest.mark.parametrize("read", [jax_ema.ema_params, jax.jit(jax_ema.ema_params)])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_new_link_reads_as_the_trained_weights(read, dtype):
    state = TrainState.create(apply_fn=None, params=weights(seed=1), tx=chain(dtype=dtype))
    state = state.replace(params=weights())
    assert_same(read(state.opt_state, weights()), weights())
    assert_same(read(state), jax.tree.map(lambda w: w.astype(dtype or "f4"), weights()))


def test_a_state_without_the_mark_goes_on_from_its_own_copy():
    """The last release stored such states before the first call."""
    link = jax_ema.ema(0.5)
    state = link.init(jnp.array(8.0))._replace(filled_residual={"ema": jnp.float32(0)})
    assert jax_ema.ema_params(state, jnp.array(2.0)) == 8
    assert jax_ema.ema_params(link.update(jnp.array(2.0), state, jnp.array(2.0))[1]) == 6


def test_a_state_that_was_restored_without_its_scalars_is_read():
    assert_same(jax_ema.ema_model({"weight_ema": {"ema": weights()}}, weights(seed=1)), weights())


def test_a_new_averager_reads_as_its_own_start():
    assert_same(jax_ema.ema_params(jax_ema.averager().init(weights()), weights(seed=1)), weights())


def test_each_member_of_an_ensemble_starts_by_itself():
    link = jax_ema.ema(0.5)
    new = link.init(jnp.zeros(3))
    both = jax.tree.map(
        lambda *x: jnp.stack(x), new, jax_ema.set_ema(new, jnp.full(3, 9.0), count=0)
    )
    assert jax_ema.ema_params(both, jnp.ones((2, 3)))[:, 0].tolist() == [1, 9]
    _, both = jax.vmap(link.update)(jnp.zeros((2, 3)), both, jnp.ones((2, 3)))
    assert jax_ema.ema_params(both)[:, 0].tolist() == [1, 5]


def test_setting_one_average_leaves_the_other_to_start():
    link = jax_ema.ema({"set": 0.5, "new": 0.5})
    state = jax_ema.set_ema(link.init(jnp.zeros(())), jnp.array(9.0), count=7, name="set")
    _, state = link.update(jnp.array(2.0), state, jnp.array(1.0))
    assert state.weight_ema == {"set": 6, "new": 2}


def test_weights_that_are_replaced_after_the_first_call_start_nothing():
    link = jax_ema.ema(0.5, every=2)
    _, state = link.update(jnp.zeros(()), link.init(jnp.zeros(())), jnp.array(4.0))
    assert jax_ema.ema_params(state, jnp.array(8.0)) == 4
    assert jax_ema.ema_params(link.update(jnp.zeros(()), state, jnp.array(8.0))[1]) == 7


def test_a_checkpoint_from_before_the_first_call(tmp_path):
    tx = chain(mask={"dense": True, "scale": False})
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "run", loaded_run(tx))
    assert_same(checkpoint.load_ema(tmp_path / "run", jax.eval_shape(weights)), weights())
    assert_same(jax_ema.read(tmp_path / "run").ema()["dense.bias"], weights()["dense"]["bias"])
    like = {
        "params": weights(seed=2),
        "opt_state": optax.sgd(0.1).init(None),
        "ema": weights(seed=2),
    }
    assert_same(checkpoint.restore(tmp_path / "run", like, ema_into="ema")["ema"], weights())
    run = checkpoint.restore(tmp_path / "run", jax.eval_shape(lambda: loaded_run(tx)))
    assert_same(stepper(tx)((run["params"], run["opt_state"])), train(tx, weights(), 1))


def test_a_snapshot_never_holds_weights_that_were_replaced(tmp_path):
    with posthoc.Snapshots(tmp_path, 0.75) as snapshots:
        snapshots.save(loaded_run(chain())["opt_state"])
        snapshots.wait()
        assert not list(tmp_path.iterdir())
        snapshots.save(loaded_run(chain()))
    assert_same(checkpoint.load_ema(tmp_path), weights())


@pytest.mark.parametrize("make", [jax_ema.ema, jax_ema.averager])
def test_the_default_decay_warms_up(make):
    history = np.random.default_rng(0).normal(size=(30, 3)).astype("f4")
    average = make()
    state = average.init(history[0])
    for old, new in itertools.pairwise(history):
        is_link = make is jax_ema.ema
        state = average.update(new - old, state, old)[1] if is_link else average.update(new, state)
    expected = reference(history, lambda t: min(0.9999, (t + 1) / (t + 10)))
    assert_close(jax_ema.ema_params(state), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"every": 2}, {"debias": True}, {"compensated": True}, {"dtype": "bfloat16"}],
    ids="-".join,
)
def test_a_start_that_is_not_finite_gives_way_to_the_first_finite_weight(options):
    average = jax_ema.averager(0.5, **options)
    state = average.init(jnp.array([jnp.nan, jnp.inf, jnp.nan, -jnp.inf]))
    for tree in ([2, 2, jnp.nan, -jnp.inf], [2, 2, 2, jnp.nan]):
        state = repeat(lambda state, tree=tree: average.update(jnp.array(tree), state), state, 2)
    assert jax_ema.ema_params(state).tolist() == [2, 2, 2, -np.inf]
