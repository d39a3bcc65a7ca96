"""Resuming from real Orbax checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import (
    Net,
    assert_same,
    mesh_of,
    nnx_step,
    repeat,
    spread,
    stepper,
    train,
    weights,
    without_keys,
)

import jax_ema
from jax_ema import CheckpointError, checkpoint


def chain(decay=0.9, **options):
    return optax.chain(optax.adam(0.1), jax_ema.ema(decay, **options))


def fresh(tx, seed=1):
    return weights(seed=seed), tx.init(weights(seed=seed))


def with_manager(path, tree):
    with ocp.CheckpointManager(path) as manager:
        manager.save(9, args=ocp.args.StandardSave(jax.tree.map(jnp.zeros_like, tree)))
        manager.save(10, args=ocp.args.StandardSave(tree))


def with_standard(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def with_v1_manager(path, tree):
    with ocp.v1.training.Checkpointer(path) as checkpointer:
        checkpointer.save(3, tree)


WRITERS = [checkpoint.save, with_manager, with_standard, ocp.v1.save, with_v1_manager]
HOST = "device" if jax.default_backend() == "cpu" else "pinned_host"  # Where offload puts it.
OPTIONS = [
    {},
    {"every": 2, "start": 1, "debias": True},
    {"dtype": "bfloat16"},
    {"compensated": True},
    {"offload": True, "every": 2},
    {"mask": {"dense": True, "scale": False}, "switch_every": 2},
    {"decay": {"a": jax_ema.presets.ema_pytorch(update_after_step=1, update_every=2), "b": 0.5}},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_every_option_resumes_bit_for_bit(tmp_path, options):
    tx = chain(**options)
    step = stepper(tx)
    carry = repeat(step, fresh(tx, 0), 3)
    with_standard(tmp_path / "run", carry)
    unbroken = repeat(step, carry, 4)
    for restored in (
        ocp.StandardCheckpointer().restore(tmp_path / "run", fresh(tx)),
        checkpoint.restore(tmp_path / "run", fresh(tx)),
        checkpoint.restore(tmp_path / "run", jax.eval_shape(lambda: fresh(tx))),
    ):
        kinds = {leaf.sharding.memory_kind for leaf in jax.tree.leaves(restored[1][1].weight_ema)}
        assert kinds == {HOST if options.get("offload") else "device"}
        assert_same(repeat(step, restored, 4), unbroken)


@pytest.mark.parametrize("write", WRITERS)
def test_train_state_from_every_writer(tmp_path, write):
    tx = chain()
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    state = repeat(step, TrainState.create(apply_fn=None, params=weights(), tx=tx), 3)
    write(tmp_path / "run", state)
    like = TrainState.create(apply_fn=None, params=weights(seed=1), tx=tx)
    assert_same(step(checkpoint.restore(tmp_path / "run", like)), step(state))
    assert_same(checkpoint.load_ema(tmp_path / "run"), state.opt_state[1].weight_ema["ema"])


def nnx_run(tx, seed=0):
    model = Net(seed)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_tree(model, optimizer):
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}


@pytest.mark.parametrize("write", [checkpoint.save, with_standard])
def test_nnx_resumes_and_its_average_loads_alone(tmp_path, write):
    tx = chain(mask=lambda params: jax.tree.map(lambda p: p.shape != (2,), params))
    run = nnx_run(tx)
    nnx_step(*run)
    write(tmp_path / "run", nnx_tree(*run))
    whole = jax_ema.ema_model(run[1], run[0])
    averaged = whole.layers[0].kernel[...]
    nnx_step(*run)

    other = nnx_run(tx, 1)
    restored = checkpoint.restore(tmp_path / "run", nnx_tree(*other))
    nnx.update(other[0], restored["model"])
    nnx.update(other[1], restored["optimizer"])
    abstract = nnx.eval_shape(lambda: dict(zip(("model", "optimizer"), nnx_run(tx), strict=True)))
    objects = checkpoint.restore(tmp_path / "run", abstract)
    for resumed in (other, (objects["model"], objects["optimizer"])):
        nnx_step(*resumed)
        assert_same(nnx_tree(*resumed), nnx_tree(*run))

    loaded = checkpoint.load_ema(tmp_path / "run", nnx.eval_shape(Net))
    assert_same(without_keys(loaded), without_keys(whole))
    assert_same(loaded.drop.rngs.key[...], run[0].drop.rngs.key[...])
    model = Net(2)
    assert_same(checkpoint.load_ema(tmp_path / "run", model).layers[0].kernel[...], averaged)
    nnx.update(model, {"layers": {0: checkpoint.load_ema(tmp_path / "run")["layers"][0]}})
    assert_same(model.layers[0].kernel[...], averaged)


def test_several_items(tmp_path):
    params, state = train(chain(), weights(), 2)
    save = ocp.args.StandardSave
    items = {"params": save(params), "opt": save(state), "notes": ocp.args.JsonSave({"epoch": 4})}
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(2, args=ocp.args.Composite(**items))
    ocp.v1.save_checkpointables(tmp_path / "new", {"params": params, "opt": state})
    like = dict(zip(("params", "opt"), fresh(chain()), strict=True))
    for path in (tmp_path / "old", tmp_path / "new"):
        assert_same(checkpoint.restore(path, like), {"params": params, "opt": state})
        assert_same(checkpoint.load_ema(path), state[1].weight_ema["ema"])
    assert checkpoint.restore(tmp_path / "old", like | {"notes": None})["notes"] == {"epoch": 4}
    assert_same(checkpoint.restore(tmp_path / "old/2/params", weights()), params)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.usefixtures("on_cpu")
def test_resume_onto_another_device_count_from_an_eager_init(tmp_path, kind):
    tx = chain(dtype="bfloat16")
    checkpoint.save(tmp_path / "run", train(tx, spread(weights(), mesh_of(8, kind)), 2))
    params = spread(weights(seed=1), mesh_of(2, kind))
    restored = checkpoint.restore(tmp_path / "run", (params, tx.init(params)))
    assert restored[1][1].weight_ema["ema"]["scale"].sharding == params["scale"].sharding
    assert_same(repeat(stepper(tx), restored, 2), train(tx, weights(), 4))
    abstract = jax.tree.map(
        lambda p: jax.ShapeDtypeStruct(p.shape, "f4", sharding=p.sharding), params
    )
    loaded = checkpoint.load_ema(tmp_path / "run", abstract)["scale"]
    assert (loaded.sharding, loaded.dtype) == (params["scale"].sharding, jnp.float32)


@pytest.mark.parametrize("array", [jnp.zeros, np.zeros])
def test_every_leaf_that_does_not_fit_is_listed_with_both_sides(tmp_path, array):
    saved = {
        "a": jnp.ones(64),
        "b": jnp.ones(2),
        "head": jnp.ones(3),
        "wide": jnp.ones(1, "bfloat16"),
    }
    checkpoint.save(tmp_path / "run", saved)
    like = {
        "a": array(2048, "f4"),
        "b": array(2, "f2"),
        "heads": array(3, "f4"),
        "wide": array(1, "f4"),
    }
    with pytest.raises(CheckpointError) as error:
        checkpoint.restore(tmp_path / "run", like)
    for line in (
        "a: float32[2048] in like, float32[64] in the checkpoint",
        "b: float32[2] in the checkpoint, float16[2] in like",
        "heads float32[3]  (nearest: head)",
        "only in the checkpoint:\n    head float32[3]",
    ):
        assert line in str(error.value)
    assert "wide" not in str(error.value).replace(str(tmp_path), "")


def test_keys_that_orbax_would_merge_are_refused(tmp_path):
    tree = {"a.b": jnp.ones(2), "a": {"b": jnp.zeros(2)}}
    with pytest.raises(CheckpointError, match="one name"):
        checkpoint.save(tmp_path / "ours", tree)
    with_standard(tmp_path / "stock", tree)
    with pytest.raises(CheckpointError, match="lost data"):
        checkpoint.restore(tmp_path / "stock", tree)


@pytest.mark.parametrize("changed", [{"every": 2}, {"start": 5}, {"debias": True}])
def test_other_settings_warn(tmp_path, changed):
    checkpoint.save(tmp_path / "run", train(chain(), weights(), 1))
    with pytest.warns(jax_ema.EmaWarning, match=next(iter(changed))):
        checkpoint.restore(tmp_path / "run", fresh(chain(**changed)))


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_the_average_is_turned_on_mid_run(tmp_path, flat, abstract):
    links = optax.scale_by_adam(), optax.scale(-0.1)
    params, state = train(optax.chain(*links), weights(), 3)
    checkpoint.save(tmp_path / "run", {"params": params, "opt": state})
    tx = optax.chain(*(links if flat else [optax.chain(*links)]), jax_ema.ema(debias=True))
    like = dict(zip(("params", "opt"), fresh(tx), strict=True))
    like = jax.eval_shape(lambda: like) if abstract else like
    with pytest.raises(CheckpointError, match="init_ema_from"):
        checkpoint.restore(tmp_path / "run", like)
    with pytest.raises(CheckpointError, match="weights/scale"):
        checkpoint.restore(tmp_path / "run", like, init_ema_from="weights")

    restored = checkpoint.restore(tmp_path / "run", like, init_ema_from="params")
    assert restored["opt"][-1].count == 0
    assert_same(jax_ema.ema_params(restored["opt"]), params)
    assert_same(restored["opt"][0], state[0] if flat else state)
    params, state = stepper(tx)((restored["params"], restored["opt"]))
    assert_same(jax_ema.ema_params(state), params)


def test_a_second_average_and_a_wider_mask_start_from_the_trained_weights(tmp_path):
    params, state = train(chain(mask={"dense": True, "scale": False}), weights(), 3)
    checkpoint.save(tmp_path / "run", (params, state))
    like = fresh(chain({"ema": 0.9, "slow": 0.99}))
    restored = checkpoint.restore(tmp_path / "run", like, init_ema_from="0")[1]
    assert restored[1].count == 3
    assert_same(jax_ema.ema_params(restored, name="ema"), jax_ema.ema_params(state, params))
    assert_same(jax_ema.ema_params(restored, name="slow"), params)


def test_nnx_turns_the_average_on_mid_run(tmp_path):
    run = nnx_run(optax.adam(0.1))
    nnx_step(*run)
    checkpoint.save(tmp_path / "run", nnx_tree(*run))
    restored = checkpoint.restore(
        tmp_path / "run", nnx_tree(*nnx_run(chain(), 1)), init_ema_from="model"
    )
    assert_same(without_keys(jax_ema.ema_model(restored, run[0])), without_keys(run[0]))


def test_load_ema_chooses_by_step_name_and_place(tmp_path):
    states = [train(chain({"a": 0.5, "b": 0.9}), weights(seed=i), 2)[1] for i in range(2)]
    checkpoint.save(tmp_path / "step_9", {"gen": states[0], "critic": states[1]})
    checkpoint.save(tmp_path / "step_10", {"gen": states[1], "critic": states[0]})
    assert_same(checkpoint.load_ema(tmp_path, name="b", at="gen"), states[1][1].weight_ema["b"])
    found = checkpoint.load_ema(tmp_path, name="a", at="gen", step=9)
    assert_same(found, states[0][1].weight_ema["a"])
    for arguments, text in [
        ({"at": "gen"}, "name="),
        ({"name": "a"}, "at="),
        ({"at": "gem"}, "nearest: gen"),
        ({"step": 8}, r"\[9, 10\]"),
    ]:
        with pytest.raises(CheckpointError, match=text):
            checkpoint.load_ema(tmp_path, **arguments)


def test_load_ema_touches_no_other_bytes(tmp_path):
    params, state = train(chain(), weights(), 2)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # One folder for each array.
    ocp.Checkpointer(handler).save(tmp_path / "run", {"params": params, "opt": state})
    others = [p for p in (tmp_path / "run").glob("*.*.*") if "weight_ema" not in p.name]
    assert len(others) > 6
    for folder in others:
        for chunk in folder.glob("0*"):
            chunk.write_bytes(b"unreadable")
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint.restore(tmp_path / "run", {"params": params, "opt": state})
    assert_same(checkpoint.load_ema(tmp_path / "run"), state[1].weight_ema["ema"])


@pytest.mark.parametrize("offload", [False, True])
def test_offload_can_change_at_a_restore_into_an_abstract_target(tmp_path, offload):
    checkpoint.save(tmp_path / "run", train(chain(offload=not offload), weights(), 2))
    tx = chain(offload=offload)
    carry = checkpoint.restore(tmp_path / "run", jax.eval_shape(lambda: fresh(tx)))
    memory = carry[1][1].weight_ema["ema"]["scale"].sharding.memory_kind
    assert memory == (HOST if offload else "device")
    assert_same(repeat(stepper(tx), carry, 2), train(tx, weights(), 4))


def test_live_nnx_objects_with_lists_and_shared_layers(tmp_path):
    def new_run(seed):
        layer = nnx.Linear(4, 4, rngs=nnx.Rngs(seed))
        model = nnx.Sequential(layer, nnx.relu, layer)
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    tx = chain()
    nnx_step(**(run := new_run(0)))
    checkpoint.save(tmp_path / "run", run)
    restored = checkpoint.restore(tmp_path / "run", new_run(1))
    assert_same(nnx_tree(**restored), nnx_tree(**run))
    averaged = checkpoint.load_ema(tmp_path / "run", run["model"])
    for model in (restored["model"], averaged):
        assert model.layers[0] is model.layers[2]
    assert_same(
        averaged.layers[2].bias[...], jax_ema.ema_params(run["optimizer"])["layers"][0]["bias"]
    )
