"""What pickles hold besides tensors. It is read, or it is named; and none of its code runs."""

import argparse
import collections
import io
import pickle
import random

import cloudpickle
import dill
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from support import Net, assert_same, mutated, without_keys
from torch_support import Model, assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning, checkpoint

TRAINED = {
    "dense": {
        "kernel": np.linspace(0.1, 1, 48, dtype="f4").reshape(6, 8),
        "bias": np.arange(8.0, dtype="f4"),
    }
}
AVERAGE = {"dense": {name: array * 1.01 for name, array in TRAINED["dense"].items()}}
FLAT_AVERAGE = {f"dense.{name}": array for name, array in AVERAGE["dense"].items()}
State = collections.namedtuple("State", "step params ema_params opt_state")


class Packed:
    def __init__(self, data, shape=None):
        self.data, self.shape = data, shape


def as_jax(tree):
    return {"dense": {name: jnp.asarray(array) for name, array in tree["dense"].items()}}


def run_state(kind, convert):
    params = convert(TRAINED)
    return kind(
        convert({"dense": {"n": np.int32(3)}}), params, convert(AVERAGE), optax.adam(1).init(params)
    )


@pytest.mark.parametrize("convert", [dict, as_jax], ids=["numpy", "jax"])
@pytest.mark.parametrize("module", [dill, cloudpickle])
def test_a_named_tuple_that_is_pickled_by_value(tmp_path, module, convert):
    kind = collections.namedtuple("Local", State._fields)
    kind.__module__ = "__main__"
    (tmp_path / "run.pkl").write_bytes(module.dumps(run_state(kind, convert)))
    assert_equal(jax_ema.read(tmp_path / "run.pkl").ema(), FLAT_AVERAGE)


def torch_bytes():
    torch.save(Model().state_dict(), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    "hidden",
    [
        Packed(TRAINED["dense"]["kernel"].tobytes()),
        Packed(bytes(range(96)), (6, 8)),
        Packed(torch_bytes()),
        torch_bytes(),
    ],
    ids=["floats", "shaped", "a file in an object", "a file"],
)
def test_an_object_that_may_be_weights_is_a_part_and_never_passed_over(tmp_path, hidden):
    torch.save({"model": Model().state_dict(), "ema": {"w": hidden}}, tmp_path / "run.pt")
    ckpt = jax_ema.read(tmp_path / "run.pt")
    (part,) = (part for part in ckpt.parts if part.location == "ema")
    assert part.bytes == len(getattr(hidden, "data", hidden))
    assert ("Packed" if isinstance(hidden, Packed) else "bytes") in part.reason
    with pytest.raises(jax_ema.CheckpointError, match="average that cannot be read"):
        ckpt.weights()
    with pytest.warns(EmaWarning, match="may be weights"):
        assert_equal(ckpt.online(), Model())
    torch.save({"model": Model().state_dict() | {"extra": hidden}}, tmp_path / "inside.pt")
    with pytest.raises(jax_ema.CheckpointError, match=r"extra.*: an object of the unknown class"):
        jax_ema.read(tmp_path / "inside.pt").weights()


def test_ordinary_extras_stay_quiet(tmp_path):
    extras = {
        "args": argparse.Namespace(lr=0.1, name="run" * 99),
        "tokenizer": Packed(b'{"vocab": {"a": 1}}' * 99),
        "python_rng": random.Random(0).getstate(),
        "numpy_rng": np.random.RandomState(0),
        "digest": random.Random(0).randbytes(4096),
    }
    torch.save({"model": Model().state_dict()} | extras, tmp_path / "run.pt")
    assert_equal(jax_ema.read(tmp_path / "run.pt").weights(), Model())


@pytest.mark.parametrize("module", [pickle, dill, cloudpickle])
def test_no_code_from_a_file_runs(tmp_path, module):
    class Hook:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "run.pkl").write_bytes(module.dumps({"ema": AVERAGE, "hook": Hook()}))
    assert_equal(jax_ema.read(tmp_path / "run.pkl").ema(), FLAT_AVERAGE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::jax_ema.EmaWarning")
@pytest.mark.parametrize("module", [dill, cloudpickle])
def test_a_damaged_pickle_is_read_or_refused_cleanly(tmp_path, module):
    kind = collections.namedtuple("Local", State._fields)
    kind.__module__ = "__main__"
    whole, rng, refused = module.dumps(run_state(kind, as_jax)), random.Random(0), 0
    for _ in range(300):
        (tmp_path / "run.pkl").write_bytes(mutated(whole, rng))
        try:
            dict(jax_ema.read(tmp_path / "run.pkl").weights())
        except CheckpointError:
            refused += 1
    assert 0 < refused < 300


def test_a_pickled_nnx_model_has_the_names_of_its_state(tmp_path):
    (tmp_path / "model.pkl").write_bytes(cloudpickle.dumps({"ema": (model := Net())}))
    assert_same(
        without_keys(checkpoint.load_ema(tmp_path / "model.pkl", Net(1))), without_keys(model)
    )
