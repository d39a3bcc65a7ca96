"""Settings and calls that look right, and must not give a wrong average in silence."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, assert_same, nnx_step, train, weights

import jax_ema
from jax_ema import EmaWarning, posthoc, presets, schedules

SGD = optax.sgd(0.1)
DECAYS = [
    schedules.warmup(0.9),
    schedules.inverse(0.9),
    schedules.power(sigma_rel=0.1),
    schedules.half_life(3, 0.5),
    schedules.cosine(0.5, 0.9, 9),
    schedules.uniform(),
    presets.ultralytics(tau=2),
    presets.mmengine(gamma=2, interval=2),
]


@pytest.mark.parametrize("decay", DECAYS, ids=repr)
def test_strict_promotion_changes_nothing(decay):
    tree = {"z": jnp.ones(2, "c8"), "h": jnp.ones(2, "bfloat16"), "n": jnp.ones(2, int)}
    later = jax.tree.map(lambda x: x + x, tree)

    def run():
        average = jax_ema.averager(decay, debias=True, compensated=True, every=2)
        state = average.update(later, average.update(tree, average.init(tree)))
        return jax_ema.ema_params(state, tree), decay(3)

    with jax.numpy_dtype_promotion("strict"):
        strict = run()
    assert_same(strict, run())


@pytest.mark.parametrize("options", [{}, {"compensated": True}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("gaps", [1, 3])
def test_debiasing_drops_the_start_of_an_element_that_begins_with_nan(options, gaps):
    average = jax_ema.averager(0.9, debias=True, **options)
    state = average.init(jnp.array([100.0, 100.0, -jnp.inf]))
    for call in range(10):
        state = average.update(jnp.array([jnp.nan if call < gaps else 1, 2, -jnp.inf]), state)
        assert jnp.isfinite(jax_ema.ema_params(state)[0])
    assert jax_ema.ema_params(state).tolist() == [1, 2, -np.inf]


@pytest.mark.parametrize("decay", [np.float16(0.9999), ml_dtypes.bfloat16(0.999)])
@pytest.mark.parametrize("make", [jax_ema.ema, schedules.warmup, presets.diffusers])
def test_a_decay_that_its_type_rounded_to_1_is_refused(make, decay):
    with pytest.raises(ValueError, match="Python float"):
        make(decay)


def test_statistics_under_another_name_are_not_skipped_in_silence():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    tx = optax.chain(SGD, jax_ema.ema({"fast": 0.5, "slow": 0.9}))
    stats = jax_ema.averager().init(jax.tree.map(lambda x: x + 5, nnx.state(model, nnx.BatchStat)))
    both = nnx.Optimizer(model, tx, wrt=nnx.Param), stats
    with pytest.warns(EmaWarning, match="name='ema'") as caught:
        averaged = jax_ema.ema_model(both, model, name="slow")
    assert caught.pop(EmaWarning).filename == __file__
    assert_close(jax_ema.ema_model(stats, averaged, name="ema").mean[...], 5)


def test_the_best_of_a_sweep_is_a_width(tmp_path):
    tx, decays = optax.chain(SGD, jax_ema.ema(posthoc.profiles())), posthoc.profiles()
    with posthoc.Snapshots(tmp_path, decays) as snapshots:
        snapshots.save(state := train(tx, weights(), 40)[1])
    best = posthoc.sweep(tmp_path, lambda average: 0, [0.1]).best
    assert_same(posthoc.reconstruct(tmp_path, best), jax_ema.ema_params(state, name="sigma_0.1"))
    with pytest.raises(ValueError, match="For a width"):
        posthoc.reconstruct(tmp_path, float(best))


@pytest.mark.parametrize(
    "mask",
    [nnx.LoRAParam, (nnx.LoRAParam,), nnx.PathContains("lora"), nnx.OfType(nnx.LoRAParam)],
    ids=str,
)
def test_a_mask_may_be_an_nnx_filter(mask):
    model = nnx.LoRALinear(4, 2, lora_rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.chain(SGD, jax_ema.ema(0.75, mask=mask)), wrt=nnx.Param)
    nnx_step(model, optimizer)
    averaged = jax_ema.ema_model(optimizer, model)
    assert len(jax.tree.leaves(jax_ema.ema_params(optimizer))) == 2
    assert_close(averaged.lora.lora_b[...], 0.25 * model.lora.lora_b[...])
    assert_same(averaged.kernel[...], model.kernel[...])


def test_a_filter_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="matches no weight"):
        jax_ema.ema(mask=nnx.LoRAParam).init(weights())
