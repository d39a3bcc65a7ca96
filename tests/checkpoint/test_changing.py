"""Restoring into a run that has changed. The expected trees are the same surgery, done in NumPy."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same, mesh_of, repeat, spread, stepper

import jax_ema
from jax_ema import CheckpointError, checkpoint

TX = optax.chain(optax.adam(0.1), jax_ema.ema({"fast": 0.5, "slow": 0.9}, compensated=True))
PLAIN = optax.chain(optax.adam(0.1), jax_ema.ema(0.5))
OLD = {"embed.table": (8, 4), "block.head.w": (4, 4), "head.w": (4, 3), "head.b": (3,)}
NEW = OLD | {"embed.table": (16, 4), "head.w": (4, 7), "head.b": (7,), "adapter.w": (2, 2)}


def draw(shapes, seed):
    rng, tree = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        *above, key = name.split(".")
        node = tree
        for level in above:
            node = node.setdefault(level, {})
        node[key] = jnp.asarray(rng.normal(size=shape), "f4")
    return tree


def start(shapes, tx=PLAIN, seed=1, place=lambda tree: tree):
    params = place(draw(shapes, seed))
    return {"params": params, "opt_state": tx.init(params)}


def advance(run, tx, steps=3):
    params, state = repeat(stepper(tx), (run["params"], run["opt_state"]), steps)
    return {"params": params, "opt_state": state}


def saved(path, shapes=OLD, tx=PLAIN, **options):
    run = advance(start(shapes, tx, 0, **options), tx)
    checkpoint.save(path, run)
    return run


def by_hand(old, like, fresh="$^", resized="$^"):
    """`fresh` and `resized` are regular expressions for a leaf's path."""

    def spell(path):
        return jax.tree_util.keystr(path, simple=True, separator="/")

    stored = {spell(path): leaf for path, leaf in jax.tree.leaves_with_path(old)}

    def take(path, leaf):
        if re.search(fresh, spell(path)):
            return np.array(leaf)
        if not re.search(resized, spell(path)):
            return np.array(stored[spell(path)])
        result, values = np.array(leaf), np.array(stored[spell(path)])
        overlap = tuple(map(slice, np.minimum(result.shape, values.shape)))
        result[overlap] = values[overlap]
        return result

    return jax.tree.map_with_path(take, like)


def list_advice(call):
    """The sets of arguments that the refusal offers."""
    with pytest.raises(CheckpointError) as error:
        call()
    assert len(str(error.value).splitlines()) < 45
    typed = re.findall(r"pass\n  (.*(?:\n    '.*)*)", str(error.value))
    calls = (ast.parse(f"f({text})").body[0].value for text in typed)
    return [{k.arg: ast.literal_eval(k.value) for k in call.keywords} for call in calls]


NEW_LAYERS = r"(?<!block)/head/|/adapter/"


@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
@pytest.mark.usefixtures("on_cpu")
def test_a_weight_is_named_once_and_the_run_goes_on(tmp_path, kind):
    def over(count):
        return lambda tree: spread(tree, mesh_of(count, kind)) if kind else tree

    old, like = saved(tmp_path / "run", tx=TX, place=over(2)), start(NEW, TX, place=over(8))
    expected = by_hand(old, like, NEW_LAYERS, "/embed/")
    run = checkpoint.restore(tmp_path / "run", like, fresh=["head", "adapter"], resized="embed")
    assert_same(run, expected)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, run, like))
    assert_close(advance(run, TX), advance(jax.device_put(expected), TX), 1e-4)
    assert_same(like["params"], draw(NEW, 1))  # The steps have donated none of its buffers.


@pytest.mark.parametrize("shape", [(16, 6), (3, 2), (16, 2), (8, 4)])
@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_every_axis_can_grow_or_shrink(tmp_path, shape, array):
    old, like = saved(tmp_path / "run"), jax.tree.map(array, start(OLD | {"embed.table": shape}))
    run = checkpoint.restore(tmp_path / "run", like, resized="*.table")
    assert_same(run, by_hand(old, like, resized="/embed/"))
    averaged = checkpoint.load_ema(tmp_path / "run", like["params"], resized="embed")
    assert_same(averaged, run["opt_state"][1].weight_ema["ema"])


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("head.w", "(?<!block)/head/w"),
        ("head/w", "(?<!block)/head/w"),
        ("*.head", "/block/head/"),
        ("*head*", "/head/"),
        ("block", "/block/"),
        ("params.embed", "/embed/"),
        ("[eb]*", "/embed/|/block/"),
    ],
)
def test_names_prefixes_and_patterns(tmp_path, pattern, named):
    old, like = saved(tmp_path / "run"), start(OLD)
    assert_same(
        checkpoint.restore(tmp_path / "run", like, fresh=pattern), by_hand(old, like, named)
    )


@pytest.mark.parametrize("pattern", ["haed", "hea", "w", "table", "p*", "mu", "count", ""])
def test_a_name_that_matches_nothing_is_refused(tmp_path, pattern):
    saved(tmp_path / "run")
    for argument in ("fresh", "resized"):
        with pytest.raises(CheckpointError, match=f"(?s){argument}=.*match nothing"):
            checkpoint.restore(tmp_path / "run", start(OLD), **{argument: ("head", pattern)})
        with pytest.raises(CheckpointError, match=f"(?s){argument}=.*match nothing"):
            checkpoint.load_ema(tmp_path / "run", draw(OLD, 1), **{argument: pattern})


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match="fresh="):
        checkpoint.restore(tmp_path, {}, fresh=True)
    with pytest.raises(TypeError, match="True or False"):
        checkpoint.restore(tmp_path, {}, optimizer=optax.adam(0.1))
    with pytest.raises(ValueError, match="like="):
        checkpoint.load_ema(tmp_path, fresh="head")


def test_a_removed_layer_must_be_named(tmp_path):
    old, like = saved(tmp_path / "run"), start({"embed.table": (8, 4), "block.head.w": (4, 4)})
    assert list_advice(lambda: checkpoint.restore(tmp_path / "run", like)) == [{"fresh": ("head",)}]
    assert_same(checkpoint.restore(tmp_path / "run", like, fresh="head"), by_hand(old, like))


def test_the_refusal_offers_both_ways_and_keeps_what_was_passed(tmp_path):
    old, like = saved(tmp_path / "run"), start(NEW)
    for call in (
        lambda **names: checkpoint.restore(tmp_path / "run", like, **names)["opt_state"][1][1],
        lambda **names: {"ema": checkpoint.load_ema(tmp_path / "run", like["params"], **names)},
    ):
        anew, resized = list_advice(lambda call=call: call(fresh="head"))
        assert anew == {"fresh": ("head", "adapter", "embed")}
        assert resized == {"fresh": ("head", "adapter"), "resized": ("embed",)}
        assert_same(call(**resized), by_hand(old, like, NEW_LAYERS, "/embed/")["opt_state"][1][1])


def test_many_adapters_are_named_by_a_pattern(tmp_path):
    layers = {f"layers_{i}.attention.kernel": (1,) for i in range(30)}
    checkpoint.save(tmp_path / "run", draw(layers, 0))
    like = draw(layers | {f"layers_{i}.attention.lora_a": (1,) for i in range(30)}, 1)
    (advice,) = list_advice(lambda: checkpoint.restore(tmp_path / "run", like))
    assert len(advice["fresh"]) == 1
    assert_same(
        checkpoint.restore(tmp_path / "run", like, **advice), by_hand(draw(layers, 0), like, "lora")
    )


def test_one_pattern_resizes_many_weights_among_others(tmp_path):
    checkpoint.save(tmp_path / "run", draw({f"l{i}.w": (1,) for i in range(60)}, 0))
    like = draw({f"l{i}.w": (1 + i % 2,) for i in range(60)}, 1)
    assert list_advice(lambda: checkpoint.restore(tmp_path / "run", like)) == [
        {"resized": ("*.w",)}
    ]


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("changing") / "run"
    return path, saved(path, OLD | {"unchanged": (2,)})


SHAPES = st.sampled_from([(4, 4), (4, 3), (3,), (8, 4)])


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {"embed.table": SHAPES},
        optional={name: st.just(OLD.get(name, (2,))) | SHAPES for name in [*NEW][1:]},
    ),
    st.sampled_from(
        [optax.adam, optax.lion, lambda rate: optax.chain(optax.clip(1), optax.adam(rate))]
    ),
)
def test_pasted_advice_settles_any_change_and_spares_the_rest(stored_run, shapes, optimizer):
    path, old = stored_run
    shapes = shapes | {"extra": (1,), "unchanged": (2,)}
    stored = OLD | {"unchanged": (2,)}
    like = start(shapes, optax.chain(optimizer(0.1), jax_ema.ema(0.5)))
    changed = "|".join(
        f"params/{k.replace('.', '/')}" for k, v in shapes.items() if v != stored.get(k)
    )
    anew, *resized = list_advice(lambda: checkpoint.restore(path, like))
    assert ("optimizer" in anew) == (optimizer is optax.lion)
    run = checkpoint.restore(path, like, **anew)
    assert_same({"params": run["params"]}, by_hand(old, {"params": like["params"]}, changed))
    for advice in resized:
        assert checkpoint.restore(path, like, **advice)["opt_state"][1].count == 3


def test_only_what_is_kept_is_read(tmp_path):
    old = advance(start(OLD, seed=0), PLAIN)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # One folder for each array.
    ocp.Checkpointer(handler).save(tmp_path / "run", old)
    dropped = [
        p
        for p in (tmp_path / "run").glob("*.*/0*")
        if re.search(r"embed|\.[mn]u\.", str(p.parent.name))
    ]
    assert len(dropped) == 10
    for chunk in dropped:
        chunk.write_bytes(b"unreadable")
    like = start(OLD)
    run = checkpoint.restore(tmp_path / "run", like, fresh="embed", optimizer=False)
    assert_same(run, by_hand(old, like, "/embed/|opt_state/0/"))


def test_an_average_takes_the_weights_that_were_loaded_after_init(tmp_path):
    old, like = saved(tmp_path / "run"), start(NEW)
    loaded = start(NEW, seed=2)
    like["params"] = loaded["params"]
    run = checkpoint.restore(tmp_path / "run", like, fresh=("head", "adapter"), resized="embed")
    assert_same(run, by_hand(old, loaded, NEW_LAYERS, "/embed/"))


def test_only_the_values_that_are_kept_must_be_real(tmp_path):
    shapes = OLD | {"embed.table": (5, 4), "head.b": (7,)}
    old, real = saved(tmp_path / "run"), start(shapes)
    like, names = jax.eval_shape(lambda: real), {"fresh": "head.b", "resized": "embed"}
    with pytest.raises(CheckpointError, match=r"(?s)real ones.*params/head/b"):
        checkpoint.restore(tmp_path / "run", like, **names)
    with pytest.raises(CheckpointError, match=r"(?s)real ones.*head.b"):
        checkpoint.load_ema(tmp_path / "run", like["params"], **names)
    for tree in ("mu", "nu"):
        getattr(like["opt_state"][0][0], tree)["head"]["b"] = jnp.zeros(7)
    like["params"]["head"]["b"] = real["params"]["head"]["b"]
    run = checkpoint.restore(tmp_path / "run", like, **names)
    assert_same(run, by_hand(old, real, "/head/b", "/embed/"))


@pytest.mark.usefixtures("on_cpu")
def test_an_average_that_is_split_over_replicas(tmp_path):
    tx, mesh = optax.chain(optax.adam(0.1), jax_ema.ema(0.5, shard_over="x")), mesh_of(4)
    old = saved(tmp_path / "run")
    like = start(NEW, tx, place=lambda tree: jax.device_put(tree, jax.NamedSharding(mesh, jax.P())))
    run = checkpoint.restore(tmp_path / "run", like, fresh=("head", "adapter"), resized="embed")
    assert_same(run, by_hand(old, like, NEW_LAYERS, "/embed/"))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, run, like))
    assert advance(run, tx)["opt_state"][1].count == 6


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.classes, name="head")(nn.Dense(4, name="body")(x))
        return nn.BatchNorm(False, name="head_norm")(x)


class State(TrainState):
    batch_stats: dict


def linen_run(classes, seed):
    variables = Classifier(classes).init(jax.random.key(seed), jnp.ones((2, 4)))
    stats = jax.tree.map(lambda x: x + seed + 1, variables["batch_stats"])
    return State.create(apply_fn=None, params=variables["params"], batch_stats=stats, tx=PLAIN)


def linen_step(state):
    return jax.jit(lambda s: s.apply_gradients(grads=s.params))(state)


def test_linen_with_batch_statistics(tmp_path):
    old, like = linen_step(linen_run(3, 0)), linen_run(5, 1)
    checkpoint.save(tmp_path / "run", old)
    run = checkpoint.restore(tmp_path / "run", like, fresh="head", resized="head_norm")
    expected = by_hand(old, like, "/head/", "/head_norm/")
    assert_same(run, expected)
    assert_same(linen_step(run), linen_step(expected))
    variables = {"params": like.params, "batch_stats": like.batch_stats}
    found = checkpoint.load_ema(tmp_path / "run", variables, fresh="head", resized="head_norm")
    assert_same(found["params"], expected.opt_state[1].weight_ema["ema"])
    assert_same(found["batch_stats"], expected.batch_stats)


def test_of_two_networks_with_the_same_names_only_the_changed_one_starts_anew(tmp_path):
    old = {name: linen_step(linen_run(3, seed)) for seed, name in enumerate(("actor", "critic"))}
    like = {"actor": linen_run(5, 2), "critic": linen_run(3, 3)}
    checkpoint.save(tmp_path / "run", old)
    with pytest.raises(CheckpointError, match=r"'actor\.params\.head\*'"):
        checkpoint.restore(tmp_path / "run", like, fresh="head*")
    advice = list_advice(lambda: checkpoint.restore(tmp_path / "run", like))[0]
    for names in (advice, {"fresh": "actor.head*"}):
        run = checkpoint.restore(tmp_path / "run", like, **names)
        assert_same(run, by_hand(old, like, "actor/.*/head"))


class Net(nnx.Module):
    def __init__(self, tokens, classes, seed, rank=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.head = nnx.Embed(tokens, 4, rngs=rngs), nnx.Linear(4, classes, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.adapter = nnx.LoRA(4, rank, 4, rngs=rngs) if rank else nnx.data(None)

    def __call__(self):
        x = self.layers[1](self.layers[0](self.embed(jnp.arange(5))))
        return jnp.mean((self.head(x + self.adapter(x) if self.adapter else x) - 1) ** 2)


def nnx_run(*arguments, tx=PLAIN):
    model = Net(*arguments)
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: m())(model))


def as_states(run):
    return {key: nnx.state(node) for key, node in run.items()}


def test_nnx(tmp_path):
    nnx_step(**(old := nnx_run(5, 3, 0)))
    checkpoint.save(tmp_path / "run", old)
    like, names = nnx_run(8, 7, 1, 2), {"fresh": ("head", "adapter"), "resized": "embed"}
    expected = by_hand(as_states(old), as_states(like), "/head/|/adapter/", "/embed/")
    run = checkpoint.restore(tmp_path / "run", like, **names)
    assert_same(as_states(run), expected)
    assert_same(checkpoint.restore(tmp_path / "run", as_states(like), **names), expected)
    averaged = checkpoint.load_ema(tmp_path / "run", like["model"], **names)
    assert_same(nnx.state(averaged), nnx.state(jax_ema.ema_model(run["optimizer"], run["model"])))
    for key, node in like.items():
        nnx.update(node, jax.device_put(expected[key]))
    for one in (run, like):
        nnx_step(**one)
    assert_same(as_states(run), as_states(like))


def test_an_nnx_model_without_an_optimizer_has_its_own_names(tmp_path):
    checkpoint.save(tmp_path / "run", old := {"net": nnx.state(Net(5, 3, 0))})
    like = {"net": nnx.state(Net(5, 7, 1))}
    assert_same(
        checkpoint.restore(tmp_path / "run", like, fresh="head"), by_hand(old, like, "head")
    )


def test_from_now_on_only_an_adapter_is_trained(tmp_path):
    nnx_step(**(old := nnx_run(5, 3, 0)))
    checkpoint.save(tmp_path / "run", old)
    model = Net(5, 3, 1, 2)
    like = {"model": model, "optimizer": nnx.Optimizer(model, PLAIN, wrt=nnx.LoRAParam)}
    (advice,) = list_advice(lambda: checkpoint.restore(tmp_path / "run", like))
    with pytest.raises(CheckpointError, match="drop the averages") as error:
        checkpoint.restore(tmp_path / "run", like, **advice)
    ignore = ast.literal_eval(re.search(r"ignore=(\(.*?\))", str(error.value))[1])
    run = checkpoint.restore(tmp_path / "run", like, ignore=ignore, **advice)
    expected = by_hand(nnx.state(old["model"]), nnx.state(model), "adapter/")
    assert_same(nnx.state(jax_ema.ema_model(run["optimizer"], run["model"])), expected)


@pytest.mark.parametrize(
    ("optimizer", "keeps_moments"),
    [(optax.chain(optax.clip(1.0), optax.adam(0.1)), True), (optax.lion(0.1), False)],
)
def test_nnx_with_another_chain(tmp_path, optimizer, keeps_moments):
    nnx_step(**(old := nnx_run(5, 3, 0)))
    checkpoint.save(tmp_path / "run", old)
    like = nnx_run(5, 3, 1, tx=optax.chain(optax.identity(), optimizer, jax_ema.ema(0.5)))
    run = checkpoint.restore(tmp_path / "run", like, optimizer=keeps_moments)
    ours, theirs = run["optimizer"].opt_state, old["optimizer"].opt_state
    moments = theirs[0] if keeps_moments else like["optimizer"].opt_state[1]
    assert_same(jax.tree.leaves(ours), jax.tree.leaves((moments, theirs[1])))
    assert run["optimizer"].step[...] == 1


ADAM, CLIP, LINK = optax.adam(0.1), optax.clip(10.0), jax_ema.ema(0.5)
SAME_STATES = {
    "plain": optax.chain(ADAM, LINK),
    "clipped": optax.chain(CLIP, ADAM, LINK),
    "nested": optax.chain(optax.chain(CLIP, optax.add_decayed_weights(0.0), ADAM), LINK),
    "flat": optax.chain(*[CLIP] * 9, optax.scale_by_adam(), optax.scale(-0.1), LINK),
}


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 2)])
@pytest.mark.parametrize(
    ("old", "new"), [("plain", "nested"), ("clipped", "plain"), ("nested", "flat")]
)
def test_links_without_state_come_and_go(tmp_path, old, new, wrap):
    before, after = wrap(SAME_STATES[old]), wrap(SAME_STATES[new])
    layers = [jnp.ones(2), jnp.zeros(2), -jnp.ones(2)]  # Their numbers are no positions in a chain.
    carry = repeat(stepper(before), (layers, before.init(layers)), 3)
    checkpoint.save(tmp_path / "run", carry)
    like = jax.eval_shape(lambda: (carry[0], after.init(carry[0])))
    run = checkpoint.restore(tmp_path / "run", like)
    assert_same(jax.tree.leaves(run), jax.tree.leaves(carry))
    assert_close(jax.tree.leaves(stepper(after)(run)), jax.tree.leaves(stepper(before)(carry)))


def test_a_link_with_state_needs_an_argument(tmp_path):
    saved(tmp_path / "run")
    like = start(OLD, optax.chain(optax.trace(0.5), ADAM, LINK))
    assert list_advice(lambda: checkpoint.restore(tmp_path / "run", like)) == [{"optimizer": False}]


def test_moving_a_misplaced_link_does_not_make_its_average_right(tmp_path):
    old = saved(tmp_path / "run", tx=optax.chain(LINK, ADAM))
    with pytest.raises(CheckpointError, match="ignore='opt_state/0'"):
        checkpoint.restore(tmp_path / "run", start(OLD))
    run = checkpoint.restore(
        tmp_path / "run", start(OLD), ignore="opt_state/0", init_ema_from="params"
    )
    assert_same(run["opt_state"][0], old["opt_state"][1])
    assert_same(jax_ema.ema_params(run), old["params"])


def by_layer(groups):
    return optax.partition(groups, lambda tree: {k: k if k in groups else "rest" for k in tree})


DEBIASED = jax_ema.ema(0.9, debias=True)
OTHER_OPTIMIZERS = {
    "sgd": optax.chain(optax.sgd(0.1), DEBIASED),
    "adagrad": optax.chain(CLIP, optax.adagrad(0.1), DEBIASED),
    "accumulating": optax.MultiSteps(optax.chain(ADAM, DEBIASED), 1),
    "named": optax.named_chain(("lion", optax.lion(0.1)), ("average", DEBIASED)),
    "split": by_layer({"head": optax.chain(ADAM, DEBIASED), "rest": optax.chain(ADAM, DEBIASED)}),
}


@pytest.mark.parametrize(
    ("old", "new"), [("adagrad", new) for new in OTHER_OPTIMIZERS] + [("split", "sgd")]
)
def test_another_optimizer_goes_on_with_the_average(tmp_path, old, new):
    tx = OTHER_OPTIMIZERS[new]
    old, like = saved(tmp_path / "run", tx=OTHER_OPTIMIZERS[old]), start(OLD, tx)
    run = checkpoint.restore(tmp_path / "run", like, optimizer=False)
    assert_same(run["params"], old["params"])

    def moments(state):
        nodes = jax.tree.leaves(state, lambda node: isinstance(node, jax_ema.WeightEmaState))
        return [node for node in nodes if not isinstance(node, jax_ema.WeightEmaState)]

    assert_same(moments(run["opt_state"]), moments(like["opt_state"]))
    assert_same(run["opt_state"], jax_ema.set_ema(like["opt_state"], old["opt_state"]))
    run, share = advance(run, tx, 1), 0.1 / (1 - 0.9**4)
    expected = jax.tree.map(
        lambda e, p: e + share * (p - e), jax_ema.ema_params(old), run["params"]
    )
    assert_close(jax_ema.ema_params(run), expected)


def test_an_optimizer_of_ones_own_is_known_by_its_key_or_refused(tmp_path):
    def run(seed, key):
        return {
            "params": draw(OLD, seed),
            key: ({"velocity": draw(OLD, seed + 2)}, LINK.init(draw(OLD, seed))),
        }

    for key in ("opt_state", "mine"):
        checkpoint.save(tmp_path / key, run(0, key))
    old, like = run(0, "opt_state"), run(1, "opt_state")
    found = checkpoint.restore(tmp_path / "opt_state", like, optimizer=False)
    assert_same(found, by_hand(old, like, "velocity"))
    assert_same(
        checkpoint.restore(tmp_path / "opt_state", like, fresh="head"),
        by_hand(old, like, NEW_LAYERS),
    )
    with pytest.raises(CheckpointError, match="no optimizer's state"):
        checkpoint.restore(tmp_path / "mine", run(1, "mine"), optimizer=False)


def test_another_optimizer_drops_no_average(tmp_path):
    saved(tmp_path / "run")
    with pytest.raises(CheckpointError, match="ema_into"):
        checkpoint.restore(tmp_path / "run", start(OLD, optax.lion(0.1)), optimizer=False)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.schedule_free_sgd(0.1),
        optax.contrib.prodigy(),
        optax.contrib.dog(0.1),
        optax.contrib.cocob(),
        optax.contrib.mechanize(optax.sgd(0.1)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1)),
    ],
)
def test_an_optimizer_that_copies_the_weights_starts_at_the_restored_ones(tmp_path, optimizer):
    old = saved(tmp_path / "run", tx=ADAM)
    run = checkpoint.restore(tmp_path / "run", start(OLD, optimizer), optimizer=False)
    states = run["opt_state"], optimizer.init(old["params"])
    assert_same(*([leaf for leaf in jax.tree.leaves(state) if np.ndim(leaf)] for state in states))


def test_a_new_group_of_fresh_weights_leaves_the_other_moments(tmp_path):
    old = saved(tmp_path / "run", tx=optax.chain(by_layer({"rest": ADAM}), LINK))
    tx = optax.chain(by_layer({"adapter": optax.lion(0.1), "rest": ADAM}), LINK)
    like = start(OLD | {"adapter.w": (2, 2)}, tx)
    run = checkpoint.restore(tmp_path / "run", like, fresh="adapter")
    assert_same(run, by_hand(old, like, "/adapter/"))


@pytest.mark.parametrize("optimizer", [optax.sm3(0.1), optax.adafactor(0.1, 2)])
def test_moments_of_other_shapes_follow_their_weights(tmp_path, optimizer):
    old, like = (
        saved(tmp_path / "run", tx=optimizer),
        start(OLD | {"embed.table": (16, 4)}, optimizer),
    )
    run = checkpoint.restore(tmp_path / "run", like, fresh="head", resized="embed")
    assert_same(run, by_hand(old, like, NEW_LAYERS, "/embed/"))


def test_factors_that_would_change_places_are_not_resized(tmp_path):
    tx = optax.adafactor(0.1, 2)
    saved(tmp_path / "run", tx=tx)
    like = start(OLD | {"embed.table": (3, 4)}, tx)
    advice = list_advice(lambda: checkpoint.restore(tmp_path / "run", like, resized="embed"))
    assert advice == [{"optimizer": False}]


def test_a_new_head_and_a_new_average_at_once(tmp_path):
    old = saved(tmp_path / "run", tx=ADAM)
    like = start(NEW, optax.chain(CLIP, ADAM, LINK))
    names = {"fresh": ("head", "adapter"), "resized": "embed"}
    run = checkpoint.restore(tmp_path / "run", like, init_ema_from="params", **names)
    assert_same(
        run["opt_state"][1], by_hand(old["opt_state"], like["opt_state"][1], NEW_LAYERS, "/embed/")
    )
    assert_same(jax_ema.ema_params(run["opt_state"]), run["params"])
