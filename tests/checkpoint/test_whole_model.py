"""What an average does not cover comes from the network that was averaged."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import freeze
from flax.training.train_state import TrainState
from support import Net, assert_same, nnx_step, train, weights, without_keys

import jax_ema
from jax_ema import CheckpointError, checkpoint

MASK = {"dense": True, "scale": False}


def chain(decay=0.9, optimizer=None, **options):
    return optax.chain(optimizer or optax.adam(0.05), jax_ema.ema(decay, **options))


def trained_net(seed=0, wrt=nnx.Param, model=None):
    model = model or Net(seed)
    optimizer = nnx.Optimizer(model, chain(), wrt=wrt)
    for _ in range(3):
        nnx_step(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    "wrt", [nnx.Param, nnx.All(nnx.Param, nnx.PathContains(1))], ids=["all", "frozen"]
)
def test_a_new_nnx_model_gets_the_statistics_and_the_frozen_weights(tmp_path, wrt):
    model, optimizer = trained_net(wrt=wrt)
    checkpoint.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
    updated = Net(1)
    nnx.update(updated, checkpoint.load_ema(tmp_path / "run"))
    for found in (updated, checkpoint.load_ema(tmp_path / "run", Net(1))):
        assert_same(nnx.state(found, nnx.BatchStat), nnx.state(model, nnx.BatchStat))
        assert_same(
            nnx.state(found, nnx.Param), nnx.state(jax_ema.ema_model(optimizer, model), nnx.Param)
        )
        assert found(jnp.ones((2, 4))).shape == (2, 2)  # Its random stream still works.


def test_an_nnx_model_with_a_bare_array(tmp_path):
    def make(seed):
        model = Net(seed)
        model.table = jnp.full(2, seed)
        return model

    model, optimizer = trained_net(model=make(3))
    checkpoint.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
    nnx.update(updated := make(4), checkpoint.load_ema(tmp_path / "run"))
    for found in (updated, checkpoint.load_ema(tmp_path / "run", make(4))):
        assert_same(
            without_keys(found)["layers"],
            without_keys(jax_ema.ema_model(optimizer, model))["layers"],
        )
        assert found.table.tolist() == [3, 3]


def test_a_snapshot_of_several_states_loads_whole(tmp_path):
    tx = optax.partition({"a": chain(), "b": chain()}, {"dense": "a", "scale": "b"})
    state = train(tx, weights(), 2)[1]
    with jax_ema.posthoc.Snapshots(tmp_path, 0.9) as snapshots:
        snapshots.save(state)
    assert_same(checkpoint.load_ema(tmp_path), jax_ema.ema_params(state))


def test_masked_weights_come_from_the_checkpoint(tmp_path):
    params, state = train(chain(mask=MASK), weights(), 2)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    expected = state[1].weight_ema["ema"] | {"scale": params["scale"]}
    for like in (None, weights(seed=1)):
        assert_same(checkpoint.load_ema(tmp_path / "run", like), expected)


class Adapted(nnx.Module):
    def __init__(self, seed):
        self.layer = nnx.LoRALinear(4, 2, lora_rank=3, rngs=nnx.Rngs(seed))

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("key", [None, "teacher", "base", "other"])
def test_the_base_of_an_adapter(tmp_path, key):
    model, optimizer = trained_net(wrt=nnx.LoRAParam, model=Adapted(0))
    _, adapter, base = nnx.split(model, nnx.LoRAParam, ...)
    run = {"model": adapter, "optimizer": optimizer} | ({key: base} if key else {})
    checkpoint.save(tmp_path / "run", run)
    like, arguments = Adapted(1), {"online": "other"} if key == "other" else {}
    if arguments:
        with pytest.raises(CheckpointError, match="online='other'"):
            checkpoint.load_ema(tmp_path / "run", like)
    expected = jax_ema.ema_model(optimizer, model if key in ("base", "other") else like)
    assert_same(
        nnx.state(checkpoint.load_ema(tmp_path / "run", like, **arguments)), nnx.state(expected)
    )


def test_an_added_nnx_layer_must_be_named(tmp_path):
    model, optimizer = trained_net()
    checkpoint.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
    like = Net(1)
    like.extra = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(CheckpointError, match=r"fresh=\('extra',\)"):
        checkpoint.load_ema(tmp_path / "run", like)
    found = checkpoint.load_ema(tmp_path / "run", like, fresh="extra")
    assert_same(nnx.state(found.extra), nnx.state(like.extra))


def make_stack(depth, seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(*(nnx.Linear(4, 4, rngs=rngs) for _ in range(depth)))


@pytest.mark.parametrize("has_model", [True, False])
def test_any_number_of_added_nnx_layers_must_be_named(tmp_path, has_model):
    model, optimizer = trained_net(model=make_stack(1, 0))
    checkpoint.save(
        tmp_path / "run", {"optimizer": optimizer} | ({"m": model} if has_model else {})
    )
    like, added = make_stack(3, 1), ("layers.1", "layers.2")
    with pytest.raises(CheckpointError, match=re.escape(f"fresh={added}")):
        checkpoint.load_ema(tmp_path / "run", like)
    found = checkpoint.load_ema(tmp_path / "run", like, fresh=added)
    assert_same(nnx.state(found.layers[2]), nnx.state(like.layers[2]))


def test_a_layer_that_is_added_to_a_stored_base_must_be_named(tmp_path):
    model, optimizer = trained_net(wrt=nnx.LoRAParam, model=Adapted(0))
    checkpoint.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
    like = Adapted(1)
    like.head = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(CheckpointError, match=r"fresh=\('head',\)"):
        checkpoint.load_ema(tmp_path / "run", like)


@pytest.mark.parametrize("is_ours", [True, False])
def test_batch_statistics_that_are_not_stored_must_have_seen_data_or_be_named(tmp_path, is_ours):
    model, optimizer = trained_net()
    expected = jax_ema.ema_params(optimizer, model)
    run = {"optimizer": optimizer} if is_ours else {"ema": nnx.state(expected, nnx.Param)}
    checkpoint.save(tmp_path / "run", run)
    assert_same(nnx.state(checkpoint.load_ema(tmp_path / "run", model)), nnx.state(expected))
    with pytest.raises(CheckpointError, match=r"norm\.mean") as error:
        checkpoint.load_ema(tmp_path / "run", Net(1))
    fresh = eval(str(error.value).rpartition("fresh=")[2])
    found = checkpoint.load_ema(tmp_path / "run", Net(1), fresh=fresh)
    assert_same(nnx.state(found, nnx.Param), nnx.state(expected, nnx.Param))


def test_linens_statistics_that_are_not_stored_must_be_named(tmp_path):
    checkpoint.save(tmp_path / "run", linen_run() | {"batch_stats": None})
    with pytest.raises(CheckpointError, match=r"(?s)batch_stats.*mean.*fresh="):
        checkpoint.load_ema(tmp_path / "run", MODULE.init(jax.random.key(1), X))


@pytest.mark.parametrize(
    "keys", [("student", "model"), ("net", "model"), ("b", "a"), ("teacher", "student")], ids=str
)
def test_of_two_nnx_networks_the_averaged_one_gives_the_statistics(tmp_path, keys):
    (model, optimizer), other = trained_net(), trained_net(5)[0]
    checkpoint.save(tmp_path / "run", {keys[0]: model, keys[1]: other, "optimizer": optimizer})
    found = checkpoint.load_ema(tmp_path / "run", Net(1))
    assert_same(without_keys(found), without_keys(jax_ema.ema_model(optimizer, model)))
    ckpt = jax_ema.read(tmp_path / "run")
    for copy in (ckpt.ema(), ckpt.online()):
        np.testing.assert_array_equal(copy["norm.mean"], model.norm.mean[...])


def test_another_projects_average_is_completed_from_its_own_network(tmp_path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))
        model.layers[1].mean[...] += seed
        return model

    run = {"student": make(1), "model": make(2), "ema": nnx.state(make(1), nnx.Param)}
    checkpoint.save(tmp_path / "run", run)
    assert checkpoint.load_ema(tmp_path / "run", make(3)).layers[1].mean[0] == 1


def moved(tree, by):
    return jax.tree.map(lambda x: x + by, tree)


def test_a_copy_that_lies_nearer_to_the_average_is_not_the_trained_network(tmp_path):
    """The average of a short run is nearer to its start, and a teacher is nearer still."""
    for number, optimizer in enumerate((optax.adam(0.01), optax.sgd(0.01))):
        params, state = train(chain(0.99, optimizer, mask=MASK), weights(), 5)
        teacher = jax_ema.ema_params(state, moved(params, 1))
        runs = [
            {"params": params, "target_params": teacher},
            {"net": params, "reference": weights()},
        ]
        runs += [
            {"net": params, "model": weights()}
            if number == 0
            else {"params": params, "first": weights()}
        ]
        for n, run in enumerate(runs):
            checkpoint.save(tmp_path / f"{number}{n}", run | {"opt_state": state})
            assert_same(checkpoint.load_ema(tmp_path / f"{number}{n}")["scale"], params["scale"])


def test_two_networks_that_have_learnt_the_same_are_told_apart(tmp_path):
    """They end up near each other, and the optimizer's last step then points either way."""

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(x + 3) - x) ** 2))(model))

    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs))

    models, tx = [make(0), make(9)], chain()
    optimizers = [nnx.Optimizer(model, tx, wrt=nnx.Param) for model in models]
    for x in np.random.default_rng(0).normal(size=(60, 16, 32)).astype("f4"):
        for model, optimizer in zip(models, optimizers, strict=True):
            step(model, optimizer, x)
    run = {"mine": models[0], "model": models[1], "copy": make(0), "optimizer": optimizers[0]}
    checkpoint.save(tmp_path / "run", run)
    assert_same(
        checkpoint.load_ema(tmp_path / "run")["layers"][1]["mean"], models[0].layers[1].mean[...]
    )


def test_large_tensors_are_compared_by_a_corner(tmp_path):
    def draw(seed):
        return {
            "dense": np.random.default_rng(seed).random((1500, 1500), "f4"),
            "scale": np.full(2, seed),
        }

    state = jax_ema.averager(mask=MASK).init(draw(1))
    checkpoint.save(tmp_path / "run", {"model": draw(0), "net": draw(1), "average": state})
    assert checkpoint.load_ema(tmp_path / "run")["scale"].tolist() == [1, 1]


def test_where_nothing_says_which_network_only_what_depends_on_it_is_refused(tmp_path):
    params, state = train(chain(optimizer=optax.sgd(0.1), mask=MASK), weights(), 2)
    expected = jax_ema.ema_params(state, params)
    checkpoint.save(tmp_path / "same", {"a": params, "b": params, "opt_state": state})
    assert_same(checkpoint.load_ema(tmp_path / "same", weights()), expected)
    np.testing.assert_array_equal(jax_ema.read(tmp_path / "same").ema()["scale"], params["scale"])

    other = params | {"scale": params["scale"] + 1}
    checkpoint.save(tmp_path / "run", {"a": params, "b": other, "opt_state": state})
    for like in (None, weights()):
        with pytest.raises(CheckpointError, match="online='a'"):
            checkpoint.load_ema(tmp_path / "run", like)
        assert_same(checkpoint.load_ema(tmp_path / "run", like, online="a"), expected)
    for take in (jax_ema.Checkpoint.ema, jax_ema.Checkpoint.online):
        with pytest.raises(CheckpointError, match="several networks") as error:
            take(jax_ema.read(tmp_path / "run"))
    layout = eval(str(error.value).split("layout=")[1].split(" (--")[0])
    found = jax_ema.read(tmp_path / "run", layout=layout).ema()
    np.testing.assert_array_equal(found["scale"], params["scale"])


def leave(path, keys, **arguments):
    """The average that `ema_into` gives."""
    like = dict.fromkeys((*keys, "ema"), weights())
    return checkpoint.restore(path, like, ema_into="ema", **arguments)["ema"]


def test_save_notes_the_network_that_it_is_told_for_every_reader(tmp_path):
    params, state = train(chain(optimizer=optax.sgd(0.1), mask=MASK), weights(), 2)
    expected = state[1].weight_ema["ema"] | {"scale": params["scale"]}
    run = {"a": params | {"scale": params["scale"] + 1}, "b": params, "opt_state": state}
    checkpoint.save(tmp_path / "untold", run)
    with pytest.raises(CheckpointError, match="online='a'"):
        leave(tmp_path / "untold", "ab")
    assert_same(leave(tmp_path / "untold", "ab", online="b"), expected)

    checkpoint.save(tmp_path / "run", run, online="b")
    assert_same(checkpoint.load_ema(tmp_path / "run"), expected)
    assert_same(leave(tmp_path / "run", "ab"), expected)
    np.testing.assert_array_equal(jax_ema.read(tmp_path / "run").ema()["scale"], params["scale"])
    for wrong in ("c", "b/dense"):
        with pytest.raises(CheckpointError, match=f"(?s)online= takes.*{wrong}"):
            checkpoint.save(tmp_path / "other", run, online=wrong)


class PolicyState(TrainState):
    online_params: dict


def test_a_train_states_class_says_which_network_it_trains(tmp_path):
    """The other key sounds more like the trained one."""
    state = PolicyState.create(
        apply_fn=None, params=weights(), tx=chain(mask=MASK), online_params=weights()
    )
    state = state.apply_gradients(grads=weights(seed=1))
    checkpoint.save(tmp_path / "run", state)
    assert_same(checkpoint.load_ema(tmp_path / "run")["scale"], state.params["scale"])


@pytest.mark.parametrize("key", ["model", "student", "params"])
def test_a_new_link_reads_as_the_same_network_in_memory_and_in_a_checkpoint(tmp_path, key):
    run = {key: weights(seed=1), "teacher": weights(seed=2), "opt_state": chain().init(weights())}
    checkpoint.save(tmp_path / "run", run)
    for found in (jax_ema.ema_params(run), checkpoint.load_ema(tmp_path / "run")):
        assert_same(found, weights(seed=1))
    assert_same(jax_ema.ema_params(run | {key: None}), weights())


MODULE = nn.Sequential([nn.Dense(3), nn.BatchNorm(True)])
X = jnp.ones((2, 4))


def linen_run(seed=0, **options):
    variables = MODULE.init(jax.random.key(seed), X)
    params, state = train(chain(**options), variables["params"], 2)
    return {
        "params": params,
        "batch_stats": moved(variables["batch_stats"], seed + 2),
        "opt_state": state,
    }


def expected_of(run):
    return {"params": run["opt_state"][1].weight_ema["ema"], "batch_stats": run["batch_stats"]}


@pytest.mark.parametrize("form", [dict, freeze])
def test_linens_variables_are_ready_for_apply(tmp_path, form):
    run = linen_run()
    checkpoint.save(tmp_path / "run", run)
    variables, new = (
        form({k: run[k] for k in ("params", "batch_stats")}),
        MODULE.init(jax.random.key(1), X),
    )
    for found in (
        jax_ema.ema_params(run["opt_state"], variables),
        jax.jit(jax_ema.ema_params)(run, variables),
        checkpoint.load_ema(tmp_path / "run", form(new)),
        checkpoint.load_ema(tmp_path / "run", form(jax.eval_shape(lambda: new))),
    ):
        assert_same(found, form(expected_of(run)))
        assert MODULE.apply(found, X).shape == (2, 3)


def test_a_link_over_the_params_collection_and_a_new_link(tmp_path):
    run = linen_run()
    variables = {k: run[k] for k in ("params", "batch_stats")}
    for n, tree in enumerate(({"params": moved(run["params"], 1)}, moved(run["params"], 1))):
        state = chain().init(tree)
        checkpoint.save(tmp_path / str(n), variables | {"opt_state": state, "step": jnp.ones(())})
        assert_same(jax_ema.ema_params(state, variables), variables)
        assert_same(checkpoint.load_ema(tmp_path / str(n), moved(variables, 1)), variables)
    assert_same(checkpoint.load_ema(tmp_path / "0"), variables)
    trained = jax_ema.read(tmp_path / "0").online()
    assert {name.split(".")[0] for name in trained} == {"params", "batch_stats"}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
def test_each_linen_network_has_its_own_statistics(tmp_path, is_nested, is_ours):
    run, other = linen_run(), linen_run(1)
    ours = {"params": run["params"], "batch_stats": run["batch_stats"]}
    theirs = {"params": other["params"], "batch_stats": other["batch_stats"]}
    if is_nested:
        tree = {"net": ours, "model": theirs}
    else:
        tree = {
            "net_params": ours["params"],
            "net_stats": {"batch_stats": ours["batch_stats"]},
        } | theirs
    if is_ours:
        tree["opt_state"] = run["opt_state"]
    else:
        tree["net_ema_params"] = expected_of(run)["params"]
    checkpoint.save(tmp_path / "run", tree)
    assert_same(checkpoint.load_ema(tmp_path / "run", theirs), expected_of(run))


@pytest.mark.parametrize("name", ["ema", "statistics"])
def test_beside_averaged_statistics_like_says_what_is_wanted(tmp_path, name):
    run = linen_run(mask={"layers_0": True, "layers_1": False})
    averaged = moved(run["batch_stats"], 5)
    averager = jax_ema.averager({name: 0.9})
    run["ema_stats"] = averager.update(averaged, averager.init(averaged))
    checkpoint.save(tmp_path / "run", run)
    params = jax_ema.ema_params(run["opt_state"], run["params"])
    cases = [(run["params"], params), (run["batch_stats"], averaged)]
    if name == "ema":
        variables = {k: run[k] for k in ("params", "batch_stats")}
        cases.append((variables, {"params": params, "batch_stats": averaged}))
        assert jax_ema.read(tmp_path / "run").count() == 2
    for like, expected in cases:
        assert_same(jax_ema.ema_params(run, like), expected)
        assert_same(checkpoint.load_ema(tmp_path / "run", moved(like, 1)), expected)


def test_nnx_beside_averaged_statistics(tmp_path):
    model, optimizer = trained_net()
    stats = moved(nnx.state(model, nnx.BatchStat), 5)
    run = {"model": model, "optimizer": optimizer, "stats": jax_ema.averager().init(stats)}
    checkpoint.save(tmp_path / "run", run)
    params = nnx.state(jax_ema.ema_model(optimizer, model), nnx.Param)
    for take in (
        lambda like: jax_ema.ema_params(run, like),
        lambda like: checkpoint.load_ema(tmp_path / "run", like),
    ):
        assert_same(nnx.state(take(model), nnx.Param, nnx.BatchStat), (params, stats))
        assert_same(take(nnx.state(model, nnx.Param)), params)


def test_the_trained_weights_never_stand_in_for_an_average_of_other_ones(tmp_path):
    run = linen_run()
    run["ema_stats"] = jax_ema.averager().init(run["batch_stats"])
    checkpoint.save(tmp_path / "run", run)
    like = {"params": {"renamed": run["params"]}, "batch_stats": run["batch_stats"]}
    with pytest.raises(ValueError, match="renamed"):
        jax_ema.ema_params(run, like)
    with pytest.raises(CheckpointError, match="renamed"):
        checkpoint.load_ema(tmp_path / "run", like)
    variables = {k: run[k] for k in ("params", "batch_stats")}
    twice = {"link": run["opt_state"], "whole": jax_ema.averager().init(variables)}
    with pytest.raises(ValueError, match="Several states"):
        jax_ema.ema_params(twice, variables)
