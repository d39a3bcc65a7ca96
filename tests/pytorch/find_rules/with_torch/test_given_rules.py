"""`find_rules` from the caller's own rules, and what it says when it fails."""

import faults
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from rule_checks import check, data
from torch import nn

from jax_ema import CheckpointError, pytorch

X = data(5, 8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def linear(n_in=8, n_out=8):
    return nnx.Linear(n_in, n_out, rngs=nnx.Rngs(0))


def fail(*args, **options):
    with pytest.raises(CheckpointError) as caught:
        pytorch.find_rules(*args, **options)
    return str(caught.value)


def paste(text):
    names = {}
    exec(text[text.index("from jax_ema import") :], names)
    return names["rules"]


@pytest.mark.usual_cases("all-Llama", "half-DINOv2")
@pytest.mark.parametrize("name", ["Llama", "DINOv2"])
@pytest.mark.parametrize("kept", [slice(None), slice(None, None, 2)], ids=["all", "half"])
def test_any_part_of_the_right_rules_is_completed(name, kept):
    pair = faults.port(name)
    given = paste(str(pair.rules))[kept]
    found = pytorch.find_rules(pair.original, pair.like, *pair.inputs, rules=given)
    assert found[: len(given)] == given and len(found) <= len(pair.rules) + 1
    port = pytorch.to_flax(pair.original.state_dict(), pair.like, rules=paste(str(found)))
    assert pytorch.compare(pair.original, port, *pair.inputs).ok


class Odd(nnx.Module):
    """Its middle layer keeps the arcsinh of its weights, which no search would think of."""

    def __init__(self):
        self.a, self.b, self.c = linear(), linear(), linear()

    def __call__(self, x):
        x = jnp.tanh(self.a(x)) @ jnp.sinh(self.b.kernel[...]) + self.b.bias[...]
        return self.c(jnp.tanh(x))


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


@pytest.mark.parametrize("is_named", [False, True])
def test_the_advice_after_giving_up_works(is_named):
    original = mlp()
    message = fail(original, Odd(), X)
    assert message.startswith("The search gave up") and "rules=" in message
    link = pytorch.Link("weight", "kernel", lambda w: np.arcsinh(w.T), lambda k: np.sinh(k.T))
    own = [pytorch.kind("b", [link]), *(paste(message) if is_named else [])]
    found = pytorch.find_rules(original, Odd(), X, rules=own)
    port = pytorch.to_flax(original.state_dict(), Odd(), rules=found)
    np.testing.assert_allclose(port(X), original(torch.tensor(X)).detach(), atol=1e-6)
    assert "# Keep your own rule for 'b' here." in str(found)


def test_a_link_needs_both_directions():
    link = pytorch.Link("weight", "kernel", lambda w: np.arcsinh(w.T))
    with pytest.raises(ValueError, match="both functions"):
        pytorch.find_rules(mlp(), Odd(), X, rules=[pytorch.kind("b", [link])])


def test_an_order_that_the_search_does_not_try():
    order = [2, 0, 3, 1, 7, 5, 4, 6]
    port = nnx.Sequential(linear(), lambda x: jnp.tanh(x[:, np.argsort(order)]), linear())
    original = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    assert fail(original, port, X).startswith("The search gave up")
    check(original, port, X, rules=[pytorch.reorder("0", "i -> i", i=order)])


def test_within_and_ignore():
    original = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
    port = nnx.Dict(first=linear(), second=linear(), spare=linear())
    given = [pytorch.within("0"), pytorch.ignore("spare")]
    found = check(
        original, port, X, forward=lambda m, x: m.second(jnp.tanh(m.first(x))), rules=given
    )
    assert len(found) == 4


def test_a_wrong_rule_is_kept_and_fails():
    port = nnx.Dict(a=linear(), b=linear(), c=linear())
    message = fail(
        mlp(),
        port,
        X,
        forward=lambda m, x: m.c(jnp.tanh(m.b(jnp.tanh(m.a(x))))),
        rules=[pytorch.rename("2", "a")],
    )
    assert paste(message)[0] == pytorch.rename("2", "a")


def test_a_port_that_differs_gets_every_setting_and_a_tolerance_that_works():
    layers = (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8))
    norms = [nnx.LayerNorm(8, rngs=nnx.Rngs(0)) for _ in range(2)]
    original, port = (
        nn.Sequential(*layers),
        nnx.Sequential(linear(), norms[0], jax.nn.gelu, linear(), norms[1]),
    )
    message = fail(original, port, X)
    assert message.startswith("The port differs")
    assert "At 1 and 1 more: epsilon" in message and "At 2: GELU" in message
    tolerance = float(message.split("tolerance=")[1].split(".\n")[0])
    assert pytorch.find_rules(original, port, X, tolerance=tolerance) == []


def test_all_the_closest_rules_are_shown():
    original = nn.Sequential(*(nn.Linear(8, 8) for _ in range(25)))
    port = nnx.Dict({f"{letter}_layer": linear() for letter in "abcdefghijklmnopqrstuvwxy"})

    def forward(model, x):
        for layer in model.values():
            x = layer(x)
        return -x

    rules = paste(fail(original, port, X, forward=forward))
    loaded = pytorch.to_flax(original.state_dict(), port, rules=rules)
    np.testing.assert_array_equal(loaded.y_layer.bias[...], original[24].bias.detach())


def test_a_lost_search_does_not_blame_a_name():
    """The port has one third of a fused layer, which no rule can say."""
    original = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))
    message = fail(original, nnx.Sequential(linear(), jnp.tanh, linear()), X)
    assert message.startswith("The search gave up") and "another name" not in message


def test_a_right_port_that_no_rule_can_describe_is_not_called_wrong():
    original = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    kernels, biases = nnx.Param(jnp.zeros((2, 8, 8))), nnx.Param(jnp.zeros((2, 8)))

    def forward(model, x):
        return jax.lax.scan(
            lambda x, w: (jnp.tanh(x @ w[0] + w[1]), None), x, (model.w[...], model.b[...])
        )[0]

    message = fail(original, nnx.Dict(w=kernels, b=biases), X, forward=forward)
    assert message.startswith("The port is right") and "w takes 2.weight" in message
