"""`find_rules` leaves out no layer that the inputs reach."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from rule_checks import data
from torch import nn

from jax_ema import CheckpointError, pytorch


class Einsum(nnx.Module):
    def __init__(self):
        self.shape, self.dtype = (4, 4), jnp.float32
        self.w = nnx.Param(jnp.zeros(self.shape))

    def __call__(self, x):
        return jnp.einsum("bi,io->bo", x, self.w[...])


def linear():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


def test_a_layer_that_looks_like_an_array_gets_its_weights():
    original = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4))
    port, x = nnx.Sequential(Einsum(), linear()), data(3, 4)
    rules = pytorch.find_rules(original, port, x)
    assert "ignore" not in str(rules)
    ported = pytorch.to_flax(original.state_dict(), port, rules=rules)
    np.testing.assert_allclose(ported(x), original(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Linear(4, 4),
        lambda: nn.BatchNorm1d(4).eval(),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ],
)
def test_the_error_does_not_advise_ignoring_a_missing_layer(layer):
    with pytest.raises(CheckpointError, match="no counterpart for '1'") as caught:
        pytorch.find_rules(nn.Sequential(nn.Linear(4, 4), layer()), linear(), data(3, 4))
    assert "ignore(" not in str(caught.value)


def test_only_the_caller_may_leave_out_a_second_head():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.pooler = nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            return (hidden := self.body(x)), self.pooler(hidden.mean(0))

    with pytest.raises(CheckpointError, match=r"(?s)only one model.*pooler\.weight") as caught:
        pytorch.find_rules(Pooled(), linear(), data(3, 4))
    assert "ignore(" not in str(caught.value)
    assert pytorch.find_rules(Pooled(), linear(), data(3, 4), rules=[pytorch.ignore("pooler")])


def test_a_scale_that_only_the_port_would_train_is_not_left_out():
    original = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, 1e-6, elementwise_affine=False))
    port = nnx.Sequential(linear(), nnx.LayerNorm(4, use_bias=False, rngs=nnx.Rngs(0)))
    with pytest.raises(CheckpointError, match=r"(?s)only one model.*1\.scale"):
        pytorch.find_rules(original, port, data(3, 4))


@pytest.mark.parametrize("holder", ["torch buffer", "frozen parameter", "port"])
def test_a_table_that_one_side_computes_is_left_out(holder):
    table = np.sin(np.arange(12, dtype="f4")).reshape(3, 4)

    class Original(nn.Linear):
        def forward(self, x):
            return super().forward(x + self.table)

    class Port(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x + (self.table[...] if holder == "port" else table))

    original, port = Original(4, 4), Port(4, 4, rngs=nnx.Rngs(0))
    if holder == "frozen parameter":
        original.table = nn.Parameter(torch.tensor(table), requires_grad=False)
    else:
        original.register_buffer("table", torch.tensor(table), persistent=holder != "port")
    if holder == "port":
        port.table = nnx.Variable(jnp.asarray(table))
    assert 'ignore("table")' in str(pytorch.find_rules(original, port, data(3, 4)))


def test_a_weight_that_is_no_array_is_named_before_the_search():
    port = linear()
    port.gain = nnx.Param(1.0)
    with pytest.raises(CheckpointError, match=r"(?s)Python number.*gain"):
        pytorch.find_rules(nn.Linear(4, 4), port, data(3, 4))
