"""http URLs, against a server on the loopback address; and the Hub's cache, offline."""

import base64
import concurrent.futures
import copy
import email.utils
import http.server
import os
import re
import subprocess
import sys
import threading
import traceback
import urllib.parse
from pathlib import Path

import huggingface_hub
import pytest
import torch
from torch_support import Model, assert_equal

import jax_ema
from jax_ema import CheckpointError, pytorch
from jax_ema._files.formats import prefetching
from jax_ema._files.storage import remote

OLD, NEW = Model(0, width=200).state_dict(), Model(1, width=200).state_dict()
QUERY = "sig=hush%2Fhush%3D%3d&name=a+b%20c-EMA.ckpt"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves ranges with no ETag. Where a URL has a query, it must be the signed one."""

    def do_GET(self, with_body=True):
        path, _, query = self.path.partition("?")
        self.server.logins.add(self.headers["Authorization"])
        file = Path(urllib.parse.unquote(path[1:]))
        if query not in ("", QUERY) or not file.is_file():
            return self.send_error(403 if query else 404)
        data = file.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Last-Modified", email.utils.formatdate(file.stat().st_mtime, usegmt=True))
        self.end_headers()
        self.wfile.write(body if with_body else b"")

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(cli):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.logins, web.host = set(), f"127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


def test_secrets_are_sent_as_given_and_never_shown_or_stored(server, cli):
    torch.save({"state_dict": OLD, "state_dict_ema": NEW}, "run.ckpt")
    url = f"http://hush:hush@{server.host}/run.ckpt?{QUERY}"
    assert_equal(jax_ema.read(url).ema(), NEW)
    assert server.logins == {f"Basic {base64.b64encode(b'hush:hush').decode()}"}
    lines = (
        "inspect {0}",
        "inspect {0} --json",
        "diff {0}",
        "convert {0} a.pt",
        "merge {0} {0} -o b.pt",
    )
    shown = [cli(line.format(f"'{url}'")) for line in lines]
    ckpt = jax_ema.read(url)
    assert "hush" not in "".join([*shown, repr(ckpt), repr(ckpt.path), repr(ckpt.ema())])
    assert b"hush" not in Path("a.pt").read_bytes() + Path("b.pt").read_bytes()


def test_a_refusal_is_not_an_absence(server):
    url = f"http://hush:hush@{server.host}/run.pt?sig=hush"
    with pytest.raises(CheckpointError, match="refused") as error:
        jax_ema.read(url)
    assert "hush" not in "".join(traceback.format_exception(error.value))
    with pytest.raises(CheckpointError, match="not there"):
        jax_ema.read(f"http://{server.host}/run.pt")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("seconds_later", [0, 5])
def test_two_saves_do_not_mix_without_an_etag(server, name, seconds_later):
    pytorch.write(name, ema=OLD)
    os.utime(name, (100, 100))
    average = jax_ema.read(f"http://{server.host}/{name}").ema()
    pytorch.write(name, ema=NEW, overwrite=True)
    os.utime(name, (100, 100 + seconds_later))
    with pytest.raises(CheckpointError, match="replaced"):
        dict(average)


def test_shards_with_colons_in_their_names(server):
    pytorch.write("run/a::b.safetensors", ema=NEW, shard_bytes=200_000)
    Path("run/a::b.safetensors.index.json").rename("run/model.safetensors.index.json")
    for path in ("run", f"http://{server.host}/run/model.safetensors.index.json"):
        assert_equal(jax_ema.read(path).ema(), NEW)


@pytest.mark.parametrize(
    ("address", "folder", "ref"),
    [
        ("owner/name", "models--owner--name", "main"),
        ("datasets/owner/name", "datasets--owner--name", "main"),
        ("spaces/owner/name@v1", "spaces--owner--name", "v1"),
        ("owner/name@refs/pr/3", "models--owner--name", "refs/pr/3"),
        ("owner/name@runs%2F7", "models--owner--name", "runs/7"),
    ],
)
def test_the_hubs_cache_offline(tmp_path, monkeypatch, address, folder, ref):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match="not in the cache"):
        jax_ema.read(f"hf://{address}/sub/w.pt")
    pytorch.write(tmp_path / folder / "snapshots" / ("a" * 40) / "sub/w.pt", ema=NEW)
    (tmp_path / folder / "refs" / ref).parent.mkdir(parents=True)
    (tmp_path / folder / "refs" / ref).write_text("a" * 40)
    assert_equal(jax_ema.read(f"hf://{address}/sub/w.pt").ema(), NEW)


def test_the_hubs_buckets_are_refused_by_name():
    with pytest.raises(CheckpointError, match="hf://buckets/ is not supported"):
        jax_ema.read("hf://buckets/owner/name/w.pt")


def test_values_are_checked_over_a_network_too(server):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    average, x = copy.deepcopy(start), torch.randn(16, 32)
    for _ in range(30):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        [average[name].lerp_(tensor, 0.1) for name, tensor in model.state_dict().items()]
    cases = {
        "exchanged=": (average, model.state_dict()),
        "never updated": (model.state_dict(), start),
    }
    for words, (first, second) in cases.items():
        torch.save({"model": first, "ema": second, "opt": optimizer.state_dict()}, "run.pt")
        with pytest.raises(CheckpointError, match=words):
            jax_ema.read(f"http://{server.host}/run.pt").ema()


FORKED = """
import multiprocessing, sys, jax_ema
weights = jax_ema.read(sys.argv[1]).weights()
first = weights["blocks.0.weight"]  # The requests for the next ones are under way.
def read():
    for own in (weights, jax_ema.read(sys.argv[1]).weights()):
        print(float(own["blocks.1.weight"][-1, -1]), flush=True)
child = multiprocessing.get_context("fork").Process(target=read)
child.start()
child.join(60)
child.kill()
"""


def test_a_forked_child_reads_what_its_parent_opened_and_opens_more(server):
    torch.save(OLD, "a.pt")
    command = [sys.executable, "-c", FORKED, f"http://{server.host}/a.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == [str(OLD["blocks.1.weight"][-1, -1].item())] * 2, done.stderr


def test_many_threads_read_one_file(server, monkeypatch):
    for module in (remote, prefetching):
        monkeypatch.setattr(module, "PART_BYTES", 2**16)
    tensors = {f"l{i}.weight": torch.full((256, 128), float(i)) for i in range(64)}
    torch.save(tensors, "a.pt")
    weights = jax_ema.read(f"http://{server.host}/a.pt").weights()
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert_equal(dict(zip(weights, pool.map(weights.get, weights), strict=True)), tensors)
