"""A seeded property of every write, for a disk or a bucket.

Whether it succeeds or is refused, the destination holds one whole checkpoint or what it held
before, and every other byte is unchanged.
"""

import contextlib
import os
import random
from pathlib import Path

import fsspec
import numpy as np

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch

# Each awkward name, and a neighbour that it would match as a pattern or a prefix.
NAMES = {
    "run[1]": "run1",
    "lr=[0.1,b]": "lr=b",
    "r*": "rx",
    "a b": "a",
    "é{0}": "é0",
    "run": "run2",
    "100%25": "100%",
}
STRANGERS = ["notes.txt", "state/ema.safetensors", "metrics/eval.json", "_NOTES", "d/plot.png"]


def filled(value):
    return {f"l{i}.weight": np.full((4, 4), value, "f4") for i in range(3)}


def write(kind, path, value, base):
    if kind == "orbax":
        checkpoint.save(path, filled(value), overwrite=True)
    elif kind == "pretrained":
        pytorch.write(path, ema=filled(value), layout=kind, base=base, overwrite=True)
    else:
        pytorch.write(
            path, ema=filled(value), shard_bytes=70 if kind == "shards" else 999, overwrite=True
        )


def snapshot(root):
    """Every file's bytes and every link's target, by its address."""
    if "://" not in root:
        found = (p for p in Path(root).rglob("*") if p.is_symlink() or p.is_file())
        return {str(p): os.readlink(p) if p.is_symlink() else p.read_bytes() for p in found}
    fs, inside = fsspec.url_to_fs(root)
    fs.invalidate_cache()
    return {root + name.removeprefix(inside): fs.cat_file(name) for name in fs.find(inside)}


def put(address, data):
    fs, _ = fsspec.url_to_fs(address.partition("://")[0] + "://" if "://" in address else "file://")
    if "://" not in address:
        Path(address).parent.mkdir(parents=True, exist_ok=True)
    fs.pipe_file(address, data)


def add_link(path, outside):
    """Moves one of the destination's files away, and leaves a link, as Hugging Face's cache has."""
    file = next(iter(sorted(Path(path).glob("*.safetensors"))), None)
    if file:
        file.rename(outside)
        file.symlink_to(outside)


def check_one_write(root, seed, kinds, base):
    """Gives whether the write succeeded."""
    rng = random.Random(seed)
    kind, (folder, neighbour) = rng.choice(kinds), rng.choice(list(NAMES.items()))
    is_file, root = kind in ("file", "shards"), f"{root}/{seed}"
    form = rng.choice(["{}/m", "x/{}"]) + (".safetensors" if is_file else "")
    path = f"{root}/{form.format(folder)}"
    write(kind, f"{root}/{form.format(neighbour)}", 7, base)
    old = rng.choice(["file", "shards"]) if is_file else kind
    if has_old := rng.random() < 0.7:
        with contextlib.suppress(CheckpointError):  # Then the second write is refused too.
            write(old, path, 1, base)
    strangers = [f"{path}.txt", f"{path}-old/keep"]
    if rng.random() < 0.4 and not (has_old and old == "file"):
        strangers.append(f"{path}/{rng.choice(STRANGERS)}")
    for stranger in strangers:
        put(stranger, b"mine")
    if kind == "pretrained" and "://" not in root:
        add_link(path, f"{root}/blob")

    before = snapshot(root)
    try:
        write(kind, path, 2, base)
    except CheckpointError:
        assert snapshot(root) == before, seed
        return False
    own = (path.removesuffix(".safetensors") + "-0000", f"{path}.index.json", f"{path}/")

    def others(files):
        is_own = lambda name: (name == path or name.startswith(own)) and name not in strangers  # noqa: E731
        return {name: data for name, data in files.items() if not is_own(name)}

    assert others(snapshot(root)) == others(before), seed
    source = f"{path}/model.safetensors" if kind == "pretrained" else path
    found = jax_ema.read(source).weights()
    assert [found[name].mean() for name in filled(0)] == [2, 2, 2], seed
    return True


def make_base(folder):
    pytorch.write(f"{folder}/model.safetensors", weights=filled(0))
    Path(folder, "config.json").write_text("{}")
    return str(folder)
