"""Writers that race one another, die at any stage, or meet more than they expect."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch


def tree(value):
    return {name: np.full(20_000, value, np.float32) for name in "abcd"}


def whole_value(path):
    (value,) = np.unique(list(jax_ema.read(path).weights().values()))
    return value


# It imports once, and forks each writer. `stage` is the change to the disk at which one dies.
WRITERS = """
import itertools, os, signal, sys, time
import numpy as np
import jax_ema
from jax_ema import checkpoint, pytorch
path, mode = sys.argv[1:]
def start(value, delay=0, stage=None):
    if child := os.fork():
        return child
    changes = itertools.count()
    def audit(event, args):
        is_change = event in ("os.rename", "os.link", "shutil.rmtree", "os.remove")
        is_ours = os.path.dirname(str(args[0])) == os.path.dirname(path) if is_change else False
        if is_ours and next(changes) == stage:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(audit)
    time.sleep(delay)
    tree = {name: np.full(20_000, value, np.float32) for name in "abcd"}
    try:
        if path.endswith("safetensors"):
            pytorch.write(path, ema=tree, shard_bytes=170_000, overwrite=True)
        else:
            checkpoint.save(path, tree, overwrite=True)
    except jax_ema.CheckpointError as error:
        os._exit(3 if "Another process" in str(error) else 1)
    os._exit(0)
for line in sys.stdin:
    value, when = map(int, line.split())
    race = lambda: [start(value), start(value + 1, when / 1000)]
    children = race() if mode == "race" else [start(value, stage=when)]
    print(*(os.waitstatus_to_exitcode(os.waitpid(c, 0)[1]) for c in children), flush=True)
"""


@pytest.fixture(params=["run", "w.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def writers(path, request):
    command, pipe = [sys.executable, "-c", WRITERS, path, request.param], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def run(value, when):
            print(value, when, file=process.stdin, flush=True)
            return list(map(int, process.stdout.readline().split()))

        yield run


@pytest.mark.parametrize("writers", ["race"], indirect=True)
def test_of_two_writers_one_is_whole_and_a_loser_says_so(path, writers):
    outcomes = []
    for value, delay in enumerate([0, 0, 0, 1, 2, 5, 20, 60]):
        outcomes += (statuses := writers(2 * value, delay))
        assert set(statuses) <= {0, 3}
        assert statuses[int(whole_value(path)) - 2 * value] == 0
    assert 3 in outcomes


@pytest.mark.parametrize("writers", ["die"], indirect=True)
def test_a_writer_that_dies_at_each_stage(path, writers):
    assert writers(0, -1) == [0]
    clean = sorted(path.parent.iterdir())
    for stage in range(50):
        if writers(1, stage) == [0]:
            break
        assert whole_value(path) in (0, 1)
        assert writers(0, -1) == [0]
        assert (whole_value(path), sorted(path.parent.iterdir())) == (0, clean)
    assert 3 < stage < 49


@pytest.mark.parametrize("lost", ["**/d/*", "**/_METADATA", "_CHECKPOINT_METADATA", "*/*.ocdbt"])
@pytest.mark.parametrize("half", ["5", ".5.replaced"])
def test_a_move_that_stopped_halfway_as_in_a_bucket(tmp_path, half, lost):
    checkpoint.save(tmp_path / "5", tree(1))
    shutil.copytree(tmp_path / "5", tmp_path / ".5.replaced")
    for file in (tmp_path / half).glob(lost):
        file.unlink()
    assert whole_value(tmp_path) == checkpoint.restore(tmp_path / "5", tree(0))["a"][0] == 1
    with pytest.raises(CheckpointError, match="unchanged"):
        checkpoint.save(tmp_path / "5", {"a": object()}, overwrite=True)
    assert whole_value(tmp_path / "5") == 1
    checkpoint.save(tmp_path / "5", tree(2), overwrite=True)
    assert (whole_value(tmp_path), os.listdir(tmp_path)) == (2, ["5"])


def test_other_files_in_a_checkpoint_are_not_deleted(tmp_path):
    checkpoint.save(tmp_path / "m", tree(1))
    (tmp_path / "m/notes.txt").write_text("keep")
    with pytest.raises(CheckpointError, match=r"(?s)Move the rest.*notes\.txt"):
        checkpoint.save(tmp_path / "m", tree(2), overwrite=True)
    (tmp_path / "m/notes.txt").rename(tmp_path / "notes.txt")
    checkpoint.save(tmp_path / "m", tree(2), overwrite=True)
    assert whole_value(tmp_path / "m") == 2


def test_a_checkpoint_does_not_hide_one_inside_it(tmp_path):
    checkpoint.save(tmp_path / "m", tree(1))
    with pytest.raises(CheckpointError, match="hide"):
        checkpoint.save(tmp_path / "m/200", tree(2))
    checkpoint.save(tmp_path / "200", tree(2))
    (tmp_path / "200").rename(tmp_path / "m/200")
    with pytest.warns(jax_ema.EmaWarning, match=r"\[200\]"):
        assert checkpoint.restore(tmp_path / "m", tree(0))["a"][0] == 1
    assert checkpoint.restore(tmp_path / "m", tree(0), step=200)["a"][0] == 2


def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    pytorch.write(tmp_path / "real.pt", ema=tree(1))
    (tmp_path / "real.pt").chmod(0o600)
    (tmp_path / "link.pt").symlink_to("real.pt")
    pytorch.write(tmp_path / "link.pt", ema=tree(2), overwrite=True)
    assert (tmp_path / "link.pt").is_symlink()
    assert (whole_value(tmp_path / "real.pt"), (tmp_path / "real.pt").stat().st_mode & 0o777) == (
        2,
        0o600,
    )


def test_a_count_that_lit_ema_cannot_hold(tmp_path):
    options = {"ema": tree(1), "layout": "lit-ema", "settings": {"decay": 0.5}}
    with pytest.raises(CheckpointError, match=r"count=2\*\*31 - 1"):
        pytorch.write(tmp_path / "w.pt", count=2**31, **options)
    pytorch.write(tmp_path / "w.pt", count=2**31 - 1, **options)
    assert pytorch.read(tmp_path / "w.pt").count() == 2**31 - 1
