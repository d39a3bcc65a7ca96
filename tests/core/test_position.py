"""A link that is not last has averaged the wrong weights. Every reader refuses it, and no other."""

import pickle
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from optax import contrib
from support import Net, assert_same, nnx_step, train, weights

import jax_ema
from jax_ema import CheckpointError, checkpoint, posthoc

LINK, SGD, ADAM = jax_ema.ema(0.5), optax.sgd(0.1), optax.adam(0.1)
LAST = optax.chain(SGD, LINK)


class ScaleState(NamedTuple):
    factor: Any


class CountState(NamedTuple):
    count: Any


def make_own(state):
    """A transformation from outside Optax, which halves the updates."""
    return optax.GradientTransformation(
        lambda _: state, lambda updates, same, _=None: (optax.tree.scale(0.5, updates), same)
    )


OWN, COUNTING = make_own(ScaleState(jnp.ones(()))), make_own(CountState(jnp.zeros((), int)))
LABELS = {"dense": "a", "scale": "a"}
MISPLACED = {
    "first": optax.chain(LINK, SGD),
    "before the rate": optax.chain(optax.scale_by_adam(), LINK, optax.scale(-0.1)),
    "nested": optax.chain(optax.chain(optax.clip(1.0), LINK), ADAM),
    "nested after two": optax.chain(optax.chain(optax.clip(1.0), optax.zero_nans(), LINK), SGD),
    "masked": optax.chain(optax.masked(LINK, True), SGD),
    "frozen later": optax.chain(LAST, optax.masked(optax.set_to_zero(), True)),
    "plateau": optax.chain(LAST, contrib.reduce_on_plateau()),
    "scaled later": optax.chain(LAST, optax.chain(optax.scale(0.5))),
    "partition": optax.chain(optax.partition({"a": LAST}, LABELS), optax.scale(0.5)),
    "in MultiSteps": optax.MultiSteps(optax.chain(LINK, ADAM), 2),
    "before another": optax.chain(SGD, LINK, optax.chain(optax.scale(2), jax_ema.ema({"b": 0.5}))),
    "mechanize": contrib.mechanize(LAST),
    "schedule_free": contrib.schedule_free(LAST, 0.1),
    "adversary": contrib.sam(SGD, LAST),
    "named": optax.named_chain(("z", LINK), ("a", SGD)),
    "own link": optax.chain(SGD, LINK, OWN),
    "own link after a clip": optax.chain(optax.clip(1.0), LAST, OWN),
    "own link that counts": optax.chain(LAST, COUNTING),
    "own link with a dict": optax.chain(SGD, LINK, make_own({"count": jnp.zeros((), int)})),
}
NEEDS_CLASSES = ("named", "own link", "own link after a clip")
RIGHT = {
    "nested": optax.chain(optax.clip(1.0), optax.chain(ADAM, optax.chain(LINK))),
    "named": optax.named_chain(("z", SGD), ("a", LINK)),
    "two links": optax.chain(SGD, LINK, optax.masked(jax_ema.ema({"b": 0.5}), True)),
    "watched": optax.chain(LAST, optax.snapshot("norm", optax.tree.norm)),
    "wrapped": optax.apply_if_finite(optax.MultiSteps(LAST, 2).gradient_transformation(), 3),
    "sam": contrib.sam(LAST, SGD),
}


class TrainingState(NamedTuple):
    params: Any
    opt_state: Any


class EnvState(NamedTuple):
    position: Any
    count: Any = 0


def make_holders():
    """Tuples that are no chains."""
    ours, target = optax.chain(ADAM, LINK).init(weights()), jax_ema.averager().init(weights())
    return {
        "carry": (weights(), target, ADAM.init(weights())),
        "carry with a step": (ours, jnp.zeros((), int)),
        "two optimizers": (ours, ADAM.init(weights())),
        "two with sgd": {"opt_state": (LAST.init(weights()), SGD.init(weights()))},
        "two with wrappers": (ours, optax.inject_hyperparams(optax.adamw)(0.1).init(weights())),
        "an averager first": (target, ADAM.init(weights())),
        "an averager beside sgd": (SGD.init(weights()), target, SGD.init(weights())),
        "an environment": (ours, EnvState(jnp.zeros(2))),
        "environments": (EnvState(jnp.zeros(2)), ours, (EnvState(jnp.zeros(2)),)),
        "a counter": (ours, {"count": jnp.zeros(())}),
        "a list": [ours, optax.ema(0.9).init(jnp.zeros(2))],
        "own classes": (TrainingState(weights(), ours), EnvState(jnp.zeros(2))),
    }


def save_with_orbax(path, tree):
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(path, tree)


def assert_file_is_refused(path, expected):
    """The error's own advice then gives what the link holds."""
    for read in (checkpoint.load_ema, lambda path, name: jax_ema.read(path).weights(name)):
        with pytest.raises(CheckpointError, match="last") as refusal:
            read(path, name="ema")
    (at,) = re.findall(r"at='([^']*)'", str(refusal.value))
    assert_same(jax.tree.leaves(checkpoint.load_ema(path, at=at)), jax.tree.leaves(expected))


@pytest.mark.parametrize("case", MISPLACED)
def test_every_reader_refuses_a_link_that_is_not_last(case, tmp_path):
    state = MISPLACED[case].init(weights())
    with pytest.raises(ValueError, match=r"(?s)last.*own state"):
        jax_ema.ema_params(state, name="ema")
    with pytest.raises(ValueError, match="last"):
        jax.jit(lambda state: jax_ema.ema_model(state, weights(), name="ema"))(state)
    with pytest.raises(ValueError, match="last"):
        posthoc.Snapshots(tmp_path / "snapshots", 0.5).save(state)
    checkpoint.save(tmp_path / "run", {"params": weights(), "opt_state": state})
    assert_file_is_refused(tmp_path / "run", weights())
    assert jax_ema.read(tmp_path / "run").online("ema").keys() >= {"scale"}


@pytest.mark.parametrize("case", [case for case in MISPLACED if case not in NEEDS_CLASSES])
def test_a_checkpoint_from_stock_orbax_shows_it_too(case, tmp_path):
    save_with_orbax(tmp_path / "run", {"opt_state": MISPLACED[case].init(weights())})
    assert_file_is_refused(tmp_path / "run", weights())


def test_the_command_line_shows_it_and_refuses_to_convert(cli, tmp_path):
    checkpoint.save(
        tmp_path / "run", dict(zip("po", train(MISPLACED["first"], weights(), 1), strict=True))
    )
    assert "not the last" in cli("inspect run")
    assert "at='o.0' (--at)" in cli("convert run ema.safetensors", status=1)
    cli("convert run ema.safetensors --at o.0")


def test_a_file_from_flax_shows_it_too(tmp_path):
    params, state = train(MISPLACED["before the rate"], weights(), 2)
    (tmp_path / "run").write_bytes(serialization.to_bytes({"params": params, "opt": state}))
    assert_file_is_refused(tmp_path / "run", jax_ema.ema_params(state[1]))


def test_lookahead_changes_the_updates():
    state = optax.lookahead(LAST, 2, 0.5).init(optax.LookaheadParams.init_synced(weights()))
    with pytest.raises(ValueError, match="fast_state/1"):
        jax_ema.ema_params(state)
    assert_same(jax_ema.ema_params(state.fast_state[1]), weights())


@pytest.mark.parametrize("case", ["first", "nested", "before the rate"])
def test_nnx(case, tmp_path):
    model = Net()
    optimizer = nnx.Optimizer(model, MISPLACED[case], wrt=nnx.Param)
    nnx_step(model, optimizer)
    with pytest.raises(ValueError, match="last"):
        jax_ema.ema_model(optimizer, model)
    checkpoint.save(tmp_path / "ours", {"model": model, "optimizer": optimizer})
    save_with_orbax(tmp_path / "stock", nnx.state(optimizer))
    # `nnx.state` drops the empty state of a lone `scale`, and with it the only sign.
    for name in ["ours"] if case == "before the rate" else ["ours", "stock"]:
        with pytest.raises(CheckpointError, match="last"):
            checkpoint.load_ema(tmp_path / name)


def test_only_the_misplaced_average_is_refused():
    state = MISPLACED["before another"].init(weights())
    assert_same(jax_ema.ema_params(state, name="b"), weights())


@pytest.mark.parametrize("case", [*RIGHT, *make_holders()])
def test_what_is_last_or_in_no_chain_is_read(case, tmp_path):
    state = RIGHT[case].init(weights()) if case in RIGHT else make_holders()[case]
    for take in (jax_ema.ema_params, jax.jit(jax_ema.ema_params, static_argnames="name")):
        assert_same(take(state, name="ema"), weights())
    checkpoint.save(tmp_path / "run", {"state": state})
    assert_same(checkpoint.load_ema(tmp_path / "run", name="ema"), weights())


def test_a_pickle_says_whether_a_state_is_an_averagers(tmp_path):
    (tmp_path / "pair.pkl").write_bytes(pickle.dumps(make_holders()["an averager first"]))
    assert_same(checkpoint.load_ema(tmp_path / "pair.pkl"), weights())
    assert_same(jax_ema.ema_params(pickle.loads((tmp_path / "pair.pkl").read_bytes())), weights())


@pytest.mark.parametrize("case", ["first", "partition", "in MultiSteps", "mechanize", "adversary"])
def test_a_pickle_shows_a_link_that_is_not_last(case, tmp_path):
    (tmp_path / "run.pkl").write_bytes(pickle.dumps({"opt_state": MISPLACED[case].init(weights())}))
    assert_file_is_refused(tmp_path / "run.pkl", weights())


def test_what_save_has_noted_counts_in_a_folder_with_other_files(tmp_path):
    checkpoint.save(tmp_path / "train", {"opt_state": MISPLACED["named"].init(weights())})
    checkpoint.save(tmp_path / "data", {"table": jnp.ones((3, 3))})
    assert_file_is_refused(tmp_path, weights())


def test_a_projection_before_the_link_is_averaged():
    """The manual's advice, since the link cannot see one that follows `apply_updates`."""

    def project(updates, params):
        return optax.projections.projection_box(params + updates, 0, 1) - params

    tx = optax.chain(optax.sgd(1.0), optax.stateless(project), LINK)
    _, state = tx.update(jnp.array(-9.0), tx.init(jnp.array(0.5)), jnp.array(0.5))
    assert jax_ema.ema_params(state) == 0.75


@pytest.mark.parametrize("wrap", [lambda update: update, jax.jit])
@pytest.mark.parametrize("tx", [LINK, optax.chain(LINK)])
def test_weights_that_are_passed_as_updates_point_to_averager(tx, wrap):
    state = tx.init(weights())
    for update in (lambda w: tx.update(w, state), lambda w: tx.update(w, state, w)):
        with pytest.raises(ValueError, match="averager"):
            wrap(update)(weights())


def test_a_run_cannot_leave_with_the_average_of_a_link_that_was_not_last(tmp_path):
    params, state = train(optax.chain(jax_ema.ema(0.5), optax.sgd(0.1)), weights(), 2)
    checkpoint.save(tmp_path / "run", {"params": params, "opt_state": state})
    with pytest.raises(jax_ema.CheckpointError, match="not the last thing"):
        checkpoint.restore(tmp_path / "run", {"params": params, "ema": params}, ema_into="ema")
