"""The link inside Optax's wrappers, JAX's transforms and the three model libraries."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import (
    Net,
    assert_close,
    assert_same,
    nnx_step,
    reference,
    train,
    weights,
    without_keys,
)

import jax_ema


def chain(decay=0.5, **options):
    return optax.chain(optax.sgd(0.1), jax_ema.ema(decay, **options))


def by_hand(steps, decay=0.5, **timing):
    """The average after SGD on `support.gradients`."""

    def average(p):
        history = [np.asarray(p, "f8")]
        for _ in range(steps):
            history.append(history[-1] - 0.1 * (history[-1] * 0.5 + 0.25))
        return reference(history, decay, **timing)

    return jax.tree.map(average, weights())


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"every": 3}])
def test_inside_multisteps_it_counts_real_steps(options):
    _, state = train(optax.MultiSteps(chain(**options), 2), weights(), 6)
    assert state.inner_opt_state[1].count == 3
    assert_close(jax_ema.ema_params(state), by_hand(3, every=options.get("every", 1)))


@pytest.mark.parametrize("offload", [False, True])
def test_inside_apply_if_finite_a_skipped_step_is_not_counted(offload):
    tx = optax.apply_if_finite(chain(offload=offload), 5)
    params, state = train(tx, weights(), 2)
    _, state = tx.update(jax.tree.map(lambda p: p * jnp.nan, params), state, params)
    assert state.inner_state[1].count == 2
    assert_close(jax_ema.ema_params(state), by_hand(2))


def test_after_multisteps_it_counts_micro_steps():
    tx = optax.chain(optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(), jax_ema.ema())
    assert train(tx, weights(), 6)[1][1].count == 6


def test_after_schedule_free_it_averages_the_training_iterate():
    tx = optax.chain(optax.contrib.schedule_free_sgd(0.1), jax_ema.ema(0.0))
    params = weights()
    updates, state = tx.update(params, tx.init(params), params)
    assert_same(jax_ema.ema_params(state), optax.apply_updates(params, updates))


def test_under_masked_the_rest_comes_from_like():
    link = optax.masked(jax_ema.ema(0.5), {"dense": True, "scale": False})
    params, state = train(optax.chain(optax.sgd(0.1), link), weights(), 3)
    assert_close(jax_ema.ema_params(state, params), by_hand(3) | {"scale": params["scale"]})


def test_partitions_are_merged():
    tx = optax.partition({"a": chain(0.5), "b": chain(0.9)}, {"dense": "a", "scale": "b"})
    params, state = train(tx, weights(), 3)
    expected = by_hand(3) | {"scale": by_hand(3, 0.9)["scale"]}
    assert_close(jax_ema.ema_params(state), expected)
    assert_close(jax_ema.ema_params(state, params), expected)
    assert_same(jax_ema.ema_params(jax_ema.set_ema(state, params, count=1)), params)


def test_what_cannot_be_decided_is_an_error():
    state = chain().init(weights())
    with pytest.raises(ValueError, match=r"(?s)critic/1.*generator/1"):
        jax_ema.ema_params({"generator": state, "critic": state})
    with pytest.raises(ValueError, match=r"\['fast', 'slow'\]"):
        jax_ema.ema_params(chain({"fast": 0.5, "slow": 0.9}).init(weights()))
    with pytest.raises(ValueError, match=r"optax\.ema averages updates"):
        jax_ema.ema_params(optax.ema(0.9).init(weights()))


def test_optax_ema_in_the_same_chain_is_not_mistaken_for_ours():
    tx = optax.chain(optax.ema(0.0), optax.sgd(0.1), jax_ema.ema(0.5))
    assert_close(jax_ema.ema_params(train(tx, weights(), 3)[1]), by_hand(3))


@pytest.mark.parametrize("decay", [0.5, jax_ema.schedules.warmup(0.5, 1)])
def test_inject_hyperparams_passes_numbers_as_tracers(decay):
    static = ("dtype", "decay") if callable(decay) else ("dtype",)
    link = optax.inject_hyperparams(jax_ema.ema, static)(decay, every=2, start=1, dtype=jnp.float32)
    _, state = train(optax.chain(optax.sgd(0.1), link), weights(), 6)
    assert_close(jax_ema.ema_params(state), by_hand(6, every=2, start=1))


def test_inject_hyperparams_traps_are_errors():
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(jax_ema.ema)(0.999).init(weights(jnp.bfloat16))
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(jax_ema.ema)(0.999, dtype=jnp.bfloat16).init(weights())


def test_scan_inside_vmap():
    tx = chain(every=2, debias=True)

    def run(params):
        def step(carry, _):
            updates, state = tx.update(jax.tree.map(lambda p: p / 2 + 0.25, carry[0]), *carry[::-1])
            return (optax.apply_updates(carry[0], updates), state), None

        params, state = jax.lax.scan(step, (params, tx.init(params)), length=5)[0]
        return jax_ema.ema_params(state, params)

    found = jax.vmap(run)(jax.tree.map(lambda a, b: jnp.stack([a, b]), weights(seed=1), weights()))
    assert_close(jax.tree.map(lambda x: x[1], found), by_hand(5, every=2, debias=True))


def test_tree_map_params_reaches_the_average():
    tx = chain(mask={"dense": True, "scale": True})
    state = optax.tree_map_params(tx, jnp.zeros_like, tx.init(weights()))
    assert_same(jax_ema.ema_params(state), jax.tree.map(jnp.zeros_like, weights()))


def test_linen_train_state_with_averaged_batch_statistics():
    model, x = nn.BatchNorm(use_running_average=False, momentum=0.5), jnp.array([[2.0], [6.0]])
    variables = model.init(jax.random.key(0), x)
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=chain())
    average = jax_ema.averager(0.5)
    stats = average.init(variables["batch_stats"])
    _, changed = model.apply(variables, x, mutable="batch_stats")
    stats = average.update(changed["batch_stats"], stats)
    step = jax.jit(lambda s: s.apply_gradients(grads=s.params), donate_argnums=0)
    assert_close(jax_ema.ema_params(step(state))["scale"], 0.95)
    assert_close(jax_ema.ema_params(stats)["mean"], 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"every": 2, "compensated": True},
        {"offload": True},
        {"mask": lambda params: jax.tree.map(lambda p: p.ndim == 2, params)},
    ],
)
def test_nnx_optimizer_gives_an_independent_trainable_model(options):
    model = Net()
    optimizer = nnx.Optimizer(model, chain(**options), wrt=nnx.Param)
    history = [np.array(model.layers[0].kernel[...])]
    for _ in range(4):
        nnx_step(model, optimizer)
        history.append(np.array(model.layers[0].kernel[...]))
    before = jax.tree.map(jnp.copy, nnx.state(model))

    averaged = jax_ema.ema_model(optimizer, model)
    expected = reference(history, 0.5, every=options.get("every", 1))
    assert type(averaged.layers[0].kernel) is nnx.Param
    assert_close(averaged.layers[0].kernel[...], expected)
    assert_same(averaged.norm.mean[...], model.norm.mean[...])
    assert_close(jax_ema.ema_params(nnx.state(optimizer))["layers"][0]["kernel"], expected)
    nnx_step(averaged, nnx.Optimizer(averaged, optax.sgd(1.0), wrt=nnx.Param))
    assert_same(nnx.state(model), before)

    optimizer = jax_ema.set_ema(optimizer, nnx.state(model), count=9)
    assert_same(without_keys(jax_ema.ema_model(optimizer, model)), without_keys(model))
    nnx_step(model, optimizer)
    assert optimizer.opt_state[1].count[...] == 10


def test_a_lora_subset_is_averaged_and_the_base_is_kept():
    model = nnx.LoRALinear(4, 2, lora_rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, chain(), wrt=nnx.LoRAParam)
    nnx_step(model, optimizer)
    averaged = jax_ema.ema_model(optimizer, model)
    assert jnp.any(model.lora.lora_b[...] != 0)
    assert_close(averaged.lora.lora_b[...], model.lora.lora_b[...] / 2)
    assert_same(averaged.kernel[...], model.kernel[...])


def test_equinox():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    tx = chain(mask=jax.tree.map(lambda p: p.ndim == 2, params))
    updates, state = eqx.filter_jit(tx.update)(params, tx.init(params), model)
    trained = eqx.apply_updates(model, updates)
    averaged = jax_ema.ema_model(state, trained)
    assert_close(averaged.layers[0].weight, 0.95 * model.layers[0].weight)
    assert_same(averaged.layers[0].bias, trained.layers[0].bias)
    assert averaged(jnp.ones(3)).shape == (2,)
