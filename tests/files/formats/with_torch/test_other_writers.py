"""Files as other libraries write them, and ours as those libraries read them."""

import pickle

import joblib
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver
from torch_support import Model, assert_equal

import jax_ema
from jax_ema import CheckpointError

BASE = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)
ARRAYS = {
    "plain": BASE,
    "permuted": BASE.transpose(2, 3, 1, 0),
    "rolled": BASE.transpose(1, 2, 3, 0),
    "fortran": BASE.T,
    "strided": BASE[:, ::-2],
    "large": np.arange(6000.0).reshape(10, 20, 30).transpose(1, 0, 2),
    "empty": BASE[:0],
    "scalar": np.array(2.5),
}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dump", [pickle.dump, joblib.dump])
def test_arrays_in_any_order_of_axes(tmp_path, dump, protocol):
    with (tmp_path / "a.pkl").open("wb") as file:
        dump({"params": ARRAYS | {"again": BASE}, "step": 3}, file, protocol=protocol)
    assert_equal(jax_ema.read(tmp_path / "a.pkl").weights(), ARRAYS | {"again": BASE})


@pytest.mark.parametrize("method", ["zlib", "gzip", "bz2", "lzma", "xz"])
def test_a_compressed_joblib_file_is_called_that(tmp_path, method):
    joblib.dump({"params": ARRAYS}, tmp_path / "a.pkl", compress=(method, 3))
    with pytest.raises(CheckpointError, match="is compressed"):
        jax_ema.read(tmp_path / "a.pkl")


def test_the_advice_for_an_exported_program_works(tmp_path):
    layer = nn.Linear(2, 2)
    torch.export.save(torch.export.export(layer, (torch.ones(1, 2),)), tmp_path / "a.pt2")
    with pytest.raises(CheckpointError, match=r"torch\.export\.load\(path\)\.state_dict"):
        jax_ema.read(tmp_path / "a.pt2")
    torch.save(torch.export.load(tmp_path / "a.pt2").state_dict, tmp_path / "a.pt")
    assert_equal(jax_ema.read(tmp_path / "a.pt").weights(), layer)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.quint2x4], ids=str)
def test_packed_integers_beside_a_model_in_a_legacy_file(tmp_path, dtype):
    extra = torch.quantize_per_tensor(torch.ones(7), 0.1, 0, dtype)
    tree = {"extra": extra, "model": Model().state_dict()}
    torch.save(tree, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    assert_equal(jax_ema.read(tmp_path / "a.pt", at="model").weights(), Model())


def test_a_traced_module_alone_and_inside_another(tmp_path):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2)))
    for model in (traced, nn.ModuleDict({"body": traced, "head": nn.Linear(2, 1)})):
        torch.save({"ema": model}, tmp_path / "a.pt")
        assert_equal(jax_ema.read(tmp_path / "a.pt").ema(), model)


def test_only_ties_in_safetensors_metadata_become_tensors(tmp_path):
    model = nn.ModuleDict({"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4)})
    model.head.weight = model.embed.weight
    model["quantizer"] = nn.ParameterDict({"codebook": model.embed.weight})
    notes = {"name": "embed.weight", "anchor": "embed.weight", "modelspec.title": "head.bias"}
    safetensors.torch.save_model(model, tmp_path / "a.safetensors", notes)
    assert_equal(jax_ema.read(tmp_path / "a.safetensors").weights(), model)


@pytest.mark.parametrize(
    "names", [("W_E", "W_U"), ("embed.weight", "unembed"), ("a.x", "ss_b.y", "c")]
)
def test_a_tie_of_save_model_survives_under_any_name(tmp_path, names):
    model, shared = (
        nn.ModuleDict({key: nn.Module() for key in ("a", "ss_b", "embed")}),
        torch.rand(3),
    )
    for name in names:
        layer, _, leaf = name.rpartition(".")
        model.get_submodule(layer).register_parameter(leaf, nn.Parameter(shared))
    safetensors.torch.save_model(model, tmp_path / "a.safetensors")
    jax_ema.write(tmp_path / "b.safetensors", jax_ema.read(tmp_path / "a.safetensors").weights())
    assert_equal(safetensors.torch.load_file(tmp_path / "b.safetensors"), model)
    with safetensors.safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert set(file.metadata()) == {"format", "jax_ema"}


def observed():
    model = nn.Sequential(nn.Linear(2, 2), MinMaxObserver(eps=2**-12), nn.BatchNorm1d(2))
    model[0] = nn.utils.spectral_norm(model[0])
    with torch.no_grad():
        model(torch.randn(3, 2))
    return model


SOURCES = {
    "state dict": lambda model: {"ema": model.state_dict()},
    "compiled": lambda model: {"ema": torch.compile(model, backend="eager").state_dict()},
    "attribute": lambda model: {
        "state_dict": nn.ModuleDict({"net": model, "ema": model}).state_dict()
    },
    "only the trained": lambda model: {
        "model": model.state_dict(),
        "ema": dict(model.state_dict()),
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_written_file_keeps_the_versions_of_the_modules(tmp_path, source):
    model = observed()
    torch.save(SOURCES[source](model), tmp_path / "run.pt")
    jax_ema.write(tmp_path / "ema.pt", jax_ema.read(tmp_path / "run.pt").ema(), dtype="float32")
    loaded = torch.load(tmp_path / "ema.pt", weights_only=True)
    assert loaded._metadata == model.state_dict()._metadata
    model.load_state_dict(loaded)
    assert model[1].eps.item() == 2**-12


def test_versions_follow_the_prefix_of_a_layout(tmp_path):
    jax_ema.write(tmp_path / "a.pt", ema=observed().state_dict(), layout="averaged-model", count=1)
    average = torch.optim.swa_utils.AveragedModel(observed())
    average.load_state_dict(torch.load(tmp_path / "a.pt", weights_only=True))
    assert average.module[1].eps.item() == 2**-12


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "orbax"])
def test_tensors_with_one_element_or_none_at_any_stride(tmp_path, name):
    square = torch.arange(16.0).reshape(4, 4)
    tensors = {"column": square[:1, 2], "corner": square.T[3:, 1:2], "none": square[:0, 1]}
    tensors |= {"repeated": square[1, 1].expand(1), "numpy": square.numpy()[1:2, 2]}
    jax_ema.write(tmp_path / name, tensors)
    assert_equal(jax_ema.read(tmp_path / name).weights(), tensors)


def test_a_name_that_is_no_unicode(tmp_path):
    weights = {"a\udc80": torch.ones(2)}
    with pytest.raises(CheckpointError, match=r"Write a \.pt file"):
        jax_ema.write(tmp_path / "a.safetensors", weights)
    jax_ema.write(tmp_path / "a.pt", weights)
    assert_equal(torch.load(tmp_path / "a.pt", weights_only=True), weights)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]
