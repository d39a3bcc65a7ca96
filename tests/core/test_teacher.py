"""The average as a teacher inside the step: its random streams, gradients, and mutable arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import Net, assert_close, assert_same

import jax_ema
from jax_ema import checkpoint, pytorch

TX = optax.chain(optax.sgd(0.1), jax_ema.ema(0.5))
ONES = np.ones((16, 8), "f4")


def agreement(a, b):
    """Two dropout masks that are drawn apart agree on half of their elements."""
    return float(((a == 0) == (b == 0)).mean())


@pytest.mark.parametrize("wrap", [lambda function: function, nnx.jit], ids=["eager", "jit"])
def test_a_teacher_has_masks_of_its_own_on_each_step(wrap):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(8, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    student, alone = make(), make()
    optimizer = nnx.Optimizer(student, TX, wrt=nnx.Param)
    teach = wrap(lambda optimizer, student: jax_ema.ema_model(optimizer, student)(ONES))
    first = teach(optimizer, student)
    # The student draws nothing in between, so only the step tells the two teachers apart.
    optimizer.update(student, jax.tree.map(jnp.zeros_like, nnx.state(student, nnx.Param)))
    second, own = teach(optimizer, student), student(ONES)
    for a, b in [(first, second), (first, own), (second, own)]:
        assert agreement(a, b) == pytest.approx(0.5, abs=0.07)
    assert_same(own, alone(ONES))


def test_stacked_layers_keep_streams_that_differ():
    stack = nnx.vmap(lambda key: Net(key))(jax.random.split(jax.random.key(0), 3))
    teacher = jax_ema.ema_model(nnx.Optimizer(stack, TX, wrt=nnx.Param), stack)
    keys = np.concatenate([jax.random.key_data(m.drop.rngs.key[...]) for m in (stack, teacher)])
    assert len(np.unique(keys, axis=0)) == 6


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("calls", [0, 1])
def test_no_gradient_flows_to_the_trained_weights(calls, wrap):
    link = jax_ema.ema(0.5, mask={"embed": False, "block": True})
    params = {"embed": jnp.array(2.0), "block": jnp.array(3.0)}
    state = link.init(params)
    if calls:
        _, state = link.update(jax.tree.map(jnp.zeros_like, params), state, params)

    def loss(params, state):
        teacher = jax_ema.ema_params(state, params)
        return sum(params[name] * teacher[name] for name in params)

    assert wrap(jax.grad(loss))(params, state) == params


@pytest.mark.parametrize("weight_type", ["float32", "bfloat16"])
@pytest.mark.parametrize("decay", [0.75, 1 - 2**-20])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "compensated": True}],
    ids="-".join,
)
def test_the_gradient_of_an_update_is_its_rate(options, decay, weight_type):
    average = jax_ema.averager(decay, **options)

    def total(start, weight):
        return jax_ema.ema_params(average.update(weight, average.init(start))).astype("f4").sum()

    # The first element has settled, and the second is far off.
    found = jax.grad(total, (0, 1))(jnp.ones(2, weight_type), jnp.array([1, 5], weight_type))
    np.testing.assert_allclose(np.array(found, "f8"), [[decay] * 2, [1 - decay] * 2], rtol=4e-3)


@pytest.mark.parametrize("decay", [0.5, 1 - 2**-20])
def test_the_gradient_of_the_decay_is_the_gap(decay):
    def total(decay):
        average = jax_ema.averager(decay)
        state = average.update(jnp.array([1.25, -jnp.inf]), average.init(jnp.array([1, -jnp.inf])))
        return jax_ema.ema_params(state)[0]

    assert jax.grad(total)(decay) == -0.25


@pytest.mark.parametrize("options", [{}, {"compensated": True, "every": 2}], ids="-".join)
def test_variables_that_hold_refs(options, tmp_path):
    tx, x = optax.chain(optax.adam(0.1), jax_ema.ema(0.5, **options)), np.ones((3, 4), "f4")

    def step(model, optimizer):
        values = jax.tree.map(lambda leaf: leaf[...], nnx.state(model))
        optimizer.update(model, jax.tree.map(jnp.sin, values))

    def run():
        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert_same(jax_ema.ema_model(optimizer, model)(x), model(x))
        average = jax_ema.averager(0.5)
        beside = average.init(nnx.state(model))
        for _ in range(2):
            step(model, optimizer)
            beside = average.update(nnx.state(model), beside)
        return model, optimizer, beside

    model, optimizer, beside = run()
    expected = [jax_ema.ema_model(state, model)(x) for state in (optimizer, beside)]
    with nnx.var_defaults(ref=True):
        model, optimizer, beside = run()
        teacher = jax_ema.ema_model(optimizer, model)
        assert_close([teacher(x), jax_ema.ema_model(beside, model)(x)], expected)
        assert_close(
            jax.jit(lambda o, m: jax_ema.ema_model(o, m)(x))(optimizer, model), expected[0]
        )
        assert_close(jax_ema.ema_params(optimizer)["bias"], teacher.bias[...])
        assert_close(pytorch.from_flax(teacher)["bias"], teacher.bias[...])
        checkpoint.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
        assert_close(checkpoint.load_ema(tmp_path / "run", model)(x), expected[0])
        restored = checkpoint.restore(tmp_path / "run", {"model": model, "optimizer": optimizer})
        jax.jit(step)(restored["model"], restored["optimizer"])
        assert restored["optimizer"].opt_state[1].count[...] == 3
        before = model(x)
        teacher.bias[...] += 1
        assert_same(model(x), before)
        optimizer = jax_ema.set_ema(optimizer, nnx.state(teacher), count=5)
        assert_same(jax_ema.ema_model(optimizer, model)(x), teacher(x))
        step(model, optimizer)
        assert optimizer.opt_state[1].count[...] == 6
