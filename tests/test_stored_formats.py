"""What users stored with a release must open in every later one.

tests/stored holds an archive for each release that stored something new. Never change or remove
one. To add the next, run `python tests/test_stored_formats.py tests/stored/formats-N`.
"""

import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_close

import jax_ema
from jax_ema import _cli, checkpoint, posthoc, pytorch

# Each step lowers every weight by 4, from 16. The options, and the average after 2 and 3 steps.
STATES = {
    "plain": ({}, 11, 7.5),
    "named": ({"decay": {"ema": 0.5, "slow": 0.75}}, 11, 7.5),
    "timing": ({"every": 2, "start": 1, "debias": True}, 12, 4),
    "masked": ({"mask": {"kernel": True, "bias": False}}, 11, 7.5),
    "bfloat16": ({"dtype": "bfloat16"}, 11, 7.5),
    "compensated": ({"compensated": True}, 11, 7.5),
    "offload": ({"offload": True}, 11, 7.5),
    "train_state": ({}, 11, 7.5),
    "nnx": ({}, 11, 7.5),
}
LAYOUTS = [
    "dit",
    "ema-pytorch",
    "lit-ema",
    "diffusers",
    "torch-ema",
    "timm",
    "averaged-model",
    "lightning",
    "plain",
]
EXPORTS = [layout + suffix for layout in LAYOUTS for suffix in (".pt", ".safetensors")]
EMA, ONLINE = ({"module.a.weight": np.full((2, 3), value, "f4")} for value in (1, 2))


def chain(kind):
    return optax.chain(optax.sgd(1.0), jax_ema.ema(**{"decay": 0.5} | STATES[kind][0]))


def new_run(kind):
    tx = chain(kind)
    if kind == "nnx":
        fill = nnx.initializers.constant(16)
        model = nnx.Linear(1, 2, kernel_init=fill, bias_init=fill, rngs=nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}
    params = {"kernel": jnp.full((1, 2), 16.0, "f4"), "bias": jnp.full(2, 16.0, "f4")}
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return state if kind == "train_state" else {"params": params, "opt_state": state.opt_state}


def stepped(kind, run):
    def fours(tree):
        return jax.tree.map(lambda p: jnp.full_like(p, 4), tree)

    if kind == "nnx":
        run["optimizer"].update(run["model"], fours(nnx.state(run["model"])))
        return run
    if kind == "train_state":
        return run.apply_gradients(grads=fours(run.params))
    updates, state = chain(kind).update(fours(run["params"]), run["opt_state"], run["params"])
    return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}


def write_everything(folder):
    for kind in STATES:
        checkpoint.save(folder / kind, stepped(kind, stepped(kind, new_run(kind))))
    with posthoc.Snapshots(folder / "snapshots", 0.5) as snapshots:
        run = new_run("plain")
        for _ in range(3):
            snapshots.save(run := stepped("plain", run))
    for name in EXPORTS:
        layout = Path(name).stem
        online = None if layout == "plain" else ONLINE
        pytorch.write(
            folder / name, ema=EMA, online=online, layout=layout, count=7, settings={"decay": 0.5}
        )
    _cli.app(
        ["convert", str(folder / "plain.pt"), str(folder / "converted")], standalone_mode=False
    )
    write_later_forms(folder)
    write_set_average(folder)
    write_marked_links(folder)
    write_empty_array_and_courses(folder)
    write_notes(folder)
    write_network_and_stride(folder)


def write_network_and_stride(folder):
    """Two networks that only a note tells apart, and an average that acts on every second call."""
    run = stepped("masked", new_run("masked"))
    other = run["params"] | {"bias": jnp.full(2, 1.0)}
    tree = {"a": other, "b": run["params"], "opt_state": run["opt_state"]}
    checkpoint.save(folder / "two_networks", tree, online="b")
    average = jax_ema.averager(jax_ema.presets.mmengine(0.5, interval=2))
    state = average.init({"w": jnp.zeros(2)})
    for count in range(1, 6):
        state = average.update({"w": jnp.full(2, 4.0 * count)}, state)
        if count in (3, 5):
            checkpoint.save(folder / f"skipping/{count}", {"average": state})
    (folder / "averager.pkl").write_bytes(pickle.dumps(jax.device_get(state), protocol=4))


NOTED = ["noted.pt", "noted", "noted.safetensors"]


def write_notes(folder):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "in.safetensors")
        safetensors.numpy.save_file({"a.weight": TABLE}, source, {"ss_steps": "800"})
        for name in NOTED:
            jax_ema.write(folder / name, jax_ema.read(source).weights())


def write_marked_links(folder):
    """A new link beside weights that were loaded later, and a link that is not last."""
    run = new_run("plain")
    checkpoint.save(folder / "new", run | {"params": jax.tree.map(lambda p: p / 2, run["params"])})
    misplaced = optax.named_chain(("ema", jax_ema.ema(0.5)), ("sgd", optax.sgd(1.0)))
    checkpoint.save(folder / "misplaced", run | {"opt_state": misplaced.init(run["params"])})


def write_empty_array_and_courses(folder):
    """The second course has twice the weights of the first."""
    checkpoint.save(folder / "odd_leaves", {"none": jnp.ones((2, 0), "bfloat16"), "done": True})
    average = jax_ema.averager(0.5)
    for value in (4.0, 8.0):
        with posthoc.Snapshots(folder / "restarted", 0.5) as snapshots:
            snapshots.save(
                average.update({"w": jnp.full(2, value)}, average.init({"w": jnp.zeros(2)}))
            )


def write_set_average(folder):
    """The average is set to 0 after one step, and only one of two averages goes into snapshots."""
    run = stepped("named", new_run("named"))
    run = jax_ema.set_ema(run, jax.tree.map(jnp.zeros_like, run["params"]), count=1, name="ema")
    checkpoint.save(folder / "set", run := stepped("named", run))
    with posthoc.Snapshots(folder / "set_snapshots", {"ema": 0.5}) as snapshots:
        snapshots.save(run)


TABLE = np.arange(6, dtype="f4").reshape(2, 3)
TIED = {"embed": TABLE, "table": np.ones(2, "f4"), "head": TABLE}
ADAPTER = {"a.lora_A.weight": np.ones((1, 3), "f4"), "a.lora_B.weight": np.ones((2, 1), "f4")}


def write_later_forms(folder):
    """Those that the first archive lacks. Only writing the run needs torch."""
    import torch

    for name in ("facts.pt", "facts.safetensors"):
        pytorch.write(folder / name, ema=TIED, count=7, param_names=["embed"])
    jax_ema.write(folder / "facts", pytorch.read(folder / "facts.pt").ema())
    scale = {"lora_alpha": 3}
    pytorch.write(folder / "adapter.safetensors", ema=ADAPTER, adapter_config=scale)
    pytorch.write(folder / "peft", ema=ADAPTER, layout="peft", adapter_config=scale)
    with tempfile.TemporaryDirectory() as base:
        pytorch.write(Path(base, "model.safetensors"), weights={"a.weight": TABLE})
        Path(base, "config.json").write_text('{"model_type": "toy"}')
        pytorch.write(
            folder / "pretrained", ema={"a.weight": -TABLE}, layout="pretrained", base=base
        )

    layer = torch.nn.Linear(1, 2)
    sgd = torch.optim.SGD(layer.named_parameters(), 1.0)
    parts = {"model": layer, "ema": torch.nn.Linear(1, 2), "opt": sgd}
    torch.save({k: v.state_dict() for k, v in parts.items()} | {"step": 0}, folder / "run.pt")
    run = stepped("nnx", stepped("nnx", new_run("nnx")))
    pytorch.export_run(
        folder / "run.pt", run["model"], run["optimizer"], like=folder / "run.pt", overwrite=True
    )


ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))
later = pytest.mark.parametrize("stored", ARCHIVES[1:], ids=lambda p: p.name, indirect=True)


@pytest.fixture(
    scope="module",
    params=ARCHIVES,
    ids=lambda p: p.name,
)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, folder, filter="data")
    return folder


@pytest.mark.parametrize("kind", STATES)
def test_a_stored_state_opens_and_trains_on(stored, kind):
    _, saved, following = STATES[kind]
    assert_close(checkpoint.load_ema(stored / kind, name="ema")["kernel"], saved)
    run = stepped(kind, checkpoint.restore(stored / kind, new_run(kind)))
    assert_close(jax_ema.ema_params(run, name="ema")["kernel"], following)


@pytest.mark.parametrize(
    ("stored", "share"),
    [(archive, 0 if number < 5 else 0.125) for number, archive in enumerate(ARCHIVES, 1)],
    indirect=["stored"],
)
def test_the_initial_share_of_a_stored_state(stored, share):
    """The first four archives lack it, so their averages count as full ones."""
    run = stepped("plain", checkpoint.restore(stored / "plain", new_run("plain")))
    assert jax_ema.ema_metrics(run)["initial_share"] == share


@pytest.mark.parametrize(
    ("shard_over", "name"), [(None, b"WeightEmaState"), ("data", b"_unpickle")]
)
def test_a_pickled_state_names_what_the_releases_pickles_name(shard_over, name):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    params = jax.device_put({"w": jnp.ones(2)}, jax.NamedSharding(mesh, jax.P()))
    state = jax.device_get(jax_ema.ema(0.5, shard_over=shard_over).init(params))
    assert re.findall(rb"c(jax_ema\S*)\n(\w+)\n", pickle.dumps(state, protocol=2)) == [
        (b"jax_ema._core.state", name)
    ]


def test_stored_snapshots(stored):
    assert_close(posthoc.reconstruct(stored / "snapshots", 0.5)["bias"], 7.5)
    assert_close(posthoc.reconstruct(stored / "snapshots", 0.0)["bias"], 4)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_stored_export(stored, name):
    ckpt = pytorch.read(stored / name)
    assert (ckpt.layout, ckpt.count()) == (Path(name).stem, 7)
    np.testing.assert_equal(dict(ckpt.ema()), EMA)
    if ckpt.layout != "plain":
        np.testing.assert_equal(dict(ckpt.online()), ONLINE)


def test_a_stored_conversion(stored):
    assert_close(checkpoint.load_ema(stored / "converted"), EMA)


@later
@pytest.mark.parametrize("name", ["facts.pt", "facts.safetensors", "facts"])
def test_stored_facts(stored, name):
    weights = jax_ema.read(stored / name).ema()
    np.testing.assert_equal(dict(weights), TIED)
    assert (weights.framework, weights.count, weights.parameters) == (None, 7, ("embed",))
    assert (weights.ties, weights.ordered) == ([["embed", "head"]], name != "facts")


@later
@pytest.mark.parametrize("name", ["adapter.safetensors", "peft"])
def test_stored_folders_and_adapters(stored, name):
    merged = pytorch.merge_adapter(jax_ema.read(stored / "pretrained").ema(), stored / name)
    np.testing.assert_equal(dict(merged), {"a.weight": 3 - TABLE})


@later
def test_a_stored_run(stored):
    model, optimizer = pytorch.resume(stored / "run.pt", chain("nnx"), new_run("nnx")["model"])
    assert optimizer.step[...] == 2
    run = stepped("nnx", {"model": model, "optimizer": optimizer})
    assert_close(jax_ema.ema_params(run)["kernel"], 7.5)


@pytest.mark.parametrize("stored", ARCHIVES[2:], ids=lambda p: p.name, indirect=True)
def test_a_stored_average_that_was_set(stored, tmp_path):
    with posthoc.Snapshots(tmp_path, {"ema": 0.5}) as snapshots:
        snapshots.save(checkpoint.restore(stored / "set", new_run("named")))
    for folder in (stored / "set_snapshots", tmp_path):
        assert_close(posthoc.reconstruct(folder, "ema")["bias"], 4)
        with pytest.warns(jax_ema.EmaWarning) as caught:
            assert_close(posthoc.reconstruct(folder, 0.5, max_error=1)["bias"], 4)
        assert "50% of the result" in str(caught[-1].message)


@pytest.mark.parametrize("stored", ARCHIVES[3:], ids=lambda p: p.name, indirect=True)
def test_stored_marks_of_a_link(stored):
    assert_close(checkpoint.load_ema(stored / "new")["kernel"], 8)
    run = stepped("plain", checkpoint.restore(stored / "new", new_run("plain")))
    assert_close(jax_ema.ema_params(run)["kernel"], 6)
    with pytest.raises(jax_ema.CheckpointError, match="last link"):
        checkpoint.load_ema(stored / "misplaced")


@pytest.mark.parametrize("stored", ARCHIVES[5:], ids=lambda p: p.name, indirect=True)
def test_a_stored_empty_array_and_an_abandoned_course(stored):
    like = {"none": jnp.zeros((2, 0), "bfloat16"), "done": False}
    found = checkpoint.restore(stored / "odd_leaves", like)
    assert (found["none"].shape, found["done"]) == ((2, 0), True)
    assert_close(posthoc.reconstruct(stored / "restarted", 0.5)["w"], 4)
    assert_close(posthoc.reconstruct(stored / "restarted/abandoned/course-2", 0.5)["w"], 2)


@pytest.mark.parametrize("stored", ARCHIVES[6:], ids=lambda p: p.name, indirect=True)
@pytest.mark.parametrize("name", NOTED)
def test_stored_notes(stored, name, tmp_path):
    jax_ema.write(tmp_path / "out.safetensors", jax_ema.read(stored / name).weights())
    with safetensors.safe_open(tmp_path / "out.safetensors", "np") as file:
        assert file.metadata()["ss_steps"] == "800"
        np.testing.assert_array_equal(file.get_tensor("a.weight"), TABLE)


@pytest.mark.parametrize("stored", ARCHIVES[7:], ids=lambda p: p.name, indirect=True)
def test_a_stored_network_and_stride(stored):
    assert_close(checkpoint.load_ema(stored / "two_networks")["bias"], 12)
    rule = jax_ema.presets.mmengine(0.5, interval=2)
    assert_close(posthoc.reconstruct(stored / "skipping", rule)["w"], 14)
    assert_close(checkpoint.load_ema(stored / "averager.pkl")["w"], 14)
    assert_close(jax_ema.ema_params(pickle.loads((stored / "averager.pkl").read_bytes()))["w"], 14)


def test_a_released_pickle_under_shard_over_has_two_arguments():
    fields = tuple(jax_ema.averager().init({"w": jnp.ones(2)}))

    class Released:
        def __reduce__(self):
            return jax_ema._core.state._unpickle, (("data",), fields)

    assert_close(
        jax_ema.ema_params(pickle.loads(pickle.dumps(Released())), {"w": jnp.ones(2)}), {"w": 1}
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_everything(Path(scratch))
        shutil.make_archive(sys.argv[1], "xztar", scratch)
