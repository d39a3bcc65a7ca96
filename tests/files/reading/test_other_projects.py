"""Averages that other JAX projects keep, in the containers that they use."""

import contextlib
import pickle
import random
import shutil
import warnings

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util
from flax.training import train_state
from support import Net, assert_same, mutated, nnx_step, train, weights

import jax_ema
from jax_ema import CheckpointError, EmaWarning, checkpoint

P, OPT = train(optax.adam(0.01), weights(), 10)
E = train(optax.adam(0.01), weights(), 6)[0]


def dotted(tree):
    return {name: np.asarray(x) for name, x in traverse_util.flatten_dict(tree, sep=".").items()}


def save_msgpack(path, tree):
    path.write_bytes(flax.serialization.to_bytes(tree))


def save_npz(path, tree, save=np.savez):
    flat = traverse_util.flatten_dict(flax.serialization.to_state_dict(tree), sep="/")
    with path.open("wb") as file:
        save(file, **{name: x for name, x in flat.items() if x is not None})


SAVERS = {
    "orbax": checkpoint.save,
    "msgpack": save_msgpack,
    "npz": save_npz,
    "compressed": lambda path, tree: save_npz(path, tree, np.savez_compressed),
    "pickle": lambda path, tree: path.write_bytes(pickle.dumps(tree)),
}
TREES = [
    {"params": P, "ema_params": E, "opt_state": OPT, "step": 10},
    {"state": {"params": P, "opt_state": OPT}, "ema": {"params": E, "count": 10}},
    {"actor": P, "actor_ema": E, "best_params": E, "opt_state": OPT},
    {"params": P, "avg_params": E, "opt_state": OPT},
    {"params": P, "opt_state": (OPT, {"ema_params": E})},
]


@pytest.mark.parametrize("tree", TREES, ids=lambda tree: "+".join(tree))
@pytest.mark.parametrize("kind", SAVERS)
def test_an_average_in_any_container(tmp_path, kind, tree):
    SAVERS[kind](tmp_path / "f", tree)
    ckpt = jax_ema.read(tmp_path / "f")
    assert (ckpt.framework, ckpt.names, ckpt.step) == ("jax", ("ema",), 10)
    assert sum(part.tensors for part in ckpt.parts if part.role == "optimizer") == 7
    np.testing.assert_equal(dict(ckpt.weights()), dotted(E))
    np.testing.assert_equal(dict(ckpt.online()), dotted(P))
    assert_same(checkpoint.load_ema(tmp_path / "f"), E)
    assert_same(checkpoint.load_ema(tmp_path / "f", jax.eval_shape(weights)), E)


def test_a_train_state_with_batch_statistics(tmp_path):
    class State(train_state.TrainState):
        params_ema: dict
        batch_stats: dict

    stats = {"norm": {"mean": jnp.arange(3.0)}}
    state = State.create(apply_fn=None, params=P, tx=optax.sgd(1), params_ema=E, batch_stats=stats)
    checkpoint.save(tmp_path / "f", state)
    expected = {"params": E, "batch_stats": stats}
    assert_same(checkpoint.load_ema(tmp_path / "f", jax.eval_shape(lambda: expected)), expected)


def test_nnx_ema_in_an_item_of_its_own(tmp_path):
    model = Net()
    average, optimizer = (
        nnx.EMA(model, 0.5, only=nnx.Param),
        nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param),
    )
    for _ in range(3):
        nnx_step(model, optimizer)
        average.update(model)
    items = {"model": model, "optimizer": optimizer, "ema": average}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        states = {name: nnx.state(item, nnx.Not(nnx.RngState)) for name, item in items.items()}
        manager.save(
            3, args=ocp.args.Composite(**{k: ocp.args.PyTreeSave(s) for k, s in states.items()})
        )
    found = checkpoint.load_ema(tmp_path / "run", nnx.eval_shape(Net))
    assert_same(found.layers[0].kernel[...], average.params["layers"][0]["kernel"][...])


def test_a_target_network_is_given_with_a_warning(tmp_path, cli):
    checkpoint.save("f", {"params": P, "target_params": E, "opt_state": OPT})
    with pytest.warns(EmaWarning, match="older copy"):
        assert_same(checkpoint.load_ema("f"), E)
    assert "target_params" in cli("convert f usual.pt")
    np.testing.assert_equal(dict(jax_ema.read("usual.pt").weights()), dotted(P))
    cli("convert f named.pt --ema-at target_params --online-at params")
    np.testing.assert_equal(dict(jax_ema.read("named.pt").ema()), dotted(E))


def test_optax_ema_is_an_average_only_if_its_values_are(tmp_path):
    tx = optax.chain(optax.adam(0.01), optax.ema(0.9))
    params, state = train(tx, weights(), 10)
    checkpoint.save(tmp_path / "updates", {"params": params, "opt_state": state})
    assert jax_ema.read(tmp_path / "updates").names == ()
    state = optax.ema(0.5).update(E, optax.ema(0.5).init(E))[1]
    checkpoint.save(tmp_path / "weights", {"params": P, "opt_state": OPT, "ema_state": state})
    with pytest.raises(CheckpointError, match="Pass decay="):
        checkpoint.load_ema(tmp_path / "weights")
    assert_same(checkpoint.load_ema(tmp_path / "weights", decay=0.5), E)
    assert_same(checkpoint.load_ema(tmp_path / "weights", decay=0), state.ema)


def test_a_layer_called_ema_is_no_average(tmp_path):
    params = {"ema": weights(seed=1), "body": weights(seed=2), "head": weights(seed=3)}
    checkpoint.save(tmp_path / "f", {"params": params, "opt_state": optax.adam(1).init(params)})
    np.testing.assert_equal(dict(jax_ema.read(tmp_path / "f").weights()), dotted(params))


def test_several_decays(tmp_path):
    save_msgpack(tmp_path / "f", {"params": P, "ema": {"0.9": P, "0.99": E}})
    np.testing.assert_equal(dict(jax_ema.read(tmp_path / "f").ema("99")), dotted(E))


@pytest.mark.parametrize("kind", ["msgpack", "npz", "compressed", "pickle"])
def test_narrow_chunked_and_transposed_arrays(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 20)
    tree = {"a": weights(jnp.bfloat16), "b": {"kernel": np.arange(600.0).reshape(20, 30).T}}
    SAVERS[kind](tmp_path / "f", tree)
    assert_same(dict(jax_ema.read(tmp_path / "f").weights()), dotted(tree))


def test_an_array_of_objects_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (tmp_path / "ran", "w")

    np.savez(tmp_path / "f.npz", w=np.ones(2), trap=np.array(Trap()))
    with pytest.raises(CheckpointError, match="not an array of numbers"):
        jax_ema.read(tmp_path / "f.npz").weights()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["msgpack", "npz", "compressed"])
def test_damaged_files_are_read_or_refused_cleanly(tmp_path, kind):
    SAVERS[kind](path := tmp_path / "f", TREES[0])
    whole, rng = path.read_bytes(), random.Random(0)
    for size in range(1, len(whole), 97):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="cut short"):
            jax_ema.read(path)
    for _ in range(300):
        path.write_bytes(mutated(whole, rng))
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(CheckpointError):
            dict(jax_ema.read(path).weights())


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\x81\xa1a" * 5000, "levels of nesting"), (b"\x81\xa1a\xdd\xff\xff\xff\xff", "cut short")],
)
def test_a_msgpack_file_that_declares_too_much(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(CheckpointError, match=cause):
        jax_ema.read(tmp_path / "f")


@pytest.mark.parametrize("kind", ["orbax", "msgpack"])
@pytest.mark.parametrize("prefix", ["7b_", "sd1.5_", "model_", "checkpoint_"])
def test_the_latest_step_under_any_prefix(tmp_path, kind, prefix):
    SAVERS[kind](tmp_path / f"{prefix}9", {"params": E, "ema": P})
    SAVERS[kind](tmp_path / f"{prefix}10.5", {"params": P, "ema": E})
    assert_same(checkpoint.load_ema(tmp_path), E)
    assert_same(checkpoint.load_ema(tmp_path, step=9), P)


def test_one_step_under_two_prefixes(tmp_path):
    for name, tree in {"model_5": P, "ema_5": E, "ema_4": P}.items():
        checkpoint.save(tmp_path / name, tree)
    assert_same(checkpoint.load_ema(tmp_path), E)


def test_a_step_from_before_orbax_kept_an_index(tmp_path):
    (tmp_path / "run/7/default").mkdir(parents=True)
    save_msgpack(tmp_path / "run/7/default/checkpoint", {"params": P, "ema_params": E})
    shutil.copytree(tmp_path / "run/7", tmp_path / "run/8.orbax-checkpoint-tmp-1")
    assert jax_ema.read(tmp_path / "run").step == 7
    assert_same(checkpoint.load_ema(tmp_path / "run"), E)
