"""Snapshots under pre-emption, restarts and second writers. None is lost, and no two runs mix."""

import errno
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from support import assert_same, reference

import jax_ema
from jax_ema import CheckpointError, EmaWarning, posthoc, schedules
from jax_ema.posthoc import _solver

DECAYS, TARGET = posthoc.profiles(), schedules.power(gamma=4)


def walk(seed, steps=400):
    return np.random.default_rng(seed).normal(size=(steps + 1, 256)).cumsum(0).astype("f4")


def fork(history, at, seed):
    other = walk(seed)
    return np.vstack([history[:at], history[at] + other[at:] - other[at]])


def states(history, decays=DECAYS):
    """A function from a count to the state after so many calls."""
    average = jax_ema.averager(decays)

    def step(state, weight):
        return (average.update({"w": weight}, state),) * 2

    every = jax.device_get(jax.lax.scan(step, average.init({"w": history[0]}), history[1:])[1])
    return lambda count: jax.tree.map(lambda leaf: jax.numpy.asarray(leaf[count - 1]), every)


def record(folder, history, counts, decays=DECAYS, restart=None):
    at = states(history, decays)
    with posthoc.Snapshots(folder, decays, restart_from=restart and at(restart)) as snapshots:
        for count in counts:
            snapshots.save(at(count))


def counts_in(folder):
    return sorted({count for count, _ in posthoc.read(folder).averages})


def assert_honest(folder, history):
    true = reference(history, lambda t: (t / (t + 1)) ** 5)
    miss = np.linalg.norm(posthoc.reconstruct(folder, TARGET)["w"] - true)
    assert miss / np.linalg.norm(history[-1] - true) < 1.3 * posthoc.fit(folder, TARGET).error


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("d/*")}


WRITER = """
import sys, jax.numpy as jnp, jax_ema
from jax_ema import posthoc
average, weights = jax_ema.averager(0.9), {"w": jnp.ones(3)}
snapshots = posthoc.Snapshots(sys.argv[1], 0.9)
snapshots.save(average.update(weights, average.init(weights)))
input()
"""


def test_a_live_writer_commits_unasked_and_keeps_others_out_until_it_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE) as child:
        for _ in range(1200):
            if child.poll() is not None or (tmp_path / "1").exists():
                break
            time.sleep(0.1)
        assert (tmp_path / "1").exists()
        with pytest.raises(CheckpointError, match="Another process"):
            posthoc.Snapshots(tmp_path, 0.9)
        child.kill()
    record(tmp_path, walk(0), [2], 0.9)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_a_script_that_ends_without_waiting_keeps_its_snapshot(tmp_path):
    subprocess.run([sys.executable, "-c", WRITER, tmp_path], input=b"\n", check=True)
    assert os.listdir(tmp_path) == ["1"]


@pytest.mark.parametrize("draft", [".300.incoming", ".300.0badcafe.incoming"])
@pytest.mark.parametrize(("then", "kept"), [([], [300]), ([400], [300, 400]), ([250], [250])])
def test_a_whole_draft_that_an_earlier_release_left(tmp_path, draft, then, kept):
    """That release overlooked the draft, so its next save had the same serial."""
    folder, history = tmp_path / "run", walk(0)
    record(folder, history, [100, 200, 300])
    (folder / "300").rename(tmp_path / draft)
    record(folder, history, then)
    (tmp_path / draft).rename(folder / draft)
    before = contents(folder)
    for _ in range(2):  # As a reader finds it, and after the next writer has come.
        if 300 in kept:
            assert counts_in(folder) == [100, 200, *kept]
            assert_honest(folder, history[: kept[-1] + 1])
        else:
            with pytest.warns(EmaWarning, match=r"\[300\].*before a restart"):
                assert counts_in(folder) == [100, 200, *kept]
        posthoc.Snapshots(folder, DECAYS)
    assert contents(folder) == before and not list(folder.glob(".*"))


def test_a_draft_that_is_not_whole_is_no_snapshot(tmp_path):
    record(tmp_path, walk(0), [100, 200])
    (tmp_path / "200").rename(tmp_path / ".200.incoming")
    for file in (tmp_path / ".200.incoming").rglob("d/*"):
        file.unlink()
    assert counts_in(tmp_path) == [100]


def test_the_next_writer_removes_a_half_written_snapshot(tmp_path):
    (tmp_path / ".7.0badcafe.incoming.orbax-checkpoint-tmp/state").mkdir(parents=True)
    (tmp_path / ".7.lock").touch()
    record(tmp_path, walk(0), [100])
    assert os.listdir(tmp_path) == ["100"]


def test_a_second_run_sets_the_first_aside_whole(tmp_path):
    first, second, counts = walk(0), walk(1), range(50, 401, 50)
    record(tmp_path, first, counts)
    record(tmp_path, second, counts)
    assert_honest(tmp_path, second)
    (course,) = (tmp_path / "abandoned").iterdir()
    assert counts_in(course) == list(counts)
    assert_honest(course, first)
    assert jax_ema.read(tmp_path).step == 400


def test_a_restart_that_says_its_state_leaves_out_what_it_does_not_repeat(tmp_path):
    first = walk(0)
    second = fork(first, 260, 1)
    record(tmp_path, first, range(50, 351, 50))
    record(tmp_path, first, [200], restart=120)  # It only repeats itself.
    assert counts_in(tmp_path) == list(range(50, 351, 50))
    record(tmp_path, second, [250, 360, 400], restart=220)
    assert counts_in(tmp_path) == [50, 100, 150, 200, 250, 360, 400]
    assert sorted(path.name for path in tmp_path.glob("abandoned/*/*")) == ["300", "350"]
    assert_honest(tmp_path, second)


def test_a_restart_from_another_state_of_the_same_count(tmp_path):
    first = walk(0)
    record(tmp_path, first, [100, 200])
    record(tmp_path, fork(first, 150, 1), [300], restart=200)
    assert counts_in(tmp_path) == [100, 300]


def fail_to_finish(monkeypatch):
    """Orbax renames its own draft once it has written it."""

    def rename(source, target, real=os.rename, **options):
        if str(source).endswith(".orbax-checkpoint-tmp"):
            raise OSError(errno.ENOSPC, "No space left")
        return real(source, target, **options)

    monkeypatch.setattr(os, "rename", rename)


@pytest.mark.parametrize("count", [250, 300])
def test_a_save_that_fails_after_a_rollback_still_ends_the_old_course(tmp_path, monkeypatch, count):
    record(tmp_path, walk(0), [100, 200, 300])
    at = states(second := fork(walk(0), 220, 1))
    with posthoc.Snapshots(tmp_path, DECAYS) as snapshots:
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space"):
            fail_to_finish(patch)
            snapshots.save(at(count))
            snapshots.wait()
        assert counts_in(tmp_path) == [100, 200, 300]
        snapshots.save(at(400))
    assert counts_in(tmp_path) == [100, 200, 400]
    assert_honest(tmp_path, second)


def test_a_rollback_whose_first_save_only_reports_an_earlier_failure(tmp_path, monkeypatch):
    record(tmp_path, walk(0), [100, 200])
    first, second = states(walk(0)), states(fork(walk(0), 150, 1))
    with posthoc.Snapshots(tmp_path, DECAYS) as snapshots:
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space"):
            fail_to_finish(patch)
            snapshots.save(first(300))
            snapshots.save(second(200))
        snapshots.save(second(300))
    assert counts_in(tmp_path) == [100, 300]


def test_two_writers_in_one_process(tmp_path):
    ours, theirs = states(walk(0)), states(walk(1))
    first, early = posthoc.Snapshots(tmp_path, DECAYS), posthoc.Snapshots(tmp_path, DECAYS)
    first.save(ours(50))
    with pytest.raises(CheckpointError, match="still saving"):
        posthoc.Snapshots(tmp_path, DECAYS).save(theirs(50))
    first.wait()
    with pytest.raises(CheckpointError, match="since saved"):
        early.save(theirs(50))
    first.save(ours(100))
    first.wait()
    with posthoc.Snapshots(tmp_path, DECAYS) as restarted:  # The first has ended with `wait`.
        restarted.save(ours(150))
    with pytest.raises(CheckpointError, match="since saved"):
        first.save(ours(200))
    assert sorted(os.listdir(tmp_path), key=int) == ["50", "100", "150"]


def test_snapshots_may_be_deleted_while_the_run_goes_on(tmp_path):
    at = states(walk(0))
    with posthoc.Snapshots(tmp_path, DECAYS) as snapshots:
        for count in (100, 200, 150):
            snapshots.save(at(count))
            snapshots.wait()
            shutil.rmtree(tmp_path / str(count))
        snapshots.save(at(100))
    assert counts_in(tmp_path) == [100]


def test_an_open_run_refuses_snapshots_that_a_restart_has_replaced(tmp_path):
    record(tmp_path, walk(0), [100, 200])
    run = posthoc.read(tmp_path)
    record(tmp_path, walk(1), [100, 200])
    with pytest.raises(CheckpointError, match="Read it again"):
        posthoc.reconstruct(run, TARGET)


@pytest.mark.parametrize("decays", [DECAYS, 0.99], ids=["two", "one"])
@pytest.mark.parametrize("theirs", [[325, 350, 375, 400], [325], [250, 300, 350, 400]], ids=str)
def test_values_that_cannot_come_from_one_run(tmp_path, decays, theirs):
    ours, other = states(walk(0), decays), states(walk(1), decays)
    with posthoc.Snapshots(tmp_path, decays) as snapshots:
        for count in range(200, 401, 25):
            snapshots.save(last := (other if count in theirs else ours)(count))
    for call in (posthoc.reconstruct, posthoc.fit):
        with pytest.raises(CheckpointError, match=r"(?s)check_values=False.*300 to 325"):
            call(tmp_path, TARGET)
    assert posthoc.fit(posthoc.read(tmp_path, check_values=False), TARGET).error < 0.25
    name = next(iter(last.weight_ema))
    assert_same(posthoc.reconstruct(tmp_path, name), last.weight_ema[name])


def odd_runs():
    random, t = np.random.default_rng(0), np.arange(401)[:, None]
    noise, base = random.normal(size=(401, 256)), random.normal(size=256)
    return {
        "a steady drift": base + t * noise[0] / 50,
        "warm restarts": (noise * (1 - t % 50 / 50) ** 4).cumsum(0),
        "one loss spike": base + noise.cumsum(0) / 1000 + (t > 300) * noise[0],
        "noise around an optimum": base + noise,
        "a swing": base * np.sin(t / 16),
        "convergence": base * 0.9**t + noise[0],
    }


@pytest.mark.usual_cases("one loss spike-two", "a swing-one", "warm restarts-two")
@pytest.mark.parametrize("decays", [DECAYS, 0.97], ids=["two", "one"])
@pytest.mark.parametrize("kind", odd_runs())
def test_one_run_is_not_refused_however_it_moves(tmp_path, decays, kind):
    record(tmp_path, odd_runs()[kind].astype("f4"), range(25, 401, 25), decays)
    assert posthoc.fit(tmp_path, TARGET).error < 0.25


def test_a_long_run_is_fitted_with_some_of_its_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr(_solver, "_MOST_AVERAGES", 32)
    record(tmp_path, history := walk(0), range(10, 401, 10))
    fit = posthoc.fit(tmp_path, TARGET)
    assert len(fit.coefficients) == 80 and np.count_nonzero(fit.coefficients) <= 32
    assert fit.error < 0.02
    assert_honest(tmp_path, history)
    stored = states(history)(130).weight_ema
    assert_same(posthoc.reconstruct(tmp_path, DECAYS, count=130), stored)
