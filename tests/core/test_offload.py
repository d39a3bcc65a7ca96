"""Offloading gives the plain average, however the step donates and the state was restored."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same, mesh_of, repeat, spread, stepper, train

import jax_ema

pytestmark = pytest.mark.optimized


def large_weights():
    """Leaves that are sliced along each kind of axis, one with a remainder, and small ones."""
    shapes = [(8, 128, 256), (2064, 128), (37, 4096), (2**17,), (16, 3), ()]
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), "f4") for shape in shapes] + [jnp.ones((8, 8))]


def chain(**options):
    return optax.chain(optax.sgd(0.125), jax_ema.ema(0.75, **options))


# The residual's rate is a power of two, so that a fused multiply-add cannot change its bits.
@pytest.mark.usual_cases("compensated-None", "dtype-every-Auto", "compensated-Explicit")
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16", "every": 2}, {"compensated": True}], ids="-".join
)
def test_slices_give_the_same_bits(options, kind, on_cpu):
    params = spread(large_weights(), mesh_of(4, kind)) if kind else large_weights()
    found = train(chain(offload=True, **options), params, 4)[1][1]
    expected = train(chain(**options), large_weights(), 4)[1][1]
    assert_same((found.weight_ema, found.residual), (expected.weight_ema, expected.residual))


def test_an_average_in_host_memory_stays_there(on_cpu):
    tx, params = chain(offload=True), spread(large_weights(), mesh_of(4))
    rest, state = tx.init(params)
    state = state._replace(weight_ema=jax.device_put(state.weight_ema, jax.memory.Space.Host))
    _, state = repeat(stepper(tx), (params, (rest, state)), 3)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state[1].weight_ema)} == {"pinned_host"}
    assert_close(jax_ema.ema_params(state), jax_ema.ema_params(train(chain(), large_weights(), 3)))


DONATIONS = """
import sys, jax, jax_ema, optax, orbax.checkpoint as ocp
from support import assert_close, gradients, train, weights
tx = optax.chain(optax.adam(0.1), jax_ema.ema(0.75, offload=True))
plain = jax_ema.ema_params(train(optax.chain(optax.adam(0.1), jax_ema.ema(0.75)), weights(), 2))
def step(params, state, flip):
    updates, state = tx.update(gradients(params), state, params)
    return (optax.apply_updates(params, updates), state)[:: -1 if flip else 1]
with ocp.StandardCheckpointer() as orbax:
    orbax.save(sys.argv[1], train(tx, weights(), 1))
here = jax.tree.leaves(weights())[0].sharding
target = jax.eval_shape(lambda: (weights(), tx.init(weights())))
target = jax.tree.map(lambda leaf: leaf.update(sharding=here), target)
for start in (lambda: train(tx, weights(), 1), lambda: orbax.restore(sys.argv[1], target)):
    for donate, flip in [((1,), False), ((0, 1), True), ((0, 1), False)]:
        run = jax.jit(step, static_argnums=2, donate_argnums=donate)
        assert_close(jax_ema.ema_params(run(*start(), flip)), plain)
    params, state = start()
    found = jax.jit(tx.update, donate_argnums=1)(gradients(params), state, params)
    assert_close(jax_ema.ema_params(found), plain)
"""


def test_no_donation_ends_the_process(tmp_path):
    script = "import os; os.environ['JAX_PLATFORMS'] = 'cpu'" + DONATIONS
    command = [sys.executable, "-c", script, tmp_path / "run"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
