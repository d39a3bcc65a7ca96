"""Whatever `save` accepts comes back, and a checkpoint is called damaged only if it is."""

import errno
import os
import random
import signal
import subprocess
import sys
import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from support import mesh_of

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc

TYPES = ["bool", "int4", "uint8", "int32", "complex64"]
TYPES += ["float8_e4m3fn", "float16", "bfloat16", "float32"]
SHAPES = [(), (1,), (3,), (2, 1, 2), (0,), (2, 0), (0, 0, 3)]


def make_leaf(rng, value):
    """The same `rng` gives the same kind, whatever the value."""
    shape, dtype = rng.choice(SHAPES), jnp.dtype(rng.choice(TYPES))
    wide = rng.choice(["int64", "uint64", "float64", ">f4"])
    makers = [
        lambda: jnp.full(shape, value, dtype),
        lambda: np.full(shape, value, dtype),
        lambda: np.full(shape, value, wide),
        lambda: np.full((6, *shape), value, wide)[::-2],
        lambda: dtype.type(value),
        lambda: jax.random.split(jax.random.key(value), shape),
        lambda: bool(value),
        lambda: value * 2**40,
        lambda: value / 10,
        lambda: "é" * value,
        lambda: np.str_("a" * value),
        lambda: None,
    ]
    return rng.choice(makers)()


def make_run(seed, value):
    rng, weights = random.Random(seed), {"w": jnp.full(2, 3.0 * value), "none": jnp.ones((2, 0))}
    extra = {"list": [make_leaf(rng, value) for _ in range(12)], "one": (make_leaf(rng, value), {})}
    return {"params": weights, "opt_state": jax_ema.ema(0.5).init(weights), "extra": extra}


def spell(leaf):
    if isinstance(leaf, str):
        return str(leaf)
    if not hasattr(leaf, "dtype"):
        return type(leaf), leaf
    data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    return str(leaf.dtype), leaf.shape, np.asarray(data).tobytes()


@pytest.mark.parametrize("seed", range(12))
def test_every_kind_of_leaf_comes_back(tmp_path, seed):
    run = make_run(seed, 1)
    checkpoint.save(tmp_path / "run", run)
    found = checkpoint.restore(tmp_path / "run", make_run(seed, 0))
    assert jax.tree.structure(found) == jax.tree.structure(run)
    assert list(map(spell, jax.tree.leaves(found))) == list(map(spell, jax.tree.leaves(run)))
    for like in (None, make_run(seed, 0)["params"]):
        average = checkpoint.load_ema(tmp_path / "run", like)
        assert (average["w"].tolist(), average["none"].shape) == ([3, 3], (2, 0))


@pytest.mark.parametrize(
    "leaf",
    [b"bytes", 2**80, 1j, {1}, np.array(["text"]), np.ma.array([1, 2], mask=[0, 1])],
    ids=repr,
)
def test_a_leaf_that_would_not_come_back_is_refused_and_leaves_nothing(tmp_path, leaf):
    with pytest.raises(CheckpointError):
        checkpoint.save(tmp_path / "run", {"w": jnp.ones(2), "leaf": leaf})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("value", [np.int64(5 * 10**9), np.uint64(2**63), np.array(0.1)], ids=repr)
def test_a_wide_number_keeps_its_value_where_like_has_a_python_number(tmp_path, value):
    checkpoint.save(tmp_path / "run", {"tokens": value})
    assert checkpoint.restore(tmp_path / "run", {"tokens": 0})["tokens"] == value.item()


def test_a_python_number_that_overflows_likes_type_is_refused(tmp_path):
    checkpoint.save(tmp_path / "run", {"tokens": 5 * 10**9})
    with pytest.raises(CheckpointError, match="tokens has int64 values that overflow"):
        checkpoint.restore(tmp_path / "run", {"tokens": jnp.int32(0)})
    assert checkpoint.restore(tmp_path / "run", {"tokens": np.int64(0)})["tokens"] == 5 * 10**9


def test_an_equinox_model_is_saved_without_its_functions_and_any_other_is_named(tmp_path):
    model, like = (eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(seed)) for seed in (0, 1))
    checkpoint.save(tmp_path / "run", {"model": model})
    found = checkpoint.restore(tmp_path / "run", {"model": like})["model"]
    assert found(jnp.ones(4)).tolist() == model(jnp.ones(4)).tolist()
    with pytest.raises(CheckpointError, match=r"(?s)eqx\.filter.*config/activation"):
        checkpoint.save(tmp_path / "other", {"model": model, "config": {"activation": jnp.tanh}})


def test_a_bool_that_stock_orbax_or_an_earlier_release_saved(tmp_path):
    ocp.save(tmp_path / "run", {"done": True, "w": jnp.ones(2)})
    assert checkpoint.restore(tmp_path / "run", {"done": False, "w": jnp.zeros(2)})["done"] is True


def test_empty_arrays_alone_sharded_resized_and_written(tmp_path):
    checkpoint.save(tmp_path / "run", {"rows": jnp.ones((0, 8))})
    sharding = jax.NamedSharding(mesh_of(4), jax.P(None, "x"))
    like = {"rows": jax.ShapeDtypeStruct((0, 8), "f4", sharding=sharding)}
    assert checkpoint.restore(tmp_path / "run", like)["rows"].sharding == sharding
    grown = checkpoint.restore(tmp_path / "run", {"rows": jnp.full((1, 8), 2.0)}, resized="rows")
    assert grown["rows"].tolist() == [[2] * 8]
    with pytest.raises(CheckpointError, match="different shapes"):
        checkpoint.restore(tmp_path / "run", {"rows": jnp.ones((0, 4))})
    jax_ema.write(tmp_path / "written", {"a": np.ones((0, 8), "f2"), "b": np.ones(2, "f2")})
    assert spell(jax_ema.read(tmp_path / "written").weights()["a"]) == ("float16", (0, 8), b"")


def test_a_target_that_cannot_be_sharded_is_named(tmp_path):
    checkpoint.save(tmp_path / "run", {"w": jnp.ones(6)})
    over_four = jax.NamedSharding(mesh_of(4), jax.P("x"))
    with pytest.raises(CheckpointError, match="w in `like` cannot be divided"):
        checkpoint.restore(
            tmp_path / "run", {"w": jax.ShapeDtypeStruct((6,), "f4", sharding=over_four)}
        )


# Root may read anything, so it becomes another user.
RESTRICTED = """
import os, sys, numpy as np, jax_ema
from jax_ema import checkpoint
os.chdir(sys.argv[1])
like = {"w": np.ones(2**12, "f4")}
checkpoint.save("run", like)
jax_ema.write("w.pt", like)
def attempt():
    reads = [lambda p=p: jax_ema.read(p).weights()["w"] for p in ("run", "w.pt")]
    for call in (lambda: checkpoint.restore("run", like), *reads):
        try:
            call()
        except (jax_ema.CheckpointError, OSError) as error:
            print(str(error).replace("\\n", " "))
attempt()
files = [os.path.join(home, name) for home, _, names in os.walk(".") for name in names]
for file in files:
    os.chmod(file, 0 if "/d/" in file or file.endswith(".pt") else 0o644)
if os.getuid() == 0:
    os.seteuid(65534)
attempt()
"""


def test_a_denied_permission_is_no_damage():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        done = subprocess.run(
            [sys.executable, "-c", RESTRICTED, folder], capture_output=True, text=True
        )
    lines = done.stdout.splitlines()
    assert len(lines) == 3 and all("permission is denied" in line for line in lines), done.stderr
    assert "damaged" not in done.stdout


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "not enough memory"),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "not enough memory"),
        (OSError(errno.EMFILE, "Too many open files"), "too many open files"),
        (OSError(errno.ESTALE, "Stale file handle"), "did not answer"),
        (RuntimeError("Something else"), "its arrays are whole"),
    ],
    ids=repr,
)
def test_a_failure_of_the_machine_is_no_damage(tmp_path, monkeypatch, error, cause):
    like = {"w": jax.device_put(np.ones(8, "f4"), jax.NamedSharding(mesh_of(4), jax.P("x")))}
    checkpoint.save(tmp_path / "run", like)

    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(jax, "device_put", fail)
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.restore(tmp_path / "run", like)


def test_a_file_that_does_not_fit_in_memory_is_no_damage(tmp_path, monkeypatch):
    jax_ema.write(tmp_path / "w.safetensors", {"w": np.ones(3, "f4")})
    weights = jax_ema.read(tmp_path / "w.safetensors").weights()
    monkeypatch.setattr(np, "empty", lambda *args, real=np.empty: real(2**60, "u1"))
    with pytest.raises(CheckpointError, match="not enough memory"):
        weights["w"]


def test_saving_and_restoring_under_a_transfer_guard(tmp_path):
    weights, average = {"w": jnp.ones(3)}, jax_ema.averager(0.5)
    run = {"params": weights, "state": average.update(weights, average.init(weights)), "step": 1}
    with jax.transfer_guard("disallow"):
        checkpoint.save(tmp_path / "run", run)
        with posthoc.Snapshots(tmp_path / "snapshots", 0.5, dtype="bfloat16") as snapshots:
            snapshots.save(run)
        found = [
            checkpoint.restore(tmp_path / "run", run)["params"],
            checkpoint.load_ema(tmp_path / "run", weights),
            posthoc.reconstruct(tmp_path / "snapshots", 0.5, like=weights),
        ]
    assert [one["w"].tolist() for one in found] == [[1, 1, 1]] * 3


INTERRUPTED = """
import os, signal, sys, threading, time, numpy as np, jax_ema
from jax_ema import checkpoint
signal.signal(signal.SIGINT, signal.default_int_handler)
weights = {f"w{i}": np.random.default_rng(i).random(2**21, "f4") for i in range(16)}
def interrupt():
    while not any("incoming" in name for name in os.listdir(sys.argv[1])):
        time.sleep(0.001)
    time.sleep(float(sys.argv[3]))
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt, daemon=True).start()
{"write": jax_ema.write, "save": checkpoint.save}[sys.argv[2]](sys.argv[1] + "/run", weights)
time.sleep(60)
"""


@pytest.mark.usual_cases("0.1-write", "0-save")
@pytest.mark.parametrize("call", ["write", "save"])
@pytest.mark.parametrize("delay", [0, 0.02, 0.1, 0.3])
def test_ctrl_c_leaves_a_whole_checkpoint_or_nothing(tmp_path, call, delay):
    command = [sys.executable, "-c", INTERRUPTED, tmp_path, call, str(delay)]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -signal.SIGINT
    assert os.listdir(tmp_path) in ([], ["run"])
    assert not os.listdir(tmp_path) or len(dict(jax_ema.read(tmp_path / "run").weights())) == 16


def test_keys_that_end_in_a_slash(tmp_path):
    checkpoint.save(tmp_path / "run", {"a/": np.ones(2)})
    assert jax_ema.read(tmp_path / "run").weights()["a/"].tolist() == [1, 1]
    for keys in (["a", "a/"], ["/", "/b"]):
        with pytest.raises(CheckpointError, match=r"(?i)rename"):
            checkpoint.save(tmp_path / "other", dict.fromkeys(keys, np.ones(2)))


FORKED = """
import os, sys, numpy as np, jax_ema
jax_ema.write(sys.argv[1], {"w": np.ones(3)})
weights = jax_ema.read(sys.argv[1]).weights()
if os.fork() == 0:
    try:
        weights["w"]
    except jax_ema.CheckpointError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_is_told_why_it_cannot_read_an_orbax_folder(tmp_path):
    done = subprocess.run([sys.executable, "-c", FORKED, tmp_path / "w"], capture_output=True)
    assert b'with "spawn"' in done.stdout, done.stderr
