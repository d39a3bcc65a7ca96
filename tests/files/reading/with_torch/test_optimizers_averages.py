"""Averages that an optimizer keeps or implies, against each library's own."""

import copy
import os

import jax
import numpy as np
import optax
import pytest
import schedulefree
import torch
from small_run import network
from support import train, weights
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, checkpoint


@pytest.mark.parametrize("place", [0, 1])
def test_optaxs_schedule_free(tmp_path, place):
    tx = optax.contrib.schedule_free_adamw(0.05, b1=0.8)
    params, state = train(optax.chain(optax.clip(1), tx) if place else tx, weights(), 12)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    expected = optax.contrib.schedule_free_eval_params(state[1] if place else state, params)
    ckpt = jax_ema.read(tmp_path / "run")
    assert ckpt.count() == 12
    np.testing.assert_allclose(ckpt.ema()["scale"], expected["scale"], rtol=1e-5)
    np.testing.assert_array_equal(ckpt.online()["scale"], params["scale"])
    found = checkpoint.load_ema(tmp_path / "run", weights())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def split(model):
    vectors = [p for p in model.parameters() if p.ndim == 1]
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": vectors, "betas": (0.7, 0.99)},
    ]


OPTIMIZERS = {
    "AdamW": lambda m: schedulefree.AdamWScheduleFree(m.parameters(), 0.01),
    "SGD": lambda m: schedulefree.SGDScheduleFree(m.parameters(), 0.1, momentum=0.8),
    "RAdam": lambda m: schedulefree.RAdamScheduleFree(m.parameters(), 0.05),
    "groups": lambda m: schedulefree.AdamWScheduleFree(split(m), 0.01),
    "frozen": lambda m: schedulefree.AdamWScheduleFree(list(m.parameters())[2:], 0.01),
}


def run_torch(make):
    optimizer = make(model := network(0))
    optimizer.train()
    for _ in range(20):
        x = torch.randn(16, 5)
        optimizer.zero_grad()
        (model.head(model.blocks(model.stem_in(x))) - x[:, :3].sin()).square().mean().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_schedulefree_package_in_either_mode(tmp_path, kind):
    model, optimizer = run_torch(OPTIMIZERS[kind])
    trained = copy.deepcopy(model.state_dict())
    for mode in ("train", "eval"):
        getattr(optimizer, mode)()
        torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / mode)
    assert_equal(jax_ema.read(tmp_path / "eval").ema(), model)
    assert_equal(jax_ema.read(tmp_path / "train").online(), trained)
    derived = (jax_ema.read(tmp_path / "train").ema(), jax_ema.read(tmp_path / "eval").online())
    for found, expected in zip(derived, (model.state_dict(), trained), strict=True):
        torch.testing.assert_close({k: torch.tensor(found[k]) for k in found}, dict(expected))


def test_a_wrapper_that_stores_no_mode_is_not_guessed(tmp_path):
    model, optimizer = run_torch(
        lambda m: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(m.parameters(), 0.1))
    )
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run.pt")
    assert_equal(jax_ema.read(tmp_path / "run.pt", at="model").weights(), model)
    with pytest.warns(jax_ema.EmaWarning, match="evaluation mode"):
        assert_equal(jax_ema.read(tmp_path / "run.pt").weights(), model)
    with pytest.raises(CheckpointError, match="evaluation mode"):
        jax_ema.read(tmp_path / "run.pt").ema()


def import_keras(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "KERAS_BACKEND", "jax")
        patch.setitem(os.environ, "KERAS_HOME", str(folder / "home"))
        import keras
    return keras


@pytest.fixture(scope="module")
def keras_run(tmp_path_factory):
    """Its folder, and the average and the trained weights at the last save."""
    folder, seen = tmp_path_factory.mktemp("keras"), {}
    keras = import_keras(folder)
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(8, name="a"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dense(2, name="b"),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    model.compile(keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9), "mse")

    def record(*_):
        seen["online"] = {v.path: np.array(v) for v in model.weights}
        pairs = zip(
            model.trainable_variables, model.optimizer._model_variables_moving_average, strict=True
        )
        seen["ema"] = seen["online"] | {v.path: np.array(average) for v, average in pairs}

    callbacks = [
        keras.callbacks.OrbaxCheckpoint(folder / "run"),
        keras.callbacks.LambdaCallback(on_epoch_end=record),
    ]
    x = np.random.default_rng(0).random((64, 4))
    model.fit(x, x[:, :2], epochs=2, verbose=0, callbacks=callbacks)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    return folder, seen


def test_keras_in_an_orbax_folder(keras_run):
    folder, seen = keras_run
    ckpt = jax_ema.read(folder / "run")
    for role, found in (("ema", ckpt.ema()), ("online", ckpt.online())):
        assert_equal(found, {name.replace("/", "."): array for name, array in seen[role].items()})


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_kerass_own_files_are_called_unsupported(keras_run, name):
    with pytest.raises(CheckpointError, match="Keras") as error:
        jax_ema.read(keras_run[0] / name)
    assert "damaged" not in str(error.value) and "PyTorch" not in str(error.value)


@pytest.mark.usual_cases("Adam", "SGD")
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD", "RMSprop", "Lion", "Nadam", "Lamb"])
def test_kerass_swap_for_an_epochs_end_is_noticed(tmp_path, kind):
    keras, seen = import_keras(tmp_path), []
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(16, "tanh", name="a"), keras.layers.Dense(4, name="b")]
    model = keras.Sequential([keras.Input((8,)), *layers], name="net")
    options = {"momentum": 0.9} if kind in ("SGD", "RMSprop") else {}
    optimizer = getattr(keras.optimizers, kind)(0.003, use_ema=True, ema_momentum=0.9, **options)
    model.compile(optimizer, "mse")

    def record(*_):
        copies = (optimizer._model_variables_moving_average, model.trainable_variables)
        seen.append([np.array(variables[0]) for variables in copies])

    def save_to(name):
        return keras.callbacks.OrbaxCheckpoint(
            tmp_path / name, save_on_background=False, max_to_keep=9
        )

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=record), save_to("plain")]
    callbacks += [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), save_to("swapped")]
    x = np.random.default_rng(0).normal(size=(128, 8))
    model.fit(x, np.sin(x[:, :4]), batch_size=8, epochs=3, verbose=0, callbacks=callbacks)

    with pytest.raises(CheckpointError, match="exchanged=True"):
        jax_ema.read(tmp_path / "swapped", step=1).ema()
    for name, exchanged in {"plain": None, "swapped": True}.items():
        ckpt = jax_ema.read(tmp_path / name, step=1, exchanged=exchanged)
        np.testing.assert_equal(
            [ckpt.ema()["net.a.kernel"], ckpt.online()["net.a.kernel"]], seen[1]
        )
    final = jax_ema.read(tmp_path / "swapped")  # The last epoch leaves the average in both places.
    np.testing.assert_array_equal(final.ema()["net.a.kernel"], seen[2][0])
    with pytest.raises(CheckpointError, match="no trained weights"):
        final.online()
