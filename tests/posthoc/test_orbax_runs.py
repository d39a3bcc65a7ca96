"""Averages from a JAX run's ordinary checkpoints, against ones that were tracked in float64."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from support import Net, assert_close, assert_same, nnx_step, reference

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc, schedules

WALK = np.random.default_rng(0).normal(scale=0.01, size=(301, 512)).cumsum(0).astype("f4")
STEPS = range(50, 301, 50)


def check(run, bound=0.05):
    true = reference(WALK, 0.985)
    found = posthoc.reconstruct(run, 0.985, like={"w": jnp.zeros(512)})["w"]
    error = np.linalg.norm(found - true) / np.linalg.norm(WALK[-1] - true)
    assert error < bound
    assert 0.5 < posthoc.fit(run, 0.985).error / error < 2


def train(folder, link, prepare=lambda state: state):
    tx = optax.chain(optax.sgd(1.0), link)
    state = TrainState.create(apply_fn=None, params={"w": jnp.asarray(WALK[0])}, tx=tx)
    state = prepare(state)
    step = jax.jit(lambda s, w: s.apply_gradients(grads={"w": s.params["w"] - w}))
    with ocp.CheckpointManager(folder) as manager:
        for count, weights in enumerate(WALK[1:], 1):
            state = step(state, weights)
            if count in STEPS:
                manager.save(count, args=ocp.args.StandardSave(state))


@pytest.mark.parametrize("options", [{}, {"every": 2, "start": 4, "debias": True}], ids=str)
def test_a_constant_decay_is_read_from_the_state(tmp_path, options):
    train(tmp_path, jax_ema.ema(0.995, **options))
    check(tmp_path, 0.06)


def test_the_default_warm_up_is_read_from_the_state_and_no_other_is_taken_for_it(tmp_path):
    train(tmp_path / "default", jax_ema.ema())
    check(tmp_path / "default", 0.06)
    train(tmp_path / "other", jax_ema.ema(schedules.warmup(0.9999, offset=11)))
    with pytest.raises(CheckpointError, match="decay="):
        posthoc.read(tmp_path / "other")


def test_a_warm_up_that_has_not_reached_its_limit_is_the_default_so_far(tmp_path):
    train(tmp_path, jax_ema.ema({"fast": 0.97, "warm": schedules.warmup(0.999)}))
    check(posthoc.read(tmp_path, decay={"warm": None}), 0.06)


def test_a_sweep_scores_the_runs_own_copies_first_and_inspect_names_the_decay(tmp_path, cli):
    train(tmp_path / "run", jax_ema.ema({"slow": 0.995, "fast": 0.9}))
    goal, run = reference(WALK[:201], 0.98), posthoc.read("run", decay={"slow": None, "fast": None})
    result = posthoc.sweep(run, lambda p: jnp.abs(p["w"] - goal).sum(), like={"w": jnp.zeros(512)})
    stored = [WALK[-1], reference(WALK, 0.9), reference(WALK, 0.995)]
    expected = [np.abs(one - goal).sum() for one in stored]
    assert [one.loss for one in result.candidates[:3]] == pytest.approx(expected, rel=1e-4)
    assert (result.winner.label, result.decay) == ("decay 0.98 at 200", 0.98)
    assert "-o best.safetensors --name fast" in cli("inspect run")
    train(tmp_path / "one", jax_ema.ema(0.99))
    assert "ema: 0.99\n" in cli("inspect one")


def test_an_average_that_was_set_is_not_debiased(tmp_path):
    link = jax_ema.ema(0.995, debias=True)
    train(tmp_path, link, lambda state: jax_ema.set_ema(state, state.params, count=0))
    check(tmp_path)


@pytest.fixture(scope="module")
def work_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    train(folder / "checkpoints", jax_ema.ema(0.995))
    (folder / "eval_1").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def test_every_reader_finds_the_steps_in_a_work_folder(work_folder, cli):
    check(work_folder)
    assert jax_ema.read(work_folder, step=100).count() == 100
    like = {"params": {"w": jnp.zeros(512)}}
    restored = checkpoint.restore(work_folder, like, step=100, ignore=("opt_state", "step"))
    assert_close(restored["params"]["w"], WALK[100])
    cli(f"merge {work_folder} --last 3 --weights online -o mean.safetensors")
    assert_close(dict(jax_ema.read("mean.safetensors").weights()), {"w": WALK[200::50].mean(0)})


def test_two_runs_in_a_work_folder_are_not_mixed(work_folder, tmp_path):
    for name in ("latest", "best"):
        shutil.copytree(work_folder / "checkpoints", tmp_path / name)
    with pytest.raises(CheckpointError, match=r"(?s)several runs.*best.*latest"):
        posthoc.read(tmp_path)


def test_the_steps_are_those_that_read_takes(work_folder, tmp_path):
    """One was set aside by a killed overwrite, and the last was never finished."""
    run = shutil.copytree(work_folder / "checkpoints", tmp_path / "run")
    (run / "250").rename(run / ".250.replaced")
    for name in ("_CHECKPOINT_METADATA", "commit_success.txt"):
        (run / "300" / name).unlink(missing_ok=True)
    with pytest.warns(jax_ema.EmaWarning, match="300 is not a finished"):
        assert jax_ema.read(run).count() == 250
        assert sorted({count for count, _ in posthoc.read(run).averages}) == [*STEPS][:-1]


def test_a_run_that_accumulates_and_is_numbered_by_micro_steps(tmp_path):
    tx = optax.MultiSteps(optax.sgd(1.0), 2).gradient_transformation()
    state = TrainState.create(apply_fn=None, params={"w": jnp.asarray(WALK[0])}, tx=tx)
    step = jax.jit(lambda s, w: s.apply_gradients(grads={"w": s.params["w"] - w}))
    for count, weights in enumerate(WALK[1:21], 1):
        state = step(step(state, weights), weights)
        if count % 5 == 0:
            checkpoint.save(tmp_path / str(2 * count), state)
    assert [count for count, _ in posthoc.read(tmp_path).averages] == [5, 10, 15, 20]
    assert posthoc.read(tmp_path, step=20).averages[-1][0] == jax_ema.read(tmp_path, step=20).step


@pytest.mark.parametrize(("decay", "micro_steps"), [(0.995, 1), (0.995, 2), (0.97, 2)])
def test_a_scripts_own_average_may_follow_the_micro_steps(tmp_path, decay, micro_steps):
    """The short one has forgotten each checkpoint by the next, in either unit."""
    state = optax.MultiSteps(optax.sgd(1.0), 2).init({"w": WALK[0]})
    for step in STEPS:
        average = reference(WALK[: step + 1], decay**micro_steps).astype("f4")
        tree = {"params": {"w": WALK[step]}, "ema_params": {"w": average}, "step": 2 * step}
        opt_state = state._replace(gradient_step=jnp.int32(step))
        checkpoint.save(tmp_path / str(step), tree | {"opt_state": opt_state})
    if micro_steps == 1:
        return check(posthoc.read(tmp_path, decay=decay))
    with pytest.raises(CheckpointError, match=r"micro-step.*steps="):
        posthoc.read(tmp_path, decay=decay)
    run = posthoc.read(tmp_path, decay=decay, steps={str(step): 2 * step for step in STEPS})
    assert_close(posthoc.reconstruct(run, decay)["w"], average)


def test_schedules_must_be_given_and_must_match_the_state(tmp_path):
    decays = {"fast": 0.97, "warm": schedules.warmup(0.999, offset=8)}
    train(tmp_path, jax_ema.ema(decays))
    for given, text in (
        (None, r"decay=\{name: rule"),
        ({"warm": None}, "do not store one rule"),
        ({"warm": 0.999}, "was not kept with 0.999"),
        ({"slow": 0.999}, "no average named 'slow'"),
    ):
        with pytest.raises(CheckpointError, match=text):
            posthoc.read(tmp_path, decay=given)
    check(posthoc.read(tmp_path, decay=decays | {"fast": None}))


@pytest.mark.parametrize("is_orbax", [True, False], ids=["orbax", "msgpack"])
def test_another_projects_average(tmp_path, is_orbax):
    for step in STEPS:
        average = reference(WALK[: step + 1], 0.995).astype("f4")
        tree = {"params": {"w": WALK[step]}, "ema_params": {"w": average}, "step": step}
        if is_orbax:
            checkpoint.save(tmp_path / str(step), tree)
        else:
            (tmp_path / f"checkpoint_{step}").write_bytes(serialization.msgpack_serialize(tree))
    run = posthoc.read(tmp_path, decay=0.995)
    check(run)
    goal = reference(WALK, lambda t: (t / (t + 1)) ** 4.5578)  # That of sigma_rel 0.15.
    assert posthoc.sweep(run, lambda p: abs(p["w"] - goal).sum(), [0.1, 0.15, 0.2]).best == 0.15


def test_a_run_of_parameters_alone(tmp_path, cli):
    for step in range(10, 301, 10):
        checkpoint.save(f"run/{step}", {"params": {"w": WALK[step]}, "step": step})
    check("run", 0.1)
    cli("merge run --last 3 -o mean.safetensors")
    assert_close(dict(jax_ema.read("mean.safetensors").ema()), {"w": WALK[280::10].mean(0)})


def test_nnx_takes_statistics_from_the_last_checkpoint(tmp_path):
    model, link = Net(), jax_ema.ema({"ema": 0.99, "true": 0.9})
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(0.01), link), wrt=nnx.Param)
    for step in range(1, 21):
        nnx_step(model, optimizer)
        if step % 4 == 0:
            checkpoint.save(tmp_path / str(step), {"model": model, "optimizer": optimizer})
    found = posthoc.reconstruct(posthoc.read(tmp_path, decay={"ema": 0.99}), 0.9, like=Net(1))
    true = jax_ema.ema_model(optimizer, model, name="true")
    assert_close(nnx.state(found, nnx.Param), nnx.state(true, nnx.Param), 2e-3)
    assert_same(nnx.state(found, nnx.BatchStat), nnx.state(model, nnx.BatchStat))


def test_the_base_of_an_adapter_is_likes_as_in_load_ema(tmp_path):
    def make(seed):
        return nnx.LoRALinear(4, 2, lora_rank=3, rngs=nnx.Rngs(seed))

    model, like = make(0), make(1)
    tx = optax.chain(optax.sgd(0.01), jax_ema.ema(0.9))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    for step in (1, 2, 3):
        nnx_step(model, optimizer)
        run = {"model": nnx.state(model, nnx.LoRAParam), "optimizer": optimizer}
        checkpoint.save(tmp_path / str(step), run)
    found = posthoc.reconstruct(tmp_path, "ema", like=like)
    assert_same(nnx.state(found), nnx.state(jax_ema.ema_params(optimizer, like)))
