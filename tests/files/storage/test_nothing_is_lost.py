"""Killed processes, full disks and damaged folders."""

import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import jax_ema
from jax_ema import CheckpointError, checkpoint


def tree(value):
    return {name: np.full(50_000, value, np.float32) for name in "abcd"}


def whole_value(path, **arguments):
    (value,) = np.unique(list(checkpoint.restore(path, tree(0), **arguments).values()))
    return value


# Imports once, then forks a saver for each delay on its input, and kills it after that delay.
KILLER = """
import os, signal, sys, time
import numpy as np
from jax_ema import checkpoint
for round, delay in enumerate(sys.stdin, 1):
    ready, signal_ready = os.pipe()
    if (child := os.fork()) == 0:
        for n in range(1000 * round, 1000 * round + 999):
            tree = {name: np.full(50_000, n, np.float32) for name in "abcd"}
            checkpoint.save(sys.argv[1] + "/one", tree, overwrite=True)
            os.write(signal_ready, b"!")
            checkpoint.save(f"{sys.argv[1]}/steps/{n}", tree)
        os._exit(0)
    os.close(signal_ready)
    os.read(ready, 1)
    time.sleep(float(delay))
    os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_a_save_killed_at_any_point_leaves_a_whole_checkpoint(tmp_path):
    checkpoint.save(tmp_path / "steps/0", tree(0))
    delays = random.Random(0)
    command = [sys.executable, "-c", KILLER, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as killer:
        for round in range(1, 25):
            print(delays.uniform(0, 0.25), file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "-9\n"
            assert whole_value(tmp_path / "one") >= 1000 * round
            steps = [int(p.name) for p in (tmp_path / "steps").iterdir() if p.name.isdigit()]
            assert whole_value(tmp_path / "steps") == max(steps)


def test_a_kill_between_the_two_moves_of_an_overwrite(tmp_path):
    checkpoint.save(tmp_path / "5", tree(1))
    (tmp_path / "5").rename(tmp_path / ".5.replaced")
    assert whole_value(tmp_path / "5") == whole_value(tmp_path) == 1
    checkpoint.save(tmp_path / "5", tree(2), overwrite=True)
    assert whole_value(tmp_path) == 2
    assert [p.name for p in tmp_path.iterdir()] == ["5"]


def test_a_failure_between_the_two_moves_puts_the_old_checkpoint_back(tmp_path, monkeypatch):
    def rename(source, target, real=os.rename, **options):
        if str(source).endswith(".incoming"):
            raise OSError("No space left")
        return real(source, target, **options)

    checkpoint.save(tmp_path / "5", tree(1))
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(CheckpointError, match="No space left"):
        checkpoint.save(tmp_path / "5", tree(2), overwrite=True)
    assert ocp.load(tmp_path / "5")["a"][0] == 1


FULL_DISK = """
import resource, sys
import numpy as np
from jax_ema import CheckpointError
from jax_ema import checkpoint
from jax_ema import pytorch
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
tree = {"a": np.random.default_rng(0).normal(size=500_000)}
for save in (
    lambda: checkpoint.save(sys.argv[1] + "/run", tree, overwrite=True),
    lambda: pytorch.write(sys.argv[1] + "/w.pt", ema=tree, overwrite=True),
    lambda: pytorch.write(sys.argv[1] + "/w.safetensors", ema=tree, overwrite=True),
):
    try:
        save()
    except CheckpointError as error:
        print("refused:", "unchanged" in str(error))
"""


def test_a_full_disk_leaves_what_was_there(tmp_path):
    checkpoint.save(tmp_path / "run", tree(1))
    for name in ("w.pt", "w.safetensors"):
        jax_ema.pytorch.write(tmp_path / name, ema=tree(1))
    command = [sys.executable, "-c", FULL_DISK, tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, timeout=200).stdout
    assert output.count("refused: True") == 3
    assert whole_value(tmp_path / "run") == 1
    for name in ("w.pt", "w.safetensors"):
        assert jax_ema.pytorch.read(tmp_path / name).ema()["a"][0] == 1
    assert not [p for p in tmp_path.iterdir() if p.is_file() and p.name.startswith(".")]


def test_a_half_written_step_is_not_the_latest(tmp_path):
    checkpoint.save(tmp_path / "1", tree(1))
    shutil.copytree(tmp_path / "1", tmp_path / "2.orbax-checkpoint-tmp")
    (tmp_path / "3/state").mkdir(parents=True)
    with pytest.warns(jax_ema.EmaWarning, match="3 is not a finished"):
        assert whole_value(tmp_path) == 1


@pytest.mark.parametrize("victims", ["**/d/*", "**/_METADATA", "**/manifest.ocdbt"])
@pytest.mark.parametrize("cut", [False, True])
def test_a_damaged_step_is_named(tmp_path, victims, cut):
    for step in (1, 2):
        checkpoint.save(tmp_path / str(step), tree(step))
    for file in (tmp_path / "2").glob(victims):
        file.write_bytes(file.read_bytes()[:20]) if cut else file.unlink()
    with pytest.raises(CheckpointError, match=f"{tmp_path}/2 is damaged"):
        whole_value(tmp_path)
    assert whole_value(tmp_path, step=1) == 1


def test_only_a_checkpoint_is_replaced_and_only_when_asked(tmp_path):
    checkpoint.save(tmp_path / "1", tree(1))
    with pytest.raises(CheckpointError, match="overwrite=True"):
        checkpoint.save(tmp_path / "1", tree(2))
    with pytest.raises(CheckpointError, match="left alone"):
        checkpoint.save(tmp_path, tree(2), overwrite=True)
    assert whole_value(tmp_path) == 1
