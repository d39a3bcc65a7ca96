"""Writing files and reading them back, and files that are damaged or are something else."""

import contextlib
import json
import pickle
import random
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from support import mutated

from jax_ema import CheckpointError, pytorch

LAYOUTS = [
    "dit",
    "ema-pytorch",
    "lit-ema",
    "diffusers",
    "torch-ema",
    "timm",
    "averaged-model",
    "lightning",
]


def state_dict(seed):
    rng = np.random.default_rng(seed)
    shapes = {"module.q.weight": (3, 3), "module.k.weight": (3, 3), "module.step": ()}
    return {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_back_whole(tmp_path, layout, both, suffix):
    path, online = tmp_path / f"w{suffix}", state_dict(1) if both else None
    facts = {"count": 7, "settings": {"decay": 0.5}, "param_names": list(state_dict(0))}
    pytorch.write(path, ema=state_dict(0), online=online, layout=layout, **facts)
    ckpt = pytorch.read(path)
    assert (ckpt.layout, ckpt.count(), ckpt.settings["decay"]) == (layout, 7, 0.5)
    np.testing.assert_equal(dict(ckpt.ema()), state_dict(0))
    if both:
        np.testing.assert_equal(dict(ckpt.online()), online)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("role", ["ema", "online", "weights"])
def test_a_plain_file_remembers_which_copy_it_holds(tmp_path, role, suffix):
    pytorch.write(tmp_path / f"w{suffix}", **{role: state_dict(0)})
    ckpt = pytorch.read(tmp_path / f"w{suffix}")
    np.testing.assert_equal(dict(getattr(ckpt, role)()), state_dict(0))
    for other in {"ema", "online"} - {role}:
        with pytest.raises(CheckpointError):
            getattr(ckpt, other)()


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        *((name, "count=") for name in ("ema-pytorch", "averaged-model", "diffusers", "lightning")),
        *((name, "decay") for name in ("torch-ema", "lit-ema")),
    ],
)
def test_a_count_or_a_decay_is_never_invented(tmp_path, layout, text):
    with pytest.raises(CheckpointError, match=text):
        pytorch.write(tmp_path / "w.pt", ema={"weight": np.ones(2)}, layout=layout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_cast_that_overflows_is_refused_and_the_old_file_stays(tmp_path, dtype):
    path, fine = tmp_path / "w.pt", {"w": np.array([1.5]), "n": np.array(2**40)}
    pytorch.write(path, ema=fine, dtype=dtype)
    with pytest.raises(CheckpointError, match="big has float64 values that overflow"):
        pytorch.write(path, ema=fine | {"big": np.array([1e5])}, dtype=dtype, overwrite=True)
    found = pytorch.read(path).ema()
    assert (found["w"].dtype.name, found["w"][0], found["n"]) == (dtype, 1.5, 2**40)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_can_be_converted_onto_itself_and_stale_views_refuse(tmp_path):
    pytorch.write(path := tmp_path / "w.pt", ema=state_dict(0), online=state_dict(1), layout="dit")
    old = pytorch.read(path).ema()
    pytorch.write(path, ema=old, overwrite=True)
    np.testing.assert_equal(dict(pytorch.read(path).ema()), state_dict(0))
    with pytest.raises(CheckpointError, match="has changed"):
        old["module.step"]


def test_shards_replace_a_single_file_and_the_reverse(tmp_path):
    path = tmp_path / "model.safetensors"
    for seed, (limit, files) in enumerate([(999, 1), (10, 4), (40, 3), (999, 1)]):
        pytorch.write(path, ema=state_dict(seed), shard_bytes=limit, overwrite=True)
        assert len(list(tmp_path.iterdir())) == files
        for opened in (path, tmp_path):
            np.testing.assert_equal(dict(pytorch.read(opened).ema()), state_dict(seed))


@pytest.fixture
def index(tmp_path):
    pytorch.write(tmp_path / "in/model.safetensors", ema=state_dict(0), shard_bytes=40)
    return tmp_path / "in/model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved(index, encoding):
    index.write_text(index.read_text().replace("\n", "\r\n"), encoding)
    np.testing.assert_equal(dict(pytorch.read(index).ema()), state_dict(0))


@pytest.mark.parametrize(
    ("shard", "text"),
    [
        ("../outside.safetensors", "outside"),
        ("/outside", "outside"),
        ("gone.safetensors", "missing"),
    ],
)
def test_a_bad_shard_path(index, shard, text):
    pytorch.write(index.parent.parent / "outside.safetensors", ema=state_dict(0))
    index.write_text(json.dumps({"weight_map": {"module.step": shard}}))
    with pytest.raises(CheckpointError, match=text):
        pytorch.read(index)


def test_shards_from_two_saves_are_refused(index):
    shard = index.with_name("model-00001-of-00002.safetensors")
    old = shard.read_bytes()
    pytorch.write(
        index.with_name("model.safetensors"), ema=state_dict(1), shard_bytes=40, overwrite=True
    )
    shard.write_bytes(old)
    with pytest.raises(CheckpointError, match="one save"):
        pytorch.read(index)


def shared_many_times():
    node = [1]
    for _ in range(60):
        node = [node, node]
    return pickle.dumps(node)


BAD = {
    "is empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>Sign in</html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "not a PyTorch": b"Entry not found",
    "no weight_map": b'{"error": "gated"}',
    "no model weights": pickle.dumps({"epoch": 3}),
    "200 levels of nesting": b"\x80\2" + b"]" * 5000 + b"a" * 4999 + b".",
    "10,000 levels of nesting": b"\x80\2" + b"(" * 10**6,
    "objects held": b"\x80\2" + b"N" * 10**7,
    "5,000,000 objects": shared_many_times(),
    "elements in one key": b"\x80\2})" + b"\x85" * 10**5 + b"Ns.",
    "cut short": b"\x80\4\x8e" + (2**60).to_bytes(8, "little"),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_the_file_and_the_cause(tmp_path, cause):
    (tmp_path / "bad.pt").write_bytes(BAD[cause])
    with pytest.raises(CheckpointError, match=rf"bad\.pt.*{cause}"):
        pytorch.read(tmp_path / "bad.pt")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_file_that_is_cut_short(tmp_path, suffix):
    pytorch.write(path := tmp_path / f"w{suffix}", ema=state_dict(0))
    whole = path.read_bytes()
    for size in range(1, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="cut short"):
            pytorch.read(path)


def edit_pickle(path, edit):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist() if "jax_ema" not in name}
    records["archive/data.pkl"] = edit(records["archive/data.pkl"])
    with zipfile.ZipFile(path, "w") as new:
        for name, data in records.items():
            new.writestr(name, data)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("padding", [0, 124, 125, 1000])
def test_records_of_any_size_and_padding(tmp_path, compression, padding):
    """A small record is read with its header, whose length another zip tool may have changed."""
    random_bytes = np.random.default_rng(0).bytes
    sizes = (0, 1, 4095, 4096, 4097, 3)
    weights = {f"w{size}": np.frombuffer(random_bytes(size), np.uint8) for size in sizes}
    pytorch.write(path := tmp_path / "w.pt", ema=weights)
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in records.items():
            info = zipfile.ZipInfo(name)
            info.extra = b"FB" + padding.to_bytes(2, "little") + b"Z" * padding
            new.writestr(info, data, compression)
    np.testing.assert_equal(dict(pytorch.read(path).ema()), weights)


@pytest.mark.parametrize(
    ("shape_and_stride", "cause"),
    [
        (b"(K\x08t(K\1t", "reaches past its storage"),
        (b"(\x8a\6\0\0\0\0\0\1t(K\0t", "bytes in one tensor"),
    ],
)
def test_a_tensor_that_declares_too_much(tmp_path, shape_and_stride, cause):
    pytorch.write(path := tmp_path / "w.pt", ema={"w": np.ones(7)})
    edit_pickle(path, lambda data: data.replace(b"(K\7t(K\1t", shape_and_stride))
    with pytest.raises(CheckpointError, match=cause):
        pytorch.read(path)


def test_a_flipped_bit_in_a_weight_is_caught(tmp_path):
    pytorch.write(path := tmp_path / "w.pt", ema={"w": np.full(9, 0x41, "u1")})
    path.write_bytes(path.read_bytes().replace(b"A" * 9, b"AAAACAAAA"))
    with pytest.raises(CheckpointError, match="checksum"):
        pytorch.read(path).ema()["w"]


def test_a_pickle_of_numpy_arrays(tmp_path):
    arrays = {
        "f": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "big": np.arange(3000, dtype=">i4"),
    }
    for protocol in (2, 5):
        (tmp_path / "f").write_bytes(pickle.dumps(arrays, protocol))
        np.testing.assert_equal(dict(pytorch.read(tmp_path / "f").weights()), arrays)


def read_everything(path):
    """Anything but a CheckpointError escapes."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(CheckpointError):
        ckpt = pytorch.read(path)
        for name in ckpt.names or [None]:
            dict(ckpt.weights(name))
            with contextlib.suppress(CheckpointError):
                dict(ckpt.online(name))
        return True
    return False


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_fuzzed_files_are_read_or_refused_cleanly(tmp_path, suffix):
    rng, path, outcomes = random.Random(0), tmp_path / f"w{suffix}", set()
    for layout in LAYOUTS:
        pytorch.write(
            path,
            ema=state_dict(0),
            online=state_dict(1),
            layout=layout,
            count=1,
            settings={"decay": 0.5},
            param_names=list(state_dict(0)),
            overwrite=True,
        )
        whole = path.read_bytes()
        for attempt in range(80):
            path.write_bytes(whole)
            if suffix == ".pt" and attempt % 4:
                edit_pickle(path, lambda data: mutated(data, rng))
            else:
                path.write_bytes(mutated(whole, rng))
            outcomes.add(read_everything(path))
    assert outcomes == {True, False}


def test_numbers_that_a_configuration_stores_as_text(tmp_path):
    safetensors.numpy.save_file(state_dict(0), tmp_path / "diffusion_pytorch_model.safetensors")
    (tmp_path / "config.json").write_text('{"decay": "9e-1", "optimization_step": "20"}')
    ckpt = pytorch.read(tmp_path)
    assert (ckpt.count(), ckpt.settings) == (20, {"decay": 0.9})


def test_an_adapter_whose_scale_is_not_finite_is_refused():
    adapter = {f"a.lora_{letter}.weight": np.ones((2, 2)) for letter in "AB"}
    with pytest.raises(CheckpointError, match="lora_alpha is nan"):
        pytorch.merge_adapter(
            {"a.weight": np.ones((2, 2))}, adapter, adapter_config={"lora_alpha": np.nan}
        )
