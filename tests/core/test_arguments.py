"""Masks and schedules that cannot be meant, and schedules whose arguments are traced."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same, reference, train, weights

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc, presets, schedules

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    "mask",
    [
        "dense",
        {"dense"},
        ("dense",),
        {"dense": "ema", "scale": "none"},
        {"dense": 1, "scale": 2},
        {"dense": True, "scale": np.ones(8, bool)},
        lambda params: "dense",
        False,
        lambda params: jax.tree.map(lambda p: p.ndim > 2, params),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("make", [jax_ema.ema, jax_ema.averager])
def test_a_mask_of_words_or_of_nothing_is_refused(make, mask):
    with pytest.raises((TypeError, ValueError), match="mask"):
        make(mask=mask).init(weights())


@pytest.mark.parametrize("yes, no", [(1, 0), (np.True_, np.False_), (jnp.array(True), 0.0)])
def test_a_mask_may_spell_its_flags_as_numbers(yes, no):
    found = jax_ema.ema_params(jax_ema.ema(mask={"dense": yes, "scale": no}).init(weights()))
    assert_same(found, weights() | {"scale": None})


def test_a_mask_may_select_nothing_in_one_partition_but_not_in_all():
    def make(ndim):
        link = jax_ema.ema(mask=lambda params: jax.tree.map(lambda p: p.ndim == ndim, params))
        return optax.partition({"a": link, "b": link}, {"dense": "a", "scale": "b"}).init(weights())

    assert len(jax.tree.leaves(jax_ema.ema_params(make(2)))) == 1
    with pytest.raises(ValueError, match="mask selects no weight"):
        jax_ema.ema_params(make(3), weights())


@pytest.mark.parametrize(
    "schedule",
    [lambda t: 9.999, lambda t: 0.9 * t / t, optax.linear_schedule(0.9, 9.999, 10**5)],
    ids=["constant", "nan", "end"],
)
def test_a_schedule_that_starts_or_ends_badly_is_refused_by_init(schedule):
    with pytest.raises(ValueError, match="decay above 1, or NaN"):
        jax_ema.ema(schedule).init(weights())


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"debias": True}], ids=str)
@pytest.mark.parametrize("bad", [1.01, jnp.nan])
def test_a_bad_decay_in_mid_run_is_refused_by_every_reader(bad, options, tmp_path):
    def schedule(t):
        return jnp.where(t == 2, bad, 0.5)

    params, state = train(optax.chain(SGD, jax_ema.ema(schedule, **options)), weights(), 6)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    for read in (
        lambda: jax_ema.ema_params(state),
        lambda: posthoc.Snapshots(tmp_path / "snapshots", schedule).save(state),
        lambda: checkpoint.load_ema(tmp_path / "run"),
    ):
        with pytest.raises(ValueError, match="decay above 1, or NaN"):
            read()
    with pytest.raises(CheckpointError, match=r"at='opt_state\.1\.weight_ema\.ema'"):
        jax_ema.read(tmp_path / "run").ema()
    held = state[1].weight_ema["ema"]
    assert np.isfinite(held["scale"]).all()
    stored = jax_ema.read(tmp_path / "run", at="opt_state.1.weight_ema.ema").weights()
    assert_same(stored["scale"], held["scale"])
    assert_same(jax_ema.ema_params(jax_ema.set_ema(state, held, count=6)), held)


def test_a_traced_decay_above_1_is_refused_too():
    def run(decay):
        average = jax_ema.averager({"plain": decay, "warm": schedules.warmup(decay)})
        return average.update(jnp.ones(2), average.init(jnp.zeros(2)))

    for name in ("plain", "warm"):
        with pytest.raises(ValueError, match="decay above 1"):
            jax_ema.ema_params(jax.vmap(run)(jnp.array([0.9, 9.0])), name=name)


def test_a_schedule_may_pass_1_after_the_run_and_start_below_0():
    """I-JEPA's rises without end, and `1 - 1 / t` begins at -inf."""
    history = np.arange(12, dtype="f4")
    for schedule, decay in [
        (lambda t: 0.9 + t * 0.01, lambda t: min(0.9 + t * 0.01, 1)),
        (lambda t: 1 - 1 / t, lambda t: t and 1 - 1 / t),
    ]:
        average = jax_ema.averager(schedule)
        state = average.init(history[0])
        for weight in history[1:]:
            state = average.update(weight, state)
        assert_close(jax_ema.ema_params(state), reference(history, decay))


SWEPT = {
    "warmup": (schedules.warmup, {"decay": [0.5, 0.99], "offset": [2.0, 10.0]}),
    "inverse": (
        schedules.inverse,
        {
            "decay": [0.7, 0.9],
            "inv_gamma": [1.0, 3.0],
            "power": [0.5, 1.0],
            "min_decay": [0.0, 0.6],
        },
    ),
    "gamma": (schedules.power, {"gamma": [0.0, 6.9]}),
    "sigma_rel": (schedules.power, {"sigma_rel": [0.01, 0.2886]}),
    "half_life": (schedules.half_life, {"steps": [3, 50], "rampup": [0.5, 0.1]}),
    "cosine": (
        schedules.cosine,
        {"init_value": [0.5, 0.9], "end_value": [1.0, 0.9], "steps": [9, 40]},
    ),
    "ema_pytorch": (
        presets.ema_pytorch,
        {"beta": [0.9, 1.0], "update_after_step": [3, 5], "update_every": [1, 2]},
    ),
    "diffusers": (presets.diffusers, {"decay": [0.5, 0.9], "min_decay": [0.0, 0.4]}),
    "lit_ema": (presets.lit_ema, {"decay": [0.5, 0.9]}),
    "timm": (presets.timm, {"decay": [0.5, 0.9]}),
    "mmengine": (presets.mmengine, {"momentum": [0.1, 0.2], "gamma": [1.0, 2.0]}),
    "edm": (presets.edm, {"ema_halflife_kimg": [0.1, 1.0]}),
}


@pytest.mark.parametrize("case", SWEPT)
def test_a_schedules_arguments_can_be_swept_with_vmap(case):
    make, grid = SWEPT[case]
    history = np.random.default_rng(0).normal(size=(21, 3)).astype("f4")

    def run(arguments):
        average = jax_ema.averager(make(**arguments))
        first = average.init(history[0])
        return jax.lax.scan(lambda s, w: (average.update(w, s), None), first, history[1:])[0]

    with jax.checking_leaks():
        found = jax_ema.ema_params(jax.vmap(run)({k: jnp.array(v) for k, v in grid.items()}))
    for i, row in enumerate(found):
        decays = np.asarray(make(**{k: v[i] for k, v in grid.items()})(np.arange(20)))
        assert_close(row, reference(history, np.broadcast_to(decays, 20).__getitem__))


def test_a_schedules_argument_can_be_injected():
    link = optax.inject_hyperparams(lambda top: jax_ema.ema(schedules.warmup(top, 2)))(top=0.6)
    expected = train(optax.chain(SGD, jax_ema.ema(schedules.warmup(0.6, 2))), weights(), 5)
    found = train(optax.chain(SGD, link), weights(), 5)
    assert_close(jax_ema.ema_params(found), jax_ema.ema_params(expected))


def test_a_preset_that_skips_calls_switches_on_one_that_it_acts_on():
    with pytest.raises(ValueError, match="multiple of 4"):
        jax_ema.ema(presets.karras_ema(0.1, update_every=4), switch_every=6)
    link = jax_ema.ema(presets.mmengine(0.5, interval=2), switch_every=2)
    params, seen = jnp.array(0.0), []
    state = link.init(params)
    for _ in range(5):
        updates, state = link.update(jnp.array(1.0), state, params)
        seen.append(float(params := params + updates))
    assert seen == [1, 2, 2, 3, 3]


def test_a_switch_leaves_a_mask_of_infinities():
    link, params = jax_ema.ema(0.5, switch_every=1), jnp.array([-jnp.inf, 2])
    updates, _ = link.update(jnp.array([0, 2.0]), link.init(params), params)
    assert (params + updates).tolist() == [-np.inf, 3]
