"""URLs, against a real S3 server on the loopback address."""

import functools
import http.server
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from bucket import serve
from destinations import check_one_write, make_base
from torch_support import Model, assert_equal

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch
from jax_ema._files.storage import addresses, locks

OLD, NEW = Model(0).state_dict(), Model(1).state_dict()


@pytest.fixture(scope="module")
def server():
    with serve() as bucket:
        yield bucket


@pytest.fixture
def bucket(server):
    server.reset()
    server.latency = 0
    return server


@pytest.fixture(scope="module", params=[".pt", ".safetensors"])
def large(server, tmp_path_factory, request):
    """The URL of a file with four copies, and its average."""
    shapes = [(512, 256), (512,)] * 20
    copies = [{f"{i}.weight": torch.randn(s) for i, s in enumerate(shapes)} for _ in range(4)]
    run = dict(zip(("model", "ema", "m", "v"), copies, strict=True))
    file = tmp_path_factory.mktemp("large") / "file"
    if request.param == ".pt":
        torch.save(run, file)
    else:
        safetensors.torch.save_file({f"{k}.{n}": t for k in run for n, t in run[k].items()}, file)
    server.reset()
    server.fs.put_file(str(file), f"runs/large{request.param}")
    return f"s3://runs/large{request.param}", run["ema"]


def test_only_the_wanted_bytes_are_fetched(large, bucket, cli):
    url, average = large
    size = sum(tensor.nbytes for tensor in average.values())
    assert "ema" in cli(f"inspect {url}")
    assert sum(bucket.sizes) < 0.02 * 4 * size
    bucket.reset()
    bucket.latency = 0.05
    cli(f"convert {url} out.pt")
    assert size < sum(bucket.sizes) < 1.1 * size
    assert len(bucket.sizes) < len(average) and bucket.most_at_once > 2
    assert_equal(torch.load("out.pt"), average)


def test_a_dropped_connection_is_retried_or_named(large, bucket):
    weights, calls = jax_ema.read(large[0]).ema(), itertools.count()
    bucket.fault = lambda request: "drop" if "HTTP_RANGE" in request and next(calls) < 2 else None
    assert_equal(weights, large[1])
    assert next(calls) > 2
    bucket.fault = lambda request: "403 Forbidden"
    with pytest.raises(CheckpointError, match="Cannot reach"):
        dict(weights)


def test_a_file_that_changes_is_not_mixed(bucket):
    big = {"weight": torch.ones(2**16)}
    pytorch.write("s3://runs/changing.safetensors", ema=big)
    weights = jax_ema.read("s3://runs/changing.safetensors").ema()
    pytorch.write(
        "s3://runs/changing.safetensors", ema={"weight": big["weight"] * 2}, overwrite=True
    )
    with pytest.raises(CheckpointError, match="has changed"):
        weights["weight"]


@pytest.mark.parametrize("root", ["s3://runs", "memory://runs"])
@pytest.mark.parametrize(("name", "shard_bytes"), [("a/w.pt", 999), ("b/model.safetensors", 200)])
def test_writing_and_reading_back(bucket, root, name, shard_bytes, cli, tmp_path):
    for weights in (OLD, NEW):
        pytorch.write(f"{root}/{name}", ema=weights, shard_bytes=shard_bytes, overwrite=True)
    assert "--force" in cli(f"merge {root}/{name} {root}/{name} -o {root}/{name}", 1)
    for url in (f"{root}/{name}", f"{root}/{name[0]}"):
        assert_equal(jax_ema.read(url).ema(), NEW)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shard_bytes", [999, 200])
def test_a_failed_upload_leaves_the_old_object(bucket, shard_bytes):
    url, uploads = f"s3://runs/{shard_bytes}/w.safetensors", itertools.count(shard_bytes == 999)
    pytorch.write(url, ema=OLD, shard_bytes=shard_bytes)

    def refuse_after_the_first(request):
        is_upload = request["REQUEST_METHOD"] == "PUT" and not request["PATH_INFO"].endswith("lock")
        return "403 Forbidden" if is_upload and next(uploads) else None

    bucket.fault = refuse_after_the_first
    with pytest.raises(CheckpointError, match="unchanged"):
        pytorch.write(url, ema=NEW, shard_bytes=shard_bytes, overwrite=True)
    assert_equal(jax_ema.read(url).ema(), OLD)


def test_a_live_writer_blocks_and_a_dead_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.1)
    write = functools.partial(pytorch.write, "s3://runs/c/w.safetensors", ema=NEW, shard_bytes=200)
    path = addresses.resolve("s3://runs/c/w.safetensors")
    with locks.hold(path), pytest.raises(CheckpointError, match="Another process"):
        write()
    bucket.fs.pipe_file("runs/c/.w.safetensors.lock", b"dead")
    write()
    assert_equal(jax_ema.read("s3://runs/c").ema(), NEW)


def test_orbax_folders_are_read_from_s3_and_not_written_there(bucket, tmp_path):
    with pytest.raises(CheckpointError, match="only on a disk or at gs://"):
        checkpoint.save("s3://runs/orbax/1", {"w": OLD["head.bias"].numpy()})
    assert not bucket.sizes
    checkpoint.save(tmp_path / "1", {"ema": {"w": NEW["head.bias"].numpy()}})
    bucket.fs.put(str(tmp_path / "1"), "runs/orbax/1", recursive=True)
    assert checkpoint.load_ema("s3://runs/orbax")["w"].tolist() == NEW["head.bias"].tolist()


def test_a_web_server_that_ignores_ranges(tmp_path):
    torch.save({"model": OLD, "ema": NEW}, tmp_path / "run.pt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        assert_equal(jax_ema.read(f"http://127.0.0.1:{web.server_port}/run.pt").ema(), NEW)
        web.shutdown()


def test_what_cannot_be_opened_says_what_to_do(bucket, cli, monkeypatch):
    assert "hf://owner/name" in cli("inspect owner/name", 1)
    assert "not there" in cli("inspect s3://runs/absent.pt", 1)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "`gcs` extra" in cli("inspect gs://runs/absent.pt", 1)


@pytest.mark.usual_cases("round trips")
@pytest.mark.parametrize("check", ["round trips", "seeded writes"])
def test_files_and_orbax_folders_in_an_emulator_of_gs(check):
    script = Path(__file__).with_name("gcs_run.py")
    env = os.environ | {"PYTHONPATH": str(script.parents[3])}
    subprocess.run([sys.executable, script, check], check=True, timeout=600, env=env)


def test_a_write_changes_its_destination_and_nothing_else(bucket, tmp_path):
    kinds, base = ["file", "shards", "pretrained"], make_base(tmp_path)
    assert sum(check_one_write("s3://runs/any", seed, kinds, base) for seed in range(24)) > 15


def test_credentials_that_may_read_and_not_list(bucket):
    pytorch.write("s3://runs/closed/w.safetensors", ema=NEW, shard_bytes=200)
    pytorch.write("s3://runs/closed/w.pt", ema=NEW)
    keys = {f"/{key}" for key in bucket.fs.find("runs/closed")}
    # Without the right to list, S3 also answers 403 for a key that is not there.
    bucket.fault = lambda request: None if request["PATH_INFO"] in keys else "403 Forbidden"
    for name in ("w.pt", "w.safetensors", "w.safetensors.index.json"):
        assert_equal(jax_ema.read(f"s3://runs/closed/{name}").ema(), NEW)
    with pytest.raises(CheckpointError, match="right to list"):
        jax_ema.read("s3://runs/closed")
