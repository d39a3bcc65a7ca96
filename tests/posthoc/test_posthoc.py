"""Post-hoc averages, against averages that were truly tracked in float64."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    Net,
    assert_close,
    assert_same,
    mesh_of,
    nnx_step,
    reference,
    spread,
    stepper,
    weights,
)

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc, presets, schedules

DECAYS = posthoc.profiles()


def walk(steps, seed=0):
    return np.cumsum(np.random.default_rng(seed).normal(size=(steps + 1, 256)), 0).astype("f4")


def record(folder, history, times, decays=DECAYS, **options):
    average = jax_ema.averager(decays, **options)

    def tree(weight):
        return {"w": weight, "frozen": jnp.full(3, 0.1), "n": jnp.int32(weight[0] * 100)}

    run = jax.jit(
        lambda s, ws: jax.lax.scan(lambda s, w: (average.update(tree(w), s), None), s, ws)[0]
    )
    state = average.init(tree(history[0]))
    with posthoc.Snapshots(folder, decays) as snapshots:
        for time in times:
            state = run(state, history[int(state.count) + 1 : time + 1])
            snapshots.save(state)
    return state


def power(gamma):
    return lambda t: (t / (t + 1)) ** (gamma + 1)


def miss(found, history, decay):
    """The error, as a share of the true average's distance from the trained weights."""
    true = reference(history, decay)
    return np.linalg.norm(found["w"] - true) / np.linalg.norm(history[-1] - true)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, history = tmp_path_factory.mktemp("snapshots"), walk(480)
    return folder, history, record(folder, history, range(40, 481, 40))


def test_any_target_at_any_count(run):
    folder, history, _state = run
    targets = [
        (schedules.power(gamma=3), power(3)),
        (0.99, 0.99),
        (presets.torch_ema(0.995), lambda t: min(0.995, (t + 2) / (t + 11))),
        (lambda t: 0.98 + t / 48_000, lambda t: 0.98 + t / 48_000),
    ]
    for count in (480, 400):
        found = posthoc.reconstruct(folder, [ours for ours, _ in targets], count=count)
        for average, (ours, theirs) in zip(found, targets, strict=True):
            error = miss(average, history[: count + 1], theirs)
            assert error < 0.04
            assert posthoc.fit(folder, ours, count=count).error == pytest.approx(error, rel=0.25)
            assert_same(average["frozen"], jnp.full(3, 0.1))
            assert average["n"] == int(history[count, 0] * 100)
    assert miss(posthoc.reconstruct(folder, 0.99, count=390), history[:391], 0.99) < 0.1


def test_a_stored_average_is_returned_as_it_is(run):
    folder, _, state = run
    assert_same(posthoc.reconstruct(folder, DECAYS), state.weight_ema)
    earlier = checkpoint.load_ema(folder, name="sigma_0.1", step=80)
    assert_same(posthoc.reconstruct(folder, "sigma_0.1", count=80), earlier)


def test_what_the_snapshots_cannot_give(run):
    for call in (posthoc.reconstruct, posthoc.weights):
        with pytest.raises(CheckpointError, match=r"(?s)max_error=.*0\.5: 143"):
            call(run[0], 0.5)
    assert posthoc.weights(run[0], 0.5, max_error=2).count == 480
    with pytest.raises(CheckpointError, match="at most 480"):
        posthoc.reconstruct(run[0], 0.9, count=481)
    with pytest.raises(CheckpointError, match="holds no snapshots"):
        posthoc.reconstruct(run[0] / "absent", 0.9)


@pytest.mark.parametrize("steps", [300, 9000])
@pytest.mark.parametrize("options", [{}, {"every": 7, "start": 11, "debias": True}], ids=str)
def test_the_stored_profile_is_the_one_that_the_state_had(tmp_path, steps, options):
    decays = {"a": 1 - 3 / steps, "b": presets.ema_pytorch(0.999, 20, 5), **DECAYS}
    history = walk(steps)
    state = record(tmp_path, history, [steps], decays, **options)
    for stored in posthoc.read(tmp_path)._stored:
        shares = np.diff(stored.profile.at(np.arange(steps + 1)), prepend=0)
        assert_close(
            shares @ history / steps**0.5, state.weight_ema[stored.name]["w"] / steps**0.5, 2e-4
        )


def test_a_long_run_with_every_start_and_debias(tmp_path):
    history = walk(8000)
    record(tmp_path, history, range(1000, 8001, 1000), every=4, start=50, debias=True)
    assert miss(posthoc.reconstruct(tmp_path, schedules.power(gamma=2)), history, power(2)) < 0.05


def test_schedules_that_do_not_match_the_state_are_refused(run, tmp_path):
    swapped = dict(zip(DECAYS, reversed(DECAYS.values()), strict=True))
    for decays, text in ((swapped, "not kept with"), (posthoc.profiles([0.05, 0.2]), "sigma_0.2")):
        with pytest.raises(CheckpointError, match=text):
            posthoc.Snapshots(tmp_path, decays).save(run[2])
    assert not list(tmp_path.iterdir())


def test_a_restart_replaces_the_steps_that_it_repeats(tmp_path):
    first = record(tmp_path, walk(30), [10, 20, 30])
    record(tmp_path, walk(30), [20])  # The same course, so the last snapshot still holds.
    assert_same(posthoc.reconstruct(tmp_path, DECAYS), first.weight_ema)

    other = walk(40, seed=1)
    state = record(tmp_path, other, [20])
    with pytest.warns(jax_ema.EmaWarning, match=r"\[30\].*before a restart"):
        assert_same(posthoc.reconstruct(tmp_path, DECAYS), state.weight_ema)
    state = record(tmp_path, other, [30, 40])
    assert sorted(p.name for p in tmp_path.iterdir()) == ["10", "20", "30", "40", "abandoned"]
    assert_same(posthoc.reconstruct(tmp_path, DECAYS), state.weight_ema)
    shutil.rmtree(tmp_path / "20")  # Each snapshot describes itself.
    assert_same(posthoc.reconstruct(tmp_path, DECAYS), state.weight_ema)


def test_training_checkpoints_are_not_taken_for_snapshots(tmp_path):
    checkpoint.save(tmp_path / "5", weights())
    with pytest.raises(CheckpointError, match="folder of its own"):
        posthoc.Snapshots(tmp_path, DECAYS)


@pytest.mark.parametrize("options", [{"offload": True}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.usefixtures("on_cpu")
def test_a_sharded_state_may_be_donated_while_it_is_saved(tmp_path, options):
    tx = optax.chain(
        optax.sgd(0.1), jax_ema.ema(DECAYS, mask={"dense": True, "scale": False}, **options)
    )
    params, step = spread(weights(), mesh_of(8)), stepper(tx)
    carry = step(step((params, tx.init(params))))
    expected = jax_ema.ema_params(carry[1], carry[0], name="sigma_0.1")["dense"]
    with posthoc.Snapshots(tmp_path, DECAYS) as snapshots:
        snapshots.save(carry[1])
        carry = step(carry)
    found = posthoc.reconstruct(tmp_path, DECAYS["sigma_0.1"], like=carry[0])
    assert_same(found, {"dense": expected, "scale": carry[0]["scale"]})
    assert found["dense"]["kernel"].sharding == carry[0]["dense"]["kernel"].sharding
    assert checkpoint.load_ema(tmp_path, name="sigma_0.1")["dense"]["bias"].dtype == jnp.float32


def test_nnx(tmp_path):
    model = Net()
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.sgd(0.1), jax_ema.ema(DECAYS)), wrt=nnx.Param
    )
    with posthoc.Snapshots(tmp_path, DECAYS) as snapshots:
        for _ in range(3):
            nnx_step(model, optimizer)
        snapshots.save(optimizer)
    expected = jax_ema.ema_params(optimizer, nnx.state(model), name="sigma_0.1")
    assert_same(nnx.state(posthoc.reconstruct(tmp_path, "sigma_0.1", like=model)), expected)
    nnx.update(model, posthoc.reconstruct(tmp_path, "sigma_0.1"))
    assert_same(nnx.state(model), expected)


def test_a_sweep_finds_the_best_width_and_draws_it(run, tmp_path):
    folder, history, _ = run
    goal = reference(history, power(3.5578))  # The exponent of sigma_rel 0.15.
    result = posthoc.sweep(
        folder, lambda p: np.linalg.norm(p["w"] - goal), [0.2, 0.1, 0.15], per_pass=2
    )
    assert (result.best, list(result.losses)) == (0.15, [0.1, 0.15, 0.2])
    assert str(result).splitlines()[2].endswith("best")
    result.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_ranks_no_width_that_the_snapshots_cannot_give(run):
    limit = posthoc.fit(run[0], schedules.power(sigma_rel=0.03)).error / 2
    narrow = posthoc.reconstruct(run[0], schedules.power(sigma_rel=0.03))["w"]
    result = posthoc.sweep(run[0], lambda p: np.abs(p["w"] - narrow).sum(), max_error=limit)
    assert result.best == 0.05 and 0.03 not in result.losses
    with pytest.raises(CheckpointError, match="max_error="):
        posthoc.sweep(run[0], lambda average: 0, [0.03, 0.1], max_error=limit)
